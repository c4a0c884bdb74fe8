"""Scoring held-out subjects whole, with the delivered model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.data.task import Subject, Task
from jaxseg.inference.segmenter import Segmenter
from jaxseg.metrics import overlap
from jaxseg.training.pictures import lesion_slice


def present_dice(confusion: np.ndarray, task: Task) -> dict[str, float]:
    """Of the regions that the truth has."""
    dice = region_dice(confusion, task)
    return {name: dice[name] for name, classes in task.coding.regions if confusion[list(classes)].any()}


def region_dice(confusion: np.ndarray, task: Task) -> dict[str, float]:
    return {name: float(overlap.dice(confusion, classes)) for name, classes in task.coding.regions}


@dataclass(frozen=True)
class Scored:
    confusion: np.ndarray
    dice: dict[str, float]
    picture: dict[str, Any]


def score(segmenter: Segmenter, subjects: Sequence[Subject]) -> dict[str, Scored]:
    model, results = segmenter.models[0], {}
    for subject, segmentation in segmenter.segment(subjects):
        confusion = overlap.confusion(subject.label, segmentation.labels, model.classes)
        picture = lesion_slice(subject)
        arrays = picture.arrays(case=subject.id, prediction=segmentation.labels[:, :, picture.plane].copy())
        results[subject.id] = Scored(confusion, region_dice(confusion, model.task), arrays)
    return results


def mean_dice(results: dict[str, Scored], task: Task) -> dict[str, float]:
    """Of the regions that some held-out truth has."""
    present = present_dice(np.sum([result.confusion for result in results.values()], 0), task) if results else ()
    return {region: float(np.mean([result.dice[region] for result in results.values()])) for region in present}


def examples(results: dict[str, Scored]) -> dict[str, dict[str, Any]]:
    """The pictures of the worst, median and best case by mean Dice."""
    ranked = sorted(results.values(), key=lambda result: sum(result.dice.values()))
    places = {"worst": 0, "median": len(ranked) // 2, "best": -1} if ranked else {}
    return {name: ranked[place].picture for name, place in places.items()}
