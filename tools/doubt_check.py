"""Measure how well doubt ranks held-out cases by their Dice, as they are and with channels swapped or missing.

python -m tools.doubt_check --runs FOLD0 FOLD1 FOLD2 --data brats2018/
"""

import argparse
import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special, stats

from jaxseg.data import codings, nifti, prepare, restore
from jaxseg.data.cases import Case
from jaxseg.data.layouts import find_dataset
from jaxseg.data.task import Coding
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.inference import findings, remarks
from jaxseg.inference.segmenter import Segmenter
from jaxseg.metrics.overlap import confusion, dice
from jaxseg.storage import models
from jaxseg.storage.run_folder import RunFolder

SCORES = "entropy", "without notices", "doubt"


def variants(case: Case, number: int, spare: int) -> Iterator[tuple[str, Case]]:
    """The case, and its turn among the swaps and the losses."""
    names, files = sorted(case.channels), case.channels
    yield "as scanned", case
    if pairs := list(itertools.combinations(names, 2)):
        a, b = pairs[number % len(pairs)]
        yield "swapped", replace(case, channels=files | {a: files[b], b: files[a]})
        lost = names[number % len(names)]
        yield from [("missing", replace(case, channels={n: files[n] for n in names if n != lost}))] * bool(spare)


def measure(case: Case, coding: Coding, segmenter: Segmenter) -> dict[str, Any]:
    """The baseline is the mean entropy within the predicted mask."""
    assert case.label
    task = segmenter.models[0].task
    scan = prepare.load_scan(case, task, segmenter.spare_channels)
    notices = remarks.vet(scan, segmenter.models, True, "")
    ((_, found),) = segmenter.segment([scan])
    assert found.beliefs
    classes, truth = restore.labels_on_grid(found.labels, scan), nifti.read_labels(case.label)
    counts = confusion(codings.decode(truth.values, coding, case.label), classes, len(coding.classes))
    inside = found.beliefs.probabilities[:, found.labels.ravel()[found.beliefs.places] > 0]
    return {
        "dice": np.mean([dice(counts, region) for _, region in coding.regions]),
        "noticed": bool(notices),
        "entropy": special.entr(inside).sum(0).mean() if inside.size else np.inf,
        "without notices": findings.of_prediction(scan, found, classes, coding, ())["doubt"],
        "doubt": findings.of_prediction(scan, found, classes, coding, notices)["doubt"],
    }


def summary(rows: list[dict[str, Any]]) -> str:
    column = {key: [row[key] for row in rows] for key in rows[0]}
    ranks = ", ".join(f"{name} {stats.spearmanr(column[name], column['dice'])[0]:.2f}" for name in SCORES)
    means = f"Dice {np.mean(column['dice']):.2f}, doubt {np.mean(column['doubt']):.2f}"
    return f"{len(rows)} cases, {sum(column['noticed'])} with a notice; mean {means}; Spearman with Dice: {ranks}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", type=Path, required=True, help="the folds of a model")
    parser.add_argument("--data", type=Path, required=True, help="their scans, with labels on the same grid")
    args = parser.parse_args()
    runtime.start()
    logging.getLogger("jaxseg").setLevel(logging.ERROR)
    dataset, numbers = find_dataset(args.data), itertools.count()
    rows: dict[str, list[dict[str, Any]]] = {}
    for run in args.runs:
        segmenter, plan = Segmenter([models.load(run)], Team.on_this_host(), keep_beliefs=True), RunFolder(run).plan()
        assert plan and dataset.coding
        for case in (case for case in dataset.cases if case.id in plan["split"]["val"]):
            for how, given in variants(case, next(numbers), segmenter.spare_channels):
                rows.setdefault(how, []).append(row := measure(given, dataset.coding, segmenter))
                print(f"{case.id}, {how}: " + ", ".join(f"{key} {value:.3f}" for key, value in row.items()), flush=True)
    for how, each in (rows | {"all": list(itertools.chain(*rows.values()))}).items():
        print(f"{how}: {summary(each)}")


if __name__ == "__main__":
    main()
