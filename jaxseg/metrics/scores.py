"""Every score of one case."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import UInt8

from jaxseg.data.task import IGNORED, Coding, Spacing
from jaxseg.metrics import overlap
from jaxseg.metrics.cohorts import Cohort
from jaxseg.metrics.lesionwise import score_lesions
from jaxseg.metrics.masks import bounding_box
from jaxseg.metrics.surface import hd95_area, hd95_pooled


@dataclass(frozen=True)
class CaseScores:
    confusion: overlap.Confusion
    regions: dict[str, dict[str, float]]
    """Each region's scores by name."""


def score_case(
    truth: UInt8[np.ndarray, "x y z"],
    predicted: UInt8[np.ndarray, "x y z"],
    coding: Coding,
    spacing: Spacing,
    cohort: Cohort | None = None,
) -> CaseScores:
    """Score two maps of classes on one grid; lesion-wise as well if a cohort is given."""
    # Lesions are dilated before they are told apart, so leave room for that.
    box = bounding_box(np.logical_or(truth, predicted), margin=cohort.dilations if cohort else 0)
    outside = truth.size - truth[box].size
    truth = np.ascontiguousarray(truth[box])
    predicted = np.where(truth == IGNORED, 0, np.ascontiguousarray(predicted[box]))
    confusion = overlap.confusion(truth, predicted, len(coding.classes))
    confusion[0, 0] += outside

    regions = {}
    for name, classes in coding.regions:
        true_mask, predicted_mask = (np.isin(labels, classes, kind="sort") for labels in (truth, predicted))
        regions[name] = {
            "dice": overlap.dice(confusion, classes),
            "sensitivity": overlap.sensitivity(confusion, classes),
            "specificity": overlap.specificity(confusion, classes),
            "hd95_pooled": hd95_pooled(true_mask, predicted_mask, spacing),
            "hd95_area": hd95_area(true_mask, predicted_mask, spacing),
        }
        if cohort:
            regions[name] |= score_lesions(true_mask, predicted_mask, spacing, cohort)
    return CaseScores(confusion, regions)
