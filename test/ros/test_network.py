"""The policy on one host and the robot on another: two network namespaces, one cable, UDP alone, JPEG images.

The test runs this file again inside the robot's namespace, which has no way out to any other network.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

import yaml
from factories import random_model
from robots import EXAMPLE, example_spec
from ros_rig import PATIENCE, Rig, running

from dpa_ros.checkpoint.native import save_native
from dpa_ros.config.config_file import read_config
from dpa_ros.config.robot import make_robot_config
from dpa_ros.ros.mock.node import MockRobotNode

ISOLATED = ("unshare", "--map-root-user", "--net")
UDP_ONLY = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
<transport_descriptors><transport_descriptor><transport_id>udp</transport_id><type>UDPv4</type>
</transport_descriptor></transport_descriptors>
<participant profile_name="udp" is_default_profile="true"><rtps><useBuiltinTransports>false</useBuiltinTransports>
<userTransports><transport_id>udp</transport_id></userTransports></rtps></participant></profiles>"""
CUT_SECONDS = 3


def test_a_cut_link_stops_the_arm_and_a_restored_one_resumes(tmp_path):
    trial = ("sh", "-c", "ip link add one type veth peer name two && nsenter --version")
    try:
        subprocess.run([*ISOLATED, *trial], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs unshare, nsenter and ip, and leave to make network namespaces")
    (profile := tmp_path / "udp.xml").write_text(UDP_ONLY)
    environment = {f"{name}_DEFAULT_PROFILES_FILE": str(profile) for name in ("FASTDDS", "FASTRTPS")}
    environment |= {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET", "ROS_LOCALHOST_ONLY": "0"}
    with running(*ISOLATED, sys.executable, __file__, tmp_path, **environment) as robot_host:
        output = robot_host.communicate(timeout=3 * PATIENCE)[0]
    assert robot_host.returncode == 0 and "went on" in output, output


def ip(arguments, host=()):
    subprocess.run([*host, "ip", *arguments.split()], check=True)


def lay_cable(other_pid):
    other = ("nsenter", f"--net=/proc/{other_pid}/ns/net")
    ip(f"link add robot type veth peer name policy netns {other_pid}")
    for number, name, host in ((1, "robot", ()), (2, "policy", other)):
        ip(f"address add 192.0.2.{number}/24 dev {name}", host)
        ip("link set lo up", host)
        ip(f"link set {name} up", host)
        ip(f"route add 224.0.0.0/4 dev {name}", host)
    return other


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
    with running("unshare", "--net", "sh", "-c", "echo ready; exec sleep 600") as holder:
        holder.stdout.readline()
        policy_host = lay_cable(holder.pid)
        with Rig() as robot_rig:
            scenario(Path(sys.argv[1]), policy_host, robot_rig)
