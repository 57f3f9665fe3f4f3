"""A node uses no shared memory, and reaches the hosts that ROS's settings say, and no others.

The test of reach runs this file again inside network namespaces that have no way out to any other network.
"""

import json
import os
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.importorskip("rclpy")

import rclpy
from namespaces import ISOLATED, other_host, require_namespaces
from robots import ROOT
from ros_rig import PATIENCE, running

from dpa_ros.ros.transport import small_buffer_cure

PROFILE = ROOT / "config" / "fastdds.xml"
TALKER = """
import sys, time
from dpa_ros.cli.nodes import prepare_node
if "--plain" not in sys.argv:
    prepare_node()
import rclpy
from std_msgs.msg import Empty
rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
publisher = rclpy.create_node("talker").create_publisher(Empty, sys.argv[1], 1)
print("shared memory:", "/dev/shm/fast" in open("/proc/self/maps").read())
while "--once" not in sys.argv:
    publisher.publish(Empty())
    time.sleep(0.1)
"""
LOCALHOST = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}
# What Humble's rmw_fastrtps does to the default profile under ROS_LOCALHOST_ONLY.
AS_ON_HUMBLE = {
    "</transport_descriptors>": "<transport_descriptor><transport_id>local</transport_id><type>UDPv4</type>"
    "<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList></transport_descriptor>"
    "</transport_descriptors>",
    "</userTransports>": "<transport_id>local</transport_id></userTransports>"
    "<useBuiltinTransports>false</useBuiltinTransports>",
}


def profile(path):
    return {f"{name}_DEFAULT_PROFILES_FILE": str(path) for name in ("FASTDDS", "FASTRTPS")}


@pytest.mark.parametrize("whose", ["none", "ours", "the user's"])
def test_a_node_has_no_shared_memory_unless_the_users_own_profile_says_so(whose, tmp_path):
    (own := tmp_path / "own.xml").write_text(PROFILE.read_text().replace("dpa_large_images", "own"))
    variables = {"none": {}, "ours": profile(PROFILE), "the user's": profile(own)}[whose]
    with running(sys.executable, "-c", TALKER, "quiet", "--once", **variables) as talker:
        lines = talker.communicate(timeout=PATIENCE)[0].splitlines()
    is_kept = whose == "the user's"
    assert lines[-1] == f"shared memory: {is_kept}"
    assert f"{own} is kept" in lines[0] if is_kept else len(lines) == 1


@pytest.mark.parametrize(("granted", "is_small"), [(212_992, True), (4 * 2**20, False)])
def test_a_small_socket_buffer_is_named_with_its_cure(monkeypatch, granted, is_small):
    monkeypatch.setattr(socket.socket, "getsockopt", lambda *_: 2 * granted)
    assert ("net.core.rmem_max=" in small_buffer_cure()) == is_small


def test_a_node_and_the_large_frame_profile_reach_other_hosts_only_where_ros_would(tmp_path):
    require_namespaces()
    open_to_all = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET", "ROS_LOCALHOST_ONLY": ""}
    with running(*ISOLATED, sys.executable, __file__, tmp_path, **open_to_all) as listener:
        output = listener.communicate(timeout=2 * PATIENCE)[0]
    assert listener.returncode == 0, output
    has_peers = os.environ.get("ROS_DISTRO") != "humble"
    assert json.loads(output.splitlines()[-1]) == ["open", *["peer"] * has_peers, "profile"]


def topics_from(host, folder):
    """Starts a talker for each setting on the other host, and returns those that this host finds."""
    text = PROFILE.read_text().replace("<useBuiltinTransports>false</useBuiltinTransports>", "")
    for old, new in AS_ON_HUMBLE.items():
        text = text.replace(old, new)
    (folder / "humble.xml").write_text(text)
    talkers = {
        ("open",): {},
        ("profile", "--plain"): profile(PROFILE),
        ("localhost_only",): {"ROS_LOCALHOST_ONLY": "1"},
        ("profile_on_humble", "--plain"): profile(folder / "humble.xml"),
    }
    wanted = {"open", "profile"}
    if os.environ.get("ROS_DISTRO") != "humble":
        talkers |= {("localhost",): LOCALHOST, ("peer",): LOCALHOST | {"ROS_STATIC_PEERS": "192.0.2.1"}}
        wanted.add("peer")
    rclpy.init()
    node = rclpy.create_node("listener")
    with ExitStack() as stack:
        started = [
            stack.enter_context(running(*host, sys.executable, "-c", TALKER, *arguments, **variables))
            for arguments, variables in talkers.items()
        ]
        for talker in started:
            while (line := talker.stdout.readline()) and not line.startswith("shared memory"):
                assert "XMLPARSER" not in line, line
            assert line
        end = time.monotonic() + PATIENCE
        while not all(map(node.count_publishers, wanted)) and time.monotonic() < end:
            time.sleep(0.1)
        time.sleep(1)
        return sorted(name for name, *_ in talkers if node.count_publishers(name))


if __name__ == "__main__":
    with other_host() as prefix:
        print(json.dumps(topics_from(prefix, Path(sys.argv[1]))))
