"""Time each CUDA kernel beside its PyTorch twin, and each stage of a UNet step.

With --device cpu, it times the cpu engine's encoders beside ONNX Runtime instead. For whole steps and whole chunks,
use unet_bench.
"""

from __future__ import annotations

import argparse
from functools import partial

from dpa_ros.bench.settings import MODEL_SIZES, MULTIPROCESSORS
from dpa_ros.errors import EngineBrokenError, EngineUnavailableError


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
    from dpa_ros.engine.cuda.small_gpu import confined
    from dpa_ros.engine.select import resolve_device

    with confined(resolve_device(args.device), args.multiprocessors):
        return _bench(args)


def _bench(args: argparse.Namespace) -> int:
    import torch

    from dpa_ros.bench.encoders import encoder_report
    from dpa_ros.bench.kernels import kernel_report, stage_report
    from dpa_ros.bench.models import standard_model
    from dpa_ros.checkpoint import load_model
    from dpa_ros.engine.cuda.library import Kernels
    from dpa_ros.engine.select import resolve_device

    load = partial(load_model, args.checkpoint) if args.checkpoint else partial(standard_model, args.model)
    if args.device == "cpu":
        report = encoder_report(load(), args.checkpoint or args.model)
        print(report)
        return int(bool(report.failures))
    try:
        kernels = Kernels.for_device(resolve_device(args.device))
    except EngineBrokenError:
        raise
    except EngineUnavailableError as error:
        raise EngineUnavailableError(
            f"the CUDA kernels cannot run: {error}; --device cpu and unet_bench time the CPU engine"
        ) from error
    model = load()
    with torch.cuda.device(kernels.device):
        reports = kernel_report(kernels), stage_report(kernels, model, args.checkpoint or f"the {args.model} UNet")
    print(*reports, sep="\n\n")
    return int(any(report.failures for report in reports))
