"""Reading and writing NIfTI files. nibabel handles the headers; voxels go through ISA-L, which is faster than zlib.

Other formats are read as if they were NIfTI, so that the rest of jaxseg knows one kind of header.
"""

import itertools
import json
import logging
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from jaxseg.data import forms, itk, lattice, records
from jaxseg.data.codings import CODINGS, as_written, whole_numbers
from jaxseg.data.files import atomic
from jaxseg.data.grids import Grid, check_size
from jaxseg.data.task import Coding
from jaxseg.errors import UserError

MAX_HEADER_BYTES = 2**24
MAX_EXTENSIONS = 1000

_CHUNK = 2**19
_USUAL_VOXEL_MM = 0.3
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
    doubts: tuple[str, ...] = ()
    """What had to be assumed. It is not said at once, since a header is read many times."""


@dataclass(frozen=True)
class LabelFile:
    path: Path
    values: np.ndarray
    """Integers, in the file's own axis order."""
    grid: Grid
    coding: Coding | None
    """The coding that `write` recorded, if any."""
    note: dict[str, Any]
    doubts: tuple[str, ...]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file, or no permission to read it") from error
    except _DAMAGE as error:
        raise UserError(f"{path}: damaged, or not a NIfTI file ({' '.join(str(error).split())})") from error


class _HeaderStream(ImageOpener):
    """Stops nibabel from taking as much memory as a header's extensions claim."""

    reads = 0

    def read(self, size: int = -1, /) -> bytes:
        self.reads += 1
        if self.tell() + size > MAX_HEADER_BYTES or self.reads > 2 * MAX_EXTENSIONS + 3:
            raise UserError(
                f"{self.name}: its header's extensions are over the limit of {MAX_HEADER_BYTES >> 20} MB, "
                f"or {MAX_EXTENSIONS:,} in number"
            )
        return super().read(size)


def read_header(path: Path, volumes: int | None = 1) -> Header:
    """Check that `path` claims to hold that many 3D volumes, or any number, of a sane size and position."""
    image = _load(path)
    return checked(image, path, volumes or math.prod(image.shape[3:]))


def is_series(path: Path) -> bool:
    """Whether the file holds more than one volume. A damaged one is named when it is read."""
    with suppress(UserError):
        return math.prod(_load(path).shape[3:]) > 1
    return False


def _load(path: Path) -> Any:
    with _reading(path), np.errstate(all="ignore"):
        if path.suffix.lower() in itk.ENDINGS:
            return itk.load(path)
        sniff = None
        for kind in (nibabel.Nifti1Pair, nibabel.Nifti1Image, nibabel.Nifti2Pair, nibabel.Nifti2Image):
            fits, sniff = kind.path_maybe_image(path, sniff)
            if fits and sniff:
                with _HeaderStream(sniff[1]) as stream:
                    kind.header_class.from_fileobj(stream, check=False)
                return kind.from_filename(path)
        raise UserError(f"{path}: not a NIfTI file, but a {type(nibabel.load(path)).__name__}")


def header_in_memory(voxels: np.ndarray, affine: Any, name: str, fields: Any = None) -> Header:
    """A volume that is in no file, checked as one would be. Messages call it `name`."""
    if affine is None or voxels.dtype.kind not in "biuf":
        raise UserError(f"{name}: needs an affine, and voxels that are real numbers")
    voxels = voxels.astype(np.uint8 if voxels.dtype == bool else _working_type(voxels.dtype), copy=False)
    with _reading(Path(name)), np.errstate(all="ignore"):
        if isinstance(fields, nibabel.Nifti1Header):
            image = nibabel.Nifti1Image(voxels, np.asarray(affine), fields)
        else:
            image = forms.image_at(voxels, np.asarray(affine))
    return checked(image, Path(name))


def _working_type(stored: np.dtype) -> np.dtype:
    return stored.newbyteorder("=") if stored.kind in "iu" and stored.itemsize <= 2 else np.dtype(np.float32)


def checked(image: Any, path: Path, volumes: int = 1) -> Header:
    shape = tuple(map(int, image.shape))
    if len(shape) < 3 or [length for length in shape[3:] if length != 1] != ([volumes] if volumes > 1 else []):
        expected = f"{volumes} channels along the fourth axis" if volumes > 1 else "one 3D volume"
        raise UserError(f"{path}: has the shape {'×'.join(map(str, shape))}, but should hold {expected}")
    check_size(shape[:3], f"{path}: its header claims")
    if image.get_data_dtype().kind not in "iuf":
        raise UserError(f"{path}: its voxels are {image.header.get_value_label('datatype')}, not real numbers")
    with np.errstate(all="ignore"):
        grid, doubts = forms.grid_of(image), forms.doubts(image)
    if not np.isfinite(grid.affine).all() or grid.voxel_ml * 1000 <= 1e-3 * math.prod(grid.spacing):
        raise UserError(f"{path}: its affine gives voxels no volume: {grid.affine[:3].tolist()}")
    return Header(path, grid, volumes, image, tuple(doubts))


