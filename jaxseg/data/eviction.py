"""Keeping a folder of cache entries to a size, without removing any that a live process uses."""

import fcntl
import math
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from jaxseg.data import files
from jaxseg.errors import require

DEFAULT_GB = 50


class Lease:
    """Protects entries for as long as this object lives.

    It is one locked file that lists them, and the system unlocks it however the process ends.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._path, self._names = folder / "leases" / f"{uuid.uuid4().hex}.lease", "\n".join(names)
        self.renew()

    def renew(self) -> None:
        """Write the file if it is not there. A cache that is read-only needs none."""
        if not self._path.exists():
            with suppress(OSError), files.atomic(self._path) as partial:
                partial.write_text(self._names)
                descriptor = os.open(partial, os.O_RDWR)
                weakref.finalize(self, os.close, descriptor)
                with suppress(OSError):  # A lease that cannot be locked still stops `trim`, which cannot test it.
                    fcntl.flock(descriptor, fcntl.LOCK_EX)


def limit_bytes() -> float:
    text = os.environ.get("JAXSEG_CACHE_GB") or DEFAULT_GB
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    require(gigabytes >= 0, f"JAXSEG_CACHE_GB must be a number of gigabytes, not {text}")
    return gigabytes * 1e9


def trim(folder: Path, limit: float) -> None:
    """Remove the entries that were used longest ago, until the rest fit in `limit` bytes or are all in use."""
    entries = []
    for entry in folder.glob("*"):
        with suppress(OSError):  # Another process may be removing it.
            if re.fullmatch("[0-9a-f]{32}", entry.name):
                entries.append((entry.stat().st_mtime_ns, sum(file.stat().st_size for file in entry.iterdir()), entry))
    excess = sum(size for _, size, _ in entries) - limit
    with suppress(OSError):  # Without locks, or the right to read them, what is in use cannot be known.
        in_use = {name for lease in folder.glob("leases/[!.]*.lease") for name in _protected_by(lease)}
        for _, size, entry in sorted(entries):
            if excess > 0 and entry.name not in in_use:
                shutil.rmtree(entry, ignore_errors=True)
                excess -= size


def _protected_by(lease: Path) -> list[str]:
    with suppress(FileNotFoundError), lease.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().split()
        lease.unlink()
    return []
