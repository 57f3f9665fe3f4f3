"""Camera frames: checked cheaply when they arrive, and decoded only if a chunk uses them."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from typing import Protocol

import cv2
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput

MAX_FRAME_SIDE = 8192

# Bytes a pixel, and the conversion to RGB.
ENCODINGS: dict[str, tuple[int, int | None]] = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
}
_TURNS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}
# In `rgb8; jpeg compressed bgr8`, only the last word counts: it is the order that OpenCV's encoder was given.
_RGB_ORDER = re.compile(r";\s*\w+\s+compressed\s+rgb", re.IGNORECASE)


class MalformedError(InputError):
    """One message that cannot be used. It is dropped and counted."""


class Frame(Protocol):
    size: tuple[int, int]  # height, width

    def rgb(self) -> np.ndarray: ...


class RawFrame:
    def __init__(self, data: bytes | memoryview, encoding: str, height: int, width: int, step: int) -> None:
        if encoding.lower() not in ENCODINGS:
            raise MalformedError(f"the encoding {encoding[:40]!r} is unknown; send one of {', '.join(ENCODINGS)}")
        self._depth, self._conversion = ENCODINGS[encoding.lower()]
        self.size = checked_size(height, width)
        self._data = np.frombuffer(data, np.uint8)
        length, row = len(self._data), width * self._depth
        if length < height * row:
            raise MalformedError(f"{length} bytes are too few for a {width}x{height} {encoding} image")
        if self._depth == 2 and width % 2:
            raise MalformedError(f"a {encoding} image needs an even width, not {width}")
        if step < row or step * (height - 1) + row > length:
            # Some drivers send a step of 0 or a wrong one. The length tells the true one, unless data is missing.
            if length % height or (step >= row and length != height * row):
                raise MalformedError(f"{length} bytes do not make {height} rows of a {width}-pixel {encoding} image")
            step = length // height
        self._step = step

    def rgb(self) -> np.ndarray:
        pixels: np.ndarray = np.ndarray(
            (*self.size, self._depth), np.uint8, self._data.data, strides=(self._step, self._depth, 1)
        )
        return pixels if self._conversion is None else cv2.cvtColor(pixels, self._conversion)


class CompressedFrame:
    def __init__(self, data: bytes | memoryview, label: str = "") -> None:
        """`label` is the message's `format`."""
        self.data, self._is_swapped = data, bool(_RGB_ORDER.search(label))
        self.size = checked_size(*stated_size(data))

    def rgb(self) -> np.ndarray:
        # IMREAD_COLOR_RGB, from OpenCV 4.11, saves a pass over the picture. A swapped one's "BGR" is RGB already.
        as_rgb = cv2.IMREAD_COLOR if self._is_swapped else getattr(cv2, "IMREAD_COLOR_RGB", 0)
        flags = (as_rgb or cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
        try:
            pixels = cv2.imdecode(np.frombuffer(self.data, np.uint8), flags)
        except cv2.error:
            pixels = None
        if pixels is None:
            raise MalformedError("the compressed image is damaged")
        return pixels if as_rgb else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


class RotatedFrame:
    def __init__(self, frame: Frame, degrees: int) -> None:
        """Clockwise."""
        self._frame, self._turn = frame, _TURNS[degrees]
        self.size = frame.size if degrees == 180 else (frame.size[1], frame.size[0])

    def rgb(self) -> np.ndarray:
        return cv2.rotate(self._frame.rgb(), self._turn)


def fit(picture: np.ndarray, size: tuple[int, int], mode: str) -> np.ndarray:
    """`picture` at `size`: cut to its centre (`crop`), bordered with black (`pad`), or else stretched."""
    (height, width), (new_height, new_width) = picture.shape[:2], size
    if (height, width) == size:
        return picture
    if mode == "pad":
        zoom = min(new_height / height, new_width / width)
        inner = max(round(height * zoom), 1), max(round(width * zoom), 1)
        padded = np.zeros((*size, 3), np.uint8)
        _centre(padded, inner)[:] = _resized(picture, inner)
        return padded
    if mode == "crop":
        zoom = max(new_height / height, new_width / width)
        picture = _centre(picture, (max(round(new_height / zoom), 1), max(round(new_width / zoom), 1)))
    return _resized(picture, size)


def as_the_model_sees(picture: np.ndarray, camera: ImageInput) -> np.ndarray:
    """A fitted frame after the checkpoint's own region, resize and crop."""
    (top, left), (height, width) = camera.region_origin, camera.region_size
    picture = picture[top : top + height, left : left + width]
    if camera.resized_size != camera.region_size:
        method = cv2.INTER_AREA if camera.antialias else cv2.INTER_LINEAR
        picture = cv2.resize(picture, camera.resized_size[::-1], interpolation=method)
    (top, left), (height, width) = camera.crop_origin, camera.cropped_size
    return picture[top : top + height, left : left + width]


def _centre(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    top, left = (picture.shape[0] - size[0]) // 2, (picture.shape[1] - size[1]) // 2
    return picture[top : top + size[0], left : left + size[1]]


def _resized(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    shrinks = size[0] < picture.shape[0] and size[1] < picture.shape[1]
    return cv2.resize(picture, size[::-1], interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def checked_size(height: int, width: int) -> tuple[int, int]:
    if not (0 < height <= MAX_FRAME_SIDE and 0 < width <= MAX_FRAME_SIDE):
        raise MalformedError(f"the image is {width}x{height}; each side must be from 1 to {MAX_FRAME_SIDE}")
    return height, width


def stated_size(data: bytes | memoryview) -> tuple[int, int]:
    """From the header, so that a huge image is refused before it is decoded."""
    file, is_jpeg = io.BytesIO(data), data[:1] == b"\xff"
    with suppress(OSError, SyntaxError, ValueError):  # Pillow's ways to refuse
        picture = JpegImageFile(file) if is_jpeg else PngImageFile(file)
        # Older builds of OpenCV fill in the missing part of a JPEG with grey, and report nothing.
        if not is_jpeg or file.getvalue().rfind(b"\xff\xd9") >= file.tell():
            return picture.height, picture.width
    raise MalformedError(f"{len(data)} bytes of compressed image are not a whole JPEG or PNG")
