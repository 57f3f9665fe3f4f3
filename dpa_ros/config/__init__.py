"""What the config says of a robot. No torch and no ROS."""
