"""Train a model on a folder of scans. The same command resumes an unfinished run."""

import argparse
import sys
import time
from pathlib import Path

from jaxseg.commands import cli
from jaxseg.errors import require

_DEMO_CASES, _DEMO_STEPS = 20, 180
_DEMO_SETTINGS = ("sampler.patch=32", "optimizer.rate=0.003")


def add_plan_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", default="quick.py", help="a shipped config's name (default: quick.py), or the path of your own")
    add("--val", type=Path, metavar="DIR", help="validation cases; without it, --data is split by patient")
    add("--fold", metavar="K|all", help="hold out fold K, counted from 0, or nothing")
    add("--folds", type=cli.positive(int), metavar="N", help="how many folds there are (default: 5)")
    add("--splits", type=Path, metavar="FILE", help="take the folds from nnU-Net's splits_final.json")
    add("--labels", metavar="CODING", help="the label coding, where the files do not decide it")
    cli.add_settings(parser)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg train", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="labelled cases, or a CSV manifest; without it, a demo on phantoms")
    add_plan_options(parser)
    add("--out", type=Path, metavar="RUN", help="the run folder (default: a new one under runs/)")
    add("--from", type=Path, dest="start_from", metavar="RUN", help="fine-tune this model, also to other labels")
    add("--seed", type=int, default=0, metavar="S")
    cli.add_length(parser)
    hosts = parser.add_argument_group("several hosts (Slurm needs none of these)")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--processes", type=cli.positive(int), metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I")
    return parser


def main(argv: list[str] | None = None) -> int:
    started = time.monotonic()
    args = _parser().parse_args(argv)
    require(args.data or not args.val, "--val needs --data")

    from jaxseg import config
    from jaxseg.data import phantoms
    from jaxseg.data.files import cache_folder
    from jaxseg.devices import parallel, runtime, signals
    from jaxseg.planning.request import Request
    from jaxseg.training import run

    demo = not args.data
    if demo:
        stages = ["", "locator.config."] if config.load(args.config).locator else [""]
        args.set = [*(stage + setting for stage in stages for setting in _DEMO_SETTINGS), *args.set]
        args.data, args.steps = cache_folder() / "phantoms", args.steps or (None if args.minutes else _DEMO_STEPS)
    request = Request.of(vars(args))
    if not request.start_from:
        request.configured()  # A bad setting is named before anything else is done.
    runtime.start()
    runtime.join_hosts(args.coordinator, args.processes, args.process_id)
    if demo:
        parallel.say(f"No --data given: this is a short demo on generated phantoms, which are in {args.data}")
        parallel.say(f"Demo settings: {' '.join(_DEMO_SETTINGS)}")
        if not (args.data / ".complete").exists():
            phantoms.write(args.data, _DEMO_CASES)
            (args.data / ".complete").touch()
    try:
        run.train(request, args.out, started, longer=args.longer)
    except signals.Stopped as stop:
        print(f"Stopped at step {stop.step}. To resume, run the same command with --out {stop.folder}", file=sys.stderr)
        return stop.status
    return 0
