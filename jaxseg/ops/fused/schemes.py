"""A convolution along one axis, as the tables that the kernel follows. The input's gradient is another such table."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
"""Where Winograd's schemes evaluate their polynomials, besides infinity. Repeated planes vanish at −1."""
_POINTS_OF_FOUR = (0, 0.625, -0.625, 1.5, -1.5)
"""For four planes, these give 2.3 times the direct way's error in bfloat16, and the textbook's points 3.3 times."""


class Axis(NamedTuple):
    taps: int
    dilation: int
    down: int
    up: int
    backward: bool
    """From the output's cotangent to the input's."""

    @property
    def phases(self) -> tuple[int, int]:
        """The source's and the target's voxels in each cell of the coarser one's grid."""
        return (self.up, self.down) if self.backward else (self.down, self.up)


class Links(NamedTuple):
    """What each phase of a target cell reads, by `[target phase, link]`."""

    phase: np.ndarray
    cell: np.ndarray
    """Relative to the target's."""
    taps: np.ndarray
    """With a last axis that marks the taps whose sum weighs the link. Taps on one repeated voxel share a link."""


def links(axis: Axis, cells: int) -> Links:
    """Less those that reach outside from every cell, as all but one do across a single slice."""
    found: list[dict[tuple[int, int], np.ndarray]] = [defaultdict(lambda: np.zeros(axis.taps)) for _ in range(2)]
    for out, tap in np.ndindex(axis.up, axis.taps):
        cell, inner = divmod((out + axis.dilation * (tap - (axis.taps - 1) // 2)) // axis.up, axis.down)
        target, link = (inner, (out, -cell)) if axis.backward else (out, (inner, cell))
        if abs(cell) < cells:
            found[target][link][tap] = 1
    ordered = [sorted(each.items()) for each in found[: axis.phases[1]]]
    places = np.array([[link for link, _ in each] for each in ordered])
    return Links(places[..., 0], places[..., 1], np.array([[taps for _, taps in each] for each in ordered]))


class Scheme(NamedTuple):
    """Along x, a group of planes is mixed into terms, each is convolved in its plane, and they are mixed again."""

    reads: np.ndarray
    """`[group, plane]` of the source. Those outside it are zeros."""
    writes: np.ndarray
    """`[group, plane]` of the target. Those outside it are dropped."""
    before: np.ndarray
    """`[term, plane read]`."""
    taps: np.ndarray
    """`[term, tap]`."""
    after: np.ndarray
    """`[plane written, term]`."""


def schemes(axis: Axis, cells: int, most: int) -> list[Scheme]:
    """The direct way, and Winograd's for up to `most` planes at once."""
    return [_direct(axis, cells), *(_winograd(axis, cells, m) for m in range(2, most + 1, 2) if axis.taps == 3)]


def _direct(axis: Axis, cells: int) -> Scheme:
    (sources, targets), each, groups = axis.phases, links(axis, cells), np.arange(cells)[:, None]
    planes, before = _distinct((each.cell * sources + each.phase).ravel())
    after = np.eye(targets).repeat(each.cell.shape[1], 1)
    return Scheme(
        groups * sources + planes, groups * targets + range(targets), before, each.taps.reshape(-1, axis.taps), after
    )


def _winograd(axis: Axis, cells: int, m: int) -> Scheme:
    """On the repeated planes, if they are. One term is then always zero, and is left out."""
    starts = np.array([[x] for x in range(cells * axis.up) if x // axis.dilation % m == 0])
    read_once, written_once = (1, axis.up) if axis.backward else (axis.up, 1)
    reads, repeated = _distinct(np.arange(-1, m + 1) * axis.dilation // read_once)
    writes, summed = _distinct(np.arange(m) * axis.dilation // written_once)
    before, taps, after = _minimal_filter(_POINTS_OF_FOUR if (m, axis.up) == (4, 1) else _POINTS[: m + 1])
    before, taps, after = before @ repeated, taps[:, :: -1 if axis.backward else 1], summed.T @ after
    used = before.any(1) & after.any(0)
    return Scheme(
        starts // read_once + reads, starts // written_once + writes, before[used], taps[used], after[:, used]
    )


def _minimal_filter(finite: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """F(m, 3): m outputs of three taps from m + 2 products, as `after @ ((taps @ w) * (before @ x))`."""
    points, m = np.array(finite, float), len(finite) - 1
    others = [np.delete(points, k) for k in range(m + 1)]
    before = np.array([*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]])
    taps, after = (np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (3, m))
    taps[:-1] /= np.prod(points[:, None] - others, 1, keepdims=True)
    return before, taps, after.T


def _distinct(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct planes, and the matrix that lists them as given."""
    distinct, index = np.unique(planes, return_inverse=True)
    return distinct, np.eye(len(distinct))[index]
