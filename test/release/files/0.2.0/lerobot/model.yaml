version: 1
image_size:
  observation.images.wrist: [96, 128]
