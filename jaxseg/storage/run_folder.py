"""A run's files. Only the first process touches them."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxseg import __version__
from jaxseg.data.files import atomic
from jaxseg.data.records import differences
from jaxseg.errors import UserError, require
from jaxseg.storage import migrations

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._lock = filelock.FileLock(path / ".lock", blocking=False)
        self._board: Any = None

    def claim(self, identity: dict[str, Any], slots: tuple[int, int], patients: dict[str, str]) -> list[int]:
        """Take the folder for the run that `identity` describes, new or resumed, and return that run's pool sizes."""
        description = self.path / "config.json"
        if not description.exists():
            empty = not any(not file.name.startswith(".") for file in self.path.glob("*"))
            require(empty and not self.path.is_file(), f"{self.path} exists and is not a run; choose another --out")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(f"{self.path} is in use by another process") from None
        if not description.exists():
            versions = {"jaxseg": __version__} | {name: version(name) for name in _LIBRARIES}
            devices = [device.device_kind for device in jax.devices()]
            facts = (
                {"format": migrations.FORMAT}
                | identity
                | {"patients": patients, "slots": slots, "versions": versions, "devices": devices}
            )
            self.write_json("config.json", facts)
        stored = migrations.read(self.path)
        changed = differences({key: stored.get(key) for key in identity}, json.loads(json.dumps(identity)))
        require(not changed, f"{self.path} holds another run, differing in {', '.join(changed)}; choose another --out")
        return stored["slots"]

    def sizes(self) -> tuple[tuple[int, int, int], int] | None:
        """The patch and batch of the run that is here, if one is and they were fitted."""
        stored = migrations.read(self.path) if (self.path / "config.json").exists() else {}
        if not stored.get("size_limits"):
            return None
        (x, y, z), batch = (stored["config"]["sampler"][key] for key in ("patch", "batch"))
        return (x, y, z), batch

    def release(self) -> None:
        if self._board:
            self._board.close()
        self._lock.release()

    def records(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    def final_record(self) -> dict[str, Any] | None:
        """The last line of the log, if the run is finished."""
        last = self.records()[-1:]
        return last[0] if last and last[0]["kind"] == "final" else None

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint that is being resumed."""
        self._write_records([record for record in self.records() if record["step"] <= step])

    def log(self, record: dict[str, Any]) -> None:
        from tensorboardX import SummaryWriter  # Late, to reach the first step sooner.

        self._write_records([*self.records(), record])
        self._board = self._board or SummaryWriter(str(self.path / "tensorboard"), purge_step=record["step"])
        scalars = (
            record | {f"dice_{region}": score for region, score in record["dice"].items()} | record.get("schedule", {})
        )
        for name, value in scalars.items():
            if isinstance(value, float):
                self._board.add_scalar(f"{record['kind']}/{name}", value, record["step"])

    def _write_records(self, records: list[dict[str, Any]]) -> None:
        with atomic(self.path / "metrics.jsonl") as path:
            path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")

    def write_json(self, name: str, data: Any) -> None:
        with atomic(self.path / name) as path:
            path.write_text(json.dumps(data, indent=1), encoding="utf-8")

    def write_slice(self, name: str, arrays: dict[str, Any]) -> None:
        with atomic(self.path / "slices" / f"{name}.npz") as path:
            np.savez_compressed(path, **arrays)
