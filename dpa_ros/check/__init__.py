"""The findings of `dpa check`. No torch and no ROS."""
