"""Train a model on a folder of scans. The same command resumes an unfinished run."""

import argparse
import sys
import time
from pathlib import Path

from jaxseg.commands import cli
from jaxseg.errors import require

_DEMO_STEPS = 180
_DEMO_SETTINGS = ("sampler.patch=32", "optimizer.rate=0.003")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg train", description=__doc__)
    add = parser.add_argument
    add("--config", required=True, help="the name of a shipped config, such as basass.py, or the path of your own")
    add("--data", type=Path, metavar="DIR", help="labelled cases, or a CSV manifest; without it, a demo on phantoms")
    add("--val", type=Path, metavar="DIR", help="validation cases; without it, --data is split by patient")
    add("--fold", metavar="K|all", help="hold out fold K, counted from 0, or nothing")
    add("--folds", type=cli.positive(int), metavar="N", help="how many folds there are (default: 5)")
    add("--splits", type=Path, metavar="FILE", help="take the folds from nnU-Net's splits_final.json")
    add("--labels", metavar="CODING", help="the label coding, where the files do not decide it")
    add("--out", type=Path, metavar="RUN", help="the run folder (default: a new one under runs/)")
    add("--from", type=Path, dest="start_from", metavar="RUN", help="fine-tune this model, also to other labels")
    add("--seed", type=int, default=0, metavar="S")
    cli.add_length(parser)
    cli.add_settings(parser)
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
    from jaxseg.devices import runtime, signals
    from jaxseg.training import experiment, launch, sources

    length, settings = experiment.Length(args.steps, args.minutes), args.set
    if not args.data:
        stages = ["", "locator.config."] if config.load(args.config).locator else [""]
        settings = [*(stage + setting for stage in stages for setting in _DEMO_SETTINGS), *settings]
        length = length if args.steps or args.minutes else experiment.Length(_DEMO_STEPS)
    recipe = launch.Recipe.of(args.config, settings, args.start_from)
    runtime.start(runtime.cpu_devices_for(recipe.config.sampler.batch))
    runtime.join_hosts(args.coordinator, args.processes, args.process_id)

    data = args.data or sources.demo_folder()
    if not args.data:
        launch.say(f"No --data given: this is a short demo on generated phantoms, which are in {data}")
        launch.say(f"Demo settings: {' '.join(_DEMO_SETTINGS)}")
    named = sources.Sources(data, args.val, args.labels, args.fold, args.folds, args.splits)
    problem, out = launch.prepare(recipe, named, args.seed, args.out)
    try:
        launch.run(recipe, problem, length, out, started)
    except signals.Stopped as stop:
        print(f"Stopped at step {stop.step}. To resume, run the same command with --out {out}", file=sys.stderr)
        return stop.status
    return 0
