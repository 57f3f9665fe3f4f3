import numpy as np
import pytest
import torch
from checkpoint_writers import assert_same_weights, network, notebook_weights

from dpa_ros.checkpoint import load_model
from dpa_ros.errors import InputError
from dpa_ros.spec import EncoderSpec, SamplerSpec, UnetSpec

ARM = network({"obs": 3}, action_dim=1, unet=UnetSpec((16, 32, 48), 3, 8, 8, film_scale=False))
STATS = "stats:\n  obs: {min: [0, 0, -1], max: [2, 4, 1]}\n  action: {min: [0], max: [10]}\n"


@pytest.fixture
def write(tmp_path):
    def write(model, settings=None, name="model.yaml"):
        torch.save(notebook_weights(model), tmp_path / "model.ckpt")
        if settings is not None:
            (tmp_path / name).write_bytes(settings.encode() if isinstance(settings, str) else settings)
        return tmp_path / "model.ckpt"

    return write


@pytest.mark.parametrize("inputs", [{"obs": 5}, {"image": (96, 96, 0), "agent_pos": 2}])
def test_pusht_shapes_get_pusht_statistics_and_say_so(inputs, write, caplog):
    model = network(inputs, encoders=[EncoderSpec()] * ("image" in inputs))
    loaded = load_model(write(model))
    assert_same_weights(loaded, model)
    spec = loaded.spec
    assert [(item.name, item.shape) for item in spec.inputs] == [(item.name, item.shape) for item in model.spec.inputs]
    assert (spec.action.low, spec.action.high, spec.vectors[0].low[1]) == ((12, 25), (511, 511), 32.938293)
    assert (spec.sampler, spec.horizon, spec.action_steps) == (SamplerSpec(), 16, 8)
    assert "PushT's are used" in caplog.text
    assert "horizon 16" in caplog.text


def test_other_shapes_name_what_to_write_and_where(write):
    with pytest.raises(InputError, match=r"obs: \{min: \[3 numbers\].*action: \{min: \[1 numbers\].*model\.yaml"):
        load_model(write(ARM))


def test_the_notebooks_own_names_and_leading_zeros(write):
    spec = load_model(write(ARM, f"{STATS}pred_horizon: 024\naction_horizon: 09\nnum_diffusion_iters: 50")).spec
    assert (spec.horizon, spec.action_steps, spec.sampler.train_steps) == (24, 9, 50)
    with pytest.raises(InputError, match="same setting"):
        load_model(write(ARM, f"{STATS}pred_horizon: 24\nhorizon: 16"))


def test_a_servers_reply_in_the_files_place_is_quoted(tmp_path):
    (tmp_path / "model.ckpt").write_text("Entry not found\n")
    with pytest.raises(InputError, match=r"is text, not a checkpoint.*'Entry not found'"):
        load_model(tmp_path / "model.ckpt")


