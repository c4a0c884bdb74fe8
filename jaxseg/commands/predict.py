"""Segment scans with a trained model, or an ensemble of several."""

import argparse
import sys
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg predict", description=__doc__)
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="a case folder, a folder of cases or a CSV manifest")
    add("--model", type=Path, action="append", required=True, metavar="RUN", help="repeat it for an ensemble")
    add("--out", type=Path, required=True, metavar="DIR", help="gets <case>.nii.gz for each case")
    add("--config", action="append", default=[], help="the config file that defines a network of your own")
    add("--labels", metavar="CODING", help="the coding to write (default: the input layout's, else the model's)")
    add("--mirror", action="store_true", help="average with the prediction for the mirrored scan")
    add("--raw", action="store_true", help="leave out the model's clean-up of small lesions")
    add("--probabilities", action="store_true", help="also write DIR/probabilities/<case>.nii.gz, a volume a class")
    add("--uncertainty", action="store_true", help="also write DIR/uncertainty/<case>.nii.gz: entropy, from 0 to 1")
    add("--volumes", action="store_true", help="also write DIR/volumes.csv, with each region's volume in ml")
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)

    from jaxseg import config
    from jaxseg.commands import progress
    from jaxseg.data import codings
    from jaxseg.devices import runtime
    from jaxseg.devices.parallel import Team
    from jaxseg.inference import batch
    from jaxseg.inference.segmenter import Segmenter
    from jaxseg.storage import models as stored

    configs = tuple(config.load(name) for name in args.config)
    models = [stored.load(path, configs) for path in args.model]
    outputs = batch.Outputs(args.out, args.probabilities, args.uncertainty, args.volumes)
    jobs = batch.plan(args.inputs, models[0].task, outputs, args.labels)
    for coding in dict.fromkeys(job.coding for job in jobs):
        print(f"Labels: {codings.describe(coding)}", flush=True)

    runtime.start(min(len(jobs), runtime.cpu_devices_for_scans()))
    team = Team(Team.on_this_host().devices[: len(jobs)])
    segmenter = Segmenter(models, team, args.mirror, args.probabilities or args.uncertainty, raw=args.raw)
    with progress.bar("predicting") as show, runtime.memory_advice("predict on a device with more memory"):
        failures = batch.run(jobs, segmenter, outputs, lambda done: show(done / len(jobs), f"{done}/{len(jobs)}"))
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    print(f"Segmented {len(jobs) - len(failures)} of {len(jobs)} cases into {args.out}")
    return 2 if failures else 0
