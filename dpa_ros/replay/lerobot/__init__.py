"""LeRobot's data sets, of format v2 and v3."""
