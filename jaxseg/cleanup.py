"""Removing false specks from a segmentation, no more boldly than the training labels' own lesions allow.

A piece is a 26-connected component of a region. docs/cleanup.md has the method and its figures.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, UInt8

from jaxseg.data import boxes
from jaxseg.data.task import Spacing, Subject, Task
from jaxseg.errors import require
from jaxseg.metrics.masks import bounding_box, components

Labels = UInt8[np.ndarray, "x y z"]
Probabilities = Callable[[Int[np.ndarray, "voxel 3"]], Float[np.ndarray, "voxel class"]]
"""The network's answer at some voxels. Only those of small pieces are asked for."""

_CUBE = 0.7
"""The side of the cube that confidence is averaged over, as a share of the side of a cube of the region's limit."""
_SOLID = 0.6
"""The mean confidence in such a cube that keeps any piece."""
_SURE, _FULL = 0.8, 0.9
"""A piece that reaches the limit also stays with this mean confidence, or if it fills this share of a cube."""
_ALWAYS = 4
"""A piece of this many times the limit stays, whatever it is like."""
_PART = 0.05
"""The share of its own lesion that keeps a piece of an inner region, as a small tumour's core, unless it is unsure."""

_UNSURE = 0.75
"""The confidence with which the network is expected to find a small true lesion."""
_FOUND = 0.25
"""The share of a faint enhancing tumour that the network is expected to find."""
_REACH_MM, _MASS_ML = 10, 0.25
"""A true piece this close to a larger one, of at least this volume, is a crumb of that lesion."""
_SLIP_ML = 0.01
"""A smaller true lesion is a slip of the pen, unless there are more of them than scans."""
_HALVINGS = 4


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
class Rule:
    """The thresholds in force. Without any, it removes nothing."""

    piece_ml: tuple[tuple[str, float], ...] = ()
    """For each region, the volume under which a piece must be both solid and confident to stay."""
    enhancing_ml: float = 0.0

    @classmethod
    def mildest(cls, rules: Sequence["Rule"]) -> "Rule":
        limits = [dict(rule.piece_ml) for rule in rules]
        least = tuple((region, min(own.get(region, 0.0) for own in limits)) for region in limits[0])
        return cls(least, min(rule.enhancing_ml for rule in rules))

    @classmethod
    def from_format_2(cls, component_share: float, enhancing_ml: float, task: Task) -> "Rule":
        """The training labels are gone, but those thresholds fell from 0.1 and 0.5 where small lesions mattered.

        Enhancing tumour that bore any threshold came in millilitres, as in gliomas and not in metastases.
        """
        limits = _halvings(Cleanup().piece_ml)
        enhancing_ml = enhancing_ml if _enhancing(task) else 0.0
        most = 10 * component_share if enhancing_ml else limits[-1] * (component_share >= 0.1)
        limit = next((limit for limit in limits if limit <= most), 0.0)
        return cls(tuple((region, limit) for region, _ in task.coding.regions), enhancing_ml)

    def summary(self) -> str:
        parts = []
        for limit in sorted({limit for _, limit in self.piece_ml if limit}, reverse=True):
            regions = [region for region, own in self.piece_ml if own == limit]
            named = ", ".join(regions) if len(regions) <= 6 else f"{len(regions)} regions"
            parts.append(f"{limit:g} ml ({named})")
        pieces = [f"thin and unsure pieces, at a limit of {', '.join(parts)}"] if parts else []
        enhancing = [f"a scan's ET under {self.enhancing_ml:g} ml"] if self.enhancing_ml else []
        return f"removes {'; '.join(pieces + enhancing) or 'nothing, as small lesions matter'}"

    def apply(self, labels: Labels, probabilities: Probabilities, task: Task) -> tuple[Labels, tuple[Removed, ...]]:
        """The cleaned labels, and what was removed, largest first."""
        labels = np.array(labels)
        outermost_first = sorted(task.coding.regions, key=lambda region: -len(region[1]))
        removed = [piece for region in outermost_first for piece in self._clean(labels, probabilities, task, *region)]
        return labels, tuple(sorted(removed, key=lambda piece: -piece.ml))

    def _clean(
        self, labels: Labels, probabilities: Probabilities, task: Task, region: str, classes: tuple[int, ...]
    ) -> Iterator[Removed]:
        """Relabel the region's false pieces in place."""
        limit = dict(self.piece_ml).get(region, 0.0)
        least_total = self.enhancing_ml if classes == _enhancing(task) else 0.0
        if not (limit or least_total):
            return
        outer = _outer(classes, task)
        pieces = _pieces(labels, classes, task.spacing)
        small = [piece for piece in pieces if piece.ml < max(_ALWAYS * limit, least_total)]
        if not small:
            return
        confidences = _confidences(small, classes, probabilities)
        parts = _parts_of_lesions(small, labels, outer[-1]) if outer else set()
        cores = {piece for piece in parts if confidences[piece].mean() >= _SOLID}
        false = {piece for piece in small if piece not in cores and not piece.stays(limit, confidences[piece])}
        if len(false) == len(pieces):
            false.remove(max(small, key=lambda piece: piece.ml * confidences[piece].mean() ** 2))
        faint = sum(piece.ml for piece in pieces if piece not in false) < least_total
        if faint:
            false = set(small) - parts

        # A piece joins its neighbours without leaving an outer region, whose own pieces have been judged.
        others = sorted(set(range(len(task.coding.classes))).intersection(*outer) - set(classes))
        for piece in filter(false.__contains__, small):
            votes = np.bincount(labels[piece.box][piece.shell()], minlength=len(task.coding.classes))[others]
            if votes.any() or (faint and others):
                labels[piece.box][piece.mask] = others[votes.argmax()]
                yield Removed(region, piece.ml, float(confidences[piece].mean()), tuple(piece.voxels.mean(0).tolist()))


