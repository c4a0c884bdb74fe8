"""Boxes of voxels, and copies that are kind to the processor's cache."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Box = tuple[slice, ...]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def bounding(mask: np.ndarray) -> Box | None:
    """The smallest box around a 3D mask, or None if the mask is empty."""
    outer = int(np.argmax(np.abs(mask.strides)))  # reducing the outermost axis first reads memory in order
    plane = np.asarray(mask.any(axis=outer))
    if not plane.any():
        return None
    hits: list[Any] = [plane.any(axis=1), plane.any(axis=0)]
    hits.insert(outer, mask.any(axis=tuple(axis for axis in range(3) if axis != outer)))
    return tuple(slice(int(hit.argmax()), len(hit) - int(hit[::-1].argmax())) for hit in hits)


def union(boxes: Sequence[Box]) -> Box:
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))


def widened(box: Box, margin: int, shape: Sequence[int]) -> Box:
    return tuple(slice(max(0, s.start - margin), min(n, s.stop + margin)) for s, n in zip(box, shape, strict=True))


def within(inner: Box, outer: Box) -> Box:
    """`inner`, counted from the start of `outer`."""
    return tuple(slice(i.start - o.start, i.stop - o.start) for i, o in zip(inner, outer, strict=True))


def move(array: np.ndarray, old: Box, new: Box) -> np.ndarray:
    """The contents of `new`, given that `array` fills `old` and everything else is 0."""
    if old == new:
        return array
    result = np.zeros((*shape_of(new), *array.shape[3:]), array.dtype)
    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(old, new, strict=True))
    if min(shape_of(common)) > 0:
        result[within(common, new)] = array[within(common, old)]
    return result


def slabs(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of the first axis, small enough that temporaries stay in the processor's cache."""
    step = max(1, 2**17 // max(1, math.prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def copy_across(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Fill `target`, plane by plane: between NIfTI's memory order and NumPy's that is several times faster."""
    for y in range(target.shape[1]):
        target[:, y] = source[:, y]
    return target


def lines(volume: np.ndarray, axis: int, across: int = 12) -> np.ndarray:
    """An even sample of about `across`² whole lines along `axis`, one a row."""
    turned = np.moveaxis(volume, axis, 2)
    x, y = (max(1, length // across) for length in turned.shape[:2])
    return turned[x // 2 :: x, y // 2 :: y].astype(np.float32, order="C").reshape(-1, turned.shape[2])


def sample(volume: np.ndarray, count: int = 40_000) -> np.ndarray:
    """An even sample of roughly `count` voxels."""
    step = max(1, round((volume.size / count) ** (1 / 3)))
    steps = (min(step, max(1, length // 8)) for length in volume.shape)
    return volume[tuple(slice(each // 2, None, each) for each in steps)].astype(np.float32, order="C").ravel()


def crop(array: np.ndarray, box: Box, keep: np.ndarray) -> tuple[np.ndarray, Box]:
    """`array`, which fills `box`, cut down to the voxels of `keep`, and the box of that. It is empty if they are."""
    tight = bounding(keep) or whole((0, 0, 0))
    return array[tight], tuple(slice(b.start + t.start, b.start + t.stop) for b, t in zip(box, tight, strict=True))


def between(marked: np.ndarray) -> np.ndarray:
    """For each row, all from its first marked voxel to its last."""
    place = np.arange(marked.shape[1], dtype=np.int16)
    first, last = marked.argmax(1).astype(np.int16), place[-1 - marked[:, ::-1].argmax(1)]
    return (place >= first[:, None]) & (place <= np.where(marked.any(1), last, -1)[:, None])
