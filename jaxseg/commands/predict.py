"""Segment scans with a trained model, or an ensemble of several."""

import argparse
import sys
from pathlib import Path

from jaxseg.commands import cli


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg predict", description=__doc__)
    add = parser.add_argument
    add("inputs", nargs="*", type=Path, metavar="INPUT", help="a case, a DICOM study, a folder of them or a manifest")
    add("--model", type=Path, nargs="+", action="append", required=True, metavar="RUN", help="several make an ensemble")
    add("--out", type=Path, required=True, metavar="DIR", help="gets each mask, two tables and review.html")
    add("--config", action="append", default=[], help="the config file that defines a network of your own")
    add("--labels", metavar="CODING", help="the coding to write (default: the input layout's, else the model's)")
    add("--channel", nargs="+", action="extend", default=[], metavar="NAME=SERIES", help="choose DICOM series")
    add("--name", help="what to call the one case's files; a DICOM study's are not named after its folder")
    add("--brain-mask", type=Path, metavar="PATH", help="the one case's, or a folder with <case>.nii.gz for each")
    add("--no-align", dest="align", action="store_false", help="leave channels where their headers put them")
    add("--mirror", action="store_true", help="average with the prediction for the mirrored scan")
    add("--raw", action="store_true", help="leave out the model's clean-up of small lesions")
    add("--probabilities", action="store_true", help="also write DIR/probabilities/<case>.nii.gz, a volume a class")
    add("--uncertainty", action="store_true", help="also write DIR/uncertainty/<case>.nii.gz: entropy, from 0 to 1")
    add("--volumes", action="store_true", help=argparse.SUPPRESS)  # It is always written now.
    add("--allow-unfamiliar", action="store_true", help="also segment scans of another kind than the model's")
    return parser


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    args = (parser := _parser()).parse_args(argv)
    # An input may follow the series, as in `--channel t1=3 study/`.
    args.inputs += [Path(text) for text in args.channel if "=" not in text and Path(text).exists()]
    args.channel = [text for text in args.channel if Path(text) not in args.inputs]
    if not args.inputs:  # As in `--model RUN scans/`, where the option has taken them.
        from jaxseg.storage.studies import holds_models

        args.inputs = [path for _, *others in args.model for path in others if not holds_models(path)]
        args.model = [[first, *filter(holds_models, others)] for first, *others in args.model]
    if not args.inputs:
        parser.error("name a case, a folder of cases or a manifest")
    args.model = [path for paths in args.model for path in paths]
    return args


def main(argv: list[str] | None = None) -> int:
    args = _arguments(argv)
    cli.tune_for_scans()

    from jaxseg.data import codings
    from jaxseg.data.layouts.studies import describe
    from jaxseg.devices import progress, runtime, signals
    from jaxseg.devices.parallel import Team
    from jaxseg.inference.batch import Batch, find_jobs
    from jaxseg.inference.folder import MAPS, Folder
    from jaxseg.inference.segmenter import Segmenter
    from jaxseg.storage import models as stored
    from jaxseg.storage import studies

    configs = []
    if args.config:
        from jaxseg import config  # Late: it brings the samplers and optimisers.

        configs = [config.load(name) for name in args.config]
    args.model = studies.members(args.model)
    models = [stored.load(path, configs, verified=False) for path in args.model]
    options = {"assigned": args.channel, "name": args.name, "brain_mask": args.brain_mask}
    jobs, maps = (
        find_jobs(args.inputs, models[0].task, args.labels, **options),
        [kind for kind in MAPS if getattr(args, kind)],
    )
    for case in (job.case for job in jobs.values() if job.case.series):
        print(describe(case))
    for coding in dict.fromkeys(job.coding for job in jobs.values()):
        print(f"Labels: {codings.describe(coding)}", flush=True)
    batch = Batch(jobs, Folder(args.out), maps, args.allow_unfamiliar, args.align)
    cases = batch.plan(args.inputs)

    runtime.start()
    team = Team(Team.on_this_host().devices[: max(len(cases), 1)])
    verified = list(map(stored.verify, models, args.model))
    segmenter = Segmenter(verified, team, args.mirror, bool(maps), raw=args.raw, keep_beliefs=True)

    def on_done(done: int) -> None:
        show(done / len(cases), f"{done}/{len(cases)}")
        if received():  # Only between cases, so that the tables and the page are still written.
            sys.exit(128 + received())

    with (
        signals.deferred() as received,
        progress.bar("predicting") as show,
        runtime.memory_advice("predict on a device with more memory"),
    ):
        batch.run(cases, segmenter, on_done)

    for error in batch.errors:
        print(f"error: {error}", file=sys.stderr)
    kept = f", and kept the corrected masks of {len(batch.kept)}" if batch.kept else ""
    print(f"Segmented {len(batch.written)} of {len(jobs)} cases into {args.out}{kept}")
    if batch.written:
        print(f"Look them over in {args.out / 'review.html'}, which has the doubtful ones first")
    if seen := sum(bool(batch.trained_on[case_id]) for case_id in batch.written):
        print(f"The model was trained on {seen} of these cases, so their masks flatter it")
    return 2 if batch.errors else 0
