"""Builds the packages beside this file from the ROS wheels, which lack them. `make test` runs it once.

Their libraries go into this environment's lib/, where the wheels look for theirs. Their Python packages go into
test_interfaces/, which only the tests put on their path, so the product never takes them for the real ones.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

ENVIRONMENT = Path(sys.prefix)
PACKAGES = ("control_msgs", "controller_manager_msgs")


def mended_prefix(folder):
    """A view of the environment whose CMake files name this Python's headers, not those of the wheels' builder."""
    shutil.copytree(ENVIRONMENT / "share", folder / "share", ignore=shutil.ignore_patterns(*PACKAGES))
    for name in ("bin", "include", "lib", "lib64"):
        (folder / name).symlink_to(ENVIRONMENT / name)
    for path in (folder / "share").rglob("*.cmake"):
        text = re.sub(r'/opt/python/[^;"]*/numpy/\w+/include', np.get_include(), path.read_text())
        path.write_text(re.sub(r'/opt/python/[^;"]*/include/python[\d.]+', sysconfig.get_path("include"), text))
    return folder


def build_package(package):
    with tempfile.TemporaryDirectory() as scratch:
        prefix, build = mended_prefix(Path(scratch, "prefix")), Path(scratch, "build")
        search = {"AMENT_PREFIX_PATH": str(prefix), "PATH": f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        settings = {
            "CMAKE_PREFIX_PATH": prefix,
            "CMAKE_INSTALL_PREFIX": ENVIRONMENT,
            "PYTHON_INSTALL_DIR": "test_interfaces",
            "Python3_EXECUTABLE": sys.executable,
            "BUILD_TESTING": "OFF",
        }
        source = Path(__file__).with_name(package)
        for arguments in (
            ["-S", source, "-B", build, "-G", "Ninja", *(f"-D{name}={value}" for name, value in settings.items())],
            ["--build", build, "--target", "install"],
        ):
            subprocess.run(["cmake", *arguments], env=os.environ | search, check=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or PACKAGES:
        build_package(name)
