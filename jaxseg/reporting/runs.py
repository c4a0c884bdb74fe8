"""A finished run, as a report needs it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxseg.data import records
from jaxseg.data.task import Task
from jaxseg.errors import UserError
from jaxseg.metrics.overlap import Confusion
from jaxseg.storage.run_folder import Record, RunFolder, Slice

THESIS_EPOCHS = (1, 15, 30)
"""The epochs whose error maps the thesis shows."""


@dataclass(frozen=True)
class Run:
    folder: Path
    plan: Record
    """As stored, since a report needs none of the code that a plan names."""
    task: Task
    log: list[Record]
    cases: dict[str, Confusion]
    """Each held-out case's confusion matrix under the delivered model."""

    @property
    def name(self) -> str:
        return self.plan["asked"]["name"]

    @property
    def seconds(self) -> float:
        return self.log[-1]["seconds"]

    @property
    def hardware(self) -> str:
        return ", ".join(f"{count} × {device}" for device, count in Counter[str](self.plan["devices"]).items())

    def records(self, kind: str) -> list[Record]:
        return [record for record in self.log if record["kind"] == kind]

    def recipe(self) -> dict[str, Any]:
        """What the folds and seeds of one experiment share, by dotted key."""
        plan, asked = self.plan, self.plan["asked"]
        return records.flatten(
            asked["config"]
            | {key: asked[key] for key in ("steps", "minutes")}
            | {
                "from": asked["origin"] and asked["origin"][:8],
                "code": asked["config_code"] if asked["config_code"] is not None else asked["config_file"],
                "data": plan["dataset"][:8],
                "labels": self.task.coding.values,
                "folds": len(plan["folds"]) or None,
                "jaxseg": plan["versions"].get("jaxseg"),
            }
        )

    def settings(self) -> dict[str, Any]:
        """The values in force, by dotted key."""
        cleanup = RunFolder(self.folder).cleanup(default=(self.plan["fitted"] or {}).get("cleanup"))
        return records.flatten(self.plan["config"] | self.plan["machine"] | {"cleanup": cleanup})

    def error_maps(self) -> dict[int, Slice]:
        """Up to three saved error maps by epoch: the thesis's epochs if all exist, else the first, middle and last."""
        epochs = RunFolder(self.folder).error_epochs()
        if set(THESIS_EPOCHS) <= set(epochs):
            epochs = list(THESIS_EPOCHS)
        elif len(epochs) > 3:
            epochs = [epochs[0], epochs[len(epochs) // 2], epochs[-1]]
        return RunFolder(self.folder).slices(epochs)

    def examples(self) -> dict[str, Slice]:
        """A slice of the best, the median and the worst held-out case."""
        return RunFolder(self.folder).slices(["best", "median", "worst"])


def load_run(folder: Path) -> Run:
    stored = RunFolder(folder)
    if not (plan := stored.plan()):
        raise UserError(f"{folder} is not a run folder: it has no config.json")
    if not stored.final_record():
        raise UserError(f"{folder} has not finished training; repeat its train command to resume it")
    return Run(folder, plan, records.restore(Task, plan["task"]), stored.records(), stored.confusions())
