"""Play the robot of a config, to try it with no hardware.

With --env, the robot is a Gymnasium environment. This one command then runs the policy node too, on a simulated clock
and in a namespace of its own, plays seeded episodes, and prints how many succeed.

Without --env, you start the policy node. The robot publishes the config's cameras and joints, follows commands with a
lag by the rules of ros2_control's controllers, and at Ctrl-C prints the largest step, speed and acceleration that it
was commanded. Its pictures are a test pattern, so the motion means nothing.

It refuses to start, or ends, if another node publishes on its topics or has the name of one of its controllers.

It starts in the middle of the training data. Its controllers run at 500 Hz and listen best-effort, and its poses are
in the frame base_link. A stream's uneven arrival counts towards the figures. It exits with 1 if it rejected a command.
"""

from __future__ import annotations

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from dpa_ros.cli import arguments
from dpa_ros.cli.nodes import loopback_variables, prepare_node, require_ros
from dpa_ros.errors import InputError
from dpa_ros.util.files import STANDIN_JSON, VIDEO
from dpa_ros.util.signals import ending_as_ctrl_c

_WITH_ENV = ("episodes", "seed", "max_steps", "latency", "param", "task", "json", "video")
_WITHOUT_ENV = ("lag", "camera_size", "camera_rate", "joint_rate", "dead_band", "blocked", "inactive")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_robot(parser)
    add = parser.add_argument
    add("--lag", type=float, default=0.1, metavar="S", help="the joints' time constant (default: %(default)s)")
    add("--camera-size", type=int, nargs=2, default=(640, 480), metavar=("W", "H"), help="in pixels (default: 640 480)")
    add("--camera-rate", type=float, default=30, metavar="HZ", help="frames a second (default: %(default)s)")
    add("--joint-rate", type=float, default=100, metavar="HZ", help="joint states a second (default: %(default)s)")
    add(
        "--rules",
        choices=("humble", "jazzy", "newest"),
        default="jazzy",
        help="the release of joint_trajectory_controller to play (default: %(default)s)",
    )
    add(
        "--from-desired-state",
        action="store_true",
        help="set that controller's interpolate_from_desired_state, as is always done without control_msgs",
    )
    add("--scaling", type=float, default=1, metavar="SHARE", help="slow that controller to this share of its speed")
    add("--hide-scaling", action="store_true", help="and do not report it, as Universal Robots' controller does not")
    add("--dead-band", type=float, default=0, metavar="RAD", help="let the joints rest this far short of a command")
    add("--blocked", nargs="+", default=(), metavar="JOINT", help="these do not move; all, as with inactive hardware")
    add("--inactive", type=float, default=0, metavar="S", help="activate the controllers this late; inf for never")
    add("--loss", type=float, default=0, metavar="SHARE", help="lose this share of the commands, at random")
    add(
        "--gripper",
        choices=("GripperCommand", "ParallelGripperCommand", "franka"),
        default="GripperCommand",
        help="the action that a gripper's server takes; a Franka's goals are slow, and wait for each other "
        "(default: %(default)s)",
    )
    add = parser.add_argument_group("episodes in a simulator").add_argument
    add("--env", metavar="ID", help="a Gymnasium id, or MODULE:CALLABLE or FILE.py:CALLABLE that makes an environment")
    add("--episodes", type=int, default=10, metavar="N", help="how many to play (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="the first episode's seed (default: %(default)s)")
    add("--max-steps", type=int, metavar="N", help="the longest episode (default: the environment's, or else 60 s)")
    add("--latency", type=float, default=0, metavar="S", help="the simulated time that inference takes (default: 0)")
    add("-p", "--param", action="append", default=[], metavar="NAME:=VALUE", help="a parameter, over the config's")
    add("--task", help=f"{arguments.TASK} (default: the config's, or else the environment's)")
    add("--json", type=Path, metavar="FILE", help="save the summary and each episode")
    add("--video", type=Path, metavar="FILE", help="show the first 10 episodes (.gif, .mp4)")
    parser.set_defaults(default_of=parser.get_default)


def run(args: argparse.Namespace) -> int:
    has_env = args.env is not None
    for name in _WITHOUT_ENV if has_env else _WITH_ENV:
        if getattr(args, name) != args.default_of(name):
            raise InputError(f"--{name.replace('_', '-')} does nothing {'with' if has_env else 'without'} --env")
    if args.episodes < 1 or args.seed < 0 or (args.max_steps is not None and args.max_steps < 1):
        raise InputError("--episodes and --max-steps must be 1 or more, and --seed 0 or more")
    if not 0 <= args.latency <= 10:
        raise InputError("--latency is in seconds, and must be from 0 to 10")
    rates_fit = all(0.1 <= rate <= 10_000 for rate in (args.camera_rate, args.joint_rate))
    if not (0 <= args.lag <= 10 and rates_fit and all(1 <= side <= 4096 for side in args.camera_size)):
        raise InputError("--lag must be from 0 to 10, each rate from 0.1 to 10000, and each side from 1 to 4096")
    if not (0 <= args.scaling <= 1 and 0 <= args.loss <= 1 and args.inactive >= 0 and args.dead_band >= 0):
        raise InputError("--scaling and --loss must be from 0 to 1, and --inactive and --dead-band 0 or more")
    files = arguments.output_files(args, json=STANDIN_JSON, video=VIDEO)
    if has_env:
        os.environ.update(loopback_variables())
        prepare_node()
    require_ros()
    from dpa_ros.checkpoint import load_model
    from dpa_ros.config.config_file import read_config
    from dpa_ros.config.fields import parse
    from dpa_ros.config.robot import make_robot_config
    from dpa_ros.config.settings import NodeSettings
    from dpa_ros.mock.trajectory_controller import Rules
    from dpa_ros.ros.mock import node as mock_node

    behaviour = mock_node.Behaviour(
        Rules(args.rules),
        # With no controller_state either, the node would wait for this setting.
        args.from_desired_state or find_spec("control_msgs") is None,
        scaling=args.scaling,
        inactive=args.inactive,
        loss=args.loss,
        reports_scaling=not args.hide_scaling,
        dead_band=args.dead_band,
        blocked=args.blocked,
        gripper=args.gripper,
    )
    if has_env:
        from dpa_ros.cli.standin_episodes import play_and_report

        with ending_as_ctrl_c():
            return play_and_report(args, behaviour, files)
    values = read_config(args.config)
    robot = make_robot_config(values, load_model(args.checkpoint or parse(NodeSettings, values).checkpoint).spec)
    if unknown := set(args.blocked) - set(known := [*robot.settings.joints, *robot.commanded_poses]):
        raise InputError(f"--blocked names {', '.join(sorted(unknown))}, but the config has {', '.join(known)}")
    width, height = args.camera_size
    rates = {"camera_rate": args.camera_rate, "joint_rate": args.joint_rate}
    return mock_node.run(
        lambda: mock_node.MockRobotNode(
            robot, lag=args.lag, camera_size=(height, width), behaviour=behaviour, cameras_apart=True, **rates
        )
    )
