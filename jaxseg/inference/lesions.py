"""A mask's volumes and lesions, on its own grid. A lesion is a 26-connected piece of a region."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

import numpy as np
from jaxtyping import Float, Int, UInt8
from nibabel.affines import apply_affine

from jaxseg.data.grids import Grid
from jaxseg.data.task import Coding
from jaxseg.metrics.masks import bounding_box, components

Confidence = Callable[[Sequence[int], Int[np.ndarray, "3 voxel"]], Float[np.ndarray, " voxel"]]
"""The network's probability of some classes together, at voxels of the mask."""


class Lesion(TypedDict):
    region: str
    ml: float
    confidence: float | None
    """The network's mean probability of the region over it, if that is known."""
    voxel: list[int]
    """Its centre of mass, on the mask's grid."""
    mm: list[float]


def measure(
    classes: UInt8[np.ndarray, "x y z"], coding: Coding, grid: Grid, confidence: Confidence | None = None
) -> tuple[dict[str, float], list[Lesion]]:
    """Each region's volume in ml, and the lesions, region by region and the largest first."""
    outer = bounding_box(classes != 0)
    classes, volumes, found = np.ascontiguousarray(classes[outer]), {}, []
    for name, region in coding.regions:
        mask = np.isin(classes, np.array(region, np.uint8), kind="sort")
        volumes[name] = round(int(np.count_nonzero(mask)) * grid.voxel_ml, 3)
        if not mask.any():
            continue
        mask = mask[box := bounding_box(mask)]
        numbers, sizes = components(mask)
        voxels = np.stack(np.nonzero(mask)) + [[a.start + b.start] for a, b in zip(outer, box, strict=True)]
        owners, sizes = numbers[mask] - 1, sizes[1:]
        centres = np.stack([np.bincount(owners, along) / sizes for along in voxels], 1)
        sure = np.bincount(owners, confidence(region, voxels)) / sizes if confidence else [None] * len(sizes)
        found += listed(grid, zip([name] * len(sizes), sizes * grid.voxel_ml, sure, centres, strict=True))
    return volumes, found


def listed(grid: Grid, pieces: Iterable[tuple[str, float, float | None, np.ndarray]]) -> list[Lesion]:
    """From each piece's region, volume, confidence and centre in voxels. The largest comes first."""
    return [
        Lesion(
            region=region,
            ml=round(float(ml), 6),
            confidence=None if confidence is None else round(float(confidence), 3),
            voxel=np.rint(centre).astype(int).tolist(),
            mm=apply_affine(grid.affine, centre).round(1).tolist(),
        )
        for region, ml, confidence, centre in sorted(pieces, key=lambda piece: -piece[1])
    ]
