"""The checkpoints that a node keeps loaded, by name."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from enum import Enum
from functools import partial

import numpy as np

from dpa_ros.check.motion import units_problem
from dpa_ros.config.changes import check_shared
from dpa_ros.config.fields import check_known, parse
from dpa_ros.config.robot import RobotConfig, make_robot_config
from dpa_ros.config.settings import DEFAULT_SKILL, NodeSettings, SkillSettings
from dpa_ros.control.inference import InferenceThread
from dpa_ros.errors import DpaError, InputError
from dpa_ros.policy import MissingTaskError, Policy, check_task
from dpa_ros.util.clock import giving_way

logger = logging.getLogger(__name__)

Loader = Callable[[Mapping[str, object]], tuple[RobotConfig, Policy]]  # from flat parameters


class SkillState(Enum):
    LOADING = "loading"
    LOADED = "loaded"
    FAILED = "failed"


@dataclass(frozen=True)
class Skill:
    checkpoint: str
    loading: Future[Policy]

    @property
    def state(self) -> SkillState:
        if not self.loading.done():
            return SkillState.LOADING
        return SkillState.FAILED if self.loading.exception() else SkillState.LOADED


class Skills:
    """They load one at a time on a thread of their own. A running policy waits only for its own CUDA stream, and
    draws no random numbers on the GPU, so it keeps the rules of `load_policy` for other threads."""

    def __init__(self, load: Loader, values: Mapping[str, object], first: Policy) -> None:
        """Waits for those that `values` name. `first` is their `checkpoint`."""
        self._load, self._first_spec = load, first.spec
        self._thread: InferenceThread | None = None
        settings, loaded = parse(NodeSettings, values), Future[Policy]()
        loaded.set_result(first)
        self.all = {DEFAULT_SKILL: Skill(settings.checkpoint, loaded)}
        self.check_free(values, in_use=())
        for name, own in settings.skills.items():
            if own.checkpoint == settings.checkpoint:
                self.all[name] = self.all[DEFAULT_SKILL]
            else:
                self.renew([f"skills.{name}.checkpoint"], values)
        wait([skill.loading for skill in self.all.values()])

    def policy(self, name: str) -> Policy:
        """Raises `InputError` unless it is loaded."""
        check_known("skill", [name], list(self.all), "the skills")
        skill = self.all[name]
        if skill.state is SkillState.LOADING:
            raise InputError(f"the skill {name!r} is still loading; wait until the status shows it loaded")
        if error := skill.loading.exception():
            raise InputError(f"the skill {name!r} could not be loaded: {error}")
        return skill.loading.result()

    def robot(self, values: Mapping[str, object]) -> RobotConfig:
        """For the skill that `values` choose. Raises `InputError` for a task that a skill cannot take."""
        settings = parse(NodeSettings, values)
        chosen, spec = settings.skill, self.policy(settings.skill).spec
        wanted: dict[str, NodeSettings | SkillSettings] = {**settings.skills, DEFAULT_SKILL: settings}
        for name, skill in self.all.items():
            # One that is not in use may lack its task for now, and one that is to be loaded is checked then.
            is_kept = skill.state is SkillState.LOADED and skill.checkpoint == wanted[name].checkpoint
            if name == chosen or (is_kept and wanted[name].task):
                try:
                    check_task(self.policy(name), wanted[name].task or None)
                except InputError as error:
                    raise InputError(f"for the skill {name!r}, {_reason(name, error)}") from None
        own = {"checkpoint": self.all[chosen].checkpoint, "task": wanted[chosen].task}
        return make_robot_config({**values, **own}, spec)

    def check_free(self, parameters: Collection[str], in_use: Collection[str]) -> None:
        for name in _named(parameters):
            if name == DEFAULT_SKILL:
                raise InputError(f"`{DEFAULT_SKILL}` is the name of `checkpoint`; give skills.{name} another")
            if name in in_use:
                raise InputError(f"the skill {name!r} is in use; switch to another first, or load under a new name")

    def renew(self, parameters: Collection[str], values: Mapping[str, object]) -> None:
        """Begins to load or unload each skill that `parameters` name."""
        # Parameters are often set one at a time, and a load that began without its task fails.
        unready = [name for name, skill in self.all.items() if skill.state is not SkillState.LOADED]
        for name in dict.fromkeys([*_named(parameters), *(n for n in unready if f"skills.{n}.task" in parameters)]):
            self._thread = self._thread or InferenceThread("A skill's load")
            if name in self.all:
                self._thread.submit([self.all.pop(name)].clear)  # freeing it takes time too
            if (own := parse(NodeSettings, values).skills[name]).checkpoint:
                job = partial(self._ready, name, {**values, "checkpoint": own.checkpoint, "task": own.task})
                self.all[name] = Skill(own.checkpoint, self._thread.submit(job))

    def close(self) -> None:
        self.all.clear()
        if self._thread is not None:
            self._thread.close()

    def _ready(self, name: str, values: Mapping[str, object]) -> Policy:
        if not self.all:
            raise InputError("the node was cleaned up")
        try:
            with giving_way():
                return self._checked(name, *self._load(values))
        except Exception as error:
            is_bug = not isinstance(error, (DpaError, OSError))
            reason = _reason(name, error)
            logger.error("Cannot load the skill %r: %s", name, reason, exc_info=is_bug)
        raise InputError(reason)  # afresh, since the first error's traceback holds the weights

    def _checked(self, name: str, robot: RobotConfig, policy: Policy) -> Policy:
        check_shared(self._first_spec, policy.spec)
        warm_up(policy)
        if problem := units_problem(robot):
            logger.warning("Check the units of the skill %r: %s", name, problem)
        logger.info("Loaded the skill %r from %s", name, robot.settings.checkpoint)
        return policy


def warm_up(policy: Policy) -> None:
    """Pays for graph capture and first-call costs before any robot waits."""
    spec = policy.spec
    observation = {item.name: np.zeros(spec.input_shape(item), np.uint8) for item in spec.inputs}
    policy.predict(observation)
    policy.predict(observation, committed=np.array([spec.action.offset]))


def _reason(name: str, error: Exception) -> str:
    if isinstance(error, MissingTaskError) and name != DEFAULT_SKILL:
        return f"this policy needs a task: set `skills.{name}.task` to its instruction"
    return str(error)


def _named(parameters: Collection[str]) -> list[str]:
    """The skills whose checkpoint they set."""
    return [found[1] for name in parameters if (found := re.fullmatch(r"skills\.(.+)\.checkpoint", name))]
