"""Loading the policies that `dpa replay` compares."""

from __future__ import annotations

import argparse
import copy
import itertools
import logging
from typing import Any

import torch

from dpa_ros.engine.select import INT8_ENGINES
from dpa_ros.errors import EngineUnavailableError, InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.policy import Policy
from dpa_ros.replay.compare import ComparedPolicy
from dpa_ros.replay.summary import RecordingSummary

logger = logging.getLogger(__name__)

MAX_VARIANTS = 16  # each holds its own weights


def load_variants(
    model: DiffusionPolicy, fingerprint: str, args: argparse.Namespace, summary: RecordingSummary | None
) -> list[ComparedPolicy]:
    """What the command line leaves open is as it was in the recording, if the source is one."""
    run = next(run for run in summary.runs if run.is_replayed) if summary else None
    if run is None or (made := run.provenance) is None:
        return _load(model, args, args.engines, args.device)
    sampling = made if made.fingerprint == fingerprint else run
    args = copy.copy(args)
    precision = made.precision if set(args.engines or ()) <= {"auto", *INT8_ENGINES} else "fp16"
    args.precision, args.threads = args.precision or [precision], args.threads or made.threads
    args.samplers, args.steps = args.samplers or [sampling.sampler or None], args.steps or [sampling.steps or None]
    if made.engine == "eager":  # whose order of summing goes by its threads
        torch.set_num_threads(made.threads)
    if args.engines in (None, [made.engine]):
        device = "cpu" if args.device == "auto" and made.device == "cpu" else args.device
        try:
            return _load(model, args, [made.engine], device)
        except EngineUnavailableError as error:
            if args.engines:
                raise
            logger.warning("The recording's engine is not used, so the bits may differ: %s", error)
    return _load(model, args, args.engines, args.device)


def _load(
    model: DiffusionPolicy, args: argparse.Namespace, engines: list[str] | None, device: str
) -> list[ComparedPolicy]:
    lists = engines or ["auto"], args.precision or ["fp16"], args.samplers or [None], args.steps or [None]
    combinations: list[tuple[Any, ...]] = list(itertools.product(*map(dict.fromkeys, lists)))
    if len(combinations) > MAX_VARIANTS:
        raise InputError(f"that makes {len(combinations)} combinations; compare at most {MAX_VARIANTS} at once")
    variants = []
    for engine, precision, sampler, steps in combinations:
        named, place = None if engine == "auto" else engine, "cpu" if engine == "cpu" else device
        policy = Policy(model, True, place, sampler, steps, engine=named, threads=args.threads, precision=precision)
        usual = "fp32" if policy.engine_name == "eager" else "fp16"
        variants.append(ComparedPolicy(policy, precision if policy.engine_name in INT8_ENGINES else usual))
    return variants
