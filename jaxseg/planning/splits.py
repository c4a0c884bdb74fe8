"""Training and validation sets that never share a patient."""

import hashlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from jaxseg.data.cases import Case
from jaxseg.data.codings import read_json
from jaxseg.errors import UserError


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
    # Ordering by a hash is a shuffle that no version of Python or NumPy changes.
    patients = sorted({case.patient for case in cases}, key=lambda name: hashlib.sha256(name.encode()).digest())
    if fold is None:
        held_out = set(patients[_training_count(len(patients), fraction) :])
    elif 2 <= folds <= len(patients):
        held_out = set(patients[_fold_index(fold, folds) :: folds])
    else:
        raise UserError(f"cannot make {folds} folds of {len(patients)} patients; --fold all trains on every case")
    return [c for c in cases if c.patient not in held_out], [c for c in cases if c.patient in held_out]


def _training_count(patients: int, fraction: float) -> int:
    if not 0 < fraction <= 1:
        raise UserError(f"the training fraction must be above 0 and at most 1, not {fraction}")
    count = math.floor(round(fraction * patients, 9) + 0.5)  # 0.7 × 45 falls just short of 31.5 in floating point
    return patients if fraction == 1 else max(1, min(count, patients - 1))


def _fold_index(fold: int | str, folds: int) -> int:
    if not str(fold).isdecimal() or int(fold) >= folds:
        raise UserError(f"--fold must be 'all' or from 0 to {folds - 1}, not {fold}")
    return int(fold)


def _from_file(cases: list[Case], path: Path, fold: int | str) -> tuple[list[Case], list[Case]]:
    try:
        folds = read_json(path)
        chosen = folds[_fold_index(fold, len(folds))]
        train_ids, val_ids = (set(map(str, chosen[side])) for side in ("train", "val"))
    except (KeyError, TypeError) as error:
        raise UserError(f'{path}: expected a list of {{"train": [ids], "val": [ids]}}, one for each fold') from error
    if unknown := sorted((train_ids | val_ids) - {case.id for case in cases}):
        raise UserError(f"{path}: {len(unknown)} of its cases are not in the data: {', '.join(unknown[:5])}")
    if both := sorted(train_ids & val_ids):
        raise UserError(f"{path}: fold {fold} both trains and validates on {', '.join(both[:5])}")
    if not train_ids:
        raise UserError(f"{path}: fold {fold} has no training cases")
    train, val = ([case for case in cases if case.id in ids] for ids in (train_ids, val_ids))
    if leaked := sorted({case.patient for case in train} & {case.patient for case in val}):
        logging.getLogger("jaxseg").warning(
            f"{path}: validation will flatter the model, as these patients are on both sides: {', '.join(leaked)}"
        )
    return train, val
