"""A Gymnasium environment as the robot of a config, by LeRobot's conventions.

Its observations and actions are in the checkpoint's units. The joints here are in the robot's.
"""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpa_ros.config.parts import POSITION, Kind
from dpa_ros.config.robot import RobotConfig, Units
from dpa_ros.config.settings import JOINT_POSITION
from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput, VectorInput
from dpa_ros.util.files import user_path
from dpa_ros.util.text import one_line

logger = logging.getLogger(__name__)

_STATE = "observation.state"
_LONGEST_SECONDS = 60  # of an episode, where nothing else limits it


class Reading(NamedTuple):
    pictures: list[np.ndarray]  # one for each of the checkpoint's cameras
    joints: dict[str, float]
    arrays: dict[str, np.ndarray]  # by topic


class Environment:
    """One step is one period of the config's `rate`. Raises `InputError` for an environment that does not fit."""

    def __init__(self, name: str, robot: RobotConfig, max_steps: int | None = None, *, renders: bool = False) -> None:
        _check_playable(robot)
        self._robot, self._env = robot, _make(name, robot, max_steps, renders)
        settings, spec = robot.settings, self._env.spec
        self.max_steps = max_steps or (spec and spec.max_episode_steps) or round(_LONGEST_SECONDS * settings.rate)
        self.task = str(getattr(self._env.unwrapped, "task_description", ""))
        self.seed, self.tells_success = 0, False
        self._commanded = [part.source for part in robot.action_parts]
        if (shape := self._env.action_space.shape) != (robot.spec.action_dim,):
            raise InputError(f"{name} takes actions of shape {shape}, but the checkpoint gives {robot.spec.action_dim}")
        if (fps := self._env.metadata.get("render_fps", settings.rate)) != settings.rate:
            logger.warning(
                "%s says %g steps a second, but is played at the config's rate, %g", name, fps, settings.rate
            )

    def reset(self, seed: int) -> None:
        self.seed, self.steps, self.best_reward, self.success, self.is_over = seed, 0, -np.inf, False, False
        self.reading = self._read(self._env.reset(seed=seed)[0])

    def step(self, commands: Mapping[str, float]) -> None:
        positions = np.array([commands[joint] for joint in self._commanded])
        action = self._robot.units(self._commanded).to_checkpoint(positions).astype(np.float32)
        observation, reward, terminated, truncated, info = self._env.step(action)
        self.steps += 1
        self.best_reward, self.success = max(self.best_reward, float(reward)), bool(info.get("is_success"))
        self.tells_success |= "is_success" in info
        self.is_over = bool(self.success or terminated or truncated or self.steps >= self.max_steps)
        self.reading = self._read(observation)

    def picture(self) -> np.ndarray:
        """For a video: what it renders, or else its cameras side by side."""
        if self._env.render_mode == "rgb_array":
            return np.ascontiguousarray(self._env.render())
        if not (pictures := self.reading.pictures):
            raise InputError("there is nothing to film; give the environment the render_mode `rgb_array`")
        height = max(map(len, pictures))
        return np.hstack([np.pad(picture, ((0, height - len(picture)), (0, 0), (0, 0))) for picture in pictures])

    def close(self) -> None:
        self._env.close()

    def _read(self, observation: Any) -> Reading:
        robot, offered = self._robot, _by_input_name(observation)
        reading = Reading([_find(item, offered, robot) for item in robot.spec.cameras], {}, {})

        def add_joint(joint: str, value: np.ndarray) -> None:
            reading.joints[joint] = float(Units(*np.array(robot.input_units(joint))).to_joints(value))

        # The controllers need the joints even where the policy does not.
        if np.shape(offered.get(_STATE, ())) == (len(self._commanded),):
            for joint, value in zip(self._commanded, offered[_STATE], strict=True):
                add_joint(joint, value)
        for item in robot.spec.vectors:
            values = _find(item, offered, robot).astype(np.float64)
            if topic := robot.inputs[item.name].topic:
                reading.arrays[topic] = values
            for part in robot.input_parts[item.name]:
                if part.kind is Kind.ARRAY:
                    reading.arrays[robot.settings.arrays[part.source].topic] = values[part.columns]
                else:
                    add_joint(part.source, values[part.columns.start])
        if unread := [joint for joint in self._commanded if joint not in reading.joints]:
            raise InputError(f"the environment does not say where {', '.join(unread)} are; give it an `agent_pos`")
        return reading


