"""Read what a finished run left in its folder."""

import json
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxseg.data import records
from jaxseg.data.task import Task
from jaxseg.errors import UserError
from jaxseg.metrics.overlap import Confusion
from jaxseg.storage import migrations

Record = dict[str, Any]
Slice = dict[str, np.ndarray]
Content = TypeVar("Content")

THESIS_EPOCHS = (1, 15, 30)
"""The epochs whose error maps the thesis shows."""


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    config: dict[str, Any]
    seed: int
    task: Task
    split: dict[str, list[str]]
    versions: dict[str, str]
    devices: list[str]
    log: list[Record]
    cases: dict[str, Confusion]
    """Each held-out case's confusion matrix under the delivered model."""

    @property
    def seconds(self) -> float:
        return self.log[-1]["seconds"]

    @property
    def hardware(self) -> str:
        return ", ".join(f"{count} × {device}" for device, count in Counter(self.devices).items())

    def records(self, kind: str) -> list[Record]:
        return [record for record in self.log if record["kind"] == kind]

    def settings(self) -> dict[str, Any]:
        """The config's values by dotted key."""
        return _flatten(self.config)

    def error_maps(self) -> dict[int, Slice]:
        """Up to three saved error maps by epoch: the thesis's epochs if all exist, else the first, middle and last."""
        paths = {int(path.stem.removeprefix("error_")): path for path in self.folder.glob("slices/error_*[0-9].npz")}
        epochs = sorted(paths)
        if set(THESIS_EPOCHS) <= set(epochs):
            epochs = list(THESIS_EPOCHS)
        elif len(epochs) > 3:
            epochs = [epochs[0], epochs[len(epochs) // 2], epochs[-1]]
        return {epoch: _read(paths[epoch], _arrays) for epoch in epochs}

    def examples(self) -> dict[str, Slice]:
        """A slice of the best, the median and the worst held-out case."""
        paths = {rank: self.folder / "slices" / f"{rank}.npz" for rank in ("best", "median", "worst")}
        return {rank: _read(path, _arrays) for rank, path in paths.items() if path.exists()}


def load_run(folder: Path) -> Run:
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} is not a run folder: it has no config.json")
    description = _read(folder / "config.json", _description)
    log_path = folder / "metrics.jsonl"
    log = _read(log_path, _log) if log_path.exists() else []
    if not any(record.get("kind") == "final" for record in log):
        raise UserError(f"{folder} has not finished training; repeat its train command to resume it")
    return Run(folder=folder, log=log, cases=_read(folder / "validation.json", _cases), **description)


def _read(path: Path, parse: Callable[[Path], Content]) -> Content:
    try:
        return parse(path)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged or was not written by jaxseg: {type(error).__name__}: {error}") from error


def _description(path: Path) -> dict[str, Any]:
    data = migrations.read(path.parent)
    plain = {key: data[key] for key in ("name", "config", "seed", "split", "versions", "devices")}
    return plain | {"task": records.restore(Task, data["task"])}


def _log(path: Path) -> list[Record]:
    # Whatever follows the last newline is a line that a running or killed process had not finished.
    return [dict(json.loads(line)) for line in path.read_bytes().split(b"\n")[:-1]]


def _cases(path: Path) -> dict[str, Confusion]:
    return {case: np.array(counts, np.int64) for case, counts in json.loads(path.read_bytes())["cases"].items()}


def _arrays(path: Path) -> Slice:
    with np.load(path) as arrays:
        return dict(arrays)


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
