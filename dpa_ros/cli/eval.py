"""Score a PushT policy in the simulator, over many seeds.

Every combination of --engines, --precision, --samplers and --steps plays the same seeds, and is compared with the
first. After an interruption, the same command goes on from the episodes that had finished.
"""

from __future__ import annotations

import argparse
from dataclasses import fields
from pathlib import Path

from dpa_ros.cli import arguments
from dpa_ros.errors import InputError
from dpa_ros.pusht.evaluate.experiment import Experiment
from dpa_ros.util.files import BENCHMARK_JSON, EPISODES_CSV, EVALUATION_JSON, PLOT, VIDEO
from dpa_ros.util.signals import ending_as_ctrl_c


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "(default: %(default)s)"
    add("checkpoint", nargs="?", default="pusht", metavar="CHECKPOINT", help=f"{arguments.CHECKPOINT} {default}")
    add("--episodes", type=int, default=Experiment.episodes, metavar="N", help=f"for each combination {default}")
    add("--seed", type=int, default=Experiment.seed, metavar="N", help=f"the first episode's seed {default}")
    add("--noise-seed", type=int, default=Experiment.noise_seed, metavar="N", help=f"the sampler's seed {default}")
    add("--max-steps", type=int, default=Experiment.max_steps, metavar="N", help=f"the longest episode {default}")
    arguments.add_variants(parser)
    add("--task", help=arguments.TASK)
    add("--device", default=Experiment.device, help=arguments.DEVICE)
    add("--workers", type=int, metavar="N", help="simulator processes, or 0 for none (default: one a core, up to 16)")
    add("--batch-size", type=int, metavar="N", help="episodes at once (default: 16 on a CPU, 512 on a GPU)")
    add("--restart", action="store_true", help="drop the episodes of an interrupted run")
    add("--csv", type=Path, metavar="FILE", help="save each episode")
    add("--json", type=Path, metavar="FILE", help="save the summary and each episode")
    add("--video", type=Path, metavar="FILE", help="show the first combination's best and worst episodes (.gif, .mp4)")
    add("--plot", type=Path, metavar="FILE", help="draw score against latency (.png, .svg, .pdf)")
    add("--speed", action="store_true", help="time the simulator and the observation windows, and play no policy")


@ending_as_ctrl_c()
def run(args: argparse.Namespace) -> int:
    experiment = Experiment(**arguments.given(args, *(field.name for field in fields(Experiment))))
    report = BENCHMARK_JSON if args.speed else EVALUATION_JSON
    files = arguments.output_files(args, csv=EPISODES_CSV, json=report, video=VIDEO, plot=PLOT)
    if args.speed:
        if extra := sorted(files.keys() - {"json"}):
            raise InputError(f"--speed plays no episodes, so it has nothing for --{extra[0]}; use --json")
        from dpa_ros.bench.simulator import report_speed

        report_speed(files.get("json"))
        return 0
    from dpa_ros.cli.eval_report import evaluate_and_report

    return evaluate_and_report(args.checkpoint, experiment, files, restart=args.restart)
