"""A LeRobot data set yields the windows that training saw."""

import importlib.util
import json
import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_writer import CAMERA, NAMES, RATE, STATE, arm_spec, change_info, colour_of, states_of, write_dataset

from dpa_ros.errors import InputError
from dpa_ros.replay.source import open_source
from dpa_ros.spec import ActionSpec, ImageInput, VectorInput

REAL = Path(__file__).parents[3] / "shared/lerobot-run/dataset"


def read_all(root, spec=None):
    return [list(episode.samples()) for episode in open_source(str(root), spec or arm_spec()).episodes]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("camera", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_each_sample_has_its_own_frames_states_and_actions(tmp_path, version, camera, seed):
    lengths = [*np.random.default_rng(seed).integers(14, 40, 3).tolist(), 1]
    obs_steps, action_steps, spacing = [(2, 12, 1), (3, 1, 1), (3, 2, 3)][seed]
    write_dataset(tmp_path, version, lengths, camera, row_group=[13, 1000, 5][seed], key_frames=[2, 9, 50][seed])
    inputs = tuple(replace(item, spacing=spacing) for item in arm_spec().inputs)
    spec = arm_spec(inputs=inputs, obs_steps=obs_steps, action_steps=action_steps, first_action=obs_steps - 1)
    source = open_source(str(tmp_path), spec)
    assert (source.columns, source.rate) == (tuple(NAMES), RATE)
    assert [episode.number for episode in source.episodes] == [0, 1, 2, 3]
    for episode in reversed(source.episodes):
        samples, length = list(episode.samples()), lengths[episode.number]
        assert len(samples) == episode.length
        for newest, sample in zip(range(0, length, action_steps), samples, strict=True):
            frames = [max(newest - spacing * back, 0) for back in reversed(range(obs_steps))]
            following = range(newest, min(newest + 17 - obs_steps, length))
            assert sample.time == pytest.approx(newest / RATE) and sample.task == "reach"
            assert np.array_equal(sample.observation[STATE], states_of(episode.number, frames))
            assert np.array_equal(sample.actions, states_of(episode.number, following) + 0.5)
            colours = np.array([colour_of(episode.number, frame) for frame in frames], int)
            assert np.abs(sample.observation[CAMERA] - colours[:, None, None]).max() <= 3 * (camera == "video")


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ({"motors": ["a", "b", "c"]}, "a b c"),
        ({"left": ["a"], "right": ["b", "c"]}, "a b c"),
        ([["a", "b", "c"]], "a b c"),
        ({"c": 2, "a": 0, "b": 1}, "a b c"),
        (None, "[0] [1] [2]"),
        (["action"], "[0] [1] [2]"),
    ],
    ids=str,
)
def test_names_are_read_in_each_of_their_layouts(tmp_path, names, columns):
    write_dataset(tmp_path, camera=None, names=names)
    assert open_source(str(tmp_path / "meta/info.json"), arm_spec(camera=False)).columns == tuple(columns.split())


def test_short_names_and_another_picture_size_are_fitted_and_said(tmp_path, caplog):
    inputs = (VectorInput("agent_pos", (1.0,) * 3, (0.0,) * 3), ImageInput("top", (16, 16)))
    sample = read_all(write_dataset(tmp_path, camera="image"), arm_spec(inputs=inputs))[0][0]
    assert sample.observation["top"].shape == (2, 16, 16, 3) and sample.observation["agent_pos"].shape == (2, 3)
    assert caplog.text.count("top is 48x32 in the data set and 16x16 in the checkpoint") == 1


def cut(pattern):
    return lambda root: [path.write_bytes(path.read_bytes()[:200]) for path in root.glob(pattern)]


def relist(**changes):
    def damage(root):
        (path,) = root.glob("meta/episodes/*/*")
        pq.write_table(pa.Table.from_pylist([entry | changes for entry in pq.read_table(path).to_pylist()]), path)

    return damage


def swap(first, second):
    return lambda root: shutil.copy(next(root.glob(first)), next(root.glob(second)))


def rewrite(change):
    """`change` makes the new files' tables from one table of all the rows."""

    def apply(root):
        paths = sorted(root.glob("data/*/*"))
        table = pa.concat_tables(map(pq.read_table, paths))
        shutil.rmtree(root / "data")
        for number, part in enumerate(change(table)):
            (root / f"data/chunk-{number:03d}").mkdir(parents=True)
            pq.write_table(part, root / f"data/chunk-{number:03d}/rows.parquet", write_statistics=number % 2 == 0)

    return apply


def without_paths(root):
    info = json.loads((path := root / "meta/info.json").read_text())
    path.write_text(json.dumps({key: value for key, value in info.items() if not key.endswith("_path")}))


def as_matroska(root):
    for path in list(root.glob("videos/*/*/*")):
        with av.open(str(path)) as old, av.open(str(path.with_suffix(".mkv")), "w") as new:
            stream = new.add_stream_from_template(old.streams.video[0])
            for packet in filter(lambda packet: packet.size, old.demux()):
                packet.stream = stream
                new.mux(packet)
    change_info(root, video_path="videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mkv")


def with_unembedded_images(root):
    def change(table):
        pictures = table[CAMERA].to_pylist()
        for index, picture in enumerate(pictures):
            (root / f"{index}.png").write_bytes(picture["bytes"])
        named = [{"bytes": None, "path": f"{index}.png"} for index in range(len(pictures))]
        return [table.set_column(table.column_names.index(CAMERA), CAMERA, pa.array(named))]

    rewrite(change)(root)


