"""Whether an arm follows its commands, by its readings alone.

The readings are fitted to the curve that was sent, and to what a stalled controller, a slowed one and a lost message
would have given. The curve is believed unless one of those fits clearly better, so a worn arm is not stopped.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from dpa_ros.config.limits import Limits
from dpa_ros.control.curve import Curve
from dpa_ros.control.readings import WINDOW, Readings
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.util.clock import MILLISECOND, SECOND

_JUDGING_PERIOD = 40 * MILLISECOND
_SLOWEST_RESPONSE = 400 * MILLISECOND  # of an arm that sets out from rest
_MOST_READINGS = 20

# An arm is taken to follow its command with some delay and some first-order lag, at an offset such as gravity gives.
_STEP = 10 * MILLISECOND
_TIMES = _STEP * np.arange(-170, 3)  # from the newest reading
_DELAYS = _STEP * np.arange(-1, 20, 4)
_LAGS = (0.0, 0.03, 0.06, 0.1, 0.17)
_RATES = (0.25, 0.5, 0.65, 0.8, 0.85, 0.9, 0.95)  # of a slowed controller
_LAG_STEPS = 40
# Of a fit's error, in noticeable distances.
_EXPLAINED, _BEYOND_FRICTION = 0.04, 0.3
_RULED_OUT = 1.2  # times larger, for a slowed controller's error
_HARMLESS = 0.04  # of a noticeable distance, for a step
_SETTING_OUT, _LONG_DOUBT = 1200 * MILLISECOND, 800 * MILLISECOND
_CLEARLY_BETTER = 3  # times smaller, for another explanation's error


def _lag_filter(seconds: float) -> np.ndarray:
    kept = np.exp(-_STEP / SECOND / seconds) if seconds else 0.0
    age = np.subtract.outer(np.arange(len(_TIMES)), np.arange(len(_TIMES)))
    weights = np.where(age >= 0, (1 - kept) * kept ** np.abs(age), 0)
    weights[:, 0] += 1 - weights.sum(axis=1)
    return weights


_FILTERS = np.array([_lag_filter(seconds) for seconds in _LAGS], np.float32)
_FILTER_STEPS = np.diff(_FILTERS, axis=1)


class Verdict(Enum):
    FOLLOWS = auto()
    DOUBTFUL = auto()  # it seems to fall behind, but by no more than friction explains
    STALLED = auto()
    SLOWED = auto()


class Witness:
    """Of one motion, which sets out from the command `place`."""

    def __init__(
        self,
        limits: Limits,
        readings: Readings,
        place: np.ndarray,
        stamp_lead: int,
        jitter: int = 0,
        *,
        is_gripper: bool = False,
    ) -> None:
        """`stamp_lead` is the readings' clock less the curves'. One message may play `jitter` later than another.

        A gripper stands still on what it holds, so once it has moved, that is no stall.
        """
        self._is_gripper = is_gripper
        self._limits, self._readings, self._jitter = limits, readings, jitter
        self.place, self.stamp_lead = place, stamp_lead
        self._first_pose = readings.pose if readings.is_arriving else place
        self._judged = self._rested_at = 0
        self.verdict = Verdict.FOLLOWS
        # A grip that the last motion left pressing has shown that its controller is active.
        is_pressing = limits.distance(place, self._first_pose) > 1.1 * limits.noticeable
        self.has_moved = bool(limits.grips.all() and is_pressing.any())
        self.should_have_moved = False
        self.sent_times: deque[int] = deque(maxlen=256)  # each message restarts a slowed controller

    def judge(self, curves: Sequence[Curve], now: int, period: int = _JUDGING_PERIOD) -> int:
        """Renews the verdict once a `period`, and returns the index of the curve that the arm follows.

        The last of `curves` is believed, and the others are what a lost message would have left running.
        """
        limits, readings = self._limits, self._readings
        if not readings.is_arriving or 0 <= now - self._judged < period:
            return len(curves) - 1
        self._judged = now
        if self.sent_times and readings.is_still():
            self._rested_at = now
        self.verdict, followed = self._explain(curves, now)
        self.has_moved = self.has_moved or readings.has_left(self._first_pose)
        if not self.has_moved:
            times = np.array([readings.stamp - self.stamp_lead - _SLOWEST_RESPONSE, now])
            counts = ~limits.grips | limits.grips.all()
            asked = limits.distance(curves[-1].position(times), self.place) * counts / limits.noticeable
            self.should_have_moved = bool(asked[0].max() > 0.8)
            if self.should_have_moved and not limits.grips.all():
                self.verdict = Verdict.STALLED
            elif asked[1].max() > 0.02 and self.verdict is not Verdict.STALLED:
                self.verdict = Verdict.DOUBTFUL
        elif self._is_gripper and self.verdict is not Verdict.FOLLOWS:  # it slows as it meets the object, then stands
            self.verdict = Verdict.FOLLOWS if readings.is_still() else Verdict.DOUBTFUL
        return followed

    def check(self, topic: str) -> None:
        if self.verdict is Verdict.STALLED:
            trouble = (
                f"{self._limits.subject} stood still; check that its controller is active and has not "
                "aborted, and that nothing blocks it, or for a gripper set per_joint.<name>.grips"
            )
        elif self.verdict is Verdict.SLOWED:
            trouble = "it is slowed or held back; restore its controller's speed scaling, and lower max_speed instead"
        else:
            return
        raise Stop(Cause.CONTROLLER, f"the arm is not following {topic}: {trouble}")

    def _explain(self, curves: Sequence[Curve], now: int) -> tuple[Verdict, int]:
        believed, limits, readings, sent = curves[-1], self._limits, self._readings, self.sent_times
        recent = readings.thinned(_MOST_READINGS)
        newest, stamps = readings.stamp - self.stamp_lead, np.array([stamp for stamp, _ in recent]) - self.stamp_lead
        poses = limits.nearest_turn(np.array([pose for _, pose in recent]), believed.position(stamps))
        times, weights = newest + _TIMES, ~limits.grips / limits.noticeable

        arms = _arms(stamps - newest)

        def errors(paths: np.ndarray) -> np.ndarray:
            return _errors(arms, (paths - poses[0]) * weights, (poses - poses[0]) * weights)

        path = believed.position(times)
        by_joint = errors(path[:, None])[0]
        error = np.linalg.norm(by_joint)
        restarts = np.array([times[0], *sent])[np.searchsorted(sent, times), None]

        def replay(cursors: np.ndarray) -> np.ndarray:
            return np.stack([np.interp(cursors - newest, _TIMES, joint) for joint in path.T], axis=-1)

        # As the arm sets out, a slowed controller looks like a late arm. It is believed once that fits clearly better.
        if_believed = Verdict.FOLLOWS
        if len(rates := self._harmful_rates(believed, now)):
            slowed = replay(times[:, None] - (1 - rates) * (times[:, None] - restarts))
            least = np.linalg.norm(errors(slowed), axis=1).min()
            if least * _CLEARLY_BETTER < error and newest - max(sent[-1], self._rested_at) > _LONG_DOUBT:
                return Verdict.SLOWED, len(curves) - 1
            if least < _RULED_OUT * error:
                if_believed = Verdict.DOUBTFUL
        # A slow robot is judged more finely for speed, but friction is no smaller on it.
        if error * np.max(limits.noticeable / np.minimum(limits.noticeable, limits.speed / 20)) < _EXPLAINED:
            return if_believed, len(curves) - 1

        onsets = newest - WINDOW * np.array([20, 10, 8, 6, 5, 4, 3, 2, 1]) // 10
        stalled = np.minimum(times[:, None], onsets)
        slips = np.maximum(times[:, None] - np.maximum(restarts, onsets), 0)
        slowed = np.hstack([times[:, None] - (1 - rate) * slips for rate in _RATES])
        cursors = np.hstack([stalled, slowed])
        # The fit forgives an offset, so an older curve counts only if it passes near the arm.
        older = {index: curve.position(times) for index, curve in enumerate(curves[:-1])}
        older = {index: own for index, own in older.items() if _passes(own[-_LAG_STEPS:], poses[0], limits)}
        paths = np.concatenate([replay(cursors), *(own[:, None] for own in older.values())], axis=1)
        splits = [stalled.shape[1], cursors.shape[1]]
        of_stalled, of_slowed, of_older = np.split(np.linalg.norm(errors(paths), axis=1), splits)
        least = min(of_stalled.min(), of_slowed.min())
        if min([least, *of_older]) * _CLEARLY_BETTER > error:
            return if_believed, len(curves) - 1
        # One that has come to rest explains no more than a stall does, which may also be a reading that has frozen.
        if older and of_older.min() <= min(of_stalled.min() / 2 - _EXPLAINED / 10, least + _EXPLAINED / 4):
            return Verdict.FOLLOWS, list(older)[int(np.argmin(of_older))]
        is_stalled = of_stalled.min() <= 1.5 * of_slowed.min() or readings.is_still()
        by_jitter = np.linalg.norm(np.diff(path, axis=0) * weights, axis=1).mean() * self._jitter / _STEP / 4
        if not is_stalled and error <= by_jitter:
            return if_believed, len(curves) - 1
        if by_joint.max() <= _BEYOND_FRICTION:
            return Verdict.DOUBTFUL, len(curves) - 1
        return Verdict.STALLED if is_stalled else Verdict.SLOWED, len(curves) - 1

    def _harmful_rates(self, curve: Curve, now: int) -> np.ndarray:
        """Soon after a rest, or in doubt: the speed scalings under which a message that led in now would be a step."""
        sent, rates = self.sent_times, np.array(_RATES)
        is_due = now - self._rested_at <= _SETTING_OUT or self.verdict is Verdict.DOUBTFUL
        if not sent or not is_due or (self._rested_at == now and now >= curve.end):
            return rates[:0]
        cursors = now - ((1 - rates) * (now - sent[-1])).astype(np.int64)
        steps = self._limits.distance(curve.position(cursors), curve.position(now)) / self._limits.noticeable
        return rates[(steps * ~self._limits.grips).max(axis=1) > _HARMLESS]


def _passes(path: np.ndarray, pose: np.ndarray, limits: Limits) -> bool:
    misses = np.abs(np.clip(pose, path.min(axis=0), path.max(axis=0)) - pose)
    return bool(((misses <= limits.noticeable / 2) | limits.grips).all())


def _arms(times: np.ndarray) -> np.ndarray:
    """What each kind of arm would read, less its mean, as weights of a path: (lags, delays, times, _TIMES)."""
    place = np.clip((times - _DELAYS[:, None] - _TIMES[0]) / _STEP, 0, len(_TIMES) - 1.001)
    left, share = place.astype(int), (place % 1).astype(np.float32)[..., None]
    weights = _FILTERS[:, left] + share * _FILTER_STEPS[:, left]
    return weights - weights.mean(axis=2, keepdims=True)


def _errors(arms: np.ndarray, paths: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """The root mean square distance of `poses` (readings, joints) from each of `paths` (_TIMES, paths, joints).

    It is (paths, joints). Each joint takes the delay, lag and offset that fit it best.
    """
    readings = arms.reshape(-1, len(_TIMES)) @ paths.reshape(len(_TIMES), -1).astype(np.float32)
    misses = readings.reshape(*arms.shape[:3], -1)
    misses -= np.tile(poses - poses.mean(axis=0), paths.shape[1]).astype(np.float32)
    # Between two neighbouring delays the misses change in a straight line, so the best delay needs no search.
    early, change = misses[:, :-1], misses[:, 1:] - misses[:, :-1]
    pairs = ((early, early), (early, change), (change, change))
    constant, linear, square = (np.einsum("ldrp,ldrp->ldp", *pair).astype(np.float64) for pair in pairs)
    best = np.clip(-linear / (square + 1e-12), 0, 1)
    least = (constant + best * (2 * linear + best * square)).min(axis=(0, 1))
    return np.sqrt(np.maximum(least, 0) / len(poses)).reshape(paths.shape[1:])
