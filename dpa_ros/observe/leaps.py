"""Joint readings that no arm could have given."""

from __future__ import annotations

import math

from dpa_ros.config.limits import Limits
from dpa_ros.observe.series import StampRules
from dpa_ros.util.clock import MILLISECOND, SECOND

DISTRUST = SECOND  # outlasts the gaps between a second publisher's messages
_DOUBT = 200 * MILLISECOND  # for later readings to bear one out
STAMP_JITTER = 50 * MILLISECOND


class Leaps:
    """Between readings, a joint may move at twice its speed limit, and by its tighter distance limit besides."""

    def __init__(self, limits: Limits | None, rules: StampRules) -> None:
        self._rules = rules
        self.set_limits(limits)
        self.clear()

    def set_limits(self, limits: Limits | None) -> None:
        self._allowed: dict[str, tuple[float, float, bool]] = {}
        if limits is not None:
            for index, name in enumerate(limits.joints):
                distance = float(min(limits.first_move[index], limits.tracking_error[index]))
                self._allowed[name] = distance, 2 * float(limits.speed[index]) / SECOND, bool(limits.continuous[index])

    def clear(self) -> None:
        # Kept apart from a joint's series, which forgets its readings at a NaN or an outage.
        self._last: dict[str, tuple[int, float]] = {}
        self._trouble, self._until = "", 0

    def watches(self, name: str) -> bool:
        return name in self._allowed and math.isfinite(self._allowed[name][0])

    def check(self, name: str, topic: str, stamp: int, after: float, now: int) -> None:
        """Call it with each reading that the joint's series took."""
        if name not in self._allowed:
            return
        last_stamp, before = self._last.get(name, (stamp, after))
        self._last[name] = stamp, after
        distance, speed, continuous = self._allowed[name]
        step, gap = abs(math.remainder(after - before, math.tau) if continuous else after - before), stamp - last_stamp
        if step <= distance + speed * STAMP_JITTER or (gap < 0 and self._rules.simulated):
            return  # a rewound simulator puts the arm back too
        moved = f"{topic} (joint {name}) leapt from {before:.3g} to {after:.3g} in {max(gap, 0) / MILLISECOND:.0f} ms"
        if step > distance + speed * gap:
            self._until = now + DISTRUST
            self._trouble = (
                f"{moved}; look for a second publisher, such as joint_state_publisher, "
                f"or for an angle that wraps set per_joint.{name}.continuous"
            )
        elif gap > self._rules.timeout and now + _DOUBT > self._until:
            self._until, self._trouble = now + _DOUBT, f"{moved} of silence; the next readings must bear that out"

    def problem(self, now: int) -> str:
        """Why the joint state cannot be believed for now, or nothing."""
        return self._trouble if now < self._until else ""
