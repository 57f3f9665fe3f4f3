"""How often the reference policy's actions end up past the tolerance, and which rounding to fp16 is to blame.

python scripts/rounding_study.py --chunks 200 --engines cpu cuda-graph cuda-persistent

Rows after the engines' are `eager` with some values rounded as the CUDA engines round them, and need no GPU.
They leave out the tag bit and some shortcuts' rounding, so the engines may well miss more often.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from dpa_ros.bench.models import seeded_observation, standard_model
from dpa_ros.bench.report import Column, Report
from dpa_ros.bench.timing import describe_hardware
from dpa_ros.cli.verify import TOLERANCE
from dpa_ros.engine.select import resolve_device
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.encoder import ResNetBlock
from dpa_ros.policy import Policy
from dpa_ros.spec import SAMPLERS

# The modules whose weights are rounded, and those whose activations are, by how their names start.
EVERYTHING, UNET, UNET_BEFORE_LAST_LEVEL = ("",), ("unet",), ("unet.down", "unet.middle", "unet.up.0")
ROUNDINGS = {
    "weights and activations": (EVERYTHING, EVERYTHING),
    "weights alone": (EVERYTHING, ()),
    "all but the encoder": (UNET, UNET),
    "all but the encoder and the last level": (UNET_BEFORE_LAST_LEVEL, UNET_BEFORE_LAST_LEVEL),
}
COLUMNS = [
    Column("name", "Engine, or what is rounded"),
    Column("median", "Median", "{:.1e}".format),
    Column("largest", "Largest", "{:.1e}".format),
    Column("misses", f"Chunks past {TOLERANCE:g}"),
]


def rounded(values: torch.Tensor) -> torch.Tensor:
    return values.half().float()


def with_rounding(model: DiffusionPolicy, weights: tuple[str, ...], activations: tuple[str, ...]) -> DiffusionPolicy:
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        is_convolution = isinstance(module, (nn.Conv1d, nn.ConvTranspose1d, nn.Conv2d))
        if name.startswith(weights) and (is_convolution or name.endswith(".film")):
            weight = module.get_parameter("weight")
            weight.copy_(rounded(weight))
        if name.startswith(activations) and (is_convolution or isinstance(module, ResNetBlock)):
            module.register_forward_pre_hook(lambda _module, inputs: rounded(inputs[0]))
            if module is not model.unet.output:  # the sampler takes that in fp32
                module.register_forward_hook(lambda _module, _inputs, output: rounded(output))
    return model


def actions_of(name: str, policy: Policy, chunks: int) -> np.ndarray:
    """Over the whole horizon. This policy's units are the normalised ones."""
    actions = []
    for seed in tqdm(range(chunks), name, leave=False, disable=None):
        policy.reset(seed)
        actions.append(policy.predict(seeded_observation(policy.spec, seed), whole_horizon=True))
    return np.stack(actions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--chunks", type=int, default=200, help="seeded observations and noises, the same in every row")
    add("--engines", nargs="*", default=["cpu"])
    add("--engines-only", action="store_true", help="leave out the rows of rounded eager")
    add("--sampler", choices=SAMPLERS, default="ddim")
    add("--steps", type=int, default=10)
    args = parser.parse_args()

    model, ready = standard_model("reference"), partial(Policy, sampler=args.sampler, steps=args.steps)

    def policies() -> Iterator[tuple[str, Policy]]:
        for engine in args.engines:
            yield engine, ready(model, engine=engine, device="cpu" if engine == "cpu" else "auto")
        if not args.engines_only:
            for name, parts in ROUNDINGS.items():
                yield name, ready(with_rounding(model, *parts), engine="eager")

    title = f"Largest error of a chunk's actions: reference policy, {args.sampler} {args.steps}, {args.chunks} chunks"
    report = Report("rounding-study", title, describe_hardware(resolve_device("auto")), COLUMNS)
    exact = actions_of("eager", ready(model, engine="eager"), args.chunks)
    for name, policy in policies():
        errors = np.abs(actions_of(name, policy, args.chunks) - exact).max(axis=(1, 2))
        misses = int(np.sum(~(errors <= TOLERANCE)))  # NaN is a miss
        report.rows.append({"name": name, "median": np.median(errors), "largest": errors.max(), "misses": misses})
    print(report)


if __name__ == "__main__":
    main()
