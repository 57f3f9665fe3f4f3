"""A policy node solving PushT. Ends when the episodes do, with a non-zero exit code if a node fails."""

import sys
from pathlib import Path

from launch.actions import DeclareLaunchArgument, OpaqueFunction, Shutdown
from launch_ros.actions import Node

from launch import LaunchDescription

ARGUMENTS = {
    "accelerated": ("true", "Take the fastest engine that can run here; if false, eager PyTorch."),
    "checkpoint": ("pusht", "A name, a path or a hub id of a PushT policy."),
    "sampler": ("", "ddpm, ddim, dpm++, euler or rk4. Empty keeps the checkpoint's."),
    "steps": ("0", "Denoising steps a chunk. 0 keeps the checkpoint's."),
    "task": ("", "The instruction, for a policy that takes one."),
    "engine": ("", "Insist on this engine."),
    "precision": ("fp16", "fp16, or int8 for the UNet's large layers."),
    "device": ("auto", "auto, cpu, cuda or cuda:N."),
    "episodes": ("5", "How many to play."),
    "seed": ("0", "Of the first episode, and of the policy's noise."),
    "mode": ("lockstep", "lockstep waits for each chunk; realtime keeps moving."),
    "max_steps": ("300", "The longest episode, in steps of 0.1 s."),
    "video": ("", "A .gif or .mp4 file to write."),
    "record": ("", "A folder in which the policy node records the run as a ROS 2 bag."),
}
POLICY = ("accelerated", "checkpoint", "sampler", "steps", "engine", "precision", "device", "seed", "record", "task")
SIMULATOR = ("episodes", "seed", "mode", "max_steps", "video")


def end_launch(event, context):
    if context.is_shutdown:
        return None
    if event.returncode:
        # Only an exception makes `ros2 launch` exit non-zero.
        raise RuntimeError(f"{event.process_name} failed with exit code {event.returncode}")
    return Shutdown(reason=f"{event.process_name} has finished")


def nodes(context):
    given = context.launch_configurations
    unused = [name for name, _, _ in (argument.partition(":=") for argument in context.argv) if name not in ARGUMENTS]
    # Under another launch file, an argument may be that one's.
    if unused and any(Path(word).name == Path(__file__).name for word in sys.argv):
        raise RuntimeError(f"there is no argument {unused[0]!r}; use one of {', '.join(ARGUMENTS)}")

    def node(executable, names, **more):
        # As text, which the nodes convert and check.
        parameters = {name: given[name] for name in names if given[name]} | more
        return Node(
            package="dpa_ros", executable=executable, parameters=[parameters], output="screen", on_exit=end_launch
        )

    return [node("policy_node", POLICY, use_sim_time=given["mode"] == "lockstep"), node("pusht_sim", SIMULATOR)]


def generate_launch_description():
    declared = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declared, OpaqueFunction(function=nodes)])