@dataclass(frozen=True, kw_only=True)
class Cleanup:
    """Upper limits, which `fit` halves until the training labels can bear them."""

    piece_ml: float = 1.0
    """A region's piece under this must be both solid and confident to stay, and either up to four times this."""
    enhancing_ml: float = 0.5
    """Less enhancing tumour than this in a scan becomes the rest of the core. It needs regions named ET and TC."""
    lesions_lost: float = 0.05
    """The share of each region's true lesions that either may put at risk."""
    organ_fraction: float = 0.0
    """Of a region's median true lesion. If that is more than `piece_ml`, it takes its place."""

    def __post_init__(self) -> None:
        require(0 <= self.piece_ml < math.inf, "cleanup.piece_ml must be a volume of 0 or more")
        require(0 <= self.enhancing_ml < math.inf, "cleanup.enhancing_ml must be a volume of 0 or more")
        require(0 <= self.lesions_lost <= 1, "cleanup.lesions_lost must be between 0 and 1")
        require(0 <= self.organ_fraction <= 1, "cleanup.organ_fraction must be between 0 and 1")

    def fit(self, subjects: Sequence[Subject], task: Task) -> Rule:
        regions = task.coding.regions
        sample = min(100, max(10, 600 // len(regions)))
        labels = [subject.label for subject in subjects[:: math.ceil(len(subjects) / sample)]]
        labels = [np.array(label[bounding_box(label > 0)]) for label in labels]
        limits = tuple((region, self._fit_pieces(labels, classes, task)) for region, classes in regions)
        counts = [int(_within(label, _enhancing(task)).sum()) for label in labels]
        found = [_FOUND * _ml(count, task.spacing) for count in counts if count]
        return Rule(limits, self._bearable(self.enhancing_ml, lambda limit: [ml < limit for ml in found]))

    def _fit_pieces(self, labels: Sequence[Labels], classes: tuple[int, ...], task: Task) -> float:
        lesions = [lesion for label in labels for lesion in true_lesions(label, classes, task)]
        deliberate = [lesion for lesion in lesions if lesion.ml >= _SLIP_ML]
        if len(lesions) - len(deliberate) < len(labels):
            lesions = deliberate
        usual = float(np.median([lesion.ml for lesion in lesions] or [0]))
        most = self.piece_ml and max(self.piece_ml, float(f"{self.organ_fraction * usual:.2g}"))
        return self._bearable(most, lambda limit: [not lesion.stays(limit, _UNSURE) for lesion in lesions])

    def _bearable(self, most: float, lost: Callable[[float], list[bool]]) -> float:
        """The boldest limit that loses few enough lesions; none if there is no lesion to judge by."""
        bearable = (limit for limit in _halvings(most) if (each := lost(limit)) and np.mean(each) <= self.lesions_lost)
        return next(bearable, 0.0)


@dataclass(frozen=True, eq=False)
class _Piece:
    box: boxes.Box
    """With a voxel to spare on each side."""
    mask: Bool[np.ndarray, "x y z"]
    size: int
    spacing: Spacing

    @cached_property
    def ml(self) -> float:
        return _ml(self.size, self.spacing)

    @cached_property
    def voxels(self) -> Int[np.ndarray, "voxel 3"]:
        return np.argwhere(self.mask) + np.array([side.start for side in self.box])

    def number_in(self, numbers: Int[np.ndarray, "x y z"]) -> int:
        """Of the component that holds it."""
        return numbers[self.box][self.mask][0]

    def shell(self) -> Bool[np.ndarray, "x y z"]:
        grown = self.mask.copy()
        for planes in (grown, grown.swapaxes(0, 1), grown.swapaxes(0, 2)):  # For a speck, SciPy's filter is slow.
            planes[1:] |= planes[:-1]
            planes[:-1] |= planes[1:]
        return grown & ~self.mask

    def stays(self, limit: float, confidence: Float[np.ndarray, " voxel"] | float) -> bool:
        """False pieces are small, thin and unsure. The larger a piece, the less it must show that it is not."""
        if self.ml >= _ALWAYS * limit:
            return True
        cube = [max(1, round(_CUBE * math.cbrt(1000 * limit) / step)) for step in self.spacing]
        if self.ml >= limit and (np.mean(confidence) >= _SURE or self._fills(cube, 1.0, _FULL)):
            return True
        return self._fills(cube, confidence, _SOLID)

    def _fills(self, cube: Sequence[int], values: Float[np.ndarray, " voxel"] | float, least: float) -> bool:
        """Whether `values`, with 0 around the piece, average at least this much in some cube."""
        if self.size < least * math.prod(cube):
            return False
        field = np.zeros(self.mask.shape)
        field[self.mask] = values
        return bool(scipy.ndimage.uniform_filter(field, cube, mode="constant").max() >= least)


def _pieces(labels: Labels, classes: tuple[int, ...], spacing: Spacing) -> list[_Piece]:
    numbers, sizes = components(_within(labels, classes))
    pieces = []
    for number, tight in enumerate(scipy.ndimage.find_objects(numbers) if sizes.any() else (), 1):
        box = _widened(tight, (1, 1, 1))
        pieces.append(_Piece(box, numbers[box] == number, int(sizes[number]), spacing))
    return pieces


def true_lesions(labels: Labels, classes: tuple[int, ...], task: Task) -> list[_Piece]:
    """The largest piece of each lesion. Of an outermost region, the largest comes last."""
    pieces, outer = sorted(_pieces(labels, classes, task.spacing), key=lambda piece: piece.size), _outer(classes, task)
    if len(outer) > 1:  # the patches of one core, whereas the cores in one oedema or organ are lesions each
        cores, _ = components(_within(labels, outer[0]))
        largest = {piece.number_in(cores): piece for piece in pieces}
        lesions = (core.number_in(cores) for core in true_lesions(labels, outer[0], task))
        return [largest[number] for number in lesions if number in largest]
    masses = np.zeros(labels.shape, np.int32)
    for piece in pieces:
        masses[piece.box][piece.mask] = piece.size * (piece.ml >= _MASS_ML)
    reach = [max(0, round(_REACH_MM / step) - 1) for step in task.spacing]
    return [piece for piece in pieces if masses[_widened(piece.box, reach)].max() <= piece.size]


def _confidences(
    pieces: Sequence[_Piece], classes: tuple[int, ...], probabilities: Probabilities
) -> dict[_Piece, np.ndarray]:
    values = probabilities(np.concatenate([piece.voxels for piece in pieces]))[:, classes].sum(1)
    return dict(zip(pieces, np.split(values, np.cumsum([piece.size for piece in pieces[:-1]], dtype=int)), strict=True))


def _parts_of_lesions(pieces: Sequence[_Piece], labels: Labels, lesion: tuple[int, ...]) -> set[_Piece]:
    numbers, sizes = components(_within(labels, lesion))
    return {piece for piece in pieces if piece.size >= _PART * sizes[piece.number_in(numbers)]}


def _outer(classes: tuple[int, ...], task: Task) -> list[tuple[int, ...]]:
    """The regions that enclose one, from the inside out."""
    return sorted({own for _, own in task.coding.regions if set(classes) < set(own)}, key=len)


def _enhancing(task: Task) -> tuple[int, ...]:
    """The classes of enhancing tumour, if there is a core for it to join."""
    regions = dict(task.coding.regions)
    return regions.get("ET", ()) if set(regions.get("ET", ())) < set(regions.get("TC", ())) else ()


def _within(labels: Labels, classes: tuple[int, ...]) -> Bool[np.ndarray, "x y z"]:
    return np.isin(labels, np.array(classes, np.uint8), kind="sort")  # the default's table is several times slower


def _widened(box: boxes.Box, margins: Sequence[int]) -> boxes.Box:
    return tuple(slice(max(side.start - by, 0), side.stop + by) for side, by in zip(box, margins, strict=True))


def _halvings(most: float) -> list[float]:
    return [most / 2**count for count in range(_HALVINGS + 1)]


def _ml(voxels: int, spacing: Spacing) -> float:
    return voxels * math.prod(spacing) / 1000
