"""The entry points. They import torch and ROS only once a command needs them."""
