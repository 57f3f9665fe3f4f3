"""The whole spec: whether its parts fit each other, and the sizes that follow from them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated

from dpa_ros.errors import InputError
from dpa_ros.spec.base import MAX_HORIZON, MAX_INPUTS, MAX_OBS_STEPS, Positive, SpecPart, added, checked, whole
from dpa_ros.spec.networks import DitSpec, EncoderSpec, TextSpec, TransformerSpec, UnetSpec, VitSpec
from dpa_ros.spec.sampler import SamplerSpec
from dpa_ros.spec.values import ActionSpec, ImageInput, VectorInput

# In one observation's frames, or in one chunk's noise: sizes that are each legal can still multiply to terabytes.
MAX_CHUNK_VALUES = 2**28


@dataclass(frozen=True)
class PolicySpec(SpecPart):
    inputs: tuple[ImageInput | VectorInput, ...]  # in the order in which their features are joined
    action: ActionSpec
    encoders: tuple[EncoderSpec | VitSpec, ...] = ()
    unet: UnetSpec | None = UnetSpec()  # None with a transformer
    sampler: SamplerSpec = SamplerSpec()
    obs_steps: Annotated[int, whole(1, MAX_OBS_STEPS, "the number of observation steps")] = 2
    horizon: Annotated[int, whole(1, MAX_HORIZON, "the horizon")] = 16
    action_steps: Annotated[int, whole(1, MAX_HORIZON, "the number of action steps")] = 8
    first_action: Annotated[int, whole(0, MAX_HORIZON, "the first executed row")] = 1  # of the horizon
    inpaint: bool = False  # features are written into the sample, in place of conditioning
    by_input: bool = added(False)  # features are joined input by input, each with all its steps, not step by step
    usual_rate: Positive | None = added(None)  # in Hz, at which the code that trained it runs it
    transformer: TransformerSpec | DitSpec | None = added(None)
    text: TextSpec | None = added(None)  # if it takes a task, whose features follow the inputs' in each step

    def _check(self) -> None:
        self._check_inputs()
        self._check_chunk()
        self._check_denoiser()
        self._check_size()

    def _check_inputs(self) -> None:
        checked("the number of inputs", len(self.inputs), Annotated[int, whole(1, MAX_INPUTS)])
        names = [item.name for item in self.inputs]
        if not all(names) or len(set(names)) < len(names):
            raise InputError(f"each input needs a name of its own, but they are {names}")
        if {camera.encoder for camera in self.cameras} != set(range(len(self.encoders))):
            raise InputError("every camera needs an encoder, and every encoder a camera")
        steps = set(map(self.steps_of, self.inputs))
        if max(steps) != self.obs_steps or (len(steps) > 1 and not self.by_input) or (self.by_input and self.inpaint):
            raise InputError(
                f"the inputs have {sorted(steps)} observation steps; the most must be obs_steps, {self.obs_steps}, "
                "and fewer need by_input, which rules out inpainting"
            )
        for camera in self.cameras:
            if not self.encoders[camera.encoder].fits(camera.cropped_size):
                raise InputError(
                    f"the encoder of camera {camera.name!r} has weights for another image size than "
                    f"{camera.cropped_size}; check the camera's shape"
                )

    def _check_chunk(self) -> None:
        if self.first_action + self.action_steps > self.horizon:
            raise InputError(
                f"{self.action_steps} action steps from row {self.first_action} do not fit a horizon of {self.horizon}"
            )
        anchor_size = {item.name: item.size for item in self.vectors}.get(self.action.anchor, 0)
        if max(self.action.anchored, default=-1) >= anchor_size:
            raise InputError(
                f"action values up to [{max(self.action.anchored)}] are relative to the input {self.action.anchor!r}, "
                f"which has {anchor_size} values; check the shapes"
            )

    def _check_denoiser(self) -> None:
        if self.inpaint and self.obs_steps > self.horizon:
            raise InputError(f"{self.obs_steps} inpainted observations do not fit a horizon of {self.horizon}")
        if (self.unet is None) == (self.transformer is None):
            raise InputError("a policy needs one denoiser: a UNet or a transformer")
        is_dit = isinstance(self.transformer, DitSpec)
        if (is_dit and self.inpaint) or (not is_dit and (self.text or self.sampler.is_flow)):
            raise InputError("a task and flow matching need a diffusion transformer, which rules out inpainting")
        if isinstance(self.transformer, TransformerSpec) and not self.transformer.has_memory and not self.inpaint:
            raise InputError("a transformer with no memory cannot be conditioned; its observations must be inpainted")
        if self.transformer and self.by_input:
            raise InputError("a transformer takes a token for each observation step, which rules out by_input")
        levels = len(self.unet.widths) if self.unet else 1
        if self.horizon % 2 ** (levels - 1):
            raise InputError(
                f"a UNet of {levels} levels halves the horizon {levels - 1} times, which {self.horizon} does not "
                f"allow; use a multiple of {2 ** (levels - 1)}"
            )

    def _check_size(self) -> None:
        pixels = sum(max(math.prod(camera.size), math.prod(camera.resized_size)) for camera in self.cameras)
        for name, count in (("frames", 3 * self.obs_steps * pixels), ("noise", math.prod(self.noise_shape))):
            if count > MAX_CHUNK_VALUES:
                raise InputError(
                    f"one chunk's {name} would hold {count:,} values, over the limit of {MAX_CHUNK_VALUES:,}; "
                    "check the sizes in the config"
                )

    @property
    def denoiser(self) -> UnetSpec | TransformerSpec | DitSpec:
        denoiser = self.unet or self.transformer
        assert denoiser is not None
        return denoiser

    @property
    def cameras(self) -> tuple[ImageInput, ...]:
        return tuple(item for item in self.inputs if isinstance(item, ImageInput))

    @property
    def vectors(self) -> tuple[VectorInput, ...]:
        return tuple(item for item in self.inputs if isinstance(item, VectorInput))

    @property
    def action_dim(self) -> int:
        return self.action.size

    def steps_of(self, item: ImageInput | VectorInput) -> int:
        return item.steps or self.obs_steps

    def input_shape(self, item: ImageInput | VectorInput) -> tuple[int, ...]:
        """Of its array in an observation."""
        return self.steps_of(item), *item.shape

    def feature_size(self, item: ImageInput | VectorInput) -> int:
        return item.size if isinstance(item, VectorInput) else self.encoders[item.encoder].features

    @property
    def step_features(self) -> int:
        """Length of the feature vector that one observation step yields."""
        return sum(map(self.feature_size, self.inputs)) + (self.text.features if self.text else 0)

    @property
    def feature_shape(self) -> tuple[int, int]:
        """Of an observation's features: a row for each step or, with `by_input`, one row for all."""
        if self.by_input:
            return 1, sum(self.steps_of(item) * self.feature_size(item) for item in self.inputs)
        return self.obs_steps, self.step_features

    @property
    def conditioning_size(self) -> int:
        return 0 if self.inpaint else math.prod(self.feature_shape)

    @property
    def channels(self) -> int:
        """Channels of the sample that is denoised."""
        return self.action_dim + (self.step_features if self.inpaint else 0)

    @property
    def noise_shape(self) -> tuple[int, int, int]:
        return 1 + self.sampler.draws, self.horizon, self.channels

    @property
    def future_steps(self) -> int:
        """Rows from the first executed one to the end of the horizon."""
        return self.horizon - self.first_action


@dataclass(frozen=True)
class Provenance:
    """What decides a policy's actions, beside its inputs: which weights, and how they are run."""

    weights: str  # the file, with links followed. Empty for a model that was made in memory
    fingerprint: str  # the same for one checkpoint in any format and place
    engine: str
    precision: str
    device: str
    threads: int
    sampler: str
    steps: int
