"""Scores by lesion, where a small lesion or a stray voxel weighs as much as a large tumour."""

import numpy as np
import scipy
from jaxtyping import Int

from jaxseg.data import boxes
from jaxseg.data.task import Spacing
from jaxseg.metrics.cohorts import PLAIN, Cohort
from jaxseg.metrics.masks import Mask, bounding_box, components
from jaxseg.metrics.surface import MISS_PENALTY, hd95_area

Numbers = Int[np.ndarray, "x y z"]


def score_lesions(truth: Mask, predicted: Mask, spacing: Spacing, cohort: Cohort) -> dict[str, float]:
    """Score each true lesion against the predicted pieces near it, as BraTS 2023 does. Other pieces are false."""
    found, false, missed = _match(truth, predicted, spacing, cohort) if truth.any() or predicted.any() else ([], 0, 0)
    scored = found + [(0.0, MISS_PENALTY)] * (missed + false)
    dice, hd95 = np.mean(scored or [(1.0, 0.0)], axis=0).tolist()
    scores = {"dice": dice, "hd95": hd95, "tp": len(found), "fp": false, "fn": missed}
    if cohort == PLAIN:
        # F1 is that of ISLES 2022, and the harmonic mean of the other two.
        for name, errors in {"precision": false, "recall": missed, "f1": (false + missed) / 2}.items():
            scores[name] = len(found) / (len(found) + errors) if found else float(not scored)
    return {f"lesion_{name}": value for name, value in scores.items()}


def _match(
    truth: Mask, predicted: Mask, spacing: Spacing, cohort: Cohort
) -> tuple[list[tuple[float, float]], int, int]:
    """The Dice and HD95 of each lesion that is found, the number of false pieces, and the number of lesions missed."""
    # The true voxels in one zone are a lesion, and the zone is that lesion's dilation.
    zones, _ = components(_dilated(truth, cohort.dilations))
    pieces, sizes = components(predicted)
    # A lesion too small to count still keeps its matches from being false positives.
    false = len(sizes) - 1 - len(np.unique(pieces[predicted & (zones > 0)]))
    if cohort == PLAIN:
        pieces = _shared_out(pieces, zones, spacing)
    piece_boxes = scipy.ndimage.find_objects(pieces)

    found, missed = [], 0
    for zone, zone_box in enumerate(scipy.ndimage.find_objects(zones), start=1):
        in_zone = zones[zone_box] == zone
        if np.count_nonzero(truth[zone_box] & in_zone) * np.prod(spacing) <= cohort.negligible_mm3:
            continue
        matches = np.unique(pieces[zone_box][in_zone & predicted[zone_box]])
        if not matches.size:
            missed += 1
            continue
        box = boxes.union([zone_box, *(piece_boxes[match - 1] for match in matches)])
        lesion, prediction = truth[box] & (zones[box] == zone), predicted[box].copy()
        prediction[prediction] = np.isin(pieces[box][prediction], matches)
        dice = 2 * np.count_nonzero(lesion & prediction) / (np.count_nonzero(lesion) + np.count_nonzero(prediction))
        found.append((float(dice), hd95_area(lesion, prediction, spacing)))
    return found, false, missed


def _dilated(mask: Mask, times: int) -> Mask:
    """By the 18-neighbour element."""
    result, box = mask.copy(), bounding_box(mask, margin=times)
    if times and mask.any():
        result[box] = scipy.ndimage.binary_dilation(mask[box], scipy.ndimage.generate_binary_structure(3, 2), times)
    return result


def _shared_out(pieces: Numbers, lesions: Numbers, spacing: Spacing) -> Numbers:
    """Each voxel of a piece that touches any lesion, numbered by the nearest of the lesions that it touches."""
    owners = np.where(pieces > 0, lesions, 0)
    inside = np.nonzero(owners)
    beyond = np.nonzero(np.isin(pieces, pieces[inside], kind="table") & (owners == 0))
    if beyond[0].size:
        # A fourth coordinate sets the pieces further apart than any two voxels, so that one tree serves them all.
        apart = np.dot(pieces.shape, spacing)
        seeds, voxels = (np.column_stack([np.transpose(at) * spacing, pieces[at] * apart]) for at in (inside, beyond))
        owners[beyond] = owners[inside][scipy.spatial.KDTree(seeds, compact_nodes=False).query(voxels)[1]]
    return owners
