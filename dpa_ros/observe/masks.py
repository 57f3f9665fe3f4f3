"""A camera's mask: a picture that is black where the training data was painted black."""

from __future__ import annotations

import cv2
import numpy as np

from dpa_ros.config.fields import read_file
from dpa_ros.config.settings import InputSettings
from dpa_ros.errors import InputError
from dpa_ros.observe.images import MalformedError, checked_size, fit, stated_size
from dpa_ros.spec import ImageInput

MAX_MASK_BYTES = 32 * 2**20


def read_mask(camera: ImageInput, source: InputSettings) -> np.ndarray:
    """uint8, of the camera's shape. It is fitted as the frames are, so it may have their size or the checkpoint's."""
    where = f"inputs.{camera.name}.mask, {source.mask}"
    data = read_file(source.mask, f"mask of inputs.{camera.name}", MAX_MASK_BYTES)
    try:
        checked_size(*stated_size(data))
        picture = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except MalformedError as error:
        raise InputError(f"cannot use {where}: {error}") from None
    if picture is None:
        raise InputError(f"cannot use {where}: it is damaged; save it again")
    channels = np.atleast_3d(cv2.convertScaleAbs(picture, alpha=1 / 257 if picture.dtype == np.uint16 else 1))
    kept = channels[..., :3].max(axis=2)
    if channels.shape[2] == 4:  # what is transparent is not painted
        kept = np.maximum(kept, 255 - channels[..., 3])
    if not (mask := fit(np.dstack([kept] * 3), camera.size, source.fit)).any():
        raise InputError(f"{where}, is black all over and would blind the policy; make white what it should see")
    return mask


def paint(picture: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Greys dim the picture, which keeps a mask's smoothed edges."""
    return cv2.multiply(picture, mask, scale=1 / 255)
