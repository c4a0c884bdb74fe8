"""Removing specks from a segmentation, no more boldly than the training labels allow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int, UInt8
from scipy import ndimage

from jaxseg.data import boxes
from jaxseg.data.task import IGNORED, Subject, Task
from jaxseg.errors import require

HARM = 0.005
"""The mean Dice that a rule may cost, judged from the training labels."""
_SAMPLE = 100
_HALVINGS = 6


def components(found: Bool[np.ndarray, "x y z"]) -> tuple[Int[np.ndarray, "x y z"], Int[np.ndarray, " number"]]:
    """The number of each voxel's 26-connected component, and each number's size. 0 is the rest, and has size 0."""
    # SciPy rather than cc3d, so that training needs no more than a GPU image holds.
    numbers, _ = ndimage.label(found, np.ones((3, 3, 3)))
    return numbers, np.bincount(numbers[found], minlength=1)


@dataclass(frozen=True)
class Removed:
    """A piece that the clean-up took out of a region."""

    region: str
    ml: float
    confidence: float
    """The network's mean probability of the region, over the piece."""
    centre: tuple[float, float, float]
    """In voxels of the scan's arrays."""


@dataclass(frozen=True)
class Cleanup:
    component_share: float = 0.1
    """A lesion smaller than this share of the scan's largest is dropped."""
    enhancing_ml: float = 0.5
    """Less enhancing tumour than this in a scan becomes the rest of the core. It needs regions named ET and TC."""

    def __post_init__(self) -> None:
        require(0 <= self.component_share <= 1, "cleanup.component_share must be between 0 and 1")
        require(self.enhancing_ml >= 0, "cleanup.enhancing_ml cannot be negative")

    @classmethod
    def mildest(cls, rules: Sequence["Cleanup"]) -> "Cleanup":
        return cls(min(rule.component_share for rule in rules), min(rule.enhancing_ml for rule in rules))

    def summary(self) -> str:
        return str(self)

    def apply(self, labels: UInt8[np.ndarray, "x y z"], task: Task) -> UInt8[np.ndarray, "x y z"]:
        labels = np.array(labels)
        lesions = _around_lesions(labels)
        numbers, sizes = components(lesions > 0)
        lesions[(sizes < self.component_share * sizes.max())[numbers]] = 0
        enhancing, core = _enhancing(lesions, task)
        if _ml(enhancing, task) < self.enhancing_ml:
            lesions[enhancing] = core
        return labels

    @classmethod
    def from_format_2(cls, component_share: float, enhancing_ml: float, task: Task) -> "Cleanup":
        return cls(component_share, enhancing_ml)

    def fit(self, subjects: Sequence[Subject], task: Task) -> "Cleanup":
        """Each threshold halved until it does the subjects' true lesions no `HARM`.

        So they fall where small lesions matter, as in white-matter disease.
        """
        sizes, volumes = [], []
        for subject in subjects[:: math.ceil(len(subjects) / _SAMPLE)]:
            lesions = _around_lesions(np.where(subject.label == IGNORED, 0, subject.label))
            if lesions.any():
                sizes.append(components(lesions > 0)[1])
                volumes.append(_ml(_enhancing(lesions, task)[0], task))

        def dice_lost(share: float) -> list[float]:
            dropped = (own[own < share * own.max()].sum() / own.sum() for own in sizes)
            return [part / (2 - part) for part in dropped]

        def enhancing_lost(ml: float) -> list[float]:
            # A real one may be detected only in part, just under the threshold. A scan without any gains half the time.
            return [(min(2 * ml / (ml + own), 1) if own else -0.5) / len(task.coding.regions) for own in volumes]

        return Cleanup(_harmless(self.component_share, dice_lost), _harmless(self.enhancing_ml, enhancing_lost))


Rule = Cleanup


def _harmless(threshold: float, harms: Callable[[float], list[float]]) -> float:
    candidates = (threshold / 2**halvings for halvings in range(_HALVINGS + 1))
    return next((candidate for candidate in candidates if np.mean(harms(candidate) or [0]) <= HARM), 0.0)


def _around_lesions(labels: np.ndarray) -> np.ndarray:
    return labels[boxes.bounding(labels > 0) or boxes.whole((1, 1, 1))]


def _enhancing(labels: np.ndarray, task: Task) -> tuple[np.ndarray, int]:
    """Where the enhancing tumour is, and the class that it would otherwise be."""
    regions = dict(task.coding.regions)
    others = [k for k in regions.get("TC", ()) if k not in regions.get("ET", ())]
    return np.isin(labels, regions.get("ET", ()) if others else ()), min(others, default=0)


def _ml(voxels: np.ndarray, task: Task) -> float:
    return np.count_nonzero(voxels) * math.prod(task.spacing) / 1000
