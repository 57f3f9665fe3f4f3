"""Settings that are legal, and that we run as the original does, but that cripple a policy."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from dpa_ros.checkpoint.importers.keypoints import RESNET_STRIDE
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import make_schedule
from dpa_ros.spec import EncoderSpec, ImageInput, PolicySpec, SamplerSpec
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

LEAST_CROP_SHARE = 1 / 3  # of a picture's area; the published configs keep 0.77 or more
LEAST_REACH = 0.75  # the share of an action's training range that lies within the sampler's clip
LEAST_ACTION_SPAN = 0.1  # normalised, where the noise has a deviation of 1
LARGEST_INPUT = 50.0  # for an input that is not normalised
PIXEL_SCALES = (0.05, 100.0)  # ImageNet's statistics give about 4.4, and the same in units of 255 give 0.017
LARGEST_FIRST_SIGNAL = 0.5  # its amplitude; the cosine schedule has 0.15 at the first of 10 steps
_JUDGED_SAMPLERS: WeakKeyDictionary[DiffusionPolicy, set[SamplerSpec]] = WeakKeyDictionary()


def find_pitfalls(model: DiffusionPolicy) -> list[str]:
    """Those of the training. The sampler can be chosen afterwards, so it is judged apart."""
    spec = model.spec
    found = [text for camera in spec.cameras for text in _of_camera(model, camera)]
    if spec.text and spec.text.pads_left:
        found.append(
            "Tasks are padded on the left, so CLIP reads a padding token and the policy ignores its task; "
            "train again with tokenizer_padding_side right"
        )
    return [printable(text) for text in (*found, *_of_vectors(spec), *_of_actions(spec))]


def warn_of_sampler(model: DiffusionPolicy, sampler: SamplerSpec) -> None:
    """Once, however many engines a command readies for the model."""
    if sampler not in (judged := _JUDGED_SAMPLERS.setdefault(model, set())):
        judged.add(sampler)
        for pitfall in find_sampler_pitfalls(sampler):
            logger.warning("%s", pitfall)


def warn_of_standardised_actions(spec: PolicySpec) -> None:
    """For an importer that knows that the actions were divided by their deviation, if their range does not show it."""
    if (clip := spec.sampler.clip) and clip < 2 and not _clipped_columns(spec):
        logger.warning(
            "The actions are normalised by mean and standard deviation, and the sampler clips at %g, so the policy can "
            "never go further from the mean than that many deviations; train with min-max actions, or turn clip_sample "
            "off",
            clip,
        )


def _of_camera(model: DiffusionPolicy, camera: ImageInput) -> Iterator[str]:
    (height, width), (rows, columns) = camera.resized_size, camera.cropped_size
    if (share := rows * columns / (height * width)) < LEAST_CROP_SHARE:
        yield (
            f"The {rows} x {columns} crop of camera {camera.name!r} keeps only {share:.1%} of its {height} x {width} "
            "picture, so the policy sees nothing but the centre; train again with a resize, or a larger crop"
        )
    encoder = model.spec.encoders[camera.encoder]
    if isinstance(encoder, EncoderSpec) and encoder.keypoints and min(rows, columns) <= RESNET_STRIDE:
        yield (
            f"Camera {camera.name!r} reaches its encoder at {rows} x {columns}, and along a side of {RESNET_STRIDE} "
            "pixels or less its keypoints cannot move; train again with larger pictures"
        )
    if isinstance(encoder, EncoderSpec) and encoder.pooling == "constant":
        yield (
            f"The features of camera {camera.name!r} do not depend on its picture, as with UMI's feature_aggregation "
            "transformer, so the policy is blind; train again with attention_pool_2d"
        )
    if not all(PIXEL_SCALES[0] <= abs(scale) <= PIXEL_SCALES[1] for scale in camera.scale):
        yield (
            f"The statistics of camera {camera.name!r} scale pixels from 0 to 1 by "
            f"{', '.join(f'{scale:.3g}' for scale in camera.scale)}, which blanks or swamps the picture; "
            "mend the data set's image statistics, and train again"
        )
    norms = [part for part in model.encoders[camera.encoder].modules() if isinstance(part, nn.BatchNorm2d)]
    if norms and all(norm.running_var is not None and (norm.running_var == 1).all() for norm in norms):
        yield (
            f"The BatchNorm statistics of camera {camera.name!r} were never updated, as happens in averaged (EMA) "
            "weights; use the plain weights, or train again with GroupNorm"
        )


def _of_vectors(spec: PolicySpec) -> Iterator[str]:
    for item in spec.vectors:
        if item.low is not None and item.high is not None:
            largest = np.abs([item.low, item.high]).max(axis=0) * np.equal(item.scale, 1) * np.equal(item.offset, 0)
            if largest.max() > LARGEST_INPUT:
                yield (
                    f"Input {item.name!r} is not normalised and reaches {largest.max():.3g}, which drowns the other "
                    "inputs and the timestep; train again with it normalised"
                )


def _clipped_columns(spec: PolicySpec) -> list[int]:
    action, clip = spec.action, spec.sampler.clip
    if clip is None or action.low is None or action.high is None:
        return []
    ends = action.normalise(np.array([action.low, action.high]))
    lost = np.ptp(ends.clip(-clip, clip), axis=0) < LEAST_REACH * np.ptp(ends, axis=0)
    return [column for column in np.flatnonzero(lost).tolist() if column not in action.anchored]


def _of_actions(spec: PolicySpec) -> Iterator[str]:
    action, clip = spec.action, spec.sampler.clip or math.inf
    if action.low is None or action.high is None:
        return
    if columns := _clipped_columns(spec):
        first = columns[0]
        centre, reach = action.offset[first], clip * abs(action.scale[first])
        yield (
            f"The sampler clips at {clip:g}, which puts much of the training range of action values {columns} out of "
            f"reach: [{first}] ran from {action.low[first]:.4g} to {action.high[first]:.4g}, and is held within "
            f"{centre - reach:.4g} to {centre + reach:.4g}. Mean and standard deviation (MEAN_STD), quantiles or no "
            "normalisation do this; train with min-max actions, or turn clip_sample off"
        )
    spans = np.ptp(action.normalise(np.array([action.low, action.high])), axis=0)
    # Stanford and UMI leave only rotations as they are, on purpose, and a matrix's diagonal hardly moves.
    is_raw = set(action.scale) == {1} and set(action.offset) == {0}
    if columns := np.flatnonzero(is_raw & (spans > 0) & (spans < LEAST_ACTION_SPAN)).tolist():
        yield (
            f"Action values {columns} are not normalised and span less than {LEAST_ACTION_SPAN}, so the sampler's "
            "noise is as large as their motion; train again with min-max actions"
        )


def find_sampler_pitfalls(sampler: SamplerSpec) -> Iterator[str]:
    schedule = make_schedule(sampler)
    if (signal := schedule.steps[0].known_signal) > LARGEST_FIRST_SIGNAL:
        yield (
            f"Sampling starts from pure noise at timestep {schedule.timesteps[0]} of {sampler.train_steps}, where "
            f"training still left {signal:.0%} of the signal, so actions are drawn towards the middle of their range; "
            "use the squaredcos_cap_v2 schedule, with 4 or more steps that divide the training steps"
        )