def with_an_unlisted_camera(root):
    features = json.loads((root / "meta/info.json").read_text())["features"]
    change_info(root, features=features | {"observation.images.added": features[CAMERA]})


@pytest.mark.parametrize(
    ("camera", "change"),
    [
        pytest.param("image", relist(**{"data/file_index": 0}), id="stale file index"),
        pytest.param("video", relist(**{"data/chunk_index": None, "length": 5}), id="stale length"),
        pytest.param("image", rewrite(lambda rows: [rows[:7], rows[7:40], rows[40:]]), id="episodes across files"),
        pytest.param("video", lambda root: change_info(root, codebase_version="v3.1"), id="minor version"),
        ("video", without_paths),
        ("video", as_matroska),
        ("video", with_an_unlisted_camera),
        ("image", with_unembedded_images),
    ],
)
def test_what_lerobot_does_not_go_by_changes_no_sample(tmp_path, camera, change):
    def contents():
        return [(sample.time, sample.observation, sample.actions) for own in read_all(tmp_path) for sample in own]

    write_dataset(tmp_path, camera=camera)
    before = contents()
    change(tmp_path)
    np.testing.assert_equal(contents(), before)


def test_timestamps_that_repeat_or_go_back_get_their_own_frames(tmp_path):
    frames = np.array([0, 1, 2, 2, 9, 4, 3, 11, 11, 19, *range(10, 20)])
    times = pa.array(frames / RATE, pa.float32())
    write_dataset(tmp_path, lengths=[20])
    rewrite(lambda rows: [rows.set_column(rows.column_names.index("timestamp"), "timestamp", times)])(tmp_path)
    shown = [sample.observation[CAMERA][-1, 0, 0] for sample in read_all(tmp_path, arm_spec(action_steps=1))[0]]
    np.testing.assert_allclose(shown, [colour_of(0, frame) for frame in frames], atol=3)


def test_a_playlist_in_place_of_a_video_is_not_followed(tmp_path):
    video = next(write_dataset(tmp_path, lengths=[9]).glob("videos/*/*/*"))
    video.rename(video.with_name("other.mp4"))
    video.write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="cannot decode"):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut("data/*/*1.parquet"), r"file-001.parquet is damaged"),
        (cut("meta/episodes/*/*"), r"file-000.parquet is damaged"),
        (cut("videos/*/*/*"), r"cannot decode .*mp4"),
        (cut("meta/info.json"), "not valid JSON"),
        (swap("data/*/*1.parquet", "data/*/*0.parquet"), "no file in data/ has episode 0; copy"),
        (swap("videos/*/*/*1.mp4", "videos/*/*/*0.mp4"), "has no frame at 0.900 s"),
        (lambda root: shutil.rmtree(root / "videos"), "mp4 is missing"),
        (lambda root: shutil.rmtree(root / "data"), "no file in data/ has episode 0; copy"),
        (lambda root: shutil.rmtree(root / "meta/episodes"), "lists no episodes"),
        (lambda root: shutil.rmtree(root / "meta"), "meta/info.json"),
        (lambda root: change_info(root, codebase_version="v1.6"), "its format is 'v1.6'"),
        (lambda root: change_info(root, codebase_version="v2.1"), "episodes.jsonl is missing"),
        (lambda root: change_info(root, fps=0), "fps must be above 0"),
        (lambda root: change_info(root, video_path="{episode}"), "does not fit v3.0"),
        (lambda root: change_info(root, video_path=f"../{root.name}/videos/a.mp4"), "not inside the data set"),
        (lambda root: change_info(root, video_path=f"{root}/videos/a.mp4"), "not inside the data set"),
        (relist(**{f"videos/{CAMERA}/from_timestamp": np.nan}), "damaged .episode 0 has a number, length or start"),
        (relist(episode_index=-1), "damaged .episode -1 has"),
    ],
)
def test_a_damaged_data_set_is_refused_by_the_file_at_fault(tmp_path, damage, message):
    damage(write_dataset(tmp_path))
    with pytest.raises(InputError, match=message):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": ActionSpec((1.0,) * 2, (0.0,) * 2)}, "'action' has 3 values, and the checkpoint's has 2"),
        ({"inputs": (ImageInput("wrist", (32, 48)),)}, f"needs the camera 'wrist', and it has only .'{CAMERA}'"),
        ({"action": ActionSpec((1.0,) * 3, (0.0,) * 3, reference="relative")}, "relative poses"),
    ],
)
def test_a_data_set_that_does_not_fit_the_checkpoint_is_refused_at_once(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        open_source(str(write_dataset(tmp_path, camera="image")), arm_spec(**changes))


@pytest.mark.parametrize("module", ["pyarrow", "av"])
def test_a_missing_reader_names_the_extra(tmp_path, monkeypatch, module):
    write_dataset(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != module)
    with pytest.raises(InputError, match=f"`dataset` extra; pip install {module}"):
        open_source(str(tmp_path), arm_spec())


@pytest.mark.skipif(not REAL.is_dir(), reason="the data set that LeRobot wrote is not here")
def test_av1_videos_that_lerobot_wrote_give_the_same_frame_by_seeking_and_in_order():
    inputs = (ImageInput("observation.images.front", (120, 160)),)
    specs = [arm_spec(inputs=inputs, action=ActionSpec((1.0,) * 6, (0.0,) * 6), action_steps=n) for n in (1, 15)]
    every, some = (list(open_source(str(REAL), spec).episodes[23].samples()) for spec in specs)
    pictures = [[sample.observation[inputs[0].name] for sample in samples] for samples in (every[::15], some)]
    assert len(every) == 90 and np.array_equal(*pictures) and not np.array_equal(*pictures[0][1])
