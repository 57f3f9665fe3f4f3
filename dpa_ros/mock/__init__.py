"""The mock robot, which shares no code with the control loop. No torch and no ROS."""
