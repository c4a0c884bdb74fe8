"""Centring brains in a window of one of a few sizes, so that little is compiled."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxseg.data.task import Shape, Spacing
from jaxseg.inference.model import Stage

_GRAIN = 32
_SMALL = ((32, 32, 32), (64, 64, 64), (96, 96, 96))
_LARGE = ((128, 128, 128), (160, 192, 160), (192, 224, 192))
"""These double without end. The last two hold an adult's brain and the MNI template at 1 mm."""
_ALIGNMENT = 64
"""A CPU device uses an array in place if it starts at a multiple of this, and otherwise copies it."""


def rounded_up(sides: ArrayLike, multiple: ArrayLike) -> Shape:
    x, y, z = (np.ceil(np.divide(sides, multiple)) * multiple).astype(int).tolist()
    return x, y, z


def fit(shapes: Iterable[Sequence[int]], multiple: int | Shape, least: Shape = (1, 1, 1)) -> Shape:
    """`least`, grown along each axis on which one of `shapes` does not fit."""
    needed = np.max([shape[:3] for shape in shapes], 0).tolist()
    grown = rounded_up(needed, np.lcm(multiple, np.maximum(np.multiply(multiple, _GRAIN) // np.max(multiple), 1)))
    x, y, z = (side if need <= side > 1 else more for need, side, more in zip(needed, least, grown, strict=True))
    return x, y, z


def needs(stages: Sequence[Stage]) -> tuple[Shape, Shape, bool]:
    """Of a window for all of `stages`: what its sides are multiples of, their least, and whether to `fit` it."""
    x, y, z = np.lcm.reduce([stage.network.multiples for stage in stages]).tolist()
    floors = [stage.least_window or (stage.sliding.patch if stage.sliding else (1, 1, 1)) for stage in stages]
    return (x, y, z), rounded_up(np.max(floors, 0), (x, y, z)), any(stage.least_window for stage in stages)


def series(spacing: Spacing) -> Iterator[np.ndarray]:
    thickness = np.round(np.divide(spacing, min(spacing)))
    cubes = itertools.chain(_SMALL, (np.multiply(sides, 2**k) for k in itertools.count() for sides in _LARGE))
    return (np.ceil(sides / thickness).astype(int) for sides in cubes)


def standard(shape: Sequence[int], spacing: Spacing, multiple: int | Shape, least: Shape = (1, 1, 1)) -> Shape:
    """The first of a series of nested windows that holds `shape` and `least`.

    Rounding each side on its own would give a window, and a compilation, for every combination of sides.
    """
    needed = np.maximum(shape[:3], least)
    sides = next(sides for sides in series(spacing) if (sides >= needed).all())
    sides = np.where(np.maximum(needed, _GRAIN) <= sides / 4, sides / 4, sides)  # a slab
    # An axis that the network halves less than the others may have very few slices.
    tight = np.minimum(sides, 2 ** np.ceil(np.log2(needed)))
    return rounded_up(np.where(np.less(multiple, np.max(multiple)), tight, sides), multiple)


def box(shape: Sequence[int], window: Shape) -> tuple[slice, ...]:
    return tuple(slice((side - n) // 2, (side - n) // 2 + n) for n, side in zip(shape[:3], window, strict=True))


def stack(arrays: Sequence[np.ndarray | None], window: Shape, like: Any) -> np.ndarray:
    """One window for each of `arrays`, empty for None, with the type and channels of `like`."""
    shape = (len(arrays), *window, *like.shape[3:])
    size = math.prod(shape) * like.dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    windows = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(like.dtype).reshape(shape)
    for target, array in zip(windows, arrays, strict=True):
        if array is not None:
            target[box(array.shape, window)] = array
    return windows
