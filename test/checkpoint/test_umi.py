"""UMI's checkpoints, against PyTorch's own layers."""

import pytest
import torch
from factories import random_observation
from umi_writer import CLIP, PLAIN, RESNET, Umi

from dpa_ros.checkpoint import load_checkpoint, load_model
from dpa_ros.cli.main import main
from dpa_ros.errors import InputError

AGGREGATIONS = ("avg", "max", "soft_attention", "spatial_embedding", "attention_pool_2d", "transformer")
MIXED_STEPS = {"camera0_rgb": 1, "robot0_eef_pos": 3, "robot0_gripper_width": 5}
VARIANTS = {
    "clip": {},
    "plain": {"model_name": PLAIN},
    "quickgelu": {"model_name": "vit_base_patch32_clip_quickgelu_224.openai"},
    "large": {"model_name": "vit_large_patch14_clip_224.openai", "size": (45, 45), "feature_aggregation": None},
    "oblong": {"size": (48, 71)},
    "no-transforms": {"size": (32, 48), "ratio": None},
    "mixed-steps": {"steps": MIXED_STEPS},
    "ignored": {"ignored": ("camera0_rgb", "robot0_eef_pos"), "steps": {"robot0_eef_pos": 4}},
    "two-arms": {"arms": 2, "steps": {"camera1_rgb": 3}},
    "shared": {"arms": 2, "share_rgb_model": True},
    **{name: {"model_name": RESNET, "feature_aggregation": name} for name in AGGREGATIONS},
    "two-resnets": {"model_name": RESNET, "arms": 2, "norm": "group", "downsample_ratio": 16},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_gives_the_conditioning_and_converts_unchanged(tmp_path, variant):
    umi = Umi(**VARIANTS[variant])
    model, family, path = load_checkpoint(umi.write(tmp_path / "latest.ckpt"))
    spec, observation = model.spec, random_observation(model.spec)
    features = model.features({name: torch.tensor(values)[None] for name, values in observation.items()})
    torch.testing.assert_close(features.flatten(), umi.conditioning(observation), atol=5e-5, rtol=0)
    torch.testing.assert_close(model.unet.state_dict(), umi.unet.state_dict(), atol=0, rtol=0)
    assert (family, spec.first_action, spec.action_steps, spec.sampler.train_steps) == ("UMI", 0, 16, 50)
    assert len(spec.encoders) == (1 if variant == "shared" else len(spec.cameras))

    assert main(["convert", str(path), str(tmp_path / "native")]) == 0
    converted = load_model(tmp_path / "native")
    assert converted.spec == spec
    torch.testing.assert_close(converted.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_inspect_and_verify(tmp_path, capsys):
    umi = Umi(steps=MIXED_STEPS)
    umi.inputs["robot0_eef_pos"]["down_sample_steps"] = 1.5
    path = str(umi.write(tmp_path / "latest.ckpt"))
    assert main(["inspect", path]) == main(["verify", path, "--chunks", "1"]) == 0
    printed = capsys.readouterr().out
    for words in (
        "uint8 (1, 64, 64, 3)",
        "float (5, 1)",
        "cut to 57 x 57",
        "6 heads",
        "0.5 control",
        "reference: start",
    ):
        assert words in printed


@pytest.mark.parametrize(
    ("options", "edit", "warning"),
    [
        ({}, lambda umi: None, "at random even in use; dpa_ros crops the centre and leaves out ColorJitter"),
        ({"model_name": RESNET, "feature_aggregation": "transformer"}, lambda umi: None, "blind"),
        ({}, lambda umi: umi.task["pose_repr"].update(action_pose_repr="rel"), "follows the training"),
        ({}, lambda umi: umi.inputs["robot0_eef_pos"].update(latency_steps=7.5), "robot0_eef_pos was read 7.5"),
    ],
)
def test_it_says_where_it_departs_from_the_original(tmp_path, caplog, options, edit, warning):
    edit(umi := Umi(**options))
    assert load_model(umi.write(tmp_path / "latest.ckpt")).spec.action.reference == "relative"
    assert warning in caplog.text


def test_with_no_transforms_there_is_nothing_to_say(tmp_path, caplog):
    umi = Umi(ratio=None)
    umi.policy["noise_scheduler"]["beta_schedule"], umi.policy["num_inference_steps"] = "squaredcos_cap_v2", 16
    load_model(umi.write(tmp_path / "latest.ckpt"))
    assert not caplog.text


@pytest.mark.parametrize(
    ("model_name", "edit", "message"),
    [
        (CLIP, lambda umi: umi.encoder.update(model_name="convnext_base"), "'convnext_base' is not supported"),
        (CLIP, lambda umi: umi.encoder.update(model_name="vit_base_patch16_siglip_224"), "is not supported"),
        (CLIP, lambda umi: umi.encoder.update(model_name="vit_small_patch8_clip_224"), "has shape"),
        (CLIP, lambda umi: umi.encoder.update(model_name="vit_small_patch0_224"), "patch of the ViT"),
        (CLIP, lambda umi: umi.encoder.update(model_name="resnet34"), "is missing or misshapen"),
        (CLIP, lambda umi: umi.encoder.update(feature_aggregation="all_tokens"), "all_tokens"),
        (CLIP, lambda umi: umi.encoder.update(global_pool="avg"), "global_pool"),
        (CLIP, lambda umi: umi.encoder.update(use_lora=True), "use_lora is not an option"),
        (CLIP, lambda umi: umi.encoder["transforms"].append({"_target_": "t.Normalize"}), "'Normalize'"),
        (CLIP, lambda umi: umi.encoder["transforms"][0].update(ratio=1.5), "ratio"),
        (CLIP, lambda umi: umi.inputs["robot0_eef_pos"].update(horizon=0), "steps of input 'robot0_eef_pos'"),
        (CLIP, lambda umi: umi.inputs["robot0_eef_pos"].update(horizon=3), "has shape"),
        (CLIP, lambda umi: umi.task.update(dataset={"temporally_independent_normalization": True}), "temporally"),
        (CLIP, lambda umi: umi.policy.update(_target_="p.DiffusionTransformerTimmPolicy"), "TransformerTimmPolicy"),
        (RESNET, lambda umi: umi.encoder.update(feature_aggregation="max"), "left over"),
        (RESNET, lambda umi: umi.encoder.update(feature_aggregation="transformer"), "position_embedding"),
        (RESNET, lambda umi: umi.encoder.update(downsample_ratio=8), "downsample_ratio"),
        (RESNET, lambda umi: umi.inputs["camera0_rgb"].update(shape=[3, 70, 70]), "another image size"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, model_name, edit, message):
    edit(umi := Umi(model_name))
    with pytest.raises(InputError, match=message):
        load_model(umi.write(tmp_path / "latest.ckpt"))
