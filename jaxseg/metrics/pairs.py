"""Pair prediction files with their truths, and score them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxseg.data import codings, nifti
from jaxseg.data.files import cores
from jaxseg.data.layouts.folders import niftis_in
from jaxseg.data.task import IGNORED, Coding
from jaxseg.errors import UserError
from jaxseg.metrics.cohorts import COHORTS, Cohort
from jaxseg.metrics.scores import CaseScores, score_case

_SUFFIXES = ("", "_seg", "-seg")
_MAX_THREADS = 8
"""Each holds several copies of a volume."""


@dataclass(frozen=True)
class Pair:
    case: str
    truth: Path
    prediction: Path


@dataclass(frozen=True)
class ScoredPair:
    case: str
    scores: CaseScores
    prediction_coding: Coding
    trained_on: bool | None
    """Whether the predicting model trained on this case, if the prediction's file says."""


def thread_count() -> int:
    return min(cores(), _MAX_THREADS)


def pair_up(folder: Path, truths: dict[str, Path], *, subset: bool = False) -> tuple[list[Pair], list[Path]]:
    """Each truth with its prediction in `folder`, and the NIfTI files left over there. A `subset` may lack some."""
    if not folder.is_dir():
        raise UserError(f"{folder}: not a folder of predictions")
    stems = niftis_in(folder)
    by_stem: dict[str, list[Path]] = {}
    for path, stem in stems.items():
        by_stem.setdefault(stem, []).append(path)
    found = {case: [path for suffix in _SUFFIXES for path in by_stem.get(case + suffix, [])] for case in truths}
    if subset and any(found.values()):
        found = {case: paths for case, paths in found.items() if paths}
    if missing := [f"{case}.nii.gz" for case, paths in found.items() if not paths]:
        listed = ", ".join(missing[:10]) + (", ..." if len(missing) > 10 else "")
        advice = ". With --subset, the others are scored without them" * any(found.values())
        raise UserError(
            f"{folder}: no prediction for {len(missing)} of the {len(truths)} cases; expected {listed}{advice}"
        )
    for case, (first, *others) in found.items():
        if others:
            raise UserError(f"both {first} and {others[0]} could be the prediction for {case}; remove one")
    pairs = [Pair(case, truths[case], paths[0]) for case, paths in found.items()]
    return pairs, sorted(stems.keys() - {pair.prediction for pair in pairs})


def score_pairs(
    pairs: list[Pair], coding: Coding, *, prediction_coding: Coding | None, cohorts: dict[str, str]
) -> list[ScoredPair]:
    """Score each pair on its truth's grid, and lesion-wise if `cohorts` names its case's cohort."""

    def score(pair: Pair) -> ScoredPair:
        truth, prediction = nifti.read_labels(pair.truth), nifti.read_labels(pair.prediction)
        used = prediction_coding or prediction.coding or coding
        cohort = COHORTS[cohorts[pair.case]] if pair.case in cohorts else None
        scores, stamp = score_files(truth, prediction, coding, used, cohort), prediction.note.get("trained_on")
        return ScoredPair(pair.case, scores, used, stamp if isinstance(stamp, bool) else None)

    # Threads suffice: decompression and the KD-trees release the GIL.
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(score, pairs))


def score_files(
    truth: nifti.LabelFile, prediction: nifti.LabelFile, coding: Coding, used: Coding, cohort: Cohort | None
) -> CaseScores:
    """`coding` is the truth's, and `used` the prediction's."""
    truth, prediction = nifti.on_one_grid(truth, prediction)
    true_classes = codings.decode(truth.values, coding, truth.path)
    predicted = _predicted_classes(prediction.values, used, coding, prediction.path)
    return score_case(true_classes, predicted, coding, truth.grid.spacing, cohort)


def _predicted_classes(values: np.ndarray, coding: Coding, truth_coding: Coding, source: Path) -> np.ndarray:
    # A prediction may lack the truth's last classes, as one from before 2024 lacks the resection cavity.
    if coding.classes != truth_coding.classes[: len(coding.classes)]:
        raise UserError(
            f"{source}: its coding, {codings.describe(coding)}, has other classes than the truth's, "
            f"{codings.describe(truth_coding)}; name the right ones with --prediction-labels and --labels"
        )
    try:
        classes = codings.decode(values, coding, source)
    except UserError as error:
        raise UserError(
            f"{source}: holds the values {', '.join(map(str, np.unique(values)[:12]))}, which do not fit "
            f"{codings.describe(coding)}; name the predictions' coding with --prediction-labels ({codings.CHOICES})"
        ) from error
    # Only the truth can excuse a voxel from being scored.
    classes[classes == IGNORED] = 0
    return classes
