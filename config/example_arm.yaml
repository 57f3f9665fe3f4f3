# A six-joint arm with two cameras, for a LeRobot checkpoint that was recorded in degrees with a 0-100 gripper.
# It has been run against `dpa standin` only, never a real arm.
# `dpa init CHECKPOINT` writes such a file for your own checkpoint; docs/reference.md lists every parameter.
policy_node:
  ros__parameters:
    version: 1
    checkpoint: pretrained_model  # looked for beside this file; or pass checkpoint:=...
    sampler: ddim
    steps: 10

    # A checkpoint stores none of these three.
    rate: 10.0
    action_space: joint_position
    joints: [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll, gripper]

    # By the checkpoint's own input names. Its one vector, observation.state, takes `joints`.
    inputs:
      observation.images.top:
        topic: top_camera/image_raw
      observation.images.wrist:
        topic: wrist_camera/image_raw  # add /compressed for JPEG or PNG

    controllers:
      arm:
        topic: arm_controller/joint_trajectory
      gripper:
        topic: gripper_controller/commands
        type: stream
        joints: [gripper]

    # Checkpoint value = joint value * scale + offset. Limits are in the joints' units; `urdf` can give them too.
    per_joint:
      shoulder_pan: {scale: 57.29578, min: -1.9, max: 1.9}
      shoulder_lift: {scale: 57.29578, min: -1.7, max: 1.7}
      elbow_flex: {scale: 57.29578, min: -1.7, max: 1.7}
      wrist_flex: {scale: 57.29578, min: -1.6, max: 1.6}
      wrist_roll: {scale: 57.29578, min: -2.7, max: 2.7}
      gripper: {scale: 62.5, min: 0.0, max: 1.6, max_speed: 3.0, grips: true}  # 1.6 rad is 100
    max_speed: 1.0  # max_acceleration and max_jerk follow from it, unless they are set
    max_first_move: 0.5
    max_tracking_error: 0.3  # how far a command may lead its joint; the motion slows to keep within it
