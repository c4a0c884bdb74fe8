"""Compiled programs on disk: JAX's cache and format, with a store that survives damage and keeps to a size."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
from jax._src import compilation_cache

from jaxseg.data.files import atomic, cache_folder

LIMIT_BYTES = 2 * 10**9


class _Store:
    """JAX's own never replaces a damaged entry, and with a size limit one interrupted write stops all later ones."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._path, self._limit = folder, limit

    def get(self, key: str) -> bytes | None:
        entry = self._path / f"{key}-cache"
        with suppress(OSError):
            os.utime(entry)
        with suppress(OSError):
            return entry.read_bytes()
        return None

    def put(self, key: str, value: bytes) -> None:
        with atomic(self._path / f"{key}-cache") as partial:
            partial.write_bytes(value)
        if self._limit >= 0:
            self._trim()

    def _trim(self) -> None:
        """A process has read an entry whole before it uses it, so any may go."""
        entries = []
        for entry in self._path.glob("*-cache"):
            with suppress(FileNotFoundError):  # Another process has removed it.
                facts = entry.stat()
                entries.append((facts.st_mtime_ns, facts.st_size, entry))
        total = 0
        for _, size, entry in sorted(entries, reverse=True):
            total += size
            if total > self._limit:
                entry.unlink(missing_ok=True)


def enable() -> None:
    """Call it before anything is compiled. A folder or a size that the user has set through JAX stands."""
    folder, limit = (jax.config.values[f"jax_compilation_cache_{name}"] for name in ("dir", "max_size"))
    if folder is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        limit = limit if "JAX_COMPILATION_CACHE_MAX_SIZE" in os.environ else LIMIT_BYTES
    elif "://" in folder or limit >= 0:
        return  # A bucket, or a folder whose accounts JAX keeps for other programs too.
    # JAX has no public way to change its store.
    compilation_cache.get_file_cache = lambda path: (_Store(Path(path), limit), path)  # type: ignore[assignment,return-value]
    # It compiles what it cannot read, and then puts it, which mends the entry.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")


@contextmanager
def borrowed() -> Iterator[None]:
    """`enable` for one call from another's program, unless that has a cache of its own."""
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    settings, store = {name: jax.config.values[name] for name in names}, compilation_cache.get_file_cache
    if settings[names[0]] is not None:
        yield
        return
    try:
        with warnings.catch_warnings():
            enable()
            compilation_cache.reset_cache()
            yield
    finally:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.get_file_cache = store
        compilation_cache.reset_cache()
