"""The slices that a run keeps for its report."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.data.task import IGNORED, Subject


@dataclass(frozen=True)
class Picture:
    subject: Subject
    plane: int

    def arrays(self, **extra: Any) -> dict[str, Any]:
        return {name: np.array(getattr(self.subject, name)[:, :, self.plane]) for name in ("image", "label")} | extra


def lesion_slice(subject: Subject) -> Picture:
    """The axial slice with the most lesion, or the middle one."""
    label = subject.label
    areas = ((label > 0) & (label != IGNORED)).sum((0, 1))
    return Picture(subject, int(areas.argmax()) if areas.any() else len(areas) // 2)


def error_slice(subject: Subject, predicted: np.ndarray, classes: tuple[int, ...]) -> Picture:
    """The axial slice in which most of a region is missed or false."""
    true, found = (np.isin(labels, classes, kind="sort") for labels in (subject.label, predicted))
    areas = ((true != found) & (subject.label != IGNORED)).sum((0, 1))
    return Picture(subject, int(areas.argmax())) if areas.any() else lesion_slice(subject)
