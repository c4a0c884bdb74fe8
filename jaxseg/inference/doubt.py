"""How far to trust a segmentation, without its truth. docs/review.md has the reasoning and the figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxseg.cleanup import Probabilities
from jaxseg.data.task import Coding

LEVELS = 50
"""Thresholds, evenly spaced from 0 to 1."""
FAINTEST = 0.5 / LEVELS
"""The lowest of them."""
_TRUST_AFTER_A_NOTICE = 0.5


@dataclass(frozen=True)
class Beliefs:
    """The network's probabilities, at the few voxels that are not plainly background."""

    shape: tuple[int, ...]
    places: Int[np.ndarray, " voxel"]
    """Flat indices into `shape`, in order."""
    probabilities: Float[np.ndarray, "class voxel"]

    @classmethod
    def where(cls, suspects: Bool[np.ndarray, "x y z"], at: Probabilities) -> "Beliefs":
        places = np.flatnonzero(suspects)
        return cls(suspects.shape, places, at(np.stack(np.unravel_index(places, suspects.shape), 1)).T)

    def of(self, classes: Sequence[int]) -> Float[np.ndarray, " voxel"]:
        """The probability of a region."""
        return self.probabilities[list(classes)].sum(0)

    def at(self, classes: Sequence[int], voxels: Int[np.ndarray, "3 some"]) -> Float[np.ndarray, " some"]:
        wanted = np.ravel_multi_index(tuple(voxels), self.shape, mode="clip")
        found = np.searchsorted(self.places, wanted)
        return np.pad(self.of(classes), (0, 1))[found] * (np.append(self.places, -1)[found] == wanted)


def expected_dice(probability: Float[np.ndarray, " voxel"], mask: np.ndarray) -> float:
    """The mask's mean Dice against `probability > t`, over thresholds t.

    Each voxel is then true as often as the network believes, and voxels err together, as they do along a boundary.
    An empty mask gets 1 less the highest probability.
    """
    levels = np.rint(probability * LEVELS).astype(np.intp)
    true, shared = (np.bincount(each, minlength=LEVELS + 1)[:0:-1].cumsum() for each in (levels, levels[mask]))
    sizes = true + np.count_nonzero(mask)
    return float(np.divide(2 * shared, sizes, out=np.ones(LEVELS), where=sizes > 0).mean())


def score(labels: np.ndarray, beliefs: Beliefs, coding: Coding, notices: int) -> float:
    """From 0 to 1: what the regions' mean Dice is expected to lack, with the trust halved for each notice."""
    chosen = labels.ravel()[beliefs.places]
    dice = [expected_dice(beliefs.of(classes), np.isin(chosen, classes)) for _, classes in coding.regions]
    return round(1 - float(np.mean(dice)) * _TRUST_AFTER_A_NOTICE**notices, 4)
