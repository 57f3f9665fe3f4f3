"""The policy node on your robot: ros2 launch dpa_ros policy.launch.py config:=my_robot.yaml"""

from difflib import get_close_matches
from pathlib import Path

from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch_ros.actions import Node

from launch import LaunchDescription

OVERRIDES = {
    "shadow": "true computes everything and commands nothing.",
    "autostart": "false waits for `ros2 lifecycle set`.",
    "checkpoint": "A name, a path or a hub id.",
    "accelerated": "false runs eager PyTorch.",
}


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
    if given["use_sim_time"]:
        parameters["use_sim_time"] = given["use_sim_time"].lower() in ("true", "1")
    return [
        Node(
            package="dpa_ros",
            executable="policy_node",
            namespace=given["namespace"] or None,
            parameters=[parameters],
            output="screen",
            on_exit=fail_with_the_node,
        )
    ]


def generate_launch_description():
    optional = OVERRIDES | {"use_sim_time": "true takes the time from /clock."}
    return LaunchDescription(
        [
            DeclareLaunchArgument("config", description="The robot's YAML file; `dpa init` writes one."),
            DeclareLaunchArgument("namespace", default_value="", description="The node's namespace."),
            *(
                DeclareLaunchArgument(name, default_value="", description=f"{text} Empty keeps the config's.")
                for name, text in optional.items()
            ),
            OpaqueFunction(function=node),
        ]
    )
