"""What a model is trained to do, and the arrays it is trained on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import numpy as np
from jaxtyping import Bool, Float16, UInt8

from jaxseg.data.boxes import Box
from jaxseg.data.preprocessing import Preprocessing
from jaxseg.data.traits import Traits

if TYPE_CHECKING:
    from jaxseg.data.cases import Case

Shape = tuple[int, int, int]
Spacing = tuple[float, float, float]

IGNORED = 255
"""The class of a voxel that counts in no loss and no score."""


@dataclass(frozen=True)
class Coding:
    """How label files store classes. Class 0 is background.

    Codings of one task list their classes in the same order and differ in `values` alone.
    """

    name: str
    classes: tuple[str, ...]
    values: tuple[int, ...]
    """The value in a file of each class."""
    regions: tuple[tuple[str, tuple[int, ...]], ...]
    """What is scored: each region's name and its classes (not file values)."""
    ignore: int | None = None
    """The value in a file of voxels to leave out."""
    written: tuple[int, ...] = ()
    """The value in a prediction of each class, where nnU-Net's `regions_class_order` makes it another."""


@dataclass(frozen=True)
class Task:
    channels: tuple[str, ...]
    coding: Coding
    spacing: Spacing
    """Millimetres a voxel along the right, anterior and superior axes."""
    grid_channel: str
    """The channel on whose grid the training labels were drawn, and predictions are written."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    overruled: str | None = None
    """The coding that the training files' names suggested, if the user said that they have another."""
    numbered: tuple[str, ...] = ()
    """The channels that _0000, _0001, ... stand for, if the training data numbered them."""


@dataclass(frozen=True)
class Source:
    """The way back from a subject's arrays to its files."""

    case: "Case"
    coding: Coding
    """Of its label file."""
    box: Box
    """Where the arrays lie on the model's grid."""

    @property
    def label(self) -> Path:
        assert self.case.label
        return self.case.label


_Array = TypeVar("_Array")


class _Mapped(Generic[_Array]):
    """A field that takes an array, or a function that maps it from a file on each reading.

    A map holds a file descriptor for as long as it lives, and thousands of subjects would run out of them.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: _Array | Callable[[], _Array]) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type) -> _Array:
        if instance is None:
            raise AttributeError(self._name)  # tells the dataclass that the field has no default
        value = vars(instance)[self._name]
        return value() if callable(value) else value


@dataclass(frozen=True)
class Subject:
    """A labelled scan in RAS order at the task's spacing, cropped to the brain's box. Arrays may be memory maps."""

    id: str
    image: _Mapped[Float16[np.ndarray, "x y z channel"]] = _Mapped()
    """Standardised within the brain, and 0 outside it."""
    brain: _Mapped[Bool[np.ndarray, "x y z"]] = _Mapped()
    label: _Mapped[UInt8[np.ndarray, "x y z"]] = _Mapped()
    """Classes, or IGNORED."""
    class_counts: tuple[int, ...]  # type: ignore[misc]
    """Brain voxels of each class."""
    traits: Traits = field(default_factory=Traits)
    signature: str = ""
    """Its `identity.signature`, if it comes from the cache."""
    source: Source | None = None

    def seen_by(self, task: Task) -> Self:
        """As `Scan.seen_by`. A subject is prepared for one task."""
        return self
