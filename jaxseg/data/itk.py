"""NRRD and MHA files, with 3D Slicer's segmentations among them, read through SimpleITK."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.data import forms
from jaxseg.errors import UserError, extra, require

ENDINGS = (".nrrd", ".mha")


def load(path: Path) -> Any:
    """As a NIfTI image whose voxels are read when they are asked for."""
    reader = _opened(path)
    size, components, segments = reader.GetSize(), reader.GetNumberOfComponents(), _segments(reader)
    if len(size) < 3:
        raise UserError(f"{path}: has the shape {'×'.join(map(str, size))}, but should hold one 3D volume")
    affine = np.eye(4)
    affine[:3, :3] = (np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    shape = (*size, components) if components > 1 and not segments else size

    def read() -> np.ndarray:
        import SimpleITK as sitk

        voxels = sitk.GetArrayFromImage(_attempt(reader.Execute, path))
        if components == 1:
            return voxels.T
        layers = np.moveaxis(voxels, -1, 0).T
        return _flattened(layers, segments, path) if segments else layers

    return forms.deferred_image(shape, forms.LPS @ affine, read)


def require_one_numbering(paths: Iterable[Path]) -> None:
    """Slicer numbers segments as they are added, so one value can mean oedema in one file and tumour in the next."""
    first: dict[str, tuple[int, Path]] = {}
    for path in paths:
        try:
            reader = _opened(path)
        except UserError:  # It is reported with its case.
            continue
        for index, value in enumerate(_values(_segments(reader))):
            if reader.HasMetaDataKey(key := f"Segment{index}_Name"):
                name = reader.GetMetaData(key).strip().casefold()
                known, source = first.setdefault(name, (value, path))
                require(
                    known == value or source == path or re.fullmatch(r"segment_\d+", name),
                    f"{path}: its segment {name!r} has the value {value}, and in {source} {known}; "
                    "give each segment the same value in every file",
                )


def _opened(path: Path) -> Any:
    path.stat()
    with extra("clinical", f"{path}: reading it"):
        import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    _attempt(reader.ReadImageInformation, path)
    return reader


def _attempt(step: Callable[[], Any], path: Path) -> Any:
    try:
        return step()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise UserError(f"{path}: damaged, or no {path.suffix[1:].upper()} file ({cause})") from error


def _segments(reader: Any) -> list[tuple[int, int]]:
    """The layer and the value of each of Slicer's segments. Before version 4.11, each had a layer to itself."""

    def field(index: int, name: str, default: int) -> int:
        key = f"Segment{index}_{name}"
        return int(reader.GetMetaData(key)) if reader.HasMetaDataKey(key) else default

    indices = itertools.takewhile(lambda index: reader.HasMetaDataKey(f"Segment{index}_ID"), itertools.count())
    return [(field(index, "Layer", index), field(index, "LabelValue", 1)) for index in indices]


def _values(segments: list[tuple[int, int]]) -> list[int]:
    values = [value for _, value in segments]
    return values if len(set(values)) == len(values) else list(range(1, len(values) + 1))


def _flattened(layers: np.ndarray, segments: list[tuple[int, int]], path: Path) -> np.ndarray:
    """Smaller segments lie on larger ones, so that nested regions all survive."""
    if not all(0 <= layer < layers.shape[3] for layer, _ in segments):
        raise UserError(f"{path}: its header has a segment in a layer that the file lacks")
    if (values := _values(segments)) != [value for _, value in segments]:
        logging.getLogger("jaxseg").warning(f"{path}: its layers repeat values, so its segments are numbered in order")
    sizes = [np.count_nonzero(layers[..., layer] == value) for layer, value in segments]
    labels = np.zeros(layers.shape[:3], np.int32, order="F")
    for index in np.argsort(np.negative(sizes), kind="stable"):
        layer, value = segments[index]
        labels[layers[..., layer] == value] = values[index]
    return labels
