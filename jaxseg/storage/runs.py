"""A finished run, as a report needs it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxseg.data import records
from jaxseg.data.task import Task
from jaxseg.errors import UserError, require
from jaxseg.metrics.overlap import Confusion
from jaxseg.storage.held_out import HeldOut
from jaxseg.storage.run_folder import Record, RunFolder, Slice

THESIS_EPOCHS = (1, 15, 30)
"""The epochs whose error maps the thesis shows."""
WORST = ("worst_1", "worst_2", "worst_3")
"""The slices in which the worst held-out cases err most."""


@dataclass(frozen=True)
class Run:
    """It needs none of the code that its plan names."""

    folder: Path
    name: str
    seed: int
    task: Task
    split: dict[str, list[str]]
    reasons: list[str]
    published: list[float] | None
    versions: dict[str, str]
    hardware: str
    recipe: dict[str, Any]
    """What the folds and seeds of one experiment share, by dotted key."""
    settings: dict[str, Any]
    """The values in force, by dotted key."""
    log: list[Record]
    held_out: HeldOut

    @classmethod
    def load(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        if not (plan := folder.plan()):
            raise UserError(f"{path} is not a run folder: it has no config.json")
        log = folder.records()
        require(
            log and log[-1]["kind"] == "final",
            f"{path} has not finished training; repeat its train command to resume it",
        )
        held_out = folder.scores()
        with folder.reading_plan():
            return cls(
                path,
                name=plan["asked"]["name"],
                seed=plan["asked"]["seed"],
                task=records.restore(Task, plan["task"]),
                split={side: plan["split"][side] for side in ("train", "val")},
                reasons=plan["reasons"],
                published=plan["config"].get("published"),
                versions=plan["versions"],
                hardware=", ".join(f"{count} × {device}" for device, count in Counter[str](plan["devices"]).items()),
                recipe=_recipe(plan),
                settings=_settings(folder, plan),
                log=log,
                held_out=held_out,
            )

    @property
    def cases(self) -> dict[str, Confusion]:
        """Each held-out case's confusion matrix under the delivered model."""
        return {case: scores.confusion for case, scores in self.held_out.scores.items()}

    @property
    def dice(self) -> dict[str, float]:
        return self.log[-1]["dice"]

    @property
    def seconds(self) -> float:
        return self.log[-1]["seconds"]

    def records(self, kind: str) -> list[Record]:
        return [record for record in self.log if record["kind"] == kind]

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


def _recipe(plan: Record) -> dict[str, Any]:
    asked = plan["asked"]
    besides = {
        "steps": asked["steps"],
        "minutes": asked["minutes"],
        "from": asked["origin"] and asked["origin"][:8],
        "code": (asked["config_file"] or {}) if asked["config_code"] is None else asked["config_code"],
        "data": plan["dataset"][:8],
        "labels": plan["task"]["coding"]["values"],
        "folds": len(plan["folds"]) or None,
        "jaxseg": plan["versions"].get("jaxseg"),
    }
    return records.flatten(asked["config"] | besides)


def _settings(folder: RunFolder, plan: Record) -> dict[str, Any]:
    """Without those of the config that the command, or a later stage, overruled."""
    length = {key: plan["asked"][key] for key in ("steps", "minutes") if plan["asked"][key]}
    overruled = {"epochs": length, "train_fraction": plan["folds"]}
    config = {key: value for key, value in plan["config"].items() if not overruled.get(key)}
    earlier, _ = folder.stages(2)
    with suppress(UserError):
        if config.get("locator") and (first := earlier.plan()):
            config["locator"] = config["locator"] | {"config": _settings(earlier, first)}
    cleanup = folder.cleanup(default=(plan["fitted"] or {}).get("cleanup"))
    return records.flatten(length | config | plan["machine"] | {"cleanup": cleanup})
