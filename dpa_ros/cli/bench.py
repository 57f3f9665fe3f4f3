"""Time each CUDA kernel beside its PyTorch reference, and each stage of a UNet step.

With --device cpu, it times the cpu engine's encoders beside ONNX Runtime instead. For whole steps and whole chunks,
use unet_bench.
"""

from __future__ import annotations

import argparse
from functools import partial

from dpa_ros.bench.settings import MODEL_SIZES, MULTIPROCESSORS
from dpa_ros.errors import EngineUnavailableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", choices=["kernels"], help="what to time")
    unet = parser.add_mutually_exclusive_group()
    unet.add_argument(
        "--model", choices=MODEL_SIZES, default="reference", help="with random weights (default: %(default)s)"
    )
    unet.add_argument("--checkpoint", help="time this checkpoint in place of --model")
    parser.add_argument("--device", default="auto", help="cuda, cuda:N or cpu (default: the GPU)")
    parser.add_argument("--multiprocessors", type=int, metavar="N", help=MULTIPROCESSORS)


def run(args: argparse.Namespace) -> int:
    import torch

    from dpa_ros.bench.encoders import encoder_report
    from dpa_ros.bench.kernels import kernel_report, stage_report
    from dpa_ros.bench.models import standard_model
    from dpa_ros.checkpoint import load_model
    from dpa_ros.engine.cuda.library import Kernels
    from dpa_ros.engine.cuda.small_gpu import confined
    from dpa_ros.engine.devices import resolve_device, why_no_gpu

    load = partial(load_model, args.checkpoint) if args.checkpoint else partial(standard_model, args.model)
    with confined(device := resolve_device(args.device), args.multiprocessors):
        if args.device == "cpu":
            reports = [encoder_report(load(), args.checkpoint or args.model)]
        elif device.type == "cpu":
            raise EngineUnavailableError(f"{why_no_gpu()}; --device cpu and unet_bench time the CPU engine")
        else:
            kernels, name = Kernels.for_device(device), args.checkpoint or f"the {args.model} UNet"
            with torch.cuda.device(device):
                reports = [kernel_report(kernels), stage_report(kernels, load(), name)]
    print(*reports, sep="\n\n")
    return int(any(report.failures for report in reports))
