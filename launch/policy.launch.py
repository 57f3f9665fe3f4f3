"""The policy node on your robot: ros2 launch dpa_ros policy.launch.py config:=my_robot.yaml"""

import sys
from difflib import get_close_matches
from pathlib import Path

from launch.actions import DeclareLaunchArgument, LogInfo, OpaqueFunction
from launch_ros.actions import Node

from launch import LaunchDescription

OVERRIDES = {
    "shadow": "true computes everything and commands nothing.",
    "autostart": "false waits for `ros2 lifecycle set`.",
    "wait_for_start": "true stays idle until the start service is called.",
    "checkpoint": "A name, a path, or hf://owner/name on the hub.",
    "task": "The instruction, for a policy that takes one.",
    "accelerated": "false runs eager PyTorch.",
    "precision": "fp16, or int8 for the UNet's large layers.",
    "use_sim_time": "true takes the time from /clock.",
    "speed": "The highest pace: 0.25 plays the policy at a quarter of its speed.",
    "max_speed": "The joints' units a second. It caps every joint, those with a limit of their own too.",
    "max_first_move": "Refuse a first action this far from the measured pose.",
    "max_tracking_error": "How far a command may lead its joint.",
    "record": "A folder in which the run is recorded as a ROS 2 bag.",
}
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def fail_with_the_node(event, context):
    if event.returncode and not context.is_shutdown:
        # Only an exception makes `ros2 launch` exit non-zero.
        raise RuntimeError(f"{event.process_name} failed with exit code {event.returncode}")


def node(context):
    given = context.launch_configurations
    # Launch ignores an argument that it does not know, and this one would leave the robot moving.
    typos = [name for name in given if name != "shadow" and get_close_matches(name.lower(), ["shadow"], cutoff=0.7)]
    if typos and not given["shadow"]:
        raise RuntimeError(f"there is no argument {typos[0]!r}; did you mean 'shadow'? If not, add shadow:=false")
    # The node reads the file itself, as `dpa check` does, so that both take and refuse the same things.
    parameters = {"config": str(Path(given["config"]).expanduser().absolute())}
    parameters |= {name: given[name] for name in OVERRIDES if given[name]}
    if word := given["use_sim_time"]:  # rclpy reads this one itself, and wants no text
        if word.lower() not in BOOLEANS:
            raise RuntimeError(f"use_sim_time must be true or false, not {word!r}")
        parameters["use_sim_time"] = BOOLEANS[word.lower()]
    typed = [argument.partition(":=")[0] for argument in context.argv]
    unused = [name for name in typed if name not in ("config", "namespace", *OVERRIDES)]
    # Under another launch file, an argument may be that one's.
    if unused and any(Path(word).name == Path(__file__).name for word in sys.argv):
        raise RuntimeError(f"there is no argument {unused[0]!r}; if it is a parameter, put it in the config")
    return [
        *(
            LogInfo(msg=f"policy_node is not given {name!r}; if it is a parameter, put it in the config")
            for name in unused
        ),
        Node(
            package="dpa_ros",
            executable="policy_node",
            namespace=given["namespace"] or None,
            parameters=[parameters],
            output="screen",
            on_exit=fail_with_the_node,
        ),
    ]


def generate_launch_description():
    return LaunchDescription(
        [
            DeclareLaunchArgument("config", description="The robot's YAML file; `dpa init` writes one."),
            DeclareLaunchArgument("namespace", default_value="", description="The node's namespace."),
            *(
                DeclareLaunchArgument(name, default_value="", description=f"{text} Empty keeps the config's.")
                for name, text in OVERRIDES.items()
            ),
            OpaqueFunction(function=node),
        ]
    )
