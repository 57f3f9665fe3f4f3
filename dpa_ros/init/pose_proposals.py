"""What `dpa init` proposes for a checkpoint whose actions may be poses. Sizes and ranges suggest, and never prove."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dpa_ros.spec import ActionSpec, VectorInput

# By the values for one arm: the rotation's form, and whether a gripper follows it.
_LAYOUTS = {
    10: ("rotation_6d", True),
    9: ("rotation_6d", False),
    8: ("quaternion_xyzw", True),
    7: ("rotation_vector", True),
}
_SLACK = 1.1


@dataclass(frozen=True)
class Proposal:
    hands: tuple[str, ...]
    fingers: tuple[str, ...]
    parts: tuple[str, ...]
    form: str
    may_be_steps: bool | None  # whether its positions lay on both sides of zero; None if the range is unknown


def propose_poses(vector: ActionSpec | VectorInput) -> Proposal | None:
    arms = 1 if vector.size in _LAYOUTS else 2
    if vector.size % arms or vector.size // arms not in _LAYOUTS:
        return None
    form, has_gripper = _LAYOUTS[vector.size // arms]
    may_be_steps = None
    if vector.low is not None and vector.high is not None:
        low, high = (np.reshape(bound, (arms, -1)) for bound in (vector.low, vector.high))
        largest = np.abs([low, high])[..., 3 : low.shape[1] - has_gripper].max()
        if largest > (2 * np.pi if form == "rotation_vector" else 1) * _SLACK:
            return None
        may_be_steps = bool(((low[:, :3] < 0) & (high[:, :3] > 0)).all())
    sides = ("",) if arms == 1 else ("first_", "second_")
    own = ("hand.position", f"hand.{form}", "finger")[: 2 + has_gripper]
    return Proposal(
        tuple(f"{side}hand" for side in sides),
        tuple(f"{side}finger" for side in sides if has_gripper),
        tuple(side + part for side in sides for part in own),
        form,
        may_be_steps,
    )
