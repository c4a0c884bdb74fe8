"""Cross-validate a config, or compare several on the same folds. The same command resumes an unfinished study."""

import argparse
import itertools
import sys
from pathlib import Path

from jaxseg.commands import cli
from jaxseg.devices import children
from jaxseg.errors import require


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg study", description=__doc__)
    add = parser.add_argument
    add("--config", nargs="+", default=["quick.py"], help="default: quick.py; others are compared with the first")
    add("--data", type=Path, required=True, metavar="DIR", help="labelled cases, or a CSV manifest")
    add("--out", type=Path, default=Path("study"), metavar="DIR", help="gets the runs and results (default: study)")
    split = parser.add_mutually_exclusive_group()
    split.add_argument("--folds", type=cli.positive(int), default=1, metavar="K", help="1 is the first config's split")
    split.add_argument("--splits", type=Path, metavar="FILE", help="take the folds from nnU-Net's splits_final.json")
    split.add_argument("--val", type=Path, metavar="DIR", help="validation cases, instead of splitting --data")
    add("--seeds", type=cli.positive(int), default=1, metavar="N", help="repeat each run with N seeds")
    add("--labels", metavar="CODING", help="the label coding, where the files do not decide it")
    cli.add_length(parser)
    cli.add_settings(parser)
    return parser


def _train(arguments: list[str]) -> int:
    """A process for each run, which starts clean and has the devices that suit its batch."""
    return children.run([sys.executable, "-m", "jaxseg.train", *arguments])


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)

    from jaxseg import config as configs
    from jaxseg.planning import planner, splits
    from jaxseg.planning.request import Request
    from jaxseg.reporting import page, table
    from jaxseg.reporting.comparison import compare
    from jaxseg.storage import studies
    from jaxseg.storage.runs import Run

    names = {configs.find(config).stem: config for config in args.config}
    require(len(names) == len(args.config), "each --config needs a file name of its own")
    first, *_ = (configs.load(config, args.set) for config in args.config)
    folds = len(splits.folds_of([], 0, args.splits)) if args.splits else args.folds
    require(folds, f"{args.splits}: holds no folds")
    held_out = args.val or args.splits or folds > 1 or first.train_fraction < 1
    require(held_out, "a study needs held-out cases: give --folds, --splits or --val")
    shared = [
        f"--{flag}={getattr(args, flag)}"
        for flag in ("data", "val", "splits", "labels", "steps", "minutes")
        if getattr(args, flag)
    ]
    shared += ["--longer"] * args.longer + ["--set", *args.set, f"train_fraction={first.train_fraction}"]

    # Prepared here, so that the first config's minutes do not pay for everyone.
    planner.prepare_all(Request(args.config[0], args.data, args.val, args.labels, settings=tuple(args.set)))

    runs = []
    # Configs vary fastest, so that a study cut short still has whole comparisons.
    for seed, fold, name in itertools.product(range(args.seeds), range(folds), names):
        runs.append(studies.run_path(args.out, name, fold, seed))
        print(f"\n{name}, fold {fold}, seed {seed}", flush=True)
        split = [f"--fold={fold}"] if args.splits else [f"--folds={folds}", f"--fold={fold}"] if folds > 1 else []
        if status := _train([f"--config={names[name]}", f"--out={runs[-1]}", f"--seed={seed}", *split, *shared]):
            return status
    for name in names:
        studies.join_held_out([studies.run_path(args.out, name, fold, 0) for fold in range(folds)])
    results = compare([Run.load(run) for run in runs])
    page.write_page(results, args.out / "report.html", args.out / "figures")
    table.write_comparison(results, args.out / "comparison.csv")
    print(f"\n{table.summary(results)}\nReport: {args.out / 'report.html'}")
    return 0
