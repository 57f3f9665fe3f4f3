"""A camera's mask: a picture that is black where the training data was painted black."""

from __future__ import annotations

import cv2
import numpy as np

from dpa_ros.config.settings import InputSettings
from dpa_ros.errors import InputError
from dpa_ros.observe.images import MalformedError, checked_size, fit, stated_size
from dpa_ros.spec import ImageInput
from dpa_ros.util.files import user_path

MAX_MASK_BYTES = 32 * 2**20


def read_mask(camera: ImageInput, source: InputSettings) -> np.ndarray:
    """uint8, of the camera's shape. It is fitted as the frames are, so it may have their size or the checkpoint's."""
    where = f"inputs.{camera.name}.mask, {source.mask}"
    try:
        with user_path(source.mask).open("rb") as file:
            data = file.read(MAX_MASK_BYTES)
        checked_size(*stated_size(data))
        picture = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except OSError as error:
        raise InputError(f"cannot read {where}: {error.strerror}") from None
    except MalformedError as error:
        raise InputError(f"cannot use {where}: {error}") from None
    if picture is None:
        raise InputError(f"cannot use {where}: it is damaged, or over {MAX_MASK_BYTES // 2**20} MiB; save it again")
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
