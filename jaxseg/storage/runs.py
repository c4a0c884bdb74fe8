"""A run, finished or in progress, as a report needs it. Reading it changes nothing."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxseg.data import records
from jaxseg.data.task import Task
from jaxseg.errors import UserError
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
    finished: bool
    held_out: HeldOut
    """Empty until it has finished."""

    @classmethod
    def load(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        if not (plan := folder.plan()):
            raise UserError(f"{path} is not a run folder: it has no config.json")
        log = folder.records()
        finished = bool(log) and log[-1]["kind"] == "final"
        held_out = folder.scores() if finished else HeldOut()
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
                finished=finished,
                held_out=held_out,
            )

    @property
    def cases(self) -> dict[str, Confusion]:
        """Each held-out case's confusion matrix under the delivered model."""
        return {case: scores.confusion for case, scores in self.held_out.scores.items()}

    @property
    def dice(self) -> dict[str, float]:
        return self.last["dice"] if self.finished else {}

    @property
    def last(self) -> Record:
        """Where the log has got to."""
        return self.log[-1] if self.log else {"step": 0, "epoch": 0, "seconds": 0.0}

    @property
    def seconds(self) -> float:
        return self.last["seconds"]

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
        return RunFolder(self.folder).slices(["best", "median", "worst"] if self.finished else [])

    def worst(self) -> list[Slice]:
        """A slice of each of the worst held-out cases. Runs before format 3 kept one."""
        slices = RunFolder(self.folder).slices
        return list((slices(WORST) or slices(["worst"])).values()) if self.finished else []


def _lengthened(plan: Record) -> dict[str, str]:
    """The lengths that it was asked for before, as a setting."""
    lengths = [
        next((f"{each[unit]:g} {unit}" for unit in ("steps", "minutes") if each[unit]), "its epochs")
        for each in plan.get("lengthened", [])
    ]
    return {"lengthened": f"after {' and '.join(lengths)}"} if lengths else {}


def _recipe(plan: Record) -> dict[str, Any]:
    asked = plan["asked"]
    besides = {
        "steps": asked["steps"],
        "minutes": asked["minutes"],
        **_lengthened(plan),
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
    return records.flatten(length | _lengthened(plan) | config | plan["machine"] | {"cleanup": cleanup})
