"""Two hosts and a cable, as network namespaces that have no way out to any other network."""

import subprocess
from contextlib import contextmanager

import pytest
from ros_rig import running

ISOLATED = ("unshare", "--map-root-user", "--net")


def require_namespaces():
    trial = ("sh", "-c", "ip link add one type veth peer name two && nsenter --version")
    try:
        subprocess.run([*ISOLATED, *trial], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs unshare, nsenter and ip, and leave to make network namespaces")


def ip(arguments, host=()):
    subprocess.run([*host, "ip", *arguments.split()], check=True)


def _lay_cable(other_pid):
    other = ("nsenter", f"--net=/proc/{other_pid}/ns/net")
    ip(f"link add robot type veth peer name policy netns {other_pid}")
    for number, name, host in ((1, "robot", ()), (2, "policy", other)):
        ip(f"address add 192.0.2.{number}/24 dev {name}", host)
        ip("link set lo up", host)
        ip(f"link set {name} up", host)
        ip(f"route add 224.0.0.0/4 dev {name}", host)
    return other


@contextmanager
def other_host():
    """From inside `ISOLATED`. Gives what runs a command there; this host is 192.0.2.1, on the link `robot`."""
    with running("unshare", "--net", "sh", "-c", "echo ready; exec sleep 600") as holder:
        holder.stdout.readline()
        yield _lay_cable(holder.pid)
