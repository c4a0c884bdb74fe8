"""The few measures of labelled scans that the recipe's rules read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from jaxseg import cleanup
from jaxseg.data import boxes
from jaxseg.data.task import IGNORED, Spacing, Subject, Task
from jaxseg.metrics.masks import bounding_box
from jaxseg.planning import sides

_SLIP_ML = 0.005
"""A smaller piece is taken for a slip of the pen, unless there is no other."""


@dataclass(frozen=True)
class Fingerprint:
    """Each is a median over the cases."""

    spacing: Spacing
    scan: Float[np.ndarray, " axis"]
    """In voxels, without the blank background."""
    anatomy: bool
    """Whether the labels keep their size and place from case to case, as organs do and lesions do not."""
    span: Float[np.ndarray, " axis"]
    """In millimetres: of all the labels if they are anatomy, and else of the largest lesion."""
    lesion_ml: float
    """The median over all lesions, large and small alike."""
    thinnest: float
    """The thickness of the thinnest class, in millimetres."""
    pose: float
    """The degrees by which the labels' long axis departs from its usual direction."""

    @classmethod
    def of(cls, subjects: Sequence[Subject], task: Task) -> "Fingerprint":
        """Some of `subjects` must have labels."""
        labelled = [subject for subject in subjects if any(subject.class_counts[1:])]
        labels = [np.where(subject.label == IGNORED, 0, subject.label) for subject in labelled]
        labels = [label[bounding_box(label > 0, 1)] for label in labels]
        classes, anatomy = len(task.coding.classes), sides.is_anatomy(labelled, task)
        lesions = [cleanup.true_lesions(label, tuple(range(1, classes)), task) for label in labels]
        spanned = [label > 0 if anatomy else own[-1].mask for label, own in zip(labels, lesions, strict=True)]
        volumes = [lesion.ml for own in lesions for lesion in own]
        counts, faces = np.stack([_sizes(label, classes, task.spacing) for label in labels], 1)
        present = [
            (count[count > 0], area[count > 0]) for count, area in zip(counts.T, faces.T, strict=True) if count.any()
        ]
        voxel = math.prod(task.spacing)
        return cls(
            task.spacing,
            np.median([subject.brain.shape for subject in subjects], 0),
            anatomy,
            np.median([boxes.shape_of(bounding_box(mask)) for mask in spanned], 0) * task.spacing,
            float(np.median([ml for ml in volumes if ml >= _SLIP_ML] or volumes)),
            # A sheet's thickness is twice its volume over its area, which voxels' faces overstate by about half.
            min(float(np.median(3 * count * voxel / area)) for count, area in present),
            _pose(spanned, task.spacing),
        )

    def at(self, spacing: Spacing) -> "Fingerprint":
        return replace(self, spacing=spacing, scan=np.ceil(self.scan * self.spacing / spacing))


def _sizes(label: np.ndarray, classes: int, spacing: Spacing) -> Float[np.ndarray, "2 class"]:
    """The voxels of each class but the background, and the area of their outer faces."""
    areas, padded = np.zeros(classes), np.pad(label, 1)
    for axis, step in enumerate(spacing):
        planes = np.moveaxis(padded, axis, 0)
        edge = planes[1:] != planes[:-1]
        areas += (
            np.bincount(np.hstack([planes[1:][edge], planes[:-1][edge]]), None, classes) * math.prod(spacing) / step
        )
    return np.stack([np.bincount(label.ravel(), None, classes), areas])[:, 1:]


def _pose(masks: Sequence[np.ndarray], spacing: Spacing) -> float:
    # Across thick slices, the extent says more about the slices than about the anatomy.
    steps = np.where(np.less(spacing, 3 * min(spacing)), spacing, 0)
    axes = np.array([_long_axis(np.argwhere(mask) * steps, centred=True) for mask in masks])
    return float(np.degrees(np.median(np.arccos(abs(axes @ _long_axis(axes, centred=False)).clip(0, 1)))))


def _long_axis(points: Float[np.ndarray, "point axis"], *, centred: bool) -> Float[np.ndarray, " axis"]:
    points = points - points.mean(0) * centred
    return np.linalg.eigh(points.T @ points).eigenvectors[:, -1]
