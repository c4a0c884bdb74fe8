import os
import shutil
import warnings
import zlib

import jax
import numpy as np
import pytest
from jax._src import compilation_cache

from jaxseg.devices import compile_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, in place of the session's."""
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: jax.config.values[name] for name in names}
    monkeypatch.setenv("JAXSEG_CACHE", str(tmp_path))
    monkeypatch.setattr(compilation_cache, "get_file_cache", compilation_cache.get_file_cache)
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "compiled"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def add(number):
    """Compile and run as a new process would, with no warning."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert jax.config.values["jax_compilation_cache_dir"] is None
        compile_cache.enable()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
        assert float(jax.jit(lambda x: x + number)(np.float32(1))) == 1 + number
    jax.config.update("jax_compilation_cache_dir", None)
    assert not warned


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: data[: len(data) // 2], id="truncated"),
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:200] + bytes(50) + data[250:], id="a hole"),
        pytest.param(lambda data: zlib.compress(b"no program"), id="other contents"),
    ],
)
def test_a_damaged_entry_is_mended_in_silence(folder, damage):
    add(1)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    damaged = entry.stat().st_ino
    add(1)
    mended = entry.stat().st_ino
    add(1)
    assert damaged != mended == entry.stat().st_ino, "written anew, and then only read"


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    entries = []
    for number in range(3):
        add(number + 1)
        entries += set(folder.iterdir()) - set(entries)
        os.utime(entries[-1], (number, number))
    monkeypatch.setattr(compile_cache, "LIMIT_BYTES", 3.5 * entries[0].stat().st_size)
    add(1)
    add(4)
    assert [entry.exists() for entry in entries] == [True, False, True] and len(list(folder.iterdir())) == 3


def test_the_folder_can_be_deleted_in_a_run(folder):
    add(1)
    shutil.rmtree(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    assert float(jax.jit(lambda x: x + 2)(np.float32(1))) == 3 and len(list(folder.iterdir())) == 1
