"""The quantiser, and asking for a precision."""

import logging

import pytest
import torch

from dpa_ros import load_policy
from dpa_ros.checkpoint import load_model
from dpa_ros.engine import select
from dpa_ros.engine.plan import make_plan
from dpa_ros.engine.quantise import dequantised, int8_layers, quantise
from dpa_ros.errors import EngineUnavailableError, InputError


def test_each_output_channel_has_its_own_scale_and_rounds_to_nearest():
    weight = torch.tensor([[-254.0, 2.9, 3.1], [0.0127, -0.00104, 0.0], [0.0, 0.0, 0.0]])[:, :, None]
    values, scale = quantise(weight)
    assert values[:, :, 0].tolist() == [[-127, 1, 2], [127, -10, 0], [0, 0, 0]]
    assert scale.tolist() == pytest.approx([2, 1e-4, 0])


def test_the_reference_differs_in_the_layers_that_the_plan_marks_and_those_are_most_of_the_bundled_policy():
    model = load_model("pusht")
    plan, reference = make_plan(model, [0], "int8"), make_plan(dequantised(model), [0])
    for stage, rounded in zip(plan.stages, reference.stages, strict=True):
        pairs = [(stage.weight, rounded.weight)]
        if stage.shortcut and stage.shortcut.weight is not None:
            pairs.append((stage.shortcut.weight, rounded.shortcut.weight))
        for weight, expected in pairs:
            values, scale = quantise(weight)
            assert torch.equal(values * scale[:, None, None] if stage.is_int8 else weight, expected)
    assert any(stage.is_int8 and stage.spread == 2 for stage in plan.stages)
    large = sum(stage.weight.numel() for stage in plan.stages if stage.is_int8)
    assert 0.9 < large / sum(stage.weight.numel() for stage in plan.stages) < 1
    assert not int8_layers(model.unet, "fp16")


def test_a_named_engine_that_has_no_int8_raises():
    with pytest.raises(EngineUnavailableError, match="eager has no int8"):
        load_policy(engine="eager", precision="int8")


@pytest.mark.parametrize("accelerated", [True, False])
def test_a_chosen_engine_that_has_no_int8_says_so(accelerated, monkeypatch, caplog):
    monkeypatch.setattr(select, "ENGINES", {"eager": select.ENGINES["eager"]})
    with caplog.at_level(logging.WARNING):
        load_policy(accelerated=accelerated, precision="int8")
    assert "eager has no int8" in caplog.text


def test_an_unknown_precision_is_refused():
    with pytest.raises(InputError, match="'int4' is unknown; use fp16 or int8"):
        load_policy(precision="int4")
