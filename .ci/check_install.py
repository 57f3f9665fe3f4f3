"""Checks that an install holds every file that the checkout means it to. Usage: check_install.py SCRATCH PREFIX"""

import sys
from pathlib import Path

import dpa_ros

scratch, prefix = map(Path, sys.argv[1:])
source, package = scratch / "src/dpa_ros", Path(dpa_ros.__file__).parent
if not package.is_relative_to(scratch):
    sys.exit(f"dpa_ros was imported from {package}, and not from the install")

share = prefix / "share/dpa_ros"
places = {"dpa_ros": package, "csrc": package / "csrc", "launch": share / "launch", "config": share / "config"}
expected = [prefix / "share/ament_index/resource_index/packages/dpa_ros", share / "package.xml"]
for folder, place in places.items():
    files = (path for path in (source / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    expected += [place / path.relative_to(source / folder) for path in files]
if missing := [str(path) for path in expected if not path.is_file()]:
    sys.exit(f"the install lacks {', '.join(missing)}")
print(f"{len(expected)} files are installed")
