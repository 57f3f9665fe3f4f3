"""The largest step, speed and acceleration that the mock robot reports."""

import numpy as np
from pytest import approx

from dpa_ros.mock.controllers import CYCLE
from dpa_ros.mock.peaks import Peaks


def test_each_joints_peaks_are_found_however_the_commands_are_batched():
    seconds = np.arange(1, 501) * 0.002
    wrapping = (3 + seconds + np.pi) % (2 * np.pi) - np.pi
    commands = np.column_stack([2 * seconds**2, np.where(seconds > 0.5, -0.3, 0), wrapping])
    peaks = Peaks(["speeding", "leaping", "wrapping"], np.array([0, 0, 3]), CYCLE, [False, False, True])
    for batch in np.split(commands, [0, 1, 7, 250]):
        peaks.add(list(batch))
    assert peaks.step == approx([0.007992, 0.3, 0.002])
    assert peaks.speed == approx([3.9, 6, 1]) and peaks.acceleration == approx([4, 120, 20])
    assert str(peaks) == "step 0.3 (leaping), speed 6 (leaping), acceleration 120 (leaping)"
