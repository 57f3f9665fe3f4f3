"""The mock robot: an arm under ros2_control. It shares no code with the control loop, which it is used to check.

No torch and no ROS.
"""
