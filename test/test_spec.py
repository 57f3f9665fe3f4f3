import numpy as np
import pytest
from factories import small_pusht_spec, small_spec, vector

from dpa_ros.errors import InputError
from dpa_ros.spec import ActionSpec, EncoderSpec, ImageInput, SamplerSpec, UnetSpec, VectorInput

THREE_LEVELS = UnetSpec((16, 32, 64))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small_spec(unet=THREE_LEVELS, horizon=18), "use a multiple of 4"),
        (lambda: small_spec(horizon=16.0), "whole number"),
        (lambda: small_spec(obs_steps=True), "whole number"),
        (lambda: small_spec(action_steps=16), "do not fit a horizon of 16"),
        (lambda: small_spec(obs_steps=20, inpaint=True), "inpainted observations"),
        (lambda: small_spec(inputs=()), "number of inputs"),
        (lambda: small_spec(inputs=(vector("a", 1), vector("a", 2))), "name of its own"),
        (lambda: small_spec(encoders=(EncoderSpec(),)), "every encoder a camera"),
        (lambda: small_pusht_spec(encoders=()), "every camera needs an encoder"),
        (lambda: small_pusht_spec(inputs=(ImageInput("a", (4096, 4096)),), obs_steps=8), "frames would hold"),
        (
            lambda: small_spec(inputs=(vector("a", 8000),), inpaint=True, horizon=1024, sampler=SamplerSpec()),
            "noise would hold",
        ),
        (lambda: ImageInput("a", (96, 96), crop=(84, 97)), "larger than its image"),
        (lambda: ImageInput("a", (96, 96), resize=(64, 64), crop=(84, 84)), "larger than its image"),
        (lambda: ImageInput("a", (96, 10**6)), "from 1 to 4096"),
        (lambda: VectorInput("a", (1.0,), (0.0, 0.0)), "2 values but needs 1"),
        (lambda: VectorInput("a", (np.nan,), (0.0,)), "finite"),
        (lambda: ActionSpec((1.0,), (0.0,), low=(0.0,)), "both low and high"),
        (lambda: EncoderSpec(depth=26), "26 is not supported"),
        (lambda: UnetSpec(kernel_size=4), "must be odd"),
        (lambda: UnetSpec(time_size=15), "must be even"),
        (lambda: UnetSpec(groups=7), "7 groups"),
        (lambda: UnetSpec((12, 24), groups=4), "multiple of 8"),
        (lambda: SamplerSpec(steps=101), "more than the 100 training steps"),
        (lambda: SamplerSpec(kind="euler"), "'euler' is not supported"),
        (lambda: SamplerSpec(beta_end=1.0), "between 0 and 1"),
        (lambda: SamplerSpec(clip=0), "positive"),
    ],
)
def test_an_impossible_spec_says_why(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_horizon_need_only_halve_between_levels():
    assert small_spec(unet=THREE_LEVELS, horizon=12).future_steps == 11


def test_sizes_follow_from_the_inputs():
    conditioned, inpainted = (small_pusht_spec(inpaint=flag, sampler=SamplerSpec(steps=10)) for flag in (False, True))
    assert (conditioned.conditioning_size, conditioned.noise_shape) == (36, (10, 16, 2))
    assert (inpainted.conditioning_size, inpainted.noise_shape) == (0, (10, 16, 20))
    assert [EncoderSpec(depth).features for depth in (18, 34, 50)] == [512, 512, 2048]


def test_the_crop_rounds_halves_to_even():
    assert ImageInput("a", (120, 160), resize=(90, 120), crop=(81, 109)).crop_origin == (4, 6)


def test_normalising_an_action_survives_joints_that_never_moved():
    action = ActionSpec((2.0, 0.0, 5e-9), (1.0, 3.0, 4.0), low=(-1.0, 3.0, 4.0), high=(3.0, 3.0, 4.0))
    np.testing.assert_array_equal(action.normalise([[3.0, 3.001, 4.001]]), [[1, 0, 0]])
