import cv2
import numpy as np
import pytest
from PIL import Image, ImageSequence

from dpa_ros.errors import InputError
from dpa_ros.pusht.sim.drawing import draw_picture
from dpa_ros.util.video import open_video

PICTURES = [draw_picture(np.array([x, 100, 300, x, x / 100]), size=128) for x in (100, 200, 200, 300)]


def read_back(path):
    if path.suffix.lower() == ".gif":
        with Image.open(path) as film:
            return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(film)]
    film = cv2.VideoCapture(str(path))
    return [film.read()[1][..., ::-1] for _ in range(int(film.get(cv2.CAP_PROP_FRAME_COUNT)))]


@pytest.mark.parametrize(("name", "tolerance"), [("a.gif", 0.2), ("new folder/b %d.GIF", 0.2), ("c.mp4", 4)])
def test_pictures_come_back(tmp_path, name, tolerance):
    with open_video(tmp_path / name) as add:
        for picture in PICTURES:
            add(picture)
    assert np.abs(np.array(read_back(tmp_path / name), int) - PICTURES).mean() < tolerance


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_ctrl_c_keeps_the_pictures_so_far(tmp_path, name):
    with pytest.raises(KeyboardInterrupt), open_video(tmp_path / name) as add:
        add(PICTURES[0])
        add(PICTURES[1])
        raise KeyboardInterrupt
    assert len(read_back(tmp_path / name)) == 2
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_no_pictures_leave_an_older_video_alone(tmp_path):
    (tmp_path / "a.gif").write_text("Made by dpa_ros")
    with open_video(tmp_path / "a.gif"):
        pass
    assert (tmp_path / "a.gif").read_text() == "Made by dpa_ros"


def test_another_format_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.gif or \.mp4"), open_video(tmp_path / "a.avi"):
        pass
