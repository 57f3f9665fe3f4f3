"""From actions to safe commands, with the clock passed in. No torch and no ROS.

    observation buffer -> scheduler -> policy -> waypoints -> pacer -> limiter -> validator -> output

The supervisor runs that pipeline, and stops it on any fault.
"""
