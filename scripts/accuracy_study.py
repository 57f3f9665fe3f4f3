"""What fp16 and int8 cost trained policies, against eager's fp32: in actions, and in PushT's score on the same seeds.

    python scripts/accuracy_study.py demos.npz wide --json accuracy.json

It studies the bundled policy, and a wide one that it first trains into the folder. A folder that exists is used as it
is, and an interrupted run goes on from its finished episodes.
"""

from __future__ import annotations

import argparse
import logging
import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dpa_ros.bench.report import Report
from dpa_ros.bench.settings import MODEL_SIZES
from dpa_ros.bench.timing import describe_hardware
from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.native import check_destination, save_native
from dpa_ros.cli.arguments import output_files
from dpa_ros.cli.main import run_command
from dpa_ros.engine.quantise import Convolution, int8_layers
from dpa_ros.engine.select import resolve_device
from dpa_ros.errors import DpaError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.policy import Policy
from dpa_ros.pusht.evaluate.evaluation import Evaluation
from dpa_ros.pusht.evaluate.experiment import Experiment, Played
from dpa_ros.pusht.evaluate.play import Actor, Batched, Request, one_by_one
from dpa_ros.pusht.evaluate.results import summarise
from dpa_ros.pusht.evaluate.rollout import Observation, Rollout
from dpa_ros.pusht.train.batches import Batches
from dpa_ros.pusht.train.demos import load_demos
from dpa_ros.pusht.train.learner import Learner
from dpa_ros.pusht.train.recipe import TrainSettings, pusht_spec
from dpa_ros.spec import PRECISIONS, EncoderSpec, PolicySpec, SamplerSpec, UnetSpec
from dpa_ros.util.files import BENCHMARK_JSON
from dpa_ros.util.intervals import Estimate
from dpa_ros.util.text import Column, Row

RATE_FACTOR = 0.3  # of the bundled policy's learning rate, which is for a UNet an eighth as wide
UPDATES_AT_ONCE = {"cuda": 25, "cpu": 1}  # between two waits for the device

logger = logging.getLogger("accuracy_study")


def interval(estimate: Estimate, style: str) -> str:
    return f"{estimate.value:{style}} ({estimate.low:{style}} to {estimate.high:{style}})"


COLUMNS = [
    Column("policy", "policy"),
    Column("engine", "engine"),
    Column("precision", "precision"),
    Column("median_error", "median error", "{:.1e}".format),
    Column("largest_error", "largest error", "{:.1e}".format),
    Column("score", "score", lambda estimate: interval(estimate, ".3f")),
    Column("score_difference", "paired difference", lambda estimate: interval(estimate, "+.3f")),
]


def train_wide(args: argparse.Namespace, device: torch.device) -> None:
    """`dpa train`'s updates, but saved in fp32: its fp16 checkpoint would hide the rounding that is studied here."""
    check_destination(args.folder, overwrite=False)
    settings = TrainSettings(minutes=args.minutes, batch_size=args.batch_size)
    demos = load_demos(args.data).with_mirror_images()
    # Epsilon prediction on the cosine schedule is the usual choice, and the one that magnifies rounding most.
    spec = replace(
        pusht_spec(demos),
        encoders=(EncoderSpec(keypoints=32),),
        unet=UnetSpec(tuple(args.widths), time_size=128),
        sampler=SamplerSpec("ddim", steps=10, prediction="epsilon"),
    )
    torch.backends.cudnn.benchmark = True
    learner = Learner(spec, Batches(demos, spec, settings.batch_size, settings.seed, device), settings.seed, device)
    learner.rate_factor = RATE_FACTOR
    start, updates, progress = time.monotonic(), 0, 0.0
    while progress < 1:
        for _ in range(UPDATES_AT_ONCE[device.type]):
            learner.update(updates, progress)
            updates += 1
        if not math.isfinite(loss := learner.take_loss()):
            raise DpaError(f"the loss became {loss} by update {updates}; try another --batch-size")
        progress = settings.progress(updates, time.monotonic() - start)
    logger.info("Trained for %d updates of %d samples, to a loss of %.4f", updates, settings.batch_size, loss)
    save_native(learner.average, args.folder)


