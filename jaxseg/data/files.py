"""The cores to read with, where the caches live, and writes that are whole or absent."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_folder() -> Path:
    if os.environ.get("JAXSEG_CACHE"):
        return Path(os.environ["JAXSEG_CACHE"])
    import platformdirs  # Late, so that the GPU check runs on an image that holds only the JAX stack.

    return platformdirs.user_cache_path("jaxseg")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same suffixes as `path`, which replaces `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
