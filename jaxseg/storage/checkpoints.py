"""Orbax checkpoints of host arrays, written by one process in the background. The last two are kept."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from jaxseg.errors import UserError, require

_STRAGGLER_SECONDS = 0.3


def _name(key: Any) -> str:
    return jax.tree_util.keystr(key, simple=True, separator=".")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._writer = ThreadPoolExecutor(1)
        self._written: Future[None] | None = None

    @cached_property
    def _orbax(self) -> Any:
        import orbax.checkpoint  # Late: it takes seconds, and a new run has no need of it before its first step.

        return orbax.checkpoint

    @property
    def _alone(self) -> Any:
        return self._orbax.options.MultiprocessingOptions(primary_host=0, active_processes={0})

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def save(self, step: int, tree: Any) -> None:
        """Start writing `tree`, once the one before is written. Older checkpoints go only when it is whole."""
        self.close()
        leaves = {_name(key): leaf for key, leaf in jax.tree.leaves_with_path(tree)}
        self._written = self._writer.submit(self._write, step, leaves)

    def close(self) -> None:
        """Wait for the last one to be written."""
        written, self._written = self._written, None
        try:
            if written:
                written.result()
        except (OSError, ValueError) as error:
            raise UserError(f"{self._folder}: cannot write a checkpoint; is the disk full? ({_gist(error)})") from error

    def _write(self, step: int, leaves: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        options = self._orbax.CheckpointManagerOptions(
            max_to_keep=2,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            multiprocessing_options=self._alone,
        )
        with _failing_quietly(), self._orbax.CheckpointManager(self._folder, options=options) as manager:
            manager.save(step, args=self._orbax.args.PyTreeSave(leaves))

    def restore(self, like: Any) -> Any:
        """The latest checkpoint that can be read, in the structure of `like`; or None. Damaged ones are set aside."""
        for step in reversed(self.steps()):
            path = self._folder / str(step)
            handler = self._orbax.PyTreeCheckpointHandler(multiprocessing_options=self._alone)
            reader = self._orbax.Checkpointer(handler, multiprocessing_options=self._alone)
            try:
                # Before format 3 the arrays lay in the step's own folder.
                with _failing_quietly():
                    leaves = reader.restore(path / "default" if (path / "default").is_dir() else path)
            except Exception as error:  # Orbax wraps what TensorStore raises in a bare Exception.
                logging.getLogger("jaxseg").warning(f"{path} is damaged, so its steps are repeated ({_gist(error)})")
                shutil.rmtree(aside := self._folder / "damaged" / path.name, ignore_errors=True)
                os.renames(path, aside)
                continue
            names = [_name(key) for key, _ in jax.tree.leaves_with_path(like)]
            # A run that moves to a card without bfloat16 starts to scale its loss.
            leaves = {
                name: leaf
                for name, leaf in zip(names, jax.tree.leaves(like), strict=True)
                if name == "state.loss_scale"
            } | leaves
            lacking = [name for name in names if name not in leaves]
            require(not lacking, f"{path} is of another network or optimiser: it has no {', '.join(lacking[:3])}")
            return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in names])
        return None


@contextmanager
def _failing_quietly() -> Iterator[None]:
    """When one of Orbax's reads or writes fails, it logs a traceback, as does each that is still under way."""
    log = logging.getLogger("absl")
    disabled, log.disabled = log.disabled, True
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        yield
    except Exception:
        time.sleep(_STRAGGLER_SECONDS)
        raise
    finally:
        sys.unraisablehook, log.disabled = hook, disabled


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:200]
