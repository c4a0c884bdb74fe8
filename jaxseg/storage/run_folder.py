"""A run's files. Only the first process touches them."""

import itertools
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxseg.data.files import atomic
from jaxseg.errors import UserError, require
from jaxseg.storage import migrations
from jaxseg.storage.held_out import HeldOut

Record = dict[str, Any]
Slice = dict[str, np.ndarray]
_EARLIER = "locator"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.model, self.report = path / "checkpoints", path / "model", path / "report.html"
        self._plan, self._log, self._scores = path / "config.json", path / "metrics.jsonl", path / "validation.json"
        self._spare_plan, self._forms = path / ".config.json", path / "forms.json"
        self.held_out, self.interim = path / "held_out", path / "interim"
        self._board: Any = None

    @classmethod
    def new(cls, name: str) -> "RunFolder":
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (path := Path("runs") / f"{name}-{number}").mkdir(parents=True)
                break
        return cls(path)

    def stages(self, count: int) -> list["RunFolder"]:
        """A folder for each network of a cascade, ending with this one."""
        return [*RunFolder(self.path / _EARLIER).stages(count - 1), self] if count else []

    def plan(self) -> Record | None:
        """In today's format, or None if the folder is free for a run. The file is left as it is."""
        if not self._plan.is_file():
            free = not self.path.is_file() and all(file.name.startswith(".") for file in self.path.glob("*"))
            require(free, f"{self.path} is not a run folder: it has no config.json, and is not empty")
            return None
        with self.reading_plan():
            try:
                stored = json.loads(self._plan.read_bytes())
            except ValueError:
                if not self._spare_plan.is_file():
                    raise
                stored = json.loads(self._spare_plan.read_bytes())
            return migrations.plan(stored)

    def reading_plan(self) -> AbstractContextManager[Path]:
        """Turns whatever a damaged plan raises into a message."""
        return migrations.reading(self._plan)

    def keep_plan(self, plan: Record) -> None:
        """Store it, unless the run has one."""
        if not self._plan.exists():
            _write_json(self._spare_plan, plan)
            _write_json(self._plan, plan)

    def has_model(self) -> bool:
        return (self.model / "model.json").is_file()

    def lengthen(self, plan: Record, step: int) -> None:
        """Go on from the checkpoint at `step` under a longer plan. It may be interrupted anywhere, and repeated."""
        stored = self.plan() or {}
        if any(record["kind"] == "final" for record in self.records()):
            self._keep_results(self.path / f"finished_at_{step}")
        self.rewind(step)
        earlier = {"step": step} | {key: stored["asked"][key] for key in ("steps", "minutes")}
        for path in (self._spare_plan, self._plan):
            _write_json(path, plan | {"lengthened": [*stored.get("lengthened", []), earlier]})

    def lengthened_at(self) -> int | None:
        """The step at which the run was last made longer."""
        return [{"step": None}, *(self.plan() or {}).get("lengthened", [])][-1]["step"]

    def _keep_results(self, copy: Path) -> None:
        """As a finished run without checkpoints."""
        files = self._plan, self._log, self._scores, self.report
        for path in filter(Path.exists, (*files, self.model, self.held_out, self.path / "slices")):
            if path in files:
                with atomic(copy / path.name) as partial:
                    shutil.copyfile(path, partial)
            else:
                shutil.copytree(path, copy / path.name, dirs_exist_ok=True)

    def forms(self) -> dict[str, str]:
        """The form that the run has been trained in, by kind of card."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._forms.read_bytes()))
        return {}

    def keep_form(self, card: str, form: str) -> None:
        _write_json(self._forms, self.forms() | {card: form})

    @contextmanager
    def claimed(self, plan: Record) -> Iterator[None]:
        """Hold the folder against other processes, for the run that `plan` describes."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock", blocking=False).acquire()
        except filelock.Timeout:
            raise UserError(f"{self.path} is in use by another process") from None
        with lock:
            self.keep_plan(plan)
            stored = self.plan() or plan
            same = stored["asked"].items() <= plan["asked"].items() and stored["data"] == plan["data"]
            require(same, f"{self.path} was taken by another run meanwhile")
            yield

    def close(self) -> None:
        if self._board:
            self._board.close()
            self._board = None

    def discard(self) -> None:
        """Leave the folder free for another run."""
        for folder in (self.checkpoints, self.interim, *map(self.path.joinpath, ("tensorboard", "slices", _EARLIER))):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self._log, self._plan, self._spare_plan, self._forms):
            file.unlink(missing_ok=True)

    def records(self) -> list[Record]:
        """The log, less any line that a kill or a full disk has cut short."""
        records = []
        for line in self._log.read_bytes().splitlines() if self._log.exists() else []:
            with suppress(ValueError, TypeError):
                if {"kind", "step"} <= (record := dict(json.loads(line))).keys():
                    records.append(record)
        return records

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint that is being resumed, and any end that the run had reached."""
        kept = [record for record in self.records() if record["step"] <= step and record["kind"] != "final"]
        with atomic(self._log) as path:
            path.write_text("".join(json.dumps(record) + "\n" for record in kept), encoding="utf-8")
        self.report.unlink(missing_ok=True)

    def drop_interim(self) -> None:
        """What was made of the run while it was in progress."""
        shutil.rmtree(self.interim, ignore_errors=True)
        self.report.unlink(missing_ok=True)

    def finish_again(self, dice: dict[str, float]) -> None:
        """End the log where it has got to, with these scores."""
        last = [{"step": 0, "epoch": 0, "seconds": 0.0}, *self.records()][-1]
        self.rewind(last["step"])
        self.log({"kind": "final", "dice": dice} | {key: last[key] for key in ("step", "epoch", "seconds")})

    def log(self, record: Record) -> None:
        from tensorboardX import SummaryWriter  # Late, to reach the first step sooner.

        with self._log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        self._board = self._board or SummaryWriter(str(self.path / "tensorboard"), purge_step=record["step"])
        dice = {f"dice_{region}": score for region, score in record["dice"].items()}
        for name, value in (record | dice | record.get("schedule", {})).items():
            if isinstance(value, float):
                self._board.add_scalar(f"{record['kind']}/{name}", value, record["step"])

    def scores(self) -> HeldOut:
        """Under the delivered model."""
        with migrations.reading(self._scores):
            return HeldOut.restore(json.loads(self._scores.read_bytes()))

    def write_scores(self, scores: HeldOut) -> None:
        _write_json(self._scores, scores.describe())

    def error_epochs(self) -> list[int]:
        return sorted(int(path.stem.removeprefix("error_")) for path in self.path.glob("slices/error_*[0-9].npz"))

    def _slice_path(self, name: str | int) -> Path:
        return self.path / "slices" / (f"error_{name:04d}.npz" if isinstance(name, int) else f"{name}.npz")

    def slices(self, names: Sequence[Any]) -> dict[Any, Slice]:
        """Held-out cases' by rank, or error maps by epoch. A report does without any that is missing or damaged."""
        found = {}
        for name in names:
            with suppress(UserError), migrations.reading(self._slice_path(name)) as path, np.load(path) as arrays:
                found[name] = dict(arrays)
        return found

    def write_slice(self, name: str | int, arrays: dict[str, Any]) -> None:
        with atomic(self._slice_path(name)) as path:
            np.savez_compressed(path, **arrays)

    def cleanup(self, default: Record | None) -> Record | None:
        """The rule that the delivered model applies, or `default` if the model has been moved away."""
        if not (self.model / "model.json").exists():
            return default
        with migrations.reading(self.model / "model.json") as path:
            return migrations.model(json.loads(path.read_bytes()))["cleanup"]


def _write_json(path: Path, data: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(data, indent=1), encoding="utf-8")
