"""Episodes as a policy sees them, each in a numbered slot of a worker process. No torch, so workers start quickly."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dpa_ros.config.pusht import match_inputs
from dpa_ros.observe.windows import observation_window
from dpa_ros.pusht.pool import Pool
from dpa_ros.pusht.sim.drawing import draw_image
from dpa_ros.pusht.sim.geometry import measure
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.sim.score import EpisodeResult
from dpa_ros.spec import PolicySpec

Observation = dict[str, np.ndarray]
Orders = Mapping[int, int | np.ndarray]  # by slot: a seed to start from, or a chunk to execute
Replies = dict[int, Observation | EpisodeResult]  # by slot: the next observation, or how the episode ended


def observe(spec: PolicySpec, state: np.ndarray) -> dict[str, np.ndarray]:
    """One step of a PushT policy's observation, under its own input names and at its own image size."""
    sides = {camera.name: camera.size[0] for camera in spec.cameras}
    return {
        name: draw_image(state, sides[name]) if name in sides else measure(quantity, state)
        for name, quantity in match_inputs(spec).items()
    }


class Rollout:
    def __init__(self, spec: PolicySpec, seed: int, max_steps: int) -> None:
        self._spec = spec
        self.world = PushT(seed, max_steps)
        self.states = [self.world.state]

    def observation(self) -> Observation:
        """Only the steps in the window are drawn."""
        window = observation_window(self.world.steps, self._spec.obs_steps)
        steps = [observe(self._spec, self.states[index]) for index in window]
        return {name: np.stack([step[name] for step in steps]) for name in steps[0]}

    def execute(self, chunk: np.ndarray) -> None:
        """Steps through the targets (n, 2), or through as many as the episode lasts."""
        for target in chunk.tolist():
            if self.world.done:
                break
            self.world.step(target)
            self.states.append(self.world.state)


class _Slots:
    def __init__(self, spec: PolicySpec, max_steps: int) -> None:
        self._spec, self._max_steps = spec, max_steps
        self._rollouts: dict[int, Rollout] = {}

    def advance(self, orders: Orders) -> Replies:
        replies: Replies = {}
        for slot, order in orders.items():
            if isinstance(order, int):
                self._rollouts[slot] = Rollout(self._spec, order, self._max_steps)
            else:
                self._rollouts[slot].execute(order)
            rollout = self._rollouts[slot]
            replies[slot] = rollout.world.result if rollout.world.done else rollout.observation()
        return replies


class Workers(Pool[Orders, Replies]):
    def __init__(self, spec: PolicySpec, max_steps: int, count: int) -> None:
        super().__init__(_Slots(spec, max_steps).advance, count)
        self._shares = max(count, 1)

    def advance(self, orders: Orders) -> Replies:
        shares = [
            {slot: order for slot, order in orders.items() if slot % self._shares == share}
            for share in range(self._shares)
        ]
        return {slot: reply for replies in self.map(shares) for slot, reply in replies.items()}
