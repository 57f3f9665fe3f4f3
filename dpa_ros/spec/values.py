"""The inputs and the action: their shapes, and how they are normalised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from dpa_ros.errors import InputError
from dpa_ros.spec import base
from dpa_ros.spec.base import MAX_HORIZON, MAX_IMAGE_SIDE, Names, Numbers, SpecPart, added, whole

_Side = Annotated[int, whole(1, MAX_IMAGE_SIDE)]
_Index = Annotated[int, whole(0, base.MAX_VECTOR_SIZE)]
_Sides = Annotated[tuple[_Side, _Side], Meta(description=f"(height, width), each from 1 to {MAX_IMAGE_SIDE}")]
_Region = Annotated[tuple[_Index, _Index, _Side, _Side], Meta(description="(top, left, height, width), in pixels")]
_Steps = Annotated[int, whole(1, base.MAX_OBS_STEPS)]
_Spacing = Annotated[float, Meta(gt=0, le=MAX_HORIZON, description=f"above 0 and at most {MAX_HORIZON}")]


@dataclass(frozen=True)
class VectorInput(SpecPart):
    """A low-dimensional input: normalised = raw * scale + offset.

    A value that never moved in training has a scale of 0, so that sensor noise cannot reach the model.
    `low` and `high` are the raw range seen in training, where the checkpoint tells it.
    `parts`, `reference` and `relative_to` say what the values mean, in a robot config's words, if it tells that.
    """

    _owner = "input {name!r}"
    name: str
    scale: Numbers
    offset: Numbers
    low: Numbers | None = None
    high: Numbers | None = None
    steps: _Steps | None = added(None)  # None takes `PolicySpec.obs_steps`, which is the most
    spacing: _Spacing = added(1.0)  # control periods between its steps
    parts: Names = added(())
    reference: str = added("")
    relative_to: str = added("")

    def _check(self) -> None:
        _check_statistics(f"input {self.name!r}", self)

    @property
    def size(self) -> int:
        return len(self.scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)


@dataclass(frozen=True)
class ImageInput(SpecPart):
    """A camera: normalised = pixel / 255 * scale + offset, then its region, a bilinear resize and a centre crop."""

    _owner = "camera {name!r}"
    name: str
    size: _Sides
    encoder: _Index = 0  # index into PolicySpec.encoders; cameras with one index share weights
    scale: Numbers = (1.0, 1.0, 1.0)
    offset: Numbers = (0.0, 0.0, 0.0)
    resize: _Sides | None = None
    antialias: bool = False
    crop: _Sides | None = None
    region: _Region | None = added(None)
    steps: _Steps | None = added(None)  # this and `spacing` are as for `VectorInput`
    spacing: _Spacing = added(1.0)

    def _check(self) -> None:
        if (np.add(self.region_origin, self.region_size) > self.size).any():
            raise InputError(f"the region {self.region} of camera {self.name!r} does not lie within its {self.size}")
        if len(self.scale) != 3 or len(self.offset) != 3:
            raise InputError(f"the scale and the offset of camera {self.name!r} need 3 values each")
        if any(crop > side for crop, side in zip(self.cropped_size, self.resized_size, strict=True)):
            raise InputError(
                f"the crop {self.crop} of camera {self.name!r} is larger than its image {self.resized_size}; "
                "use a smaller crop, or none"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, 3)

    @property
    def region_origin(self) -> tuple[int, int]:
        return self.region[:2] if self.region else (0, 0)

    @property
    def region_size(self) -> tuple[int, int]:
        return self.region[2:] if self.region else self.size

    @property
    def resized_size(self) -> tuple[int, int]:
        return self.resize or self.region_size

    @property
    def cropped_size(self) -> tuple[int, int]:
        return self.crop or self.resized_size

    @property
    def crop_origin(self) -> tuple[int, int]:
        """Top and left of the centre crop. Halves round to even, as they did in training."""
        (height, width), (crop_height, crop_width) = self.resized_size, self.cropped_size
        return round((height - crop_height) / 2), round((width - crop_width) / 2)


@dataclass(frozen=True)
class ActionSpec(SpecPart):
    """The output: raw = normalised * scale + offset. The other fields are as for `VectorInput`.

    The `anchored` values are offsets, to which `predict` adds the same values of the newest step of the input `anchor`.
    Their `low` and `high` bound that sum.
    """

    _owner = "the action"
    scale: Numbers
    offset: Numbers
    low: Numbers | None = None
    high: Numbers | None = None
    parts: Names = added(())
    reference: str = added("")
    anchor: str = added("")
    anchored: Annotated[tuple[_Index, ...], Meta(description="a list of indices")] = added(())

    def _check(self) -> None:
        _check_statistics("the action", self)
        if max(self.anchored, default=0) >= self.size:
            raise InputError(f"the anchored values {self.anchored} are not all among the action's {self.size}")

    @property
    def size(self) -> int:
        return len(self.scale)

    def origin(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        """What is added to each of the model's actions, (size,)."""
        origin, columns = np.zeros(self.size, np.float32), list(self.anchored)
        if columns:
            origin[columns] = observation[self.anchor][-1][columns]
        return origin

    def normalise(self, actions: np.ndarray) -> np.ndarray:
        """Raw actions (..., size), less their origin, in the model's units, as float64."""
        raw, scale = np.asarray(actions, np.float64), np.array(self.scale)
        if self.low is not None:
            # A joint that never moved has a scale near 0, which would blow up any rounding.
            resting = np.array(self.low)
            for column in self.anchored:
                resting[column] = self.offset[column]
            raw = np.where(np.equal(self.low, np.array(self.high)), resting, raw)
        return np.divide(raw - self.offset, scale, out=np.zeros_like(raw), where=scale != 0)


def _check_statistics(name: str, owner: VectorInput | ActionSpec) -> None:
    base.checked(f"the size of {name}", owner.size, Annotated[int, whole(1, base.MAX_VECTOR_SIZE)])
    if (owner.low is None) != (owner.high is None):
        raise InputError(f"the range of {name} needs both low and high")
    for statistic in ("offset", "low", "high"):
        if (values := getattr(owner, statistic)) is not None and len(values) != owner.size:
            raise InputError(f"the {statistic} of {name} has {len(values)} values but needs {owner.size}")
