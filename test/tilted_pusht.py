"""PushT on a tilted, shifted plane, played through the pose stream by a policy of pixels that speaks in poses.

`python test/tilted_pusht.py EPISODES` scores each convention beside the joint version, on the same seeds.
"""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
from pose_robots import (
    NO_FINGER,
    PARTS,
    TOOL,
    TOOL_MATRIX,
    as_matrix,
    as_nine,
    as_pose,
    from_nine,
    make_hand,
    matrix,
    pose_spec,
    step_to,
    stepped,
)
from robots import PERIOD, START, Recorder
from scipy.spatial.transform import Rotation

from dpa_ros import load_policy
from dpa_ros.control.supervisor import Supervisor
from dpa_ros.pusht.evaluate.delay_study import play_delayed
from dpa_ros.pusht.sim.drawing import draw_image
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.sim.score import MAX_STEPS
from dpa_ros.util.clock import MILLISECOND
from dpa_ros.util.intervals import mean_score, score_difference

REFERENCES = ("absolute", "relative", "delta")
DELAY = 200 * MILLISECOND
TICK = 10 * MILLISECOND
SETTING_OUT = 50 * MILLISECOND  # a plan's time stands still until its spline can leave rest
PLANE = matrix([0.3, -0.2, 0.25], Rotation.from_rotvec([0.5, -0.4, 0.9]))
METRES = 1e-3  # a pixel
# PushT's target may leap, as it may in the joint version.
FREE = {"max_speed": 100, "max_angular_speed": 1000, "max_first_move": 1, "max_first_turn": 9}
FREE |= {"max_tracking_error": np.inf, "max_angular_tracking_error": np.inf}


def tool_at(pixel):
    """It points into the plane, and turns as it goes, so that no two chunks have the same axes."""
    turn = Rotation.from_euler("xyz", [np.pi + pixel[1] / 900, 0, pixel[0] / 150])
    return PLANE @ matrix([*(np.asarray(pixel) * METRES), 0], turn)


def pixel_of(tool):
    return (np.linalg.inv(PLANE) @ tool)[:2, 3] / METRES


class InPoses:
    """`pixels` has what the policy asked for at each step, and `step` is the observation's."""

    def __init__(self, policy, reference):
        self._policy, self._reference, self.reset = policy, reference, policy.reset
        poses, (self._state,) = pose_spec(9, state=9), policy.spec.vectors
        self.spec = replace(policy.spec, inputs=(*policy.spec.cameras, *poses.inputs), action=poses.action)
        self.pixels, self.step = {}, 0

    def predict(self, observation, committed, guide, whole_horizon):
        tools = [from_nine(row) for row in observation["state"]]
        is_chained, along_tool = self._reference == "delta", self._reference != "delta"
        origin = np.eye(4) if self._reference == "absolute" else tools[-1]
        origin = tool_at(self.pixels[self.step]) if is_chained and self.pixels else origin
        count, last, bound = 0 if committed is None else len(committed), origin, []
        for row in (row for rows in (committed, guide) if rows is not None for row in rows):
            bound.append(pixel_of(tool := stepped(last, from_nine(row), along_tool)))
            last = tool if is_chained else origin
        seen = observation | {self._state.name: np.array([pixel_of(tool) for tool in tools])}
        pixels = self._policy.predict(seen, committed=bound[:count], guide=bound[count:], whole_horizon=whole_horizon)
        self.pixels |= dict(enumerate(pixels.astype(np.float64), self.step + 1))
        targets = [tool_at(pixel) for pixel in pixels.astype(np.float64)]
        starts = [origin, *targets[:-1]] if is_chained else [origin] * len(targets)
        return np.array([as_nine(step_to(*pair, along_tool)) for pair in zip(starts, targets, strict=True)], np.float32)


def play_tilted(policy, seed, reference, max_steps=MAX_STEPS, **changes):
    """The result, and for each step how far the streamed pose was from the policy's, in any value of their matrices."""
    player, publisher, world, now = InPoses(policy, reference), Recorder(), PushT(seed, max_steps), START
    (camera,) = policy.spec.cameras
    config = NO_FINGER | TOOL | {f"poses.hand.{name}": value for name, value in FREE.items()}
    config |= {
        "action_parts": PARTS[:2],
        "inputs.state.parts": PARTS[:2],
        "action_reference": reference,
        "ramp_time": 0,
    }
    supervisor = Supervisor(make_hand(player.spec, **config | changes), lambda: now, [publisher])
    supervisor.activate()
    step, request, errors = 0, None, []
    while not world.done:
        link = tool_at(world.state[:2]) @ np.linalg.inv(TOOL_MATRIX)
        supervisor.buffer.add_pose("hand", now, "base", as_pose(link) * np.repeat([1, (-1) ** step], [3, 4]), now)
        frame = SimpleNamespace(size=camera.size, rgb=partial(draw_image, world.state, camera.size[0]))
        supervisor.buffer.add_frame(camera.name, now, lambda frame=frame: frame, now)
        for _ in range((PERIOD + SETTING_OUT * (step == 0)) // TICK):
            supervisor.update()
            if request is None and (request := supervisor.next_request()) is not None:
                player.step = step
            # A first chunk that came late would set the plan's time behind the steps that are counted here.
            if request is not None and (not player.pixels or now > request.stamp + DELAY):
                supervisor.finish(request.run(player))
                request = None
            now += TICK
            supervisor.stream()
        assert supervisor.status.stop is None, supervisor.status.stop
        step += 1
        if publisher.points:
            tool = as_matrix(publisher.points[-1]) @ TOOL_MATRIX
            errors.append(np.abs(tool - tool_at(player.pixels[step])).max())
            world.step(pixel_of(tool))
    return world.result, errors


def main(episodes):
    policy = load_policy("pusht", seed=0, threads=1)
    scores = {name: [] for name in ("joints", *REFERENCES)}
    for seed in range(episodes):
        for name, found in scores.items():
            result = play_delayed(policy, seed, 0.2).result if name == "joints" else play_tilted(policy, seed, name)[0]
            found.append(result.score)
    for name, found in scores.items():
        print(name, mean_score(found), "less the joints':", score_difference(found, scores["joints"]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
