"""NRRD and MHA files, with 3D Slicer's segmentations among them, read through SimpleITK."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.data import forms
from jaxseg.errors import UserError, extra

ENDINGS = (".nrrd", ".mha")


def load(path: Path) -> Any:
    """As a NIfTI image whose voxels are read when they are asked for."""
    path.stat()
    with extra("clinical", f"{path}: reading it"):
        import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))

    def attempt(step: Any) -> Any:
        try:
            return step()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise UserError(f"{path}: damaged, or no {path.suffix[1:].upper()} file ({cause})") from error

    attempt(reader.ReadImageInformation)
    size, components, segments = reader.GetSize(), reader.GetNumberOfComponents(), _segments(reader)
    if len(size) < 3:
        raise UserError(f"{path}: has the shape {'×'.join(map(str, size))}, but should hold one 3D volume")
    affine = np.eye(4)
    affine[:3, :3] = (np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    shape = (*size, components) if components > 1 and not segments else size

    def read() -> np.ndarray:
        voxels = sitk.GetArrayFromImage(attempt(reader.Execute))
        if components == 1:
            return voxels.T
        layers = np.moveaxis(voxels, -1, 0).T
        return _flattened(layers, segments, path) if segments else layers

    return forms.deferred_image(shape, forms.LPS @ affine, read)


def _segments(reader: Any) -> list[tuple[int, int]]:
    """The layer and the value of each of Slicer's segments. Before version 4.11, each had a layer to itself."""

    def field(index: int, name: str, default: int) -> int:
        key = f"Segment{index}_{name}"
        return int(reader.GetMetaData(key)) if reader.HasMetaDataKey(key) else default

    indices = itertools.takewhile(lambda index: reader.HasMetaDataKey(f"Segment{index}_ID"), itertools.count())
    return [(field(index, "Layer", index), field(index, "LabelValue", 1)) for index in indices]


def _flattened(layers: np.ndarray, segments: list[tuple[int, int]], path: Path) -> np.ndarray:
    """Smaller segments lie on larger ones, so that nested regions all survive."""
    if not all(0 <= layer < layers.shape[3] for layer, _ in segments):
        raise UserError(f"{path}: its header has a segment in a layer that the file lacks")
    values = [value for _, value in segments]
    if len(set(values)) < len(values):
        values = list(range(1, len(values) + 1))
        logging.getLogger("jaxseg").warning(f"{path}: its layers repeat values, so its segments are numbered in order")
    sizes = [np.count_nonzero(layers[..., layer] == value) for layer, value in segments]
    labels = np.zeros(layers.shape[:3], np.int32, order="F")
    for index in np.argsort(np.negative(sizes), kind="stable"):
        layer, value = segments[index]
        labels[layers[..., layer] == value] = values[index]
    return labels
