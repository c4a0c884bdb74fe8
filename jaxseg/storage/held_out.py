"""What a run keeps of its held-out cases: a folder of masks with their scores, and a record for its report."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.data import records
from jaxseg.data.files import atomic
from jaxseg.data.task import Coding
from jaxseg.metrics import tables
from jaxseg.metrics.groups import case_table, group_by_training
from jaxseg.metrics.pairs import ScoredPair
from jaxseg.metrics.scores import CaseScores


@dataclass(frozen=True)
class HeldOut:
    """By case. Runs before format 3, and a cascade's first stage, have only confusions, at the model's spacing."""

    scores: dict[str, CaseScores] = field(default_factory=dict)
    truths: dict[str, Path] = field(default_factory=dict)
    cohorts: dict[str, str] = field(default_factory=dict)
    """The rules by which lesions were counted."""
    coding: Coding | None = None
    """Of the truths and the masks."""

    def describe(self) -> dict[str, Any]:
        return {
            "cases": {case: found.confusion.tolist() for case, found in self.scores.items()},
            "scores": {case: found.regions for case, found in self.scores.items()},
            "truths": {case: str(path) for case, path in self.truths.items()},
            "cohorts": self.cohorts,
            "coding": records.describe(self.coding),
        }

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "HeldOut":
        regions = stored.get("scores", {})
        return cls(
            {
                case: CaseScores(np.array(rows, np.int64), regions.get(case, {}))
                for case, rows in stored["cases"].items()
            },
            {case: Path(path) for case, path in stored.get("truths", {}).items()},
            stored.get("cohorts", {}),
            records.restore(Coding, stored.get("coding")),
        )


def mask_path(folder: Path, case: str) -> Path:
    return folder / f"{case}.nii.gz"


def write_table(folder: Path, scores: dict[str, CaseScores], coding: Coding) -> None:
    pairs = [ScoredPair(case, found, coding, trained_on=False) for case, found in scores.items()]
    tables.write_csv(folder / "scores.csv", case_table(group_by_training(pairs, coding)))


def join(parts: Sequence[tuple[Path, HeldOut]], folder: Path) -> None:
    """Several folds' masks in one folder, with one table. A case that is held out twice is the first fold's."""
    owners = {case: (source, held) for source, held in reversed(parts) for case in held.scores}
    for case, (source, _) in owners.items():
        with atomic(mask_path(folder, case)) as partial:
            shutil.copyfile(mask_path(source, case), partial)
    if coding := parts[0][1].coding:
        write_table(folder, {case: held.scores[case] for case, (_, held) in owners.items()}, coding)