def _check_playable(robot: RobotConfig) -> None:
    inputs = [part for parts in robot.input_parts.values() for part in parts if part.kind is not Kind.ARRAY]
    others = [part for part in (*robot.action_parts, *inputs) if (part.kind, part.quantity) != (Kind.JOINT, POSITION)]
    if others or robot.settings.action_space != JOINT_POSITION:
        found = others[0] if others else f"action_space: {robot.settings.action_space}"
        raise InputError(f"an environment is played by its joints' positions alone, and the config has {found}")


def _make(name: str, robot: RobotConfig, max_steps: int | None, renders: bool) -> Any:
    try:
        import gymnasium
    except ImportError:
        raise InputError("--env needs Gymnasium; pip install gymnasium, or this package's `gym` extra") from None
    module, _, rest = name.rpartition(":")
    try:
        if module and rest.isidentifier():
            if not callable(make := getattr(_import(module), rest, None)):
                raise InputError(f"{module} has no function or class {rest}")
            if not isinstance(env := make(), gymnasium.Env):
                raise InputError(f"{name} must return one gymnasium.Env, not a {type(env).__name__}")
            return env
        if module or (rest not in gymnasium.registry and "/" in rest):  # LeRobot's ids begin with their package
            _import(module or rest.partition("/")[0])
        options: dict[str, Any] = {"render_mode": "rgb_array"} if renders else {}
        if "obs_type" in gymnasium.spec(rest).kwargs:
            has_state = not robot.spec.cameras and len(robot.spec.vectors) > 1
            options["obs_type"] = "environment_state_agent_pos" if has_state else "pixels_agent_pos"
        return gymnasium.make(rest, max_episode_steps=max_steps, disable_env_checker=True, **options)
    except ImportError as error:
        raise InputError(f"cannot make {name}: {one_line(error)}; install it, or mend the name") from None
    except gymnasium.error.Error as error:
        raise InputError(f"cannot make {name}: {one_line(error)} Give an id, or MODULE:CALLABLE") from None


def _import(module: str) -> Any:
    """By its name, from here too, or by its file."""
    is_file = module.endswith(".py")
    sys.path.insert(0, str(user_path(module).parent.absolute() if is_file else Path.cwd()))
    return importlib.import_module(Path(module).stem if is_file else module)


def _by_input_name(observation: Any) -> dict[str, np.ndarray]:
    """Under the names that LeRobot gives them."""
    if not isinstance(observation, Mapping):
        return {_STATE: np.array(observation)}
    names = {"agent_pos": _STATE, "pixels": "observation.image"}
    offered = {}
    for key, value in observation.items():
        if not isinstance(value, Mapping):
            offered[names.get(key, f"observation.{key}")] = np.array(value)
        elif key == "pixels":
            offered |= {f"observation.images.{camera}": np.array(picture) for camera, picture in value.items()}
    return offered


def _find(item: ImageInput | VectorInput, offered: Mapping[str, np.ndarray], robot: RobotConfig) -> np.ndarray:
    """By LeRobot's name, or by its last word, as other trainers name inputs. A lone camera takes a lone picture."""
    is_camera = isinstance(item, ImageInput)
    names = [_STATE if item.name == "agent_pos" else item.name]
    names += [f"observation.{item.name}", f"observation.images.{item.name}"]
    pictures = [name for name, value in offered.items() if value.ndim == 3]
    names += pictures if is_camera and len(pictures) == len(robot.spec.cameras) == 1 else []
    if (value := next((offered[name] for name in names if name in offered), None)) is None:
        raise InputError(f"the checkpoint takes {item.name}, but the environment gives {', '.join(offered) or 'none'}")
    fits = value.dtype == np.uint8 and value.shape[2:] == (3,) if is_camera else value.shape == item.shape
    if not fits:
        wanted = "uint8 of shape (height, width, 3)" if is_camera else f"of shape {item.shape}"
        raise InputError(f"{item.name} must be {wanted}, but the environment's is {value.dtype} of shape {value.shape}")
    return value
