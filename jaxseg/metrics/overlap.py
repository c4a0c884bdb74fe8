"""Scores that need only voxel counts. A region is a union of classes, so one confusion matrix serves them all."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int64, Integer, Real

from jaxseg.data.task import IGNORED

Confusion = Real[np.ndarray, "true predicted"]


class _Outcomes(NamedTuple):
    tp: float
    fp: float
    fn: float
    tn: float


def confusion(
    truth: Integer[np.ndarray, "*grid"], predicted: Integer[np.ndarray, "*grid"], classes: int
) -> Int64[np.ndarray, "true predicted"]:
    """Voxels of each true class (rows) given each class (columns). Voxels whose truth is IGNORED are left out."""
    counted = truth != IGNORED
    # Nearly every voxel is background in both maps: count those without widening them to indices.
    rest = np.logical_or(truth, predicted) & counted
    pairs = truth[rest].astype(np.int64) * classes + predicted[rest]
    counts = np.bincount(pairs, minlength=classes**2).reshape(classes, classes)
    counts[0, 0] = np.count_nonzero(counted) - pairs.size
    return counts


def dice(confusion: Confusion, region_classes: tuple[int, ...]) -> float:
    """2TP / (2TP + FP + FN); 1 when truth and prediction are both empty."""
    tp, fp, fn, _ = _outcomes(confusion, region_classes)
    return 2 * tp / (2 * tp + fp + fn) if tp + fp + fn else 1.0


def sensitivity(confusion: Confusion, region_classes: tuple[int, ...]) -> float:
    """TP / (TP + FN). Where the truth is empty: 1 if the prediction is too, else 0, as in BraTS 2023."""
    tp, fp, fn, _ = _outcomes(confusion, region_classes)
    return tp / (tp + fn) if tp + fn else float(fp == 0)


def specificity(confusion: Confusion, region_classes: tuple[int, ...]) -> float:
    """TN / (TN + FP); 1 when the region fills the image."""
    _, fp, _, tn = _outcomes(confusion, region_classes)
    return tn / (tn + fp) if tn + fp else 1.0


def row_shares(confusion: Confusion) -> Confusion:
    """Each row divided by its sum; NaN for a class that the truth never holds."""
    totals = confusion.sum(axis=1, keepdims=True)
    return confusion / np.where(totals > 0, totals, np.nan)


def _outcomes(confusion: Confusion, region_classes: tuple[int, ...]) -> _Outcomes:
    counts = np.asarray(confusion, np.float64)
    inside = np.isin(np.arange(len(counts)), region_classes)
    blocks = (inside, inside), (~inside, inside), (inside, ~inside), (~inside, ~inside)
    return _Outcomes(*(float(counts[np.ix_(rows, columns)].sum()) for rows, columns in blocks))
