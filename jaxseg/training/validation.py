"""The Dice of held-out subjects at the model's spacing."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxseg.data.task import Subject, Task
from jaxseg.inference.segmenter import Segmenter
from jaxseg.metrics import overlap
from jaxseg.metrics.overlap import Confusion


def present_dice(confusion: Confusion, task: Task) -> dict[str, float]:
    """Of the regions that the truth has."""
    dice = region_dice(confusion, task)
    return {name: dice[name] for name, classes in task.coding.regions if confusion[list(classes)].any()}


def region_dice(confusion: Confusion, task: Task) -> dict[str, float]:
    return {name: float(overlap.dice(confusion, classes)) for name, classes in task.coding.regions}


def confusion(subject: Subject, labels: np.ndarray, task: Task) -> Confusion:
    return overlap.confusion(subject.label, labels, len(task.coding.classes))


def score(segmenter: Segmenter, subjects: Sequence[Subject]) -> list[Confusion]:
    task = segmenter.models[0].task
    return [confusion(subject, found.labels, task) for subject, found in segmenter.segment(subjects)]


def mean_dice(cases: Collection[Confusion], task: Task) -> dict[str, float]:
    """Of the regions that some case's truth has."""
    present = present_dice(np.sum(list(cases), 0), task) if cases else ()
    each = [region_dice(counts, task) for counts in cases]
    return {region: float(np.mean([dice[region] for dice in each])) for region in present}
