"""The policy on one host and the robot on another: two network namespaces, one cable, UDP alone, JPEG images.

The test runs this file again inside the robot's namespace, which has no way out to any other network.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

import yaml
from factories import random_model
from namespaces import ISOLATED, ip, other_host, require_namespaces
from robots import EXAMPLE, example_spec
from ros_rig import PATIENCE, Rig, running

from dpa_ros.checkpoint.native import save_native
from dpa_ros.config.config_file import read_config
from dpa_ros.config.robot import make_robot_config
from dpa_ros.ros.mock.node import MockRobotNode

CUT_SECONDS = 3


def test_a_cut_network_stops_the_arm_and_a_restored_one_resumes(tmp_path):
    require_namespaces()
    environment = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET", "ROS_LOCALHOST_ONLY": "0"}
    with running(*ISOLATED, sys.executable, __file__, tmp_path, **environment) as robot_host:
        output = robot_host.communicate(timeout=3 * PATIENCE)[0]
    assert robot_host.returncode == 0 and "went on" in output, output


def drive(rig, arm):
    """Until the arm has moved on and the node is running, resuming after any stop."""
    start = arm.command.copy()

    def resume():
        if rig.status.get("state") == "stopped":
            rig.call("resume")

    rig.until(lambda: np.abs(arm.command - start).max() > 0.02 and rig.status.get("state") == "running", resume)


def scenario(folder, policy_host, rig):
    save_native(random_model(example_spec()), folder / "policy")
    values = read_config(EXAMPLE) | {"checkpoint": str(folder / "policy"), "accelerated": False, "seed": 0}
    values |= {name: f"{topic}/compressed" for name, topic in values.items() if name.startswith("inputs.")}
    (folder / "robot.yaml").write_text(yaml.safe_dump(values))
    robot = rig.add(MockRobotNode(make_robot_config(values, example_spec()), **rig.options))
    rig.spawn("policy_node", host=policy_host, config=folder / "robot.yaml")
    drive(rig, arm := robot.controllers[0])

    ip("link set robot down")
    end = time.monotonic() + CUT_SECONDS
    rig.until(lambda: time.monotonic() > end)
    resting = arm.command.copy()
    ip("link set robot up")
    ip("route add 224.0.0.0/4 dev robot")
    print(rig.until_status("stopped: ")["message"])
    end = time.monotonic() + 1
    rig.until(lambda: time.monotonic() > end)
    np.testing.assert_array_equal(arm.command, resting)  # what was sent during the cut does not arrive now

    drive(rig, arm)
    print("went on")


if __name__ == "__main__":
    with other_host() as policy_host, Rig() as robot_rig:
        scenario(Path(sys.argv[1]), policy_host, robot_rig)
