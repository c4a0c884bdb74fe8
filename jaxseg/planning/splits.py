"""Training and validation sets that never share a patient."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

from jaxseg.data.cases import Case, patient_of
from jaxseg.data.codings import read_json
from jaxseg.errors import UserError, require

_MOST_NAMED = 5


def split(
    cases: Sequence[Case],
    *,
    fraction: float,
    fold: int | str | None = None,
    folds: int = 5,
    splits_file: Path | None = None,
) -> tuple[list[Case], list[Case]]:
    """Training and validation cases, each sorted by id.

    Without a fold, `fraction` of the patients train. Fold K of `folds`, or of nnU-Net's `splits_file`, is held out;
    fold "all" holds out nothing. The result depends on the patients' names alone.
    """
    cases = sorted(cases, key=lambda case: case.id)
    if fold == "all":
        return cases, []
    if splits_file is not None:
        return _from_file(cases, splits_file, 0 if fold is None else fold)
    if fold is None:
        patients = _shuffled_patients(cases)
        held_out = set(patients[_training_count(len(patients), fraction) :])
        ids = {case.id for case in cases if case.patient in held_out}
    else:
        ids = set(folds_of(cases, folds)[_fold_index(fold, folds)])
    return [case for case in cases if case.id not in ids], [case for case in cases if case.id in ids]


def folds_of(cases: Sequence[Case], folds: int, splits_file: Path | None = None) -> list[list[str]]:
    """The sorted ids that each fold holds out."""
    if splits_file is not None:
        return [sorted(val) for _, val in _read(splits_file)]
    patients = _shuffled_patients(cases)
    require(
        2 <= folds <= len(patients),
        f"cannot make {folds} folds of {len(patients)} patients; --fold all trains on every case",
    )
    fold_of = {patient: place % folds for place, patient in enumerate(patients)}
    return [sorted(case.id for case in cases if fold_of[case.patient] == fold) for fold in range(folds)]


def require_apart(train: Sequence[Case], val: Sequence[Case], source: str) -> None:
    """Refuse a split, which `source` made, that has a patient on both sides."""
    trained = {case.patient: case for case in reversed(train)}
    leaks = [(trained[case.patient], case) for case in val if case.patient in trained]
    lines = [
        f"\n  {seen.id} trains and {unseen.id} is held out, but {_why_one(seen, unseen)}"
        for seen, unseen in leaks[:_MOST_NAMED]
    ]
    count = len({case.patient for case, _ in leaks})
    require(
        not leaks,
        f"{source}: training and validation share {count} patient{'s' * (count > 1)}, which would flatter the scores:"
        + "".join(lines)
        + f"\n  and {len(leaks) - len(lines)} more" * (len(leaks) > len(lines)),
    )


def _why_one(first: Case, second: Case) -> str:
    if patient_of(first.id) == patient_of(second.id):
        return "their ids name one patient"
    return f"both are of patient {first.patient}, by a copied scan or by the patient that the data gives them"


def _shuffled_patients(cases: Sequence[Case]) -> list[str]:
    # Ordering by a hash is a shuffle that no version of Python or NumPy changes.
    return sorted({case.patient for case in cases}, key=lambda name: hashlib.sha256(name.encode()).digest())


def _training_count(patients: int, fraction: float) -> int:
    if not 0 < fraction <= 1:
        raise UserError(f"the training fraction must be above 0 and at most 1, not {fraction}")
    count = math.floor(round(fraction * patients, 9) + 0.5)  # 0.7 × 45 falls just short of 31.5 in floating point
    return patients if fraction == 1 else max(1, min(count, patients - 1))


def _fold_index(fold: int | str, folds: int) -> int:
    if not str(fold).isdecimal() or int(fold) >= folds:
        raise UserError(f"--fold must be 'all' or from 0 to {folds - 1}, not {fold}")
    return int(fold)


def _read(path: Path) -> list[tuple[set[str], set[str]]]:
    try:
        return [(set(map(str, fold["train"])), set(map(str, fold["val"]))) for fold in read_json(path)]
    except (KeyError, TypeError) as error:
        raise UserError(f'{path}: expected a list of {{"train": [ids], "val": [ids]}}, one for each fold') from error


def _from_file(cases: list[Case], path: Path, fold: int | str) -> tuple[list[Case], list[Case]]:
    folds = _read(path)
    require(folds, f"{path}: holds no folds")
    train_ids, val_ids = folds[_fold_index(fold, len(folds))]
    if unknown := sorted((train_ids | val_ids) - {case.id for case in cases}):
        raise UserError(f"{path}: {len(unknown)} of its cases are not in the data: {', '.join(unknown[:_MOST_NAMED])}")
    if both := sorted(train_ids & val_ids):
        raise UserError(f"{path}: fold {fold} both trains and validates on {', '.join(both[:_MOST_NAMED])}")
    require(train_ids, f"{path}: fold {fold} has no training cases")
    train, val = ([case for case in cases if case.id in ids] for ids in (train_ids, val_ids))
    require_apart(train, val, f"{path}, fold {fold}")
    return train, val
