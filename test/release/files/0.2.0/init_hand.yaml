# Fill in what is empty, then try it without moving anything:  dpa check THIS_FILE
# Run it in a ROS 2 workspace:  ros2 launch dpa_ros policy.launch.py config:=THIS_FILE
# Or after make or pip, with no ros2 command:  policy_node --ros-args -p config:=THIS_FILE
policy_node:
  ros__parameters:
    version: 1
    checkpoint: "hand"
    # It was saved with ddim and 2 steps. Fewer steps are faster.
    # sampler: "ddim"
    # steps: 2

    # In Hz, as the code that trained it usually runs it. Its training data may have had another rate.
    rate: 10.0
    # An action has 8 values.
    # The checkpoint states its conventions, which docs/poses.md explains.
    action_space: "end_effector_pose"
    action_parts: ["hand.position", "hand.quaternion_xyzw", "finger"]
    action_reference: "absolute"
    # Each gripper's joint. Throughout this file, write the name that your JointState gives it.
    joints: ["finger"]
    # The JointState topics that carry the joints.
    joint_state_topics: ["joint_states"]

    poses:
      "hand":
        # A PoseStamped of the link that the Cartesian controller moves.
        topic: topic_0
        # Calibrate these two. In UMI's data the point is between the fingertips, with the wrist
        # camera's axes: x right, y down, z forward.
        # The point that the policy moves, in the measured link's frame.
        tool_xyz: [0.0, 0.0, 0.0]
        # That point's axes, as a URDF's roll, pitch and yaw.
        tool_rpy: [0.0, 0.0, 0.0]
        # Seconds from a measurement to its stamp.
        delay: 0.0
        # Metres a second.
        max_speed: 0.25
        # Radians a second.
        max_angular_speed: 1.0
        # Refuse a first action this many metres from the measured pose.
        max_first_move: 0.1
        # Refuse a first action this many radians from the measured pose.
        max_first_turn: 0.5
        # The box's lowest x, y and z, for the measured link.
        # min: [0.2, -0.4, 0.1]
        # The box's highest x, y and z.
        # max: [0.7, 0.4, 0.7]

    inputs:
      "camera":
        # A camera of 32x32. A topic ending in /compressed carries JPEG or PNG.
        topic: topic_1
        # How a picture of another shape is fitted: cut to its centre, stretched, or padded with black. `exact`
        # drops any other resolution. One of crop, stretch, pad, exact.
        fit: "crop"
        # Seconds from capture to a frame's stamp, or to a Float64MultiArray's arrival.
        delay: 0.0
        # A PNG or JPEG that is black where each frame must be painted black, as UMI paints its gripper. It has the
        # camera's size or the checkpoint's.
        # mask: "mask.png"
      "state":
        # 8 values.
        parts: ["hand.position", "hand.quaternion_xyzw", "finger"]
        reference: "absolute"

    controllers:
      "hand":
        type: "pose"
        pose: "hand"
        # Such as /cartesian_controller/target_pose.
        topic: topic_2
      "finger":
        type: "gripper_action"
        joints: ["finger"]
        # The action's name, such as /gripper_controller/gripper_cmd.
        topic: topic_3

    per_joint:
      "finger":
        # The opening in metres = joint value * scale + offset. For one finger of two, the scale is 2.
        scale: 1.0
        offset: 0.0
        # The lowest position to command, in the joints' units.
        # min: 0.0
        # The highest position to command, in the joints' units.
        # max: 0.08
    # Stop when an input's newest stamp is this many seconds old.
    input_timeout: 0.5
    # Seconds by which commands are sent ahead of their time.
    actuator_delay: 0.0
    # Compute everything and command nothing.
    shadow: false
