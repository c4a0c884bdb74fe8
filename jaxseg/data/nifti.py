"""Reading and writing NIfTI files. nibabel handles the headers; voxels go through ISA-L, which is faster than zlib."""

import json
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from jaxseg.data import files, records
from jaxseg.data.codings import CODINGS, whole_numbers
from jaxseg.data.grids import Grid, check_size
from jaxseg.data.task import Coding
from jaxseg.errors import UserError

_CHUNK = 2**19
_MARK = b"jaxseg labels="
_NOTE = b"jaxseg note="
_DAMAGE: Any = (OSError, EOFError, ValueError, OverflowError, zlib.error, IsalError, ImageFileError, HeaderDataError)


@dataclass(frozen=True)
class Header:
    """A file whose header is sound. That proves nothing about its voxels."""

    path: Path
    grid: Grid
    volumes: int
    image: Any


@dataclass(frozen=True)
class LabelFile:
    path: Path
    values: np.ndarray
    """Integers, in the file's own axis order."""
    affine: np.ndarray
    coding: Coding | None = None
    """The coding that `write` recorded, if any."""
    note: dict[str, Any] | None = None

    @property
    def grid(self) -> Grid:
        return Grid(self.values.shape, self.affine)

    @property
    def spacing(self) -> tuple[float, float, float]:
        return self.grid.spacing


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file, or no permission to read it") from error
    except _DAMAGE as error:
        raise UserError(f"{path}: damaged, or not a NIfTI file ({' '.join(str(error).split())})") from error


def read_header(path: Path, volumes: int = 1) -> Header:
    """Check that `path` claims to hold that many 3D volumes, of a sane size and position."""
    with _reading(path), np.errstate(all="ignore"):
        image: Any = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Pair):
        raise UserError(f"{path}: not a NIfTI file, but a {type(image).__name__}")
    return _checked(image, path, volumes)


def header_in_memory(voxels: np.ndarray, affine: Any, name: str, fields: Any = None) -> Header:
    """A volume that is in no file, checked as one would be. Messages call it `name`."""
    if affine is None or voxels.dtype.kind not in "biuf":
        raise UserError(f"{name}: needs an affine, and voxels that are real numbers")
    voxels = voxels.astype(np.uint8 if voxels.dtype == bool else _working_type(voxels.dtype), copy=False)
    with _reading(Path(name)), np.errstate(all="ignore"):
        image = nibabel.Nifti1Image(
            voxels, np.asarray(affine), fields if isinstance(fields, nibabel.Nifti1Header) else None
        )
    return _checked(image, Path(name), 1)


def _working_type(stored: np.dtype) -> np.dtype:
    return stored.newbyteorder("=") if stored.kind in "iu" and stored.itemsize <= 2 else np.dtype(np.float32)


def _checked(image: Any, path: Path, volumes: int) -> Header:
    shape = tuple(map(int, image.shape))
    if len(shape) < 3 or [length for length in shape[3:] if length != 1] != ([volumes] if volumes > 1 else []):
        expected = f"{volumes} channels along the fourth axis" if volumes > 1 else "one 3D volume"
        raise UserError(f"{path}: has the shape {'×'.join(map(str, shape))}, but should hold {expected}")
    check_size(shape[:3], f"{path}: its header claims")
    if image.get_data_dtype().kind not in "iuf":
        raise UserError(f"{path}: its voxels are {image.header.get_value_label('datatype')}, not real numbers")
    grid = Grid(shape[:3], np.asarray(image.affine))
    if not np.isfinite(grid.affine).all() or grid.voxel_ml * 1000 <= 1e-3 * math.prod(grid.spacing):
        raise UserError(f"{path}: its affine gives voxels no volume: {grid.affine[:3].tolist()}")
    if not 1 <= (extent := max(np.multiply(grid.shape, grid.spacing))) <= 10_000:
        raise UserError(f"{path}: its header makes it {extent:.3g} mm across, outside the limit of 1 mm to 10 m")
    return Header(path, grid, volumes, image)


