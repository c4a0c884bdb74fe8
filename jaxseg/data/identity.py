"""Telling that two cases are of one patient, by their scans as well as their names."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


def signature(image: np.ndarray, brain: np.ndarray) -> str:
    """A short text that copies of a prepared scan nearly share."""
    return ""


@dataclass(frozen=True)
class Roster:
    """The patients that a model was trained on, in a form that may be shared."""

    @classmethod
    def of(cls, patients: Iterable[str], signatures: Iterable[str] = ()) -> "Roster":
        return cls()

    def __or__(self, other: "Roster") -> "Roster":
        return self

    def knows(self, patient: str | None, signature: str | None) -> bool:
        return False
