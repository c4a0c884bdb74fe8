"""Train a model on a folder of scans. The same command resumes an unfinished run."""

import argparse
import itertools
import sys
import time
from pathlib import Path

from jaxseg import cli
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
    add("--seed", type=int, default=0, metavar="S")
    cli.add_length(parser)
    cli.add_settings(parser)
    hosts = parser.add_argument_group("several hosts (Slurm needs none of these)")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--processes", type=cli.positive(int), metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I")
    return parser


def _new_folder(name: str) -> Path:
    for number in itertools.count(1):
        folder = Path("runs") / f"{name}-{number}"
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def main(argv: list[str] | None = None) -> int:
    started = time.monotonic()
    args = _parser().parse_args(argv)
    require(0 <= args.seed < 2**32, "--seed must be at least 0 and below 2³²")
    require(args.fold or not args.folds, "--folds needs --fold, to say which one to hold out")
    require(args.data or not args.val, "--val needs --data")

    from jaxseg import config as configs
    from jaxseg import parallel, runtime
    from jaxseg.data import codings
    from jaxseg.training import experiment, signals, sources

    name, config = configs.find(args.config).stem, configs.load(args.config)
    length = experiment.Length(args.steps, args.minutes)
    if not args.data:
        stages = ["", "locator.config."] if config.locator else [""]
        config = configs.adjust(config, [stage + setting for stage in stages for setting in _DEMO_SETTINGS])
        length = length if args.steps or args.minutes else experiment.Length(_DEMO_STEPS)
    config = configs.adjust(config, args.set)
    runtime.start(runtime.cpu_devices_for(config.sampler.batch))
    runtime.join_hosts(args.coordinator, args.processes, args.process_id)

    def say(text: str) -> None:
        if parallel.is_leader():
            print(text, flush=True)

    data = args.data or sources.demo_folder()
    if not args.data:
        say(f"No --data given: this is a short demo on generated phantoms, which are in {data}")
        say(f"Demo settings: {' '.join(_DEMO_SETTINGS)}")
    problem = sources.gather(
        sources.Sources(data, args.val, args.labels, args.fold, args.folds or 5, args.splits),
        config,
        args.seed,
        quiet=not parallel.is_leader(),
    )
    task, out = problem.task, args.out or parallel.on_leader(lambda: _new_folder(name))
    say(f"Cases: {len(problem.train)} to train on, {len(problem.val)} held out")
    say(f"Channels: {', '.join(task.channels)} at {' x '.join(f'{mm:g}' for mm in task.spacing)} mm")
    say(f"Labels: {codings.describe(task.coding)}")
    devices = parallel.Team.for_batch(config.sampler.batch).devices
    say(f"Devices: {len(devices)} x {devices[0].device_kind}\nRun: {out}")
    try:
        outcome = experiment.run(problem, length, out, name, started, configs.fingerprint(args.config))
    except signals.Stopped as stop:
        print(f"Stopped at step {stop.step}. To resume, run the same command with --out {out}", file=sys.stderr)
        return stop.status
    finished = "Already finished" if outcome.already_finished else "Finished"
    say(f"{finished} in {outcome.seconds:.0f} s: {out / 'report.html'}")
    if outcome.dice:
        say("Held-out Dice: " + "  ".join(f"{region} {dice:.3f}" for region, dice in outcome.dice.items()))
    return 0


if __name__ == "__main__":
    cli.run(main)