def read_volumes(header: Header) -> Iterator[np.ndarray]:
    """Each volume in the file's axis order, scaled: stored integers of up to 16 bits as they are, else float32.

    The checksum of a compressed file is verified before its last volume is given.
    """
    stored = header.image.dataobj
    if isinstance(stored, np.ndarray):
        yield np.array(stored).reshape(header.grid.shape)  # A copy, since readers change what they are given.
        return
    scaled = (stored.slope, stored.inter) != (1, 0)
    dtype = np.float32 if scaled else _working_type(stored.dtype)
    opener: Any = igzip.open if stored.file_like.lower().endswith(".gz") else open
    with _reading(header.path), opener(stored.file_like, "rb") as stream:
        stream.seek(stored.offset)
        for index in range(header.volumes):
            voxels = np.empty(math.prod(header.grid.shape), dtype)
            for start in range(0, voxels.size, _CHUNK):
                chunk = voxels[start : start + _CHUNK]
                data = stream.read(size := chunk.size * stored.dtype.itemsize)
                if len(data) < size:
                    raise EOFError("it ends before its last voxel")
                values = np.frombuffer(data, stored.dtype)
                with np.errstate(over="ignore", invalid="ignore"):
                    chunk[:] = values * float(stored.slope) + float(stored.inter) if scaled else values
            while index == header.volumes - 1 and stream.read(_CHUNK):
                pass
            yield voxels.reshape(header.grid.shape, order="F")


def read_labels(path: Path) -> LabelFile:
    """A label file, with the coding that `write` recorded in it.

    A built-in coding is named in the header's `descrip`. Any other is stored whole, as JSON in a comment extension
    of the header, which other readers skip.
    """
    return labels_of(read_header(path))


def labels_of(header: Header) -> LabelFile:
    (values,) = read_volumes(header)
    return LabelFile(
        header.path,
        whole_numbers(values, header.path),
        header.grid.affine,
        recorded_coding(header),
        recorded_note(header),
    )


def recorded_coding(header: Header) -> Coding | None:
    fields = header.image.header
    for extension in fields.extensions:
        if extension.get_code() == 6 and (content := extension.get_content()).startswith(_MARK):
            try:
                return records.restore(Coding, json.loads(content.removeprefix(_MARK).rstrip(b"\0")))
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(f"{header.path}: the label coding in its header is damaged") from error
    return next((known for name, known in CODINGS.items() if fields["descrip"].item() == _MARK + name.encode()), None)


def align(label_file: LabelFile, onto: LabelFile) -> np.ndarray:
    """The values of `label_file` in the axis order of `onto`, which must have the same voxels."""
    source, target = label_file.grid, onto.grid
    if not source.matches(target):
        raise UserError(f"{label_file.path} and {onto.path} are on different grids:\n  {source}\n  {target}")
    return target.from_ras(source.to_ras(label_file.values))


def on_one_grid(truth: LabelFile, prediction: LabelFile) -> tuple[LabelFile, LabelFile]:
    """Both on the same voxels, in the truth's axis order."""
    return truth, replace(prediction, values=align(prediction, truth), affine=truth.affine)


def recorded_note(header: Header) -> dict[str, Any] | None:
    """The `note` that `write` was given."""
    for extension in header.image.header.extensions:
        if extension.get_code() == 6 and (content := extension.get_content()).startswith(_NOTE):
            with suppress(ValueError):
                return json.loads(content.removeprefix(_NOTE).rstrip(b"\0"))
    return None


def image_of(
    array: np.ndarray, like: Header | np.ndarray, coding: Coding | None = None, note: dict[str, Any] | None = None
) -> nibabel.Nifti1Image:
    """With both forms set, and the coding recorded."""
    affine = like.grid.affine if isinstance(like, Header) else like
    image = nibabel.Nifti1Image(array, affine)
    image.set_qform(affine, code="scanner")
    image.set_sform(affine, code="scanner")
    image.header.set_xyzt_units("mm")
    if coding is not None and coding in CODINGS.values():
        image.header["descrip"] = _MARK + coding.name.encode()
    elif coding is not None:
        record = _MARK + json.dumps(asdict(coding)).encode()
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", record))
    if note is not None:
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", _NOTE + json.dumps(note).encode()))
    return image


def write(
    path: Path,
    array: np.ndarray,
    like: Header | np.ndarray,
    coding: Coding | None = None,
    note: dict[str, Any] | None = None,
) -> None:
    """Write `array` unscaled and atomically. Equal arguments give equal bytes."""
    image = image_of(array, like, coding, note)
    with files.atomic(path) as partial, partial.open("wb") as file:
        stream: Any = igzip.IGzipFile("", "wb", 1, file, mtime=0) if path.suffix == ".gz" else nullcontext(file)
        with stream as opened:
            image.to_stream(opened)
