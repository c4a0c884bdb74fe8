"""Orbax checkpoints of host arrays, written by one process. Each is whole or absent."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax

from jaxseg.errors import UserError


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Late: it takes seconds, and a new run has no need of it before its first step.

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())


def save(folder: Path, step: int, tree: Any) -> None:
    """Write `tree`, and only then drop older checkpoints and whatever a killed process left half written."""
    folder.mkdir(exist_ok=True)
    if step not in _steps(folder):
        leaves = {
            jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)
        }
        try:
            # A write that fails inside Orbax prints pages of tracebacks, so find out first whether there is room.
            with tempfile.TemporaryFile(dir=folder) as trial:
                trial.write(bytes(2**20 + sum(leaf.nbytes for leaf in leaves.values())))
            _checkpointer().save((folder / str(step)).resolve(), leaves)
        except (OSError, ValueError) as error:
            raise UserError(f"{folder}: cannot write a checkpoint; is the disk full? ({_gist(error)})") from error
    for path in folder.iterdir():
        if path.name != str(step):
            shutil.rmtree(path, ignore_errors=True)


def restore(folder: Path, like: Any) -> Any:
    """The latest checkpoint in the structure of `like`, or None if there is none."""
    if not (steps := _steps(folder)):
        return None
    path = (folder / str(steps[-1])).resolve()
    try:
        leaves = _checkpointer().restore(path)
        return jax.tree.map_with_path(
            lambda key, _: leaves[jax.tree_util.keystr(key, simple=True, separator=".")], like
        )
    except (ValueError, KeyError, OSError) as error:
        raise UserError(f"{path}: this checkpoint is damaged ({_gist(error)})") from error


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:200]
