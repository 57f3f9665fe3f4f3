"""Hindsight: an episode that left the block near the goal is moved, whole, so that it leaves it exactly there.

The physics is the same everywhere but at the walls. So a near miss, moved by a few pixels, shows how to finish
from a slightly different start. No torch, since workers call this.
"""

from __future__ import annotations

import math

import numpy as np

from dpa_ros.pusht.evaluate.experiment import Played
from dpa_ros.pusht.sim.geometry import GOAL_POSE, coverage, to_field
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.train.demos import Demos

NEAR_COVERAGE = 0.75  # the published demonstrations end from 0.77 to 0.90


def finished(demos: Demos) -> Demos:
    """Each demonstration that ends near the goal, ending on it."""
    parts = []
    for steps in np.split(np.arange(len(demos.state)), demos.episode_ends[:-1]):
        part, last = Demos(demos.state[steps], demos.action[steps], np.array([len(steps)])), demos.state[steps[-1], 2:]
        parts.append(_moved_to_goal(part, last) if coverage(last) > NEAR_COVERAGE else part)
    return Demos.joined(parts)


def lesson(job: tuple[Played, int]) -> Demos:
    """At most so many steps of a try, up to its best step, and ending on the goal."""
    played, most_steps = job
    world, actions = PushT(played.result.seed), played.chunks.reshape(-1, 2)[: played.result.steps]
    states, coverages = [world.state], []
    for target in actions.tolist():
        world.step(target)
        states.append(world.state)
        coverages.append(world.coverage)
    end = int(np.argmax(coverages)) + 1
    # A sample needs a whole chunk ahead of it, so the last target is held for the rest of one.
    steps = np.minimum(np.arange(max(end - most_steps, 0), end + played.chunks.shape[1] - 1), end - 1)
    return _moved_to_goal(Demos(np.array(states)[steps], actions[steps], np.array([len(steps)])), states[end][2:])


def _moved_to_goal(episode: Demos, pose: np.ndarray) -> Demos:
    """Turned and shifted as a block at `pose` must be, to lie on the goal."""
    turn = GOAL_POSE[2] - float(pose[2])
    pusher, block, action = (
        to_field(points - pose[:2], (*GOAL_POSE[:2], turn))
        for points in (episode.state[:, :2], episode.state[:, 2:4], episode.action)
    )
    state = np.column_stack([pusher, block, (episode.state[:, 4] + turn) % math.tau])
    return Demos(state.astype(np.float32), action.astype(np.float32), episode.episode_ends)
