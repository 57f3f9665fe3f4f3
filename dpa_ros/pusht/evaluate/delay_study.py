"""Real-time PushT with slow inference, through the policy node's own control loop.

The clock is simulated, so the world keeps moving during inference and a score does not depend on the machine.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from dpa_ros.config.pusht import BLOCK_JOINTS, PUSHER_JOINTS
from dpa_ros.config.robot import make_robot_config
from dpa_ros.control.inference import ChunkRequest
from dpa_ros.control.outputs.publisher import ControllerInfo, Trajectory
from dpa_ros.control.supervisor import Supervisor
from dpa_ros.errors import DpaError
from dpa_ros.policy import Policy
from dpa_ros.pusht.sim.drawing import draw_image
from dpa_ros.pusht.sim.geometry import block_positions
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.sim.score import MAX_STEPS, EpisodeResult
from dpa_ros.util.clock import MILLISECOND, SECOND, nanoseconds

# With no added delay, a chunk still just misses the step that its observation began.
_OWN_LATENCY = MILLISECOND


@dataclass(frozen=True)
class DelayedEpisode:
    result: EpisodeResult
    seam_jumps: tuple[float, ...]  # how far the target moved, in pixels, on the first step of each new chunk
    other_jumps: tuple[float, ...]  # the same on every other step


def play_delayed(
    policy: Policy, seed: int, delay: float, *, max_steps: int = MAX_STEPS, **settings: object
) -> DelayedEpisode:
    """One episode in which each chunk takes `delay` seconds. `settings` are the node's parameters, such as `seam`."""
    now = SECOND
    robot = make_robot_config(settings, policy.spec)
    supervisor = Supervisor(robot, lambda: now, [_Unsent()])
    supervisor.activate()
    world = PushT(seed, max_steps)
    latency = nanoseconds(delay) + _OWN_LATENCY
    request: ChunkRequest | None = None
    ready = 0
    chunk = last_chunk = last_target = None
    jumps: dict[bool, list[float]] = {True: [], False: []}
    while not world.done:
        state, next_step = world.state, now + robot.period
        supervisor.buffer.add_joints("", now, PUSHER_JOINTS + BLOCK_JOINTS, [*state[:2], *block_positions(state)], now)
        for camera in policy.spec.cameras:
            supervisor.buffer.add_frame(camera.name, now, partial(_Drawing, state, camera.size), now)
        supervisor.update()
        if stop := supervisor.status.stop:
            raise DpaError(f"the control loop stopped: {stop}")
        if chunk is not None:
            target = chunk.rows.approached(now)
            if last_target is not None:
                jumps[chunk is not last_chunk].append(float(np.linalg.norm(target - last_target)))
            last_chunk, last_target = chunk, target
            world.step(target)
        while True:
            if request is None and (request := supervisor.next_request()) is not None:
                ready = now + latency
            if request is None or ready >= next_step:
                break
            now = ready
            chunk = supervisor.finish(request.run(policy)).plan
            request = None
        now = next_step
    return DelayedEpisode(world.result, tuple(jumps[True]), tuple(jumps[False]))


class _Drawing:
    """A frame that is drawn only if a chunk uses it."""

    def __init__(self, state: np.ndarray, size: tuple[int, int]) -> None:
        self._state, self.size = state, size

    def rgb(self) -> np.ndarray:
        return draw_image(self._state, self.size[0])


class _Unsent:
    """The episode reads each chunk's plan."""

    info = ControllerInfo()

    def take_state(self) -> None: ...

    def send(self, trajectory: Trajectory) -> None: ...

    def send_point(self, position: np.ndarray) -> None: ...
