"""Keeping a node off Fast DDS's shared memory.

The first message to a new process opens that process's port, which can sleep for 333 ms under a lock that every other
message needs, commands included. The length of the sleep is the other process's setting, and every new process is sent
something, so the only cure is to have no such transport. UDP carries large frames as fast, given a large socket buffer.
"""

from __future__ import annotations

import atexit
import logging
import os
import socket
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

from rclpy.utilities import get_rmw_implementation_identifier

logger = logging.getLogger(__name__)

_BUFFER_BYTES = 16 * 2**20
_ENOUGH_BYTES = 2**21  # the kernel doubles it, which holds four raw 640x480 frames
_PROFILE_VARIABLES = ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE")
_PROFILES_READ_HERE = ("DEFAULT_FASTDDS_PROFILES.xml", "DEFAULT_FASTRTPS_PROFILES.xml")
_LARGE_FRAME_PROFILE = b"dpa_large_images"  # config/fastdds.xml, which is for the other processes
_LOOPBACK, _MULTICAST = "127.0.0.1", "239.255.0.1"
_PROFILE = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors><transport_descriptor>
    <transport_id>dpa_udp</transport_id><type>UDPv4</type><receiveBufferSize>{buffer}</receiveBufferSize>{transport}
  </transport_descriptor></transport_descriptors>
  <participant profile_name="dpa_udp" is_default_profile="true"><rtps>
    <useBuiltinTransports>false</useBuiltinTransports><userTransports><transport_id>dpa_udp</transport_id></userTransports>
    <builtin>{discovery}</builtin>
  </rtps></participant>
</profiles>"""


def use_udp() -> None:
    """Call it before the process's first node, since Fast DDS reads its profile only once."""
    if not _is_fast_dds():
        return
    if own := _users_setting():
        logger.warning("%s is kept; if it allows shared memory, a new subscriber can hold up commands for 0.3 s", own)
        return
    transport, discovery, variables = _reach()
    try:
        with tempfile.NamedTemporaryFile("w", prefix="dpa_udp_", suffix=".xml", delete=False) as file:
            atexit.register(Path(file.name).unlink, missing_ok=True)
            file.write(_PROFILE.format(buffer=_buffer_bytes(), transport=transport, discovery=discovery))
    except OSError as error:
        logger.warning("Shared memory stays on, and can hold up commands: cannot write a Fast DDS profile: %s", error)
        return
    os.environ.update(dict.fromkeys(_PROFILE_VARIABLES, file.name) | variables)
    if "/libfastdds." in Path("/proc/self/maps").read_text(errors="replace"):  # Fast DDS 3 warns of the older name
        del os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"]


def small_buffer_cure() -> str:
    """What to do if this host's socket buffers cannot hold large frames, or nothing."""
    if not _is_fast_dds() or _buffer_bytes() >= _ENOUGH_BYTES:
        return ""
    return f"run `sudo sysctl -w net.core.rmem_max={_BUFFER_BYTES}` on this host, or use the compressed topic"


def _reach() -> tuple[str, str, dict[str, str]]:
    """ROS adds shared memory whenever it keeps a node to this host, so the profile must do that in its place.

    Returns the transport's settings, discovery's, and the variables that make ROS leave both alone.
    """
    transport, discovery = "<maxInitialPeersRange>32</maxInitialPeersRange>", ""
    if os.environ.get("ROS_LOCALHOST_ONLY") == "1":
        transport += f"<interfaceWhiteList><address>{_LOOPBACK}</address></interfaceWhiteList>"
        peers = [_LOOPBACK, _MULTICAST]
    elif os.environ.get("ROS_AUTOMATIC_DISCOVERY_RANGE") == "LOCALHOST" and os.environ.get("ROS_DISTRO") != "humble":
        discovery = "<metatrafficUnicastLocatorList><locator/></metatrafficUnicastLocatorList>"  # and no multicast
        peers = [_LOOPBACK, *filter(None, os.environ.get("ROS_STATIC_PEERS", "").split(";"))]
    else:
        return "", "", {}
    locators = "".join(f"<locator><udpv4><address>{escape(peer)}</address></udpv4></locator>" for peer in peers)
    variables = {"ROS_LOCALHOST_ONLY": "", "ROS_AUTOMATIC_DISCOVERY_RANGE": "SYSTEM_DEFAULT", "ROS_STATIC_PEERS": ""}
    return transport, f"{discovery}<initialPeersList>{locators}</initialPeersList>", variables


def _users_setting() -> str:
    """Names a choice of transports that the user made, if there is one."""
    if os.environ.get("FASTDDS_BUILTIN_TRANSPORTS"):
        return "FASTDDS_BUILTIN_TRANSPORTS"
    for path in map(Path, [*(os.environ.get(name, "") for name in _PROFILE_VARIABLES), *_PROFILES_READ_HERE]):
        if path.is_file() and _LARGE_FRAME_PROFILE not in path.read_bytes():
            return f"The Fast DDS profile {path}"
    return ""


def _is_fast_dds() -> bool:
    return "fastrtps" in get_rmw_implementation_identifier()


def _buffer_bytes() -> int:
    """The largest receive buffer that the kernel grants, which is asked since containers hide its setting."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2
