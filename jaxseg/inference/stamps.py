"""Telling a file that is as `predict` wrote it from one that somebody has worked on, by a checksum in its header."""

import enum
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip, isal_zlib

from jaxseg.data import nifti
from jaxseg.data.task import Coding

_HEADER_BYTES = 348
_VOXELS_OFFSET = slice(108, 112)
_GZIP_OF_0_2 = bytes.fromhex("1f8b08000000000000ff")
"""How release 0.2.0 began its files, which have no checksum. nibabel, ITK and gzip each begin theirs otherwise."""


class State(enum.Enum):
    UNTOUCHED = enum.auto()
    UNVERIFIED = enum.auto()
    """Probably as release 0.2.0 wrote it. It may be moved aside, but never deleted."""
    CHANGED = enum.auto()
    UNMARKED = enum.auto()
    """Someone else's, or saved by a tool that drops the header's marks, or unreadable."""


@dataclass(frozen=True)
class File:
    path: Path
    state: State
    coding: Coding | None = None
    note: dict[str, Any] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        return self.state in (State.UNTOUCHED, State.UNVERIFIED)


def write(path: Path, array: np.ndarray, like: nifti.Header, coding: Coding | None, note: dict[str, Any]) -> str:
    """Returns the checksum."""
    checksum = _checksum(io.BytesIO(nifti.image_of(array, like, coding).to_bytes()))
    nifti.write(path, array, like, coding, note | {"checksum": checksum})
    return checksum


def examine(path: Path, is_mask: bool = True) -> File:
    try:
        header = nifti.read_header(path, volumes=None)
        coding, note = nifti.recorded_coding(header), nifti.recorded_note(header)
        with path.open("rb") as file:
            if not note and (coding or not is_mask) and file.read(len(_GZIP_OF_0_2)) == _GZIP_OF_0_2:
                return File(path, State.UNVERIFIED, coding)
            if "checksum" in note and note["checksum"] == _checksum(igzip.open(file) if path.suffix == ".gz" else file):
                return File(path, State.UNTOUCHED, coding, note)
        return File(path, State.CHANGED if coding or note else State.UNMARKED, coding, note)
    except MemoryError:
        raise
    except Exception:  # Whatever cannot be read is not for us to replace.
        return File(path, State.UNMARKED)


def digest(path: Path) -> str:
    """Of a file's bytes: far quicker than `examine`, and the same for as long as nothing touches the file."""
    return f"{isal_zlib.crc32(path.read_bytes()):08x}"


def _checksum(stream: Any) -> str:
    """Of the header's fields and the voxels, but not of the extensions between them, where it is kept."""
    fields = bytearray(stream.read(_HEADER_BYTES))
    stream.seek(int(np.frombuffer(fields[_VOXELS_OFFSET], np.float32)[0]))
    del fields[_VOXELS_OFFSET]
    checksum = isal_zlib.crc32(fields)
    while chunk := stream.read(2**19):
        checksum = isal_zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"