def test_settings_come_from_the_yaml_file(write):
    inputs = {"image": (48, 64, 0), "pose": 2, "grip": 1}
    model = network(inputs, 1, [EncoderSpec(34, norm="batch")], UnetSpec((16, 32), groups=4), obs_steps=3)
    path = write(
        model,
        """
        version: 1
        image_size: [48, 64]
        n_obs_steps: 3
        horizon: 24
        n_action_steps: 6
        n_groups: 4
        scheduler: DDIM
        num_inference_steps: 10
        beta_schedule: linear
        beta_start: 1e-3
        clip_sample: false
        stats:
          pose: {min: [0, -.5], max: [4, .5]}
          grip: {min: [0], max: [1]}
          action: {min: [0], max: [10]}
        """,
    )
    loaded = load_model(path)
    spec = loaded.spec
    assert_same_weights(loaded, model)
    assert [(item.name, item.shape) for item in spec.inputs] == [("image", (48, 64, 3)), ("pose", (2,)), ("grip", (1,))]
    assert (spec.unet, spec.horizon, spec.first_action, spec.action_steps) == (model.spec.unet, 24, 2, 6)
    assert spec.sampler == SamplerSpec("ddim", 10, beta_schedule="linear", beta_start=1e-3, clip=None)
    assert (spec.inputs[1].scale, spec.inputs[1].offset) == ((0.5, 2), (-1, 0))
    np.testing.assert_array_equal(spec.action.normalise([[0], [10]]), [[-1], [1]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["model.yaml", "model.yml", "model.ckpt.yaml"])
def test_the_yaml_file_as_people_name_and_save_it(encoding, name, write):
    path = write(ARM, ("# größe\n" + STATS).replace("\n", "\r\n").encode(encoding), name)
    for source in (path, path.with_name(name), path.parent):
        assert load_model(source).spec.inputs[0].high == (2, 4, 1)


def test_own_statistics_beat_those_of_pusht(write, caplog):
    stats = "stats: {obs: {min: [0, 0, 0, 0, 0], max: [1, 1, 1, 1, 1]}, action: {min: [0, 0], max: [1, 1]}}"
    assert load_model(write(network({"obs": 5}), stats)).spec.action.high == (1, 1)
    assert "PushT" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "statistics are missing"),
        (STATS.partition("  action")[0], "stats.action is missing"),
        ("stats: {action: {min: [0], max: [1]}}", "stats.obs needs a min and a max of 3 values"),
        (STATS.replace(", max: [10]", ""), "stats.action.max is missing"),
        (STATS.replace("[10]", "[-1]"), "above its max"),
        (STATS.replace("[10]", "[.nan]"), "finite"),
        (STATS.replace("[10]", "[1, 2]"), "as many of each"),
        (STATS.replace("[10]", "[ten]"), "list of finite numbers"),
        (STATS.replace("[10]", f"[{10**400}]"), "list of finite numbers"),
        (STATS + "n_obs_steps: 4", "4 steps cannot make"),
        (STATS + "n_obs_steps: 0", "n_obs_steps must be"),
        (STATS + "horizon: 18", "halves the horizon"),
        (STATS + "horizn: 32", "did you mean horizon"),
        (STATS + "horizon: 16\nhorizon: 32", "second time on line 5"),
        (STATS + "scheduler:", "scheduler is empty"),
        (STATS + "version: 2", "version = 2"),
        (STATS + "horizon: !!python/name:os.getpid", "not valid YAML"),
        ("[1, 2]", "table of settings"),
    ],
)
def test_faulty_settings_are_named(settings, message, write):
    with pytest.raises(InputError, match=message):
        load_model(write(ARM, settings))


def test_two_yaml_files_are_not_guessed_between(write):
    write(ARM, STATS, "model.yml")
    with pytest.raises(InputError, match="keep one"):
        load_model(write(ARM, STATS))


@pytest.mark.parametrize("other", ["policy_node:\n  ros__parameters: {rate: 10.0}", "name: a\n_target_: my.Workspace"])
def test_a_node_or_training_config_of_the_same_name_is_not_its_settings(other, write):
    with pytest.raises(InputError, match=r"statistics are missing.*model\.ckpt\.yaml"):
        load_model(write(ARM, other))
    assert load_model(write(ARM, STATS, "model.ckpt.yaml")).spec.action.high == (10,)


def test_a_link_keeps_the_settings_of_its_target(write, tmp_path):
    link = tmp_path / "deploy" / "best.ckpt"
    link.parent.mkdir()
    link.symlink_to(write(ARM, STATS + "horizon: 32"))
    assert load_model(link).spec.horizon == 32
    link.with_suffix(".yaml").write_text(STATS + "horizon: 12")
    assert load_model(link).spec.horizon == 12


def test_a_broken_link_to_the_settings_is_not_passed_over(write, tmp_path):
    (tmp_path / "model.yaml").symlink_to("gone.yaml")
    with pytest.raises(InputError, match=r"model\.yaml"):
        load_model(write(network({"obs": 5})))


@pytest.mark.parametrize("name", ["other.yaml", "stats.json"])
def test_a_side_file_that_would_go_unread_does_not_stand_for_the_checkpoint(name, write):
    path = write(network({"obs": 5}), '{"horizon": 32}', name)
    with pytest.raises(InputError, match=f"{name} belongs to no checkpoint"):
        load_model(path.with_name(name))


def test_a_yaml_file_that_would_take_minutes_to_parse_is_refused(write):
    with pytest.raises(InputError, match="over 1 MiB"):
        load_model(write(ARM, STATS + "#" * 2**20))
