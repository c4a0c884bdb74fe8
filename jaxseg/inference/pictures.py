"""A scan and its mask in three planes through a point, side by side in square pixels.

The planes are those of the scan's own grid that lie nearest to axial, coronal and sagittal, so a thick or oblique scan
is shown in the slices that were acquired. The patient's right is on the right.
"""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from jaxtyping import UInt8
from nibabel.affines import apply_affine
from PIL import Image

from jaxseg.data.colours import class_colour
from jaxseg.data.prepare import Scan

PLANES = {"axial": "LRAP", "coronal": "LRSI", "sagittal": "PASI"}
"""What lies at each one's left, right, top and bottom."""
_AXES = (0, 1), (0, 2), (1, 2)
"""The axes that run to the right and upwards in them."""
_MOST_PIXELS = 256
_NUDGE_MM = 0.002
"""So that a pixel halfway between two voxels shows the same one, whichever way a file's axes run."""
_ROOM = 1.1
"""Leaves a margin for the marks."""
_WINDOW = 0.5, 99.8
"""The percentiles of the tissue that are black and white."""


class Cut(TypedDict):
    """Where the pixels lie in the world, so that a mask on any grid can be drawn over them later."""

    side: int
    planes: list[list[list[float]]]
    """For each plane, in mm: the top left pixel, a step to the right, and a step down."""
    point: list[list[int]]
    """The column and row in which the other two planes cross each."""


def cut_through(scan: Scan, mm: Sequence[float]) -> Cut:
    affine, shape = scan.affine, np.array(scan.brain.shape)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    pixel = spacing.min() * math.ceil((spacing * shape).max() / spacing.min() / _MOST_PIXELS)
    side = math.ceil(_ROOM * (spacing * shape).max() / pixel)
    voxel = np.rint(apply_affine(np.linalg.inv(affine), mm)).clip(0, shape - 1)
    point, middle = apply_affine(affine, [voxel, (shape - 1) / 2])
    planes, crossings = [], []
    for right, up in _AXES:
        # Perpendicular even where a tilted gantry has sheared the grid.
        axes, lengths = np.linalg.qr(affine[:3, [right, up]] * [1, -1])
        steps = (axes * np.sign(np.diag(lengths))).T
        crossing = np.rint(steps @ (point - middle) / pixel + (side - 1) / 2).astype(int)
        planes.append([point - pixel * crossing @ steps, *(pixel * steps)])
        crossings.append(crossing.tolist())
    return Cut(side=side, planes=np.round(planes, 5).tolist(), point=crossings)


def sample(volume: np.ndarray, affine: np.ndarray, cut: Cut) -> np.ndarray:
    """The nearest voxel for each pixel of the three planes, and 0 beyond the volume."""
    within, voxels = _voxels(volume.shape, affine, cut)
    pixels = np.zeros(within.shape, volume.dtype)
    pixels[within] = volume[*voxels]
    return pixels


def greys(scan: Scan, cut: Cut) -> UInt8[np.ndarray, "channel row column"]:
    tissue, voxels = _voxels(scan.brain.shape, scan.affine, cut)
    places = np.ravel_multi_index(voxels, scan.brain.shape)
    tissue[tissue.copy()] = inside = scan.brain[*voxels]
    values = scan.image.reshape(scan.brain.size, -1).take(places[inside], 0).T.astype(np.float32, order="C")
    pictures = np.zeros((len(values), *tissue.shape), np.uint8)
    for picture, shown in zip(pictures, values if tissue.any() else (), strict=False):
        black, white = np.percentile(shown[:: 1 + len(shown) // 8192], _WINDOW)
        picture[tissue] = ((shown - black) * (255 / max(white - black, 1e-6))).clip(0, 255)
    return pictures


def as_jpeg(grey: UInt8[np.ndarray, "row column"]) -> str:
    return _address(Image.fromarray(grey), "jpeg", quality=70, optimize=True)


def as_overlay(classes: UInt8[np.ndarray, "row column"], count: int) -> str:
    """A PNG of `count` classes in their colours, clear elsewhere."""
    image = Image.fromarray(classes * (classes < count))
    image.putpalette(b"".join(bytes.fromhex(class_colour(index)[1:]) for index in range(count)))
    return _address(image, "png", transparency=0)


def _voxels(shape: Sequence[int], affine: np.ndarray, cut: Cut) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """The pixels that lie within a volume, and their voxels."""
    inverse, count = np.linalg.inv(affine), np.arange(cut["side"], dtype=np.float32)
    planes = np.array(cut["planes"])
    planes[:, 0] += _NUDGE_MM
    vectors = (planes @ inverse[:3, :3].T).transpose(1, 2, 0).astype(np.float32)
    corner, right, down = vectors[:, :, None, :, None]  # Each is [axis, row, plane, column].
    corner += inverse[:3, 3].reshape(3, 1, 1, 1) + 0.5
    places = ((corner + right * count) + down * count[:, None, None]).reshape(3, len(count), -1)
    within = ((places >= 0) & (places < np.reshape(shape, (3, 1, 1)).astype(np.float32))).all(0)
    return within, tuple(along[within].astype(np.intp) for along in places)


def _address(image: Image.Image, kind: str, **options: Any) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
