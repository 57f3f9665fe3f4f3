"""A camera's mask, from the config to the policy's pictures."""

import cv2
import numpy as np
import pytest
from robots import JOINTS, PERIOD, START, flat_frame, make_arm

from dpa_ros.config.config_file import read_config
from dpa_ros.errors import InputError
from dpa_ros.observe.buffer import ObservationBuffer


def seen_through(folder, picture, name="mask.png", size=(32, 32)):
    if picture is not None:
        assert cv2.imwrite(str(folder / name), picture)
    (folder / "robot.yaml").write_text(f"inputs: {{camera: {{mask: {name}}}}}")
    buffer = ObservationBuffer(make_arm(**read_config(folder / "robot.yaml")))
    for now in (START, START + PERIOD):
        buffer.add_frame("camera", now, lambda: flat_frame(200, size), now)
        buffer.add_joints("joint_states", now, JOINTS, [0.0] * 3, now)
    snapshot = buffer.snapshot(now)
    return snapshot.decode() and snapshot.decode()["camera"]  # a second time must not paint twice


def lower_half_black(shape, white=255, dtype=np.uint8):
    picture = np.full(shape, white, dtype)
    picture[shape[0] // 2 :] = 0
    return picture


@pytest.mark.parametrize(
    ("picture", "name"),
    [
        (lower_half_black((32, 32)), "grey.png"),
        (lower_half_black((32, 32, 3)), "colour.jpg"),
        (lower_half_black((32, 32), 65535, np.uint16), "deep.png"),
        (np.dstack([np.zeros((32, 32, 3), np.uint8), 255 - lower_half_black((32, 32))]), "on_transparent.png"),
        (np.pad(lower_half_black((64, 64)), ((0, 0), (16, 16))), "as_the_camera.png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_black_is_painted_on_every_frame(tmp_path, picture, name):
    frames = seen_through(tmp_path, picture, name, size=(64, 96))
    assert frames.shape == (2, 32, 32, 3) and (frames[:, :16] == 200).all() and not frames[:, 16:].any()


def test_grey_dims(tmp_path):
    assert (seen_through(tmp_path, np.full((32, 32), 51, np.uint8)) == 40).all()


def test_an_unusable_mask_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot read the mask of inputs\.camera"):
        seen_through(tmp_path, None)
    with pytest.raises(InputError, match="black all over"):
        seen_through(tmp_path, np.zeros((32, 32), np.uint8))
    for damaged in ((tmp_path / "mask.png").read_bytes()[:40], b"<svg/>", b""):
        (tmp_path / "mask.png").write_bytes(damaged)
        with pytest.raises(InputError, match=r"cannot use inputs\.camera\.mask"):
            seen_through(tmp_path, None)
    with pytest.raises(InputError, match="no camera"):
        make_arm(**{"inputs.state.mask": "mask.png"})
