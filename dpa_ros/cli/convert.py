"""Write a checkpoint in the native format.

That is a folder with a readable policy.json, and just the weights that inference uses. Converting is optional: every
command takes the original too.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from dpa_ros.cli import arguments
from dpa_ros.util.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=arguments.CHECKPOINT)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a native checkpoint that is already at OUT")
    parser.add_argument("--fp16", action="store_true", help="round the weights to half the size; actions move slightly")


def run(args: argparse.Namespace) -> int:
    import torch

    from dpa_ros.checkpoint import load_model
    from dpa_ros.checkpoint.native import WEIGHTS_NAME, check_destination, save_native
    from dpa_ros.checkpoint.pitfalls import warn_of_sampler

    out = user_path(args.out).absolute()
    check_destination(out, overwrite=args.overwrite)
    dtype = torch.float16 if args.fp16 else torch.float32
    model = load_model(args.checkpoint)
    warn_of_sampler(model, model.spec.sampler)
    save_native(model, out, dtype=dtype, overwrite=args.overwrite)
    print(f"Wrote {out} ({(out / WEIGHTS_NAME).stat().st_size / 1e6:,.1f} MB)")
    return 0
