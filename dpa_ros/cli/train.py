"""Train a PushT policy from demonstrations.

Writes a native checkpoint with the moving average of the weights, in fp16. After an interruption,
the same command goes on from the last save.

With --improve it goes on from a trained policy, in rounds. The policy plays new starts in the simulator, and
then trains on its quickest successes and near misses as well as the demonstrations.
"""

from __future__ import annotations

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dpa_ros.cli import arguments
from dpa_ros.cli.main import memory_explained
from dpa_ros.errors import InputError
from dpa_ros.util.files import user_path
from dpa_ros.util.signals import handling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, help="the published pusht.zip or its .zarr folder, or an .npz (state, action, episode_ends)")
    add("out", type=Path, help="the checkpoint folder to write")
    budget = parser.add_mutually_exclusive_group().add_argument
    budget("--updates", type=int, default=22_000, metavar="N", help="train for N updates (default: %(default)s)")
    budget("--minutes", type=float, metavar="M", help="train for M minutes, with the learning rate fitted to them")
    add("--improve", metavar="CHECKPOINT", help="go on from this policy, which learns from its own successes")
    add("--rounds", type=int, metavar="N", help="of --improve, which share the updates or minutes (default: 12)")
    add("--starts", type=int, metavar="N", help="new starts that a round plays, four times each (default: 512)")
    add("--batch-size", type=int, default=256, metavar="N", help="samples in an update (default: %(default)s)")
    add("--seed", type=int, default=0, help="seeds the weights and the batches (default: %(default)s)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: %(default)s)")
    add("--save-every", type=float, default=60, metavar="S", help="seconds between saves (default: %(default)s)")
    add("--overwrite", action="store_true", help="start again, and replace the checkpoint in OUT")


def run(args: argparse.Namespace) -> int:
    with memory_explained(f"use a smaller --batch-size, or fewer {'episodes' if args.improve is None else '--starts'}"):
        return _train(args)


def _train(args: argparse.Namespace) -> int:
    from dpa_ros.pusht.train.demos import load_demos
    from dpa_ros.pusht.train.recipe import RoundSettings, TrainSettings

    settings = TrainSettings(args.updates, args.minutes, args.batch_size, args.seed)
    of_rounds = arguments.given(args, "rounds", "starts")
    if of_rounds and args.improve is None:
        raise InputError(f"--{next(iter(of_rounds))} belongs to --improve; name the checkpoint to go on from")
    plan = RoundSettings(**of_rounds)
    if not args.save_every >= 0:
        raise InputError(f"--save-every must be 0 or more seconds, not {args.save_every}")
    demos, out = load_demos(user_path(args.data)), user_path(args.out)

    from dpa_ros.engine.select import resolve_device
    from dpa_ros.pusht.train.loop import train
    from dpa_ros.pusht.train.rounds import improve

    device = resolve_device(args.device)
    learn = train if args.improve is None else partial(improve, args.improve, plan)
    with _stop_on_signal() as stop:
        outcome = learn(demos, out, settings, device, overwrite=args.overwrite, save_every=args.save_every, stop=stop)
    if not outcome.finished and not outcome.updates:
        print(f"Stopped before the first update, so {out} is as it was; run the same command again")
        return 130
    if not outcome.finished:
        how = "the command without --overwrite" if args.overwrite else "the same command"
        print(f"Stopped and saved after {outcome.updates} updates; run {how} to go on")
        return 130
    print(f"Wrote {out} after {outcome.updates} updates in {outcome.seconds:.0f} s")
    return 0


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the update end and be saved; a second one does not wait."""
    stop = threading.Event()

    def request_stop(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    with handling((signal.SIGINT, signal.SIGTERM), request_stop):
        yield stop
