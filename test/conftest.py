import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Tests keep ROS traffic on loopback, and have rclpy check the type of every message field.
os.environ.update(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_PYTHON_CHECK_FIELDS="1")
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"


@pytest.fixture(scope="session")
def shared():
    """Recorded data and golden checkpoints, which are not part of the repository."""
    folder = Path(os.environ.get("DPA_TEST_DATA", SHARED))
    if not folder.is_dir():
        pytest.skip(f"no reference data at {folder}; set DPA_TEST_DATA")
    return folder