def _check_extent(file: Header | LabelFile) -> None:
    """Judge a grid that others are placed by. A label may be cropped to a voxel, or lack the unit of its scan."""
    low, high = forms.EXTENT_MM
    if not low <= (extent := max(np.multiply(file.grid.shape, file.grid.spacing))) <= high:
        raise UserError(f"{file.path}: its header makes it {extent:.3g} mm across, outside the limit of 1 mm to 10 m")


def tell_doubts(files: Iterable[Header | LabelFile]) -> None:
    """Each once, with the first file that it concerns."""
    for doubt, path in {doubt: file.path for file in reversed(list(files)) for doubt in file.doubts}.items():
        logging.getLogger("jaxseg").warning(f"{path}: {doubt}")


def read_volumes(header: Header) -> Iterator[np.ndarray]:
    """Each volume in the file's axis order, scaled: stored integers of up to 16 bits as they are, else float32.

    The checksum of a compressed file is verified before its last volume is given.
    """
    _check_extent(header)
    return _volumes(header)


def _volumes(header: Header) -> Iterator[np.ndarray]:
    stored = header.image.dataobj
    if isinstance(stored, np.ndarray):
        yield np.array(stored).reshape(header.grid.shape)  # A copy, since readers change what they are given.
        return
    if isinstance(stored, forms.Deferred):
        voxels = stored.read()
        if voxels.dtype.kind not in "iuf":
            raise UserError(f"{header.path}: its voxels are {voxels.dtype}, not real numbers")
        for volume in np.moveaxis(voxels.reshape(*header.grid.shape, -1), -1, 0):
            yield volume.astype(_working_type(volume.dtype), order="F", copy=False)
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
    return labels_of(read_header(path))


def labels_of(header: Header) -> LabelFile:
    (values,) = _volumes(header)
    values = whole_numbers(values, header.path)
    return LabelFile(header.path, values, header.grid, recorded_coding(header), recorded_note(header), header.doubts)


def recorded_coding(header: Header) -> Coding | None:
    """A built-in coding is named in `descrip`. Any other is JSON in a comment extension, which other readers skip."""
    if comment := _comment(header, _MARK):
        try:
            return records.restore(Coding, json.loads(comment))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{header.path}: the label coding in its header is damaged") from error
    described = header.image.header["descrip"].item()
    return next((known for name, known in CODINGS.items() if described == _MARK + name.encode()), None)


def recorded_note(header: Header) -> dict[str, Any]:
    """The `note` that `write` was given."""
    with suppress(ValueError):
        return json.loads(_comment(header, _NOTE))
    return {}


def _comment(header: Header, start: bytes) -> bytes:
    comments = (extension.get_content() for extension in header.image.header.extensions if extension.get_code() == 6)
    return next((text.removeprefix(start).rstrip(b"\0") for text in comments if text.startswith(start)), b"")


def on_one_grid(truth: LabelFile, prediction: LabelFile) -> tuple[LabelFile, LabelFile]:
    """Both on the same voxels: the truth's, or the prediction's if the truth is cropped."""
    grids = f"\n  {prediction.grid}\n  {truth.grid}"
    for host, guest in itertools.permutations(sorted((truth, prediction), key=lambda file: -file.values.size)):
        if placed := lattice.place(guest.values, guest.grid, {"host": host.grid}):
            break
    else:
        raise UserError(f"{prediction.path} and {truth.path} are on different grids:{grids}")
    values, own, other = placed[1], host.grid, guest.grid
    same_corner = np.array_equal(other.affine, own.affine) and np.less(other.shape, own.shape).all()
    if same_corner and values.any() and host.values.any() and not host.values[values != 0].any():
        raise UserError(f"{guest.path}: seems to have been cropped without moving its origin:{grids}")

    # Where one of them has lost the unit, the right voxel is the one that is nearer to a scanner's.
    scales = 1.0, lattice.unit_ratio(own.affine, other.affine)
    scale = min(scales, key=lambda scale: abs(math.log(scale * min(own.spacing) / _USUAL_VOXEL_MM)))
    grid = Grid(own.shape, np.diag([scale, scale, scale, 1]) @ own.affine)
    both = replace(host, grid=grid, doubts=host.doubts * (scale == 1)), replace(guest, values=values, grid=grid)
    _check_extent(both[0])
    tell_doubts(both[:1])
    return both if host is truth else both[::-1]


def image_of(
    array: np.ndarray, like: Header | np.ndarray, coding: Coding | None = None, note: dict[str, Any] | None = None
) -> nibabel.Nifti1Image:
    """With the geometry of a header, field for field, or with both forms set to an affine. The coding is recorded."""
    if isinstance(like, Header):
        fields = nibabel.Nifti1Image(array, None).header
        forms.copy(like.image.header, fields)
        image = nibabel.Nifti1Image(array, fields.get_best_affine(), fields)
    else:
        image = forms.image_at(array, like)
    coding = coding and as_written(coding)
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
    with atomic(path) as partial, partial.open("wb") as file:
        stream: Any = igzip.IGzipFile("", "wb", 1, file, mtime=0) if path.suffix == ".gz" else nullcontext(file)
        with stream as opened:
            image.to_stream(opened)
