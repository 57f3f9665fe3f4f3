"""The config that `dpa init` writes. No torch and no ROS."""
