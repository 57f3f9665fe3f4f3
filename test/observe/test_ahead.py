"""Frames are decoded ahead of their chunk, which sees what it would have seen anyway."""

import numpy as np
import pytest
from robots import START, Bench, Scripted, arm_spec

from dpa_ros.control.status import State
from dpa_ros.observe.images import MalformedError
from dpa_ros.spec import ImageInput
from dpa_ros.util.clock import MILLISECOND, SECOND

CAMERAS = ("camera", "wrist")


class Counted:
    size = (32, 32)

    def __init__(self, grey, decoded, is_damaged):
        self._grey, self._decoded, self._is_damaged = grey, decoded, is_damaged

    def rgb(self):
        self._decoded.append(self)
        if self._is_damaged:
            raise MalformedError("damaged")
        return np.full((*self.size, 3), self._grey, np.uint8)


def play(steps, *, prepares=True, seed=0, jitter=0, trouble=0.0, **changes):
    """Returns for each chunk its frames, those that were decoded while it was waited for, and its pictures' greys."""
    inputs = (*(ImageInput(name, Counted.size) for name in CAMERAS), arm_spec().inputs[1])
    topics = {f"inputs.{name}.topic": name for name in CAMERAS}
    bench = Bench(Scripted(arm_spec(inputs=inputs, obs_steps=steps), speed=0), **topics, **changes)
    random, supervisor, decoded, chunks = np.random.default_rng(seed), bench.supervisor, [], []
    for index in range(120):
        bench.now = START + index * SECOND // 30
        bench.joints()
        supervisor.update()
        for name in CAMERAS:
            is_lost, is_damaged = random.random(2) < trouble
            frame, stamp = Counted(index, decoded, is_damaged), bench.now - round(random.random() * jitter)
            if not is_lost:
                bench.buffer.add_frame(name, stamp, lambda frame=frame: frame, bench.now)
            before = len(decoded)
            if request := supervisor.next_request():
                result = request.run(bench.policy)
                greys = [result.observation[name][:, 0, 0, 0].tolist() for name in CAMERAS if result.observation]
                chunks.append((request.snapshot.frames, decoded[before:], greys))
                supervisor.finish(result)
            if prepares and (preparation := supervisor.next_preparation()):
                preparation.run(bench.policy, lambda: False)
    assert supervisor.state is State.RUNNING and len(chunks) > 4
    return chunks, decoded


@pytest.mark.parametrize(("steps", "rate", "replan_steps"), [(2, 30, 4), (2, 10, 1), (2, 10, 3), (3, 10, 4)])
def test_only_the_newest_frames_are_left_to_decode_and_none_is_decoded_in_vain(steps, rate, replan_steps):
    chunks, decoded = play(steps, rate=rate, replan_steps=replan_steps)
    for frames, waited_for, _ in chunks:
        assert set(waited_for) == {own[-1] for own in frames.values()}
    used = {frame for frames, *_ in chunks for own in frames.values() for frame in own}
    last_needed = max(map(decoded.index, used))
    assert len(used) == last_needed + 1


@pytest.mark.parametrize("seed", range(4))
def test_late_lost_and_damaged_frames_give_the_same_observations_as_with_no_work_ahead(seed):
    options = {"seed": seed, "jitter": 25 * MILLISECOND, "trouble": 0.05, "replan_steps": 1 + seed}
    ahead, plain = (play(2 + seed % 2, prepares=prepares, **options)[0] for prepares in (True, False))
    assert [greys for *_, greys in ahead] == [greys for *_, greys in plain]
    for frames, _, greys in ahead:
        assert not greys or greys == [[frame._grey for frame in own] for own in frames.values()]
