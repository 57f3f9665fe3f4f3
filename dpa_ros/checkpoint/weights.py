"""Filling a model with stored weights, after proving from their shapes alone that they are the right ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from dpa_ros.checkpoint.tensors import Tensors
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import PolicySpec

MAX_WEIGHTS = 2_000_000_000
# Stored by PyTorch or by a family's base class, and of no use to inference.
BOOKKEEPING = ("num_batches_tracked", "_dummy_variable")
_SHOWN_NAMES = 3


def build_model(spec: PolicySpec, tensors: Tensors, stored_name: Callable[[str], str] = str) -> DiffusionPolicy:
    """The model in float32, ready for inference. `stored_name` gives the file's key for each of the model's."""
    with torch.device("meta"):
        model = DiffusionPolicy(spec)
    blanks = model.state_dict()
    if (count := sum(blank.numel() for blank in blanks.values())) > MAX_WEIGHTS:
        raise InputError(f"the settings describe {count:,} weights, over the limit of {MAX_WEIGHTS:,}; check the sizes")
    names = {key: stored_name(key) for key in blanks if not key.endswith(BOOKKEEPING)}
    _check_shapes({name: tuple(blanks[key].shape) for key, name in names.items()}, tensors)

    weights = {key: torch.zeros_like(blank, device="cpu") for key, blank in blanks.items() if key not in names}
    for key, name in names.items():
        stored = tensors[name].read()
        if not stored.is_floating_point():
            raise InputError(f"the weight {name} is {stored.dtype}; quantised checkpoints are not supported")
        weights[key] = stored.float().contiguous()
        if not all_finite(weights[key]):
            raise InputError(f"the weight {name} holds NaN or infinity: training diverged; use an earlier checkpoint")
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def all_finite(tensor: torch.Tensor) -> bool:
    # NaN spreads to both ends, so this needs no mask as large as the tensor.
    return all(end.isfinite() for end in torch.aminmax(tensor.float()))


def _check_shapes(wanted: dict[str, tuple[int, ...]], tensors: Tensors) -> None:
    missing = [name for name in wanted if name not in tensors]
    left_over = [name for name in tensors if name not in wanted and not name.endswith(BOOKKEEPING)]
    faults = [f"{kind}: {_some(names)}" for kind, names in (("missing", missing), ("left over", left_over)) if names]
    faults += [
        f"{name} has shape {tensors[name].shape} but needs {shape}"
        for name, shape in wanted.items()
        if name in tensors and tensors[name].shape != shape
    ][:1]
    if faults:
        raise InputError(
            f"the weights do not fit the settings ({'; '.join(faults)}); "
            "check that both come from one run of an unmodified Diffusion Policy"
        )


def _some(names: Sequence[str]) -> str:
    more = len(names) - _SHOWN_NAMES
    return ", ".join(names[:_SHOWN_NAMES]) + (f" and {more} more" if more > 0 else "")
