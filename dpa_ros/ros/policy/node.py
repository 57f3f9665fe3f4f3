"""The lifecycle node that runs a policy."""

from __future__ import annotations

import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn

from dpa_ros.check.motion import units_problem
from dpa_ros.checkpoint.download import require_explicit_hub
from dpa_ros.config.changes import capped_speeds
from dpa_ros.config.config_file import read_config
from dpa_ros.config.fields import ReadOnce, parse
from dpa_ros.config.robot import RobotConfig, make_robot_config
from dpa_ros.config.settings import NodeSettings
from dpa_ros.errors import DpaError, InputError
from dpa_ros.policy import Policy, load_policy
from dpa_ros.ros.compat import survive_refused_transitions
from dpa_ros.ros.parameters import Parameters
from dpa_ros.ros.policy.runner import PolicyRunner
from dpa_ros.ros.policy.services import Services
from dpa_ros.ros.policy.skills import Loader
from dpa_ros.ros.process import Spinner, keep_freed_memory, logging_to, ros_session

logger = logging.getLogger(__name__)


def load(values: Mapping[str, object]) -> tuple[RobotConfig, Policy]:
    """The policy that flat parameters name, and the robot that they describe."""
    settings = parse(NodeSettings, values)
    if settings.controllers:
        require_explicit_hub(settings.checkpoint)
    policy = load_policy(
        settings.checkpoint,
        settings.accelerated,
        settings.device,
        settings.sampler or None,
        settings.steps or None,
        None if settings.seed < 0 else settings.seed,
        engine=settings.engine or None,
        threads=settings.threads or None,
        precision=settings.precision,
        task=settings.task or None,
    )
    return make_robot_config(values, policy.spec), policy


class PolicyNode(LifecycleNode):
    def __init__(
        self, loader: Loader = load, arguments: Sequence[str] = (), values: Mapping[str, object] = {}, **options: Any
    ) -> None:
        """`arguments` are those that ROS was started with. Flat `values` serve where no config is named."""
        # A new skill or a joint's first limit has not been declared. `Parameters` refuses every unknown name.
        options |= {"automatically_declare_parameters_from_overrides": True, "allow_undeclared_parameters": True}
        super().__init__("policy_node", **options)
        self._load, self._preset = loader, values
        self._settings = Parameters(self, NodeSettings)
        self._config: dict[str, object] = {}
        name = self.get_fully_qualified_name()
        self._caps_joints = "max_speed" in self._settings.given and given_as_cap(arguments, name)
        self._operator = Services(self)
        self.runner: PolicyRunner | None = None
        survive_refused_transitions(self)

    def start(self) -> bool:
        """Checks the parameters and, with `autostart`, configures and activates. False if that failed."""
        settings = parse(NodeSettings, self._values())
        self._settings.declare(settings)
        if not settings.autostart:
            logger.info("Unconfigured, since autostart is false; use `ros2 lifecycle set` to go on")
            return True
        success = TransitionCallbackReturn.SUCCESS
        return self.trigger_configure() == success and self.trigger_activate() == success

    def on_configure(self, _: object) -> TransitionCallbackReturn:
        # rclpy would swallow an exception without a word.
        try:
            robot, policy = self._load(values := self._values())
            self._settings.declare(robot.settings)
            if problem := units_problem(robot):
                logger.warning("Check the units: %s", problem)
            self.runner = PolicyRunner(self, self._operator, values, policy, self._load)
            self._settings.apply = self._change
        except (DpaError, OSError) as error:
            logger.error("Cannot configure: %s", error)
        except Exception:
            logger.exception("Cannot configure")
        return TransitionCallbackReturn.FAILURE if self.runner is None else TransitionCallbackReturn.SUCCESS

    def on_activate(self, _: object) -> TransitionCallbackReturn:
        assert self.runner is not None
        settings = self.runner.supervisor.robot.settings
        if refusal := self.runner.supervisor.activate():
            logger.error("Cannot activate: %s", refusal)
            return TransitionCallbackReturn.FAILURE
        mode = ", in shadow mode: nothing is commanded" if settings.shadow else ""
        logger.info("Active with %s at %g Hz%s", settings.checkpoint, settings.rate, mode)
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, _: object) -> TransitionCallbackReturn:
        assert self.runner is not None
        self.runner.deactivate()
        return TransitionCallbackReturn.SUCCESS

    def on_cleanup(self, _: object) -> TransitionCallbackReturn:
        self.release()
        gc.collect()  # or each earlier runner's frames and threads would stay until a collection while the robot moves
        return TransitionCallbackReturn.SUCCESS

    def on_shutdown(self, state: object) -> TransitionCallbackReturn:
        return self.on_cleanup(state)

    def on_error(self, state: object) -> TransitionCallbackReturn:
        return self.on_cleanup(state)

    def release(self) -> None:
        """Brakes the robot if it is moving, and frees the policy."""
        runner, self.runner = self.runner, None
        self._settings.apply = None
        if runner is not None:
            runner.finish_braking()
            runner.close()

    def _values(self) -> dict[str, object]:
        given = self._settings.given
        config = parse(NodeSettings, given).config
        self._config = read_config(config, self.get_fully_qualified_name()) if config else dict(self._preset)
        if "config" in self._config:
            raise InputError(f"{config} names another config; put all the parameters in one file")
        values = self._config | given | self._caps({})
        # Each live change builds the robot's config anew, and must find the files as they were.
        files = [name for name in values if name == "urdf" or name.endswith(".mask")]
        return values | {name: ReadOnce(path) for name in files if isinstance(path := values[name], str)}

    def _change(self, changes: Mapping[str, object]) -> None:
        assert self.runner is not None
        sets_speed = any(name.endswith("max_speed") for name in changes)
        self.runner.change({**changes, **(self._caps(changes) if sets_speed else {})})

    def _caps(self, changes: Mapping[str, object]) -> dict[str, object]:
        """From the joints' stated limits each time, so that raising `max_speed` again gives them back."""
        is_cap = self._caps_joints or "max_speed" in {*self._settings.changed, *changes}
        return capped_speeds({**self._config, **self._settings.given, **changes}) if is_cap else {}


def given_as_cap(arguments: Sequence[str], node: str) -> bool:
    """Whether a `max_speed` among ROS's arguments caps every joint: unless one file has it beside the joints' own."""
    stated: dict[str, object] = {}
    for flag, value in pairwise(arguments):
        if flag in ("-p", "--param") and value.partition(":=")[0].rpartition(":")[2] == "max_speed":
            return True
        with suppress(InputError):  # another node's file
            if flag == "--params-file" and "max_speed" in (values := read_config(value, node)):
                stated = values
    return not any(name.startswith("per_joint.") for name in stated)


def run(arguments: Sequence[str]) -> int:
    gc.freeze()  # or a full collection, as a skill's load may cause, walks all of torch while the robot waits
    with ros_session(arguments):
        node = PolicyNode(arguments=arguments)
        try:
            with logging_to(node):
                if not node.start():
                    return 1
                gc.collect()  # loading has made a full collection due, which takes longer than a chunk
                keep_freed_memory()
                with Spinner(node) as spinner:
                    while True:
                        spinner.spin_once()
        finally:
            node.release()
            node.destroy_node()
