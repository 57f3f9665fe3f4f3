"""Writing pictures to a GIF or an MP4 as they come, so that memory does not grow with the video's length."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import GifImagePlugin, Image

from dpa_ros.errors import InputError
from dpa_ros.util.files import MARK, VIDEO, writable_file, written_aside

_GIF_COLOURS = 64


@contextmanager
def open_video(path: str | os.PathLike[str], period: float = 0.1) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that adds a uint8 RGB picture for `period` seconds. A bad path is refused at once.

    The file appears when the block ends, with the pictures so far if an exception or Ctrl-C ended it.
    """
    path = writable_file(path, VIDEO)
    ending: BaseException | None = None
    with suppress(_NoPicturesError), written_aside(path) as aside:
        aside.touch()
        encoder = (_Gif if path.suffix.lower() == ".gif" else _Mp4)(aside, period)
        try:
            yield encoder.add
        except BaseException as error:
            ending = error
        encoder.close()
    if ending is not None:
        raise ending


class _NoPicturesError(Exception):
    """Leaves `written_aside` without replacing an older video by an empty file."""


class _Gif:
    def __init__(self, path: Path, period: float) -> None:
        self._milliseconds = 10 * round(100 * period)  # a GIF counts in hundredths
        self._file: BinaryIO = path.open("wb")
        self._last: np.ndarray | None = None

    def add(self, picture: np.ndarray) -> None:
        # Only the box that changed is stored; a picture that did not change still needs one pixel.
        left, top, width, height = 0, 0, picture.shape[1], picture.shape[0]
        if self._last is not None:
            changed = cv2.cvtColor(cv2.compare(picture, self._last, cv2.CMP_NE), cv2.COLOR_RGB2GRAY)
            left, top, width, height = cv2.boundingRect(changed)
        patch = Image.fromarray(picture[top : top + max(height, 1), left : left + max(width, 1)])
        patch = patch.quantize(_GIF_COLOURS)
        if self._last is None:
            self._file.writelines(GifImagePlugin.getheader(patch.copy(), info={"loop": 0})[0])
        data = GifImagePlugin.getdata(patch, (left, top), duration=self._milliseconds, include_color_table=True)
        self._file.writelines(data)
        self._last = picture.copy()

    def close(self) -> None:
        self._file.write(b"!\xfe" + bytes([len(MARK)]) + MARK.encode() + b"\0;")  # a comment, and the end
        self._file.close()
        if self._last is None:
            raise _NoPicturesError


class _Mp4:
    def __init__(self, path: Path, period: float) -> None:
        self._path, self._period = path, period
        self._writer: cv2.VideoWriter | None = None

    def add(self, picture: np.ndarray) -> None:
        if self._writer is None:
            size = picture.shape[1], picture.shape[0]
            writer = cv2.VideoWriter(str(self._path), cv2.VideoWriter.fourcc(*"mp4v"), 1 / self._period, size)
            if not writer.isOpened():
                raise InputError("this build of OpenCV cannot write MP4; name a .gif file instead")
            self._writer = writer
        self._writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._writer is None:
            raise _NoPicturesError
        self._writer.release()
        with self._path.open("ab") as file:  # a box that players pass over
            file.write((8 + len(MARK)).to_bytes(4, "big") + b"free" + MARK.encode())
