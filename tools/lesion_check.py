"""Measure the clean-up: its scores on held-out cases, pasted second tumours, and the share of true lesions kept.

python -m tools.lesion_check --runs FOLD0 FOLD1 FOLD2 --data brats2018/ --masks ms_masks/
"""

import argparse
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from jaxseg.cleanup import Cleanup, Rule
from jaxseg.data import codings, nifti
from jaxseg.data.layouts import find_dataset
from jaxseg.data.subjects import load_subject
from jaxseg.data.task import Subject, Task
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.inference.segmenter import Segmentation, Segmenter
from jaxseg.metrics.cohorts import COHORTS
from jaxseg.metrics.masks import components
from jaxseg.metrics.scores import score_case
from jaxseg.storage import models
from jaxseg.storage.run_folder import RunFolder

PASTED_ML = (1, 1, 1.5, 2, 4.3)
FOUND = (0.5, 0.1)
"""Shares of a pasted tumour's region that count as finding it."""


def with_pasted(subject: Subject, task: Task, rng: np.random.Generator) -> tuple[Subject, np.ndarray]:
    """Balls of its own tumour copied to healthy brain, 2 cm from any other; and the number of each ball."""
    image, label, balls = np.array(subject.image), np.array(subject.label), np.zeros(subject.label.shape, np.uint8)
    spacing = np.array(task.spacing)
    for number, ml in enumerate(PASTED_ML, 1):
        radius = math.cbrt(750 * ml / math.pi)
        reach = np.ceil(radius / spacing).astype(int)
        offsets = np.argwhere(np.ones(2 * reach + 1)) - reach
        offsets = offsets[np.linalg.norm(offsets * spacing, axis=1) <= radius]
        inside = ndimage.minimum_filter(subject.label > 0, reach | 1, mode="constant")
        room = ndimage.minimum_filter(subject.brain, 2 * reach + 3, mode="constant")
        healthy = ~ndimage.maximum_filter(label > 0, 2 * np.ceil((radius + 20) / spacing).astype(int) + 1)
        sources, targets = np.argwhere(inside & room), np.argwhere(healthy & room)
        if len(sources) and len(targets):
            source, target = (tuple((rng.choice(centres) + offsets).T) for centres in (sources, targets))
            image[target], label[target], balls[target] = subject.image[source], subject.label[source], number
    return replace(subject, image=image, label=label), balls


def held_out(runs: Sequence[Path], data: Path) -> Iterator[tuple[Subject, Segmenter]]:
    dataset = find_dataset(data)
    for run in runs:
        model, plan = models.load(run), RunFolder(run).plan()
        assert plan and dataset.coding
        print(f"{run}: {(model.cleanup or Rule()).summary()}", flush=True)
        segmenter = Segmenter([model], Team.on_this_host(), keep_probabilities=True, raw=True)
        cases = (case for case in dataset.cases if case.id in plan["split"]["val"])
        yield from ((load_subject(case, model.task, dataset.coding), segmenter) for case in cases)


def both_ways(raw: Segmentation, rule: Rule, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The labels without the clean-up and with it, from one pass of the network."""
    return raw.labels, rule.apply(raw.labels, lambda voxels: np.asarray(raw.probabilities)[*voxels.T], task)[0]


def check_runs(runs: Sequence[Path], data: Path) -> None:
    scores: dict[str, list[tuple[float, float]]] = defaultdict(list)
    survived, rng = defaultdict(list), np.random.default_rng(0)
    for subject, segmenter in held_out(runs, data):
        task, rule = segmenter.models[0].task, segmenter.models[0].cleanup or Rule()
        pasted, balls = with_pasted(subject, task, rng)
        plain, (raw, cleaned) = (both_ways(found, rule, task) for _, found in segmenter.segment([subject, pasted]))
        for name, labels in zip(("raw", "cleaned"), plain, strict=True):
            regions = score_case(subject.label, labels, task.coding, task.spacing, COHORTS["GLI"]).regions
            scores[name] += [(region["dice"], region["lesion_dice"]) for region in regions.values()]
        for number, (region, classes) in itertools.product(np.unique(balls)[1:], task.coding.regions):
            truth, before, after = (np.isin(each[balls == number], classes) for each in (pasted.label, raw, cleaned))
            for share in FOUND:
                if truth.sum() * math.prod(task.spacing) > 50 and before[truth].mean() >= share:
                    survived[share, region].append(after[truth].sum() >= before[truth].sum() / 2)
    for name, rows in scores.items():
        print("{}: Dice {:.4f}, lesion-wise Dice {:.4f}".format(name, *np.mean(rows, 0)))
    for (share, region), kept in sorted(survived.items()):
        print(f"pasted {region}, of which --raw finds {share:.0%} or more: {sum(kept)} of {len(kept)} survive")


def check_masks(folder: Path) -> None:
    """Fit on each half of the masks, and clean the other half as if a network had barely found them."""
    files = [nifti.read_labels(path) for path in sorted(folder.glob("*.nii*"))]
    masks = [(file.values > 0).astype(np.uint8) for file in files]
    task = Task(("scan",), codings.CODINGS["binary"], files[0].grid.spacing, "scan")
    shares = []
    for half in itertools.combinations(range(len(masks)), len(masks) // 2):
        rule = Cleanup().fit([Subject("", masks[i], masks[i], masks[i], ()) for i in half], task)
        others = [mask for index, mask in enumerate(masks) if index not in half]
        lost = sum(len(rule.apply(mask, lambda at: np.full((len(at), 2), 0.5), task)[1]) for mask in others)
        shares.append(1 - lost / sum(len(components(mask > 0)[1]) - 1 for mask in others))
    print(f"lesions kept, over {len(shares)} choices: least {min(shares):.1%}, mean {np.mean(shares):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", type=Path, help="the folds of a glioma model")
    parser.add_argument("--data", type=Path, help="their labelled scans")
    parser.add_argument("--masks", type=Path, help="a folder of binary masks with many lesions")
    args = parser.parse_args()
    if bool(args.runs) != bool(args.data) or not (args.runs or args.masks):
        parser.error("give --runs and --data, or --masks, or all three")
    if args.runs:
        runtime.start()
        check_runs(args.runs, args.data)
    if args.masks:
        check_masks(args.masks)


if __name__ == "__main__":
    main()
