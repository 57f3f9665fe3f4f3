"""Command lines to suggest, spelt as they work in the user's shell: a ROS workspace's, or one with no `ros2`."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from pathlib import Path

_INDEX_ENTRY = "share/ament_index/resource_index/packages/dpa_ros"


def check_line(config: str) -> str:
    program = ["ros2", "run", "dpa_ros", "dpa"] if _ros2_finds_the_package() else ["dpa"]
    return shlex.join([*program, "check", config])


def shadow_line(
    config: str,
    checkpoint: str | None = None,
    namespace: str = "",
    precision: str | None = None,
    task: str | None = None,
) -> str:
    """Starts the policy node in shadow mode, so that pasting the line moves nothing."""
    given = {"config": config, "checkpoint": checkpoint, "precision": precision, "task": task, "shadow": "true"}
    parameters = {name: value for name, value in given.items() if value}
    if _ros2_finds_the_package():
        words = ["ros2", "launch", "dpa_ros", "policy.launch.py", *([f"namespace:={namespace}"] if namespace else [])]
        return shlex.join([*words, *(f"{name}:={value}" for name, value in parameters.items())])
    words = ["policy_node", "--ros-args", *(["-r", f"__ns:=/{namespace}"] if namespace else [])]
    for name, value in parameters.items():
        # ROS reads the value as YAML, in which ": " and " #" mean something.
        text = value if re.fullmatch(r"[\w./-]+", value) else json.dumps(value, ensure_ascii=False)
        words += ["-p", f"{name}:={text}"]
    return shlex.join(words)


def _ros2_finds_the_package() -> bool:
    """Not so after `make demo` or pip, even beside a sourced ROS."""
    prefixes = os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)
    return bool(shutil.which("ros2")) and any(Path(prefix, _INDEX_ENTRY).exists() for prefix in prefixes)