def study(model: DiffusionPolicy, evaluations: list[Evaluation]) -> list[Row]:
    """A row for each variant, and a last one for eager with another noise. The first variant is eager."""
    spec, device = model.spec, evaluations[0].device
    variants = [scored for evaluation in evaluations for scored in evaluation.scored]
    observations = [seen_in(played, spec) for _, played in sorted(variants[0].episodes.items())]

    def actions(actor: Actor, seed: int = 0) -> np.ndarray:
        noise = np.random.default_rng(seed).standard_normal((len(observations), *spec.noise_shape), np.float32)
        chunks = actor(dict(enumerate(map(Request, observations, noise))))
        return spec.action.normalise(np.stack(list(chunks.values())))

    def errors(others: np.ndarray) -> Row:
        largest = np.abs(others - exact).max(axis=(1, 2))
        return {"median_error": float(np.median(largest)), "largest_error": float(largest.max())}

    eager = Batched(model, spec, len(observations), device)
    exact, rows = actions(eager), summarise(variants)
    for row in rows[1:]:
        policy = Policy(model, device=str(device), engine=row["engine"], precision=row["precision"])
        row |= errors(actions(one_by_one(policy)))
    return [*rows, {"engine": "eager, another noise", "precision": "fp32", **errors(actions(eager, seed=1))}]


def seen_in(played: Played, spec: PolicySpec) -> Observation:
    """The observation before one of the episode's chunks."""
    seed = played.result.seed
    rollout = Rollout(spec, seed, played.result.steps)
    for chunk in played.chunks[: np.random.default_rng(seed).integers(len(played.chunks))]:
        rollout.execute(chunk)
    return rollout.observation()


def describe_quantised(model: DiffusionPolicy) -> str:
    int8 = int8_layers(model.unet, "int8")
    layers = {name: layer for name, layer in model.unet.named_modules() if isinstance(layer, Convolution)}
    share = sum(layer.weight.numel() for layer in int8) / sum(layer.weight.numel() for layer in layers.values())
    kept = ", ".join(name for name, layer in layers.items() if layer not in int8)
    return (
        f"{len(int8)} of the UNet's {len(layers)} convolutions are int8, with {share:.1%} of their weights; not {kept}"
    )


def run(args: argparse.Namespace) -> int:
    files, device = output_files(args, json=BENCHMARK_JSON), resolve_device(args.device)
    baseline = Experiment(args.episodes, max_steps=args.max_steps, engines=("eager",), device=args.device)
    ours = replace(baseline, engines=(args.engine,), precisions=PRECISIONS)
    bundled = load_model("pusht")
    Evaluation(bundled, ours)  # refuses an engine that cannot take part, before any training
    if not args.folder.exists():
        train_wide(args, device)
        torch.cuda.empty_cache()

    title = f"Against eager's fp32, over {args.episodes} PushT episodes, with 95 % intervals"
    report = Report("accuracy-study", title, describe_hardware(device), COLUMNS)
    report.notes.append("An error is a chunk's largest, in normalised units, on one observation from each episode.")
    finished = []
    for name, model in (("wide", load_model(args.folder)), ("pusht", bundled)):
        evaluations = [Evaluation(model, baseline), Evaluation(model, ours)]
        for evaluation in evaluations:
            evaluation.run()
        finished += evaluations
        report.rows += [{"policy": name, **row} for row in study(model, evaluations)]
        report.notes.append(f"{name}: {describe_quantised(model)}.")
        if "json" in files:
            report.save_json(files["json"])
    print(report)
    for evaluation in finished:
        evaluation.journal.remove()
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, default = parser.add_argument, "(default: %(default)s)"
    add("data", type=Path, help="demonstrations, as for `dpa train`")
    add("folder", type=Path, help="where the wide policy is kept")
    add("--minutes", type=float, default=1.5, help=f"of training {default}")
    add("--batch-size", type=int, default=128, help=f"samples in an update {default}")
    add("--widths", type=int, nargs="+", default=MODEL_SIZES["wide"][0], help=f"of the UNet {default}")
    add("--episodes", type=int, default=500, help=f"for each row {default}")
    add("--max-steps", type=int, default=Experiment.max_steps, help=f"control steps in an episode {default}")
    add("--engine", default="auto", help="default: the fastest here")
    add("--device", default="auto", help=f"auto, cpu, cuda or cuda:N {default}")
    add("--json", type=Path, help="save the results")
    args = parser.parse_args()
    logger.setLevel(logging.INFO)
    return run_command(lambda: run(args))


if __name__ == "__main__":
    raise SystemExit(main())
