"""JAX's CUDA plugin, which the extra `compile` puts on machines that have no card. This module imports no JAX."""

import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

_VERSIONS = (12, 13)
_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")
"""Without one of these JAX does not try CUDA, but only after it has loaded the plugin."""


def skip_idle() -> None:
    """With no card, loading it would cost a second and print a traceback. It stays if it is loaded already."""
    if not any(map(os.path.exists, _DEVICE_FILES)):
        modules: dict[str, Any] = sys.modules
        for version in _VERSIONS:
            modules.setdefault(f"jax_cuda{version}_plugin", None)
            modules.setdefault(f"jax_plugins.xla_cuda{version}", SimpleNamespace(initialize=lambda: None))


def load_compiler() -> None:
    """For a fresh process that compiles for cards, and leaves alone any that there are."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    with without_driver():
        importlib.import_module("jax")
        for version in _VERSIONS:
            with suppress(ImportError):
                importlib.import_module(f"jax_plugins.xla_cuda{version}")


@contextmanager
def without_driver() -> Iterator[None]:
    """Drop what CUDA's libraries say, at any log level, about there being no driver."""
    with tempfile.TemporaryFile("w+") as said, open(os.dup(2), "w") as stderr:
        os.dup2(said.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            said.seek(0)
            stderr.writelines(line for line in said if "cudart_stub" not in line and "InitializeLog" not in line)
