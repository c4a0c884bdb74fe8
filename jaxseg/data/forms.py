"""Where a NIfTI header puts its voxels: the qform, the sform and their unit."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np

from jaxseg.data.grids import Grid

EXTENT_MM = (1, 10_000)
"""The limits of a scan's longest side."""
LPS = np.diag([-1.0, -1, 1, 1])
"""Between the world of DICOM and ITK and that of NIfTI, either way."""

_UNITS = {1: ("metres", 1e3), 2: ("millimetres", 1.0), 3: ("microns", 1e-3)}
_METRES, _MILLIMETRES, _MICRONS = _UNITS
_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


def grid_of(image: Any) -> Grid:
    """By the sform, or the qform if that is unset."""
    to_mm = np.diag([*[_UNITS[_unit(image)][1]] * 3, 1])
    return Grid(tuple(map(int, image.shape[:3])), to_mm @ image.affine, tuple(to_mm @ a for a in _readings(image)))


def doubts(image: Any) -> list[str]:
    """What `grid_of` has to assume."""
    found = []
    stated, unit = _stated_unit(image), _unit(image)
    if unit != (stated or _MILLIMETRES):
        cause = f"it cannot be in {_UNITS[stated][0]}, as its header says" if stated else "its header names no unit"
        found.append(f"{cause}; going by its size, it is taken to be in {_UNITS[unit][0]}")
    if _unset(image.header):
        found.append("neither its qform nor its sform is set, so its axes are taken to run left, anterior and superior")
    return found


def copy(source: Any, target: Any) -> None:
    """Make every program place the `target` header's voxels where it places those of `source`."""
    for name in _FIELDS:
        target[name] = source[name]
    target["pixdim"][4 : target["dim"][0] + 1] = 1


def image_at(voxels: Any, affine: np.ndarray) -> nibabel.Nifti1Image:
    """With both forms set."""
    image = nibabel.Nifti1Image(voxels, affine)
    image.header.set_qform(affine, code="scanner")
    image.header.set_sform(affine, code="scanner")
    image.header.set_xyzt_units("mm")
    return image


@dataclass(frozen=True)
class Deferred:
    """The voxels of a file in another format, which are read only once their header has been checked."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype = np.dtype(np.float32)


def deferred_image(shape: tuple[int, ...], affine: np.ndarray, read: Callable[[], np.ndarray]) -> nibabel.Nifti1Image:
    return image_at(Deferred(shape, read), affine)


def _unset(fields: Any) -> bool:
    return not (fields["qform_code"] or fields["sform_code"])


def _stated_unit(image: Any) -> int | None:
    code = int(image.header["xyzt_units"]) & 7
    return code if code in _UNITS else None


def _unit(image: Any) -> int:
    """The header's, unless only another gives a size that a scan can have. Some programs write a unit at random."""
    extent = max(np.linalg.norm(image.affine[:3, :3], axis=0) * image.shape[:3])
    stated = _stated_unit(image)
    units = (stated, _MILLIMETRES) if stated else (_MILLIMETRES, _MICRONS, _METRES)
    return next((unit for unit in units if EXTENT_MM[0] <= extent * _UNITS[unit][1] <= EXTENT_MM[1]), units[0])


def _readings(image: Any) -> list[np.ndarray]:
    fields, affine = image.header, image.affine
    pixdim = np.array([*fields["pixdim"][1:4], 1], float)
    if _unset(fields):
        return [np.diag(pixdim * (-1, -1, 1, 1)), np.diag(pixdim)]  # ITK's, and the standard's
    found = []
    if fields["qform_code"]:
        with suppress(ValueError, nibabel.spatialimages.HeaderDataError):
            found.append(fields.get_qform())
    # ITK holds a rotation and a spacing, so it drops an sform's shear, and takes the spacing from pixdim.
    lengths = np.linalg.norm(affine[:3, :3], axis=0)
    if np.isfinite(directions := affine[:3, :3] / lengths).all():
        left, _, right = np.linalg.svd(directions)
        found += [nibabel.affines.from_matvec(left @ right * sizes, affine[:3, 3]) for sizes in (lengths, pixdim[:3])]
    return found
