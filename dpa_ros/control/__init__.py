"""Observation history, chunk timing and safety. The clock is passed in; no torch, no ROS."""
