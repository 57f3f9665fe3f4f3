"""What keypoint heads store beside their weights. Our model computes its own grid, so the two must agree."""

from __future__ import annotations

import math

import torch

from dpa_ros.checkpoint.statistics import read_statistic
from dpa_ros.checkpoint.tensors import StoredTensor, Tensors
from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput

RESNET_STRIDE = 32


def take_grid(tensors: Tensors, key: str, camera: ImageInput, axes: str) -> None:
    """Removes `key`, after checking that it lists the `axes` ("x", "y" or "xy") of each cell of the feature map."""
    if key not in tensors:
        return
    stored = tensors.pop(key)
    rows, columns = (math.ceil(side / RESNET_STRIDE) for side in camera.cropped_size)
    ys, xs = torch.meshgrid(torch.linspace(-1, 1, rows), torch.linspace(-1, 1, columns), indexing="ij")
    wanted = torch.stack([xs if axis == "x" else ys for axis in axes], dim=-1).flatten()
    # The tolerance lets a file in bfloat16 through.
    if math.prod(stored.shape) != len(wanted) or not torch.allclose(stored.read().float().flatten(), wanted, atol=5e-3):
        raise InputError(
            f"{key} is not the {rows} x {columns} grid that images of {camera.cropped_size} give; "
            "check that the config's image, resize and crop sizes are those of training"
        )


def tidy_robomimic_head(tensors: Tensors, prefix: str, camera: ImageInput) -> None:
    """Drops robomimic's second names for the same tensors, and folds the softmax's temperature into the weights."""
    for part, alias in (("backbone.", "nets.0."), ("pool.", "nets.1.")):
        for key in [key for key in tensors if key.startswith(prefix + part)]:
            tensors.pop(prefix + alias + key.removeprefix(prefix + part), None)
    take_grid(tensors, f"{prefix}pool.pos_x", camera, "x")
    take_grid(tensors, f"{prefix}pool.pos_y", camera, "y")
    (temperature,) = read_statistic(tensors, f"{prefix}pool.temperature", 1)
    del tensors[f"{prefix}pool.temperature"]
    for key in tensors.keys() & {f"{prefix}pool.nets.weight", f"{prefix}pool.nets.bias"}:
        tensors[key] = _divided(tensors[key], temperature)


def _divided(tensor: StoredTensor, divisor: float) -> StoredTensor:
    return StoredTensor(tensor.shape, lambda: torch.div(tensor.read().float(), divisor))
