"""Sorting scans onto a few shelves by their size, and whose turn it is on each shelf."""

import numpy as np
from numpy.typing import ArrayLike

from jaxseg.data.task import Shape

TURNOVER = 32
"""About the most subjects replaced after an epoch, which bounds the host memory that holds them ready."""
_MOST_SHELVES, _GRAIN = 4, 8
_WORTH_COMPILING = 2**24
"""The voxels that a further shelf must save. A half of all is always enough, and less than a tenth never is."""

Shelves = dict[Shape, list[int]]
"""The numbers of the subjects that are held in each box."""


def by_size(brains: ArrayLike, multiple: int | Shape, window: Shape) -> Shelves:
    """A few boxes within `window`, smallest first, that leave little padding around `brains`."""
    grain = np.lcm(multiple, _GRAIN)
    sizes = np.minimum(-(-np.array(brains) // grain) * grain, window)
    distinct, kind, counts = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
    growing = np.maximum.accumulate(distinct[distinct.prod(1).argsort(stable=True)])
    candidates = np.vstack([distinct, growing])
    voxels = np.where((distinct <= candidates[:, None]).all(-1), candidates.prod(1)[:, None], np.inf)
    chosen = [len(candidates) - 1]
    while len(chosen) < _MOST_SHELVES:
        paid = voxels[chosen].min(0)
        savings, total = np.maximum(paid - voxels, 0) @ counts, paid @ counts
        if savings.max() < np.clip(_WORTH_COMPILING, total / 10, total / 2):
            break
        chosen.append(int(savings.argmax()))
    shelf, shelves = voxels[chosen].argmin(0)[kind.ravel()], Shelves()
    for members in sorted((np.flatnonzero(shelf == k) for k in set(shelf)), key=lambda own: sizes[own].max(0).prod()):
        shelves.setdefault(tuple(sizes[members].max(0).tolist()), []).extend(members.tolist())
    return shelves


def slots_of(shelves: Shelves, slots: int) -> list[int]:
    """Each shelf's share of a pool of `slots`, rounded up."""
    subjects = sum(map(len, shelves.values()))
    return [-(-len(members) * _bounded(slots, shelves, subjects) // subjects) for members in shelves.values()]


def _bounded(slots: int, shelves: Shelves, subjects: int) -> int:
    """With fewer slots than shelves, all of them could be empty at once."""
    return min(max(slots, len(shelves)), subjects)


def residents(shelves: Shelves, slots: int, seed: int, epoch: int) -> list[list[int | None]]:
    """The subject in each slot of each shelf. They queue in a seeded order, round and round, and the oldest leave.

    All queues go round in the same time. A slot stays empty rather than give a scan of a rare size more than its share.
    """
    subjects, held = sum(map(len, shelves.values())), []
    if (slots := _bounded(slots, shelves, subjects)) == subjects:
        return [[*members] for members in shelves.values()]
    start = epoch * min(slots, TURNOVER)
    for members, room in zip(shelves.values(), slots_of(shelves, slots), strict=True):
        first, end = (place * len(members) // subjects for place in (start, start + slots))
        queue = np.random.default_rng(seed).permutation(members).tolist()
        places = first + (np.arange(room) - first) % room
        held.append([queue[place % len(queue)] if place < end else None for place in places])
    return held
