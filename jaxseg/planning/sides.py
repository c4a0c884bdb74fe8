"""Whether labels tell one side of the head from the other, so that a mirrored scan would be labelled wrongly.

A lesion may prefer a side or a height, and is still the same lesion when flipped. Anatomy is told from it by keeping
its order, or its place and size, from case to case.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxseg.data import outline
from jaxseg.data.task import Coding, Subject, Task

_MOST_CASES = 64
_ENDS = (("left", "right"), ("back", "front"), ("bottom", "top"))
_SIDE_WORDS = {"left", "right", "lh", "rh", "links", "rechts", "gauche", "droit", "droite"}
_SIDE_PAIRS = ({"l", "r"}, {"lt", "rt"}, {"sin", "dex"})
"""One of these alone may mean a lesion, or radiotherapy."""


class _Places(NamedTuple):
    """Of the lesion classes, in units of the tissue's radius of gyration. NaN where a case lacks the class."""

    offset: Float[np.ndarray, "class *case axis"]
    """From the tissue's centre."""
    variance: Float[np.ndarray, "class *case axis"]
    volume: Float[np.ndarray, "class *case"]


def sided_axes(training: Sequence[Subject], task: Task) -> dict[int, str]:
    """The axes that must not be flipped, each with the reason."""
    found = {0: "the classes are named for left and right"} if names_tell_sides(task.coding) else {}
    labelled = [subject for subject in training if any(subject.class_counts[1:])]
    if labelled:
        places = _places(labelled, task)
        for axis in range(3):
            if reason := next(_reasons(places, axis, task.coding.classes[1:]), None):
                found[axis] = reason
    return found


def is_anatomy(labelled: Sequence[Subject], task: Task) -> bool:
    """Whether the labels, taken together, keep their size and their place or its mirror image from case to case."""
    offsets, _, volumes = map(np.nan_to_num, _places(labelled, task))
    seen = volumes.sum(0) > 0
    if seen.sum() < 3:
        return False
    centres = (offsets * volumes[..., None]).sum(0)[seen] / volumes.sum(0)[seen, None]
    centres[:, 0] = abs(centres[:, 0])
    sizes = np.log([[sum(subject.class_counts[1:])] for subject in labelled])
    return _scatter(centres) < 0.4 and _scatter(sizes) < 0.5


def _places(labelled: Sequence[Subject], task: Task) -> _Places:
    measured = [_measure(subject, task) for subject in labelled[:: -(-len(labelled) // _MOST_CASES)]]
    return _Places(*(np.stack(field, 1) for field in zip(*measured, strict=True)))


def names_tell_sides(coding: Coding) -> bool:
    """Whether the names of the classes alone tell left from right."""
    names = [*coding.classes, *(name for name, _ in coding.regions)]
    words = {word.lower() for name in names for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    return bool(words & _SIDE_WORDS) or any(pair <= words for pair in _SIDE_PAIRS)


def _measure(subject: Subject, task: Task) -> _Places:
    classes, sample = len(task.coding.classes), outline.coarse(subject.brain.shape)
    tissue = outline.tissue(subject.image[sample], np.array(subject.brain[sample]))
    centre, deviation = outline.spread(tissue if tissue.any() else ~tissue)
    step = np.multiply(task.spacing, [side.step for side in sample])
    step /= np.linalg.norm((deviation + 0.5) * step)
    label = np.array(subject.label[sample])
    voxels = np.nonzero((label > 0) & (label < classes))
    offsets = (np.transpose(voxels) - centre) * step
    terms = np.ones(len(offsets)), *offsets.T, *offsets.T**2
    sums = np.transpose([np.bincount(label[voxels], term, classes)[1:] for term in terms])
    counts = np.where(sums[:, :1] > 0, sums[:, :1], np.nan)
    mean, squares = np.split(sums[:, 1:] / counts, 2, axis=1)
    return _Places(mean, squares - mean**2 + step**2 / 12, counts[:, 0] * step.prod())


def _reasons(places: _Places, axis: int, names: Sequence[str]) -> Iterator[str]:
    offset, variance, (low, high) = places.offset[..., axis], places.variance[..., axis], _ENDS[axis]
    ends = {-1: low, 1: high}
    for a, b in itertools.combinations(range(len(names)), 2):
        gaps = _known((offset[a] - offset[b]) / np.sqrt(variance[a] + variance[b]))
        # A few cases may agree on an order by chance, but hardly on the distance too.
        if (side := _side(gaps, fewest=2)) and (len(gaps) >= 8 or abs(gaps.mean()) > 3 * gaps.std(ddof=1)):
            yield f"{names[a]} lies nearer the {ends[side]} than {names[b]}, case after case"
    sides = [_side(_known(row), fewest=3) for row in offset / np.sqrt(variance)]
    if {-1, 1} <= set(sides):
        yield f"{names[sides.index(-1)]} keeps to the {low}, and {names[sides.index(1)]} to the {high}"
    for name, side, positions, volumes in zip(names, sides, places.offset, places.volume, strict=True):
        if side and _scatter(positions) < 0.35 and _scatter(np.log(volumes)[:, None]) < 0.45:
            yield f"{name} has the same size and place, towards the {ends[side]}, case after case"


def _known(rows: np.ndarray) -> np.ndarray:
    return rows[~np.isnan(rows).any(tuple(range(1, rows.ndim)))]


def _side(distances: Float[np.ndarray, " case"], fewest: int) -> int:
    """+1 or −1 if nine in ten of the distances, in standard deviations, are over 1 in that direction; else 0."""
    if len(distances) < fewest:
        return 0
    return int(np.mean(distances > 1) >= 0.9) - int(np.mean(distances < -1) >= 0.9)


def _scatter(rows: Float[np.ndarray, "case value"]) -> float:
    """The root-mean-square distance from the median, without the worst tenth, and enlarged where cases are few."""
    rows = _known(rows)
    squares = np.sort(np.square(rows - np.median(rows, axis=0)).sum(1))
    return squares[: len(rows) - len(rows) // 10].mean() ** 0.5 * (1 + 3 / len(rows))
