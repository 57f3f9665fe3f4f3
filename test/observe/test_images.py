"""Every encoding gives the same picture, and a malformed frame is refused as such."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from robots import JOINTS, START, arm_spec, make_arm

from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.feeds import feeds_of
from dpa_ros.observe.images import CompressedFrame, MalformedError, RawFrame, as_the_model_sees, fit
from dpa_ros.spec import ImageInput

PICTURE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
ALPHA = np.full((12, 16, 1), 7, np.uint8)
LAYOUTS = {
    "rgb8": PICTURE,
    "bgr8": PICTURE[..., ::-1],
    "rgba8": np.dstack([PICTURE, ALPHA]),
    "bgra8": np.dstack([PICTURE[..., ::-1], ALPHA]),
}


def encoded(suffix, picture=PICTURE):
    return cv2.imencode(suffix, picture[..., ::-1])[1].tobytes()


@pytest.mark.parametrize("encoding", LAYOUTS)
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("step", ["true", 0, 16, 9999])
def test_channel_orders_and_padded_rows_give_the_same_picture(encoding, padding, step):
    rows = np.pad(LAYOUTS[encoding].reshape(12, -1), ((0, 0), (0, padding)), constant_values=99)
    if step == 9999 and padding:
        with pytest.raises(MalformedError):  # cannot be told from a padded image with its end missing
            RawFrame(rows.tobytes(), encoding, 12, 16, step)
    else:
        frame = RawFrame(rows.tobytes(), encoding, 12, 16, rows.shape[1] if step == "true" else step)
        np.testing.assert_array_equal(frame.rgb(), PICTURE)


def test_mono8_fills_all_three_channels():
    grey = PICTURE[..., 0]
    np.testing.assert_array_equal(RawFrame(grey.tobytes(), "mono8", 12, 16, 16).rgb(), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("encoding", "order"), [("yuyv", "yuyv"), ("yuv422_yuy2", "yuyv"), ("uyvy", "uyvy"), ("yuv422", "uyvy")]
)
def test_yuv_red_is_red(encoding, order):
    data = bytes({"y": 81, "u": 90, "v": 240}[letter] for letter in order) * 4
    assert np.abs(RawFrame(data, encoding, 2, 4, 8).rgb() - np.array([255, 0, 0])).max() <= 2


@pytest.mark.parametrize("old_opencv", [False, True])
def test_png_is_exact_and_jpeg_is_close(monkeypatch, old_opencv):
    if old_opencv:
        monkeypatch.delattr(cv2, "IMREAD_COLOR_RGB", raising=False)
    np.testing.assert_array_equal(CompressedFrame(encoded(".png", ALPHA)).rgb(), np.dstack([ALPHA] * 3))
    with_alpha = cv2.imencode(".png", LAYOUTS["bgra8"])[1].tobytes()
    np.testing.assert_array_equal(CompressedFrame(with_alpha).rgb(), PICTURE)
    np.testing.assert_array_equal(CompressedFrame(encoded(".png")).rgb(), PICTURE)
    orange = np.full((12, 16, 3), (250, 120, 10), np.uint8)
    frame = CompressedFrame(encoded(".jpg", orange) + bytes(40))  # cameras pad their buffers
    assert frame.size == (12, 16)
    assert np.abs(frame.rgb().astype(int) - orange).max() <= 3


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: RawFrame(bytes(100), "rgb8", 12, 16, 48), "too few"),
        (lambda: RawFrame(bytes(384), "16UC1", 12, 16, 32), "'16UC1' is unknown"),
        (lambda: RawFrame(b"", "rgb8", 0, 0, 0), "0x0"),
        (lambda: RawFrame(bytes(12), "yuyv", 2, 3, 6), "even width"),
        (lambda: CompressedFrame(b""), "not a whole JPEG"),
        (lambda: CompressedFrame(encoded(".jpg")[:-30]), "not a whole JPEG"),
        (lambda: CompressedFrame(encoded(".png")[:60]), "damaged"),
        (lambda: CompressedFrame(encoded(".png", np.zeros((1, 9000), np.uint8))), "9000x1"),
        (lambda: CompressedFrame(encoded(".jpg", np.zeros((9000, 8), np.uint8))), "8x9000"),
    ],
)
def test_malformed_frames_are_named(make, reason):
    with pytest.raises(MalformedError, match=reason):
        make().rgb()


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_damaged_file_gives_a_picture_or_a_malformed_error(suffix):
    random, outcomes = np.random.default_rng(1), set()
    for _ in range(150):
        data = bytearray(encoded(suffix))
        data[random.integers(len(data))] = random.integers(256)
        try:
            outcomes.add(CompressedFrame(bytes(data)).rgb().ndim)
        except MalformedError:
            outcomes.add("refused")
    assert "refused" in outcomes and outcomes <= {3, "refused"}


def test_each_fit():
    wide = np.zeros((40, 80, 3), np.uint8)
    wide[:, 20:60] = 200
    assert (fit(wide, (20, 20), "crop") == 200).all()
    assert fit(wide, (20, 20), "stretch")[0, :, 0].tolist() == [0] * 5 + [200] * 10 + [0] * 5
    assert fit(wide, (20, 20), "pad")[:, 10, 0].tolist() == [0] * 5 + [200] * 10 + [0] * 5


@pytest.mark.parametrize("mode", ["crop", "stretch", "pad"])
def test_any_size_fits_any_other(mode):
    for height, width, *size in np.random.default_rng(2).integers(1, 70, (100, 4)).tolist():
        assert fit(np.ones((height, width, 3), np.uint8), tuple(size), mode).shape == (*size, 3)


def test_the_shown_image_has_the_checkpoints_crop():
    shown = as_the_model_sees(PICTURE, ImageInput("camera", (12, 16), crop=(8, 8)))
    np.testing.assert_array_equal(shown, PICTURE[2:10, 4:12])


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize(
    ("label", "given_as_rgb"),
    [
        ("", False),
        ("jpeg", False),
        ("rgb8; jpeg compressed bgr8", False),
        ("rgba8; png compressed bgr8", False),
        ("rgb8; jpeg", False),
        ("rgb8; jpeg compressed rgb8", True),
        ("bgr8;png compressed rgb8", True),
        ("RGB16; PNG compressed RGB16", True),
    ],
)
def test_the_format_tells_the_order_of_the_channels(suffix, label, given_as_rgb):
    orange = np.full((16, 16, 3), (220, 120, 10), np.uint8)
    data = cv2.imencode(suffix, orange if given_as_rgb else orange[..., ::-1])[1].tobytes()
    np.testing.assert_allclose(CompressedFrame(data, label).rgb(), orange, atol=3)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_camera_is_turned_clockwise_before_it_is_fitted(degrees):
    upright = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    sent = np.rot90(upright, degrees // 90)  # anticlockwise
    spec = arm_spec(inputs=(ImageInput("camera", (24, 32)), arm_spec().inputs[1]))
    robot = make_arm(spec, **{"inputs.camera.rotate": degrees, "inputs.camera.fit": "exact"})
    buffer = ObservationBuffer(robot)
    header = SimpleNamespace(stamp=SimpleNamespace(sec=1000, nanosec=0))
    message = SimpleNamespace(header=header, format="png", data=encoded(".png", sent))
    feeds_of(robot, buffer)[0].add(message, START)
    buffer.add_joints("joint_states", START, JOINTS, [0.0] * 3, START)
    np.testing.assert_array_equal(buffer.snapshot(START).decode()["camera"][-1], upright)
