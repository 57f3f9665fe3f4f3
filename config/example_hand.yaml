# A Franka-like arm under a Cartesian controller, with a gripper's action server, for a policy of relative poses.
# It has been run against `dpa standin` only, never a real arm. docs/poses.md explains it.
policy_node:
  ros__parameters:
    version: 1
    checkpoint: pretrained_model  # looked for beside this file; or pass checkpoint:=...
    sampler: ddim
    steps: 10

    # A checkpoint stores none of these. Take them from the code that recorded the data.
    rate: 10.0
    action_space: end_effector_pose
    action_parts: [hand.position, hand.rotation_6d, finger]
    action_reference: relative  # to the observed pose, along the tool's axes
    joints: [finger]

    poses:
      hand:
        topic: tcp_pose_broadcaster/pose  # PoseStamped. Commands are for the same link, in the same frame
        tool_xyz: [0.0, 0.0, 0.1034]  # from that link to between the fingertips
        min: [0.25, -0.4, 0.12]  # the box that the link stays in
        max: [0.75, 0.4, 0.7]
        max_speed: 0.25
        max_angular_speed: 1.0
        max_tracking_error: 0.1  # how far the command may lead the arm; the motion slows to keep within it
        max_angular_tracking_error: 0.6

    inputs:
      observation.images.wrist:
        topic: wrist_camera/image_raw
      observation.state:
        parts: [hand.position, hand.rotation_6d, finger]

    controllers:
      arm: {type: pose, pose: hand, topic: cartesian_controller/target_pose}
      gripper: {type: gripper_action, topic: gripper_controller/gripper_cmd, joints: [finger], effort: 20.0}

    per_joint:
      finger: {scale: 2.0, min: 0.0, max: 0.04}  # the checkpoint has the width, and a finger moves half of it
