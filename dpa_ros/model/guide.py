"""How strongly the rest of the old chunk pulls on a new one. The engines only apply this table.

While the sample is mostly noise, the policy is still choosing its way. There the pull is strong and the same on every
row, so that it chooses the old chunk's way. A gentle pull would often lose, and leave a blend of two ways round an
obstacle. As the noise goes, only a cross-fade remains, which smooths what little difference is left.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dpa_ros.model.schedule import Schedule
from dpa_ros.spec import PolicySpec

# With less, the other way sometimes wins in test/model/test_guide.py. More only makes the policy slower to react.
STEERING_GAIN = 6.0
# A guided row hardly answers to the new observation, so a long overlap is guided only at its start.
GUIDED_SHARE_OF_HORIZON = 0.25


class Guide(NamedTuple):
    """Step i adds `weights[i, row] * (actions[row] - clean)` to the next sample. Both are float32."""

    actions: np.ndarray  # (horizon, action_dim), normalised
    weights: np.ndarray  # (steps, horizon), 0 for a row that is left alone


def make_guide(spec: PolicySpec, schedule: Schedule, committed_count: int, rows: np.ndarray) -> Guide:
    """`rows` are the normalised actions that follow the committed ones."""
    count = min(len(rows), math.ceil(GUIDED_SHARE_OF_HORIZON * spec.horizon))
    first = spec.first_action + committed_count
    remaining = np.arange(count, 0, -1) / (count + 1)
    fade = remaining * np.expm1(remaining) / (math.e - 1)
    # The signal's share in each step's result. It also scales down the first estimates, which can be wild.
    signal = np.array([*(step.known_signal for step in schedule.steps[1:]), 1.0])[:, None]
    noise = np.array([*(step.known_noise for step in schedule.steps[1:]), 0.0])[:, None]
    noise_power = 1 - signal**2 / (signal**2 + noise**2)
    signal *= np.array([schedule.ends_step(index) for index in range(len(signal))])[:, None]

    actions = np.zeros((spec.horizon, spec.action_dim), np.float32)
    weights = np.zeros((len(schedule.steps), spec.horizon), np.float32)
    actions[first : first + count] = rows[:count]
    weights[:, first : first + count] = signal * (fade + STEERING_GAIN * noise_power**2)
    return Guide(actions, weights)
