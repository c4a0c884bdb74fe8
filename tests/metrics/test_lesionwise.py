import numpy as np
import pytest
import surface_distance
from scipy import ndimage

from jaxseg.data.task import Coding
from jaxseg.metrics.cohorts import COHORTS, cohort_of
from jaxseg.metrics.lesionwise import score_lesions
from jaxseg.metrics.scores import score_case

MM = (1.0, 1.0, 1.0)
BINARY = Coding("binary", ("background", "lesion"), (0, 1), (("lesion", (1,)),))


def bars(*extents):
    """Blocks of 5 × 5 voxels in section, between the given positions along the first axis."""
    mask = np.zeros((50, 9, 9), bool)
    for start, stop in extents:
        mask[start:stop, 2:7, 2:7] = True
    return mask


def reference(truth, predicted, spacing, dilations, threshold):
    """The challenge's steps one by one, on the whole volume."""

    def dilate(mask):
        return ndimage.binary_dilation(mask, ndimage.generate_binary_structure(3, 2), iterations=dilations)

    groups, lesion_count = ndimage.label(dilate(truth), np.ones((3, 3, 3)))
    components, component_count = ndimage.label(predicted, np.ones((3, 3, 3)))
    unmatched, dice, hd95, tp, fn = set(range(1, component_count + 1)), 0, 0, 0, 0
    for index in range(1, lesion_count + 1):
        lesion = truth & (groups == index)
        matches = set(components[dilate(lesion)]) - {0}
        unmatched -= matches
        if lesion.sum() * np.prod(spacing) > threshold and matches:
            union = np.isin(components, list(matches))
            dice += 2 * (lesion & union).sum() / (lesion.sum() + union.sum())
            distances = surface_distance.compute_surface_distances(lesion, union, spacing)
            hd95 += surface_distance.compute_robust_hausdorff(distances, 95)
            tp += 1
        elif lesion.sum() * np.prod(spacing) > threshold:
            fn += 1
    fp = len(unmatched)
    return dice / (tp + fp + fn), (hd95 + 374 * (fp + fn)) / (tp + fp + fn), tp, fp, fn


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("spacing", [MM, (0.5, 1.2, 4.0)])
@pytest.mark.parametrize(
    ("cohort", "dilations", "threshold"),
    [("GLI", 3, 50), ("SSA", 3, 50), ("PED", 3, 50), ("MEN", 1, 50), ("MET", 1, 2)],
)
def test_scattered_lesions_score_as_the_challenge_describes(cohort, dilations, threshold, spacing):
    noise = np.random.default_rng(list(cohort.encode())).normal(size=(2, 40, 36, 30))
    fields = ndimage.gaussian_filter(noise, (0, 2, 2, 2), mode="wrap")
    masks = np.stack([fields[0] > 0.12, fields[0] + fields[1] > 0.17])
    truth, predicted = np.pad(masks, ((0, 0), (5, 0), (0, 5), (2, 2)))
    scores = score_case(truth.view(np.uint8), predicted.view(np.uint8), BINARY, spacing, COHORTS[cohort])
    lesion_scores = [value for name, value in scores.regions["lesion"].items() if name.startswith("lesion_")]
    assert lesion_scores == pytest.approx(reference(truth, predicted, spacing, dilations, threshold))


@pytest.mark.parametrize(
    ("truth", "predicted", "expected"),
    [
        pytest.param([], [], (1, 0, 0, 0, 0), id="both empty"),
        pytest.param([(2, 6)], [], (0, 374, 0, 0, 1), id="nothing predicted"),
        pytest.param([], [(2, 3)], (0, 374, 0, 1, 0), id="nothing true"),
        pytest.param([(2, 6), (30, 34)], [(2, 6)], (0.5, 187, 1, 0, 1), id="one of two missed"),
        pytest.param([(2, 4)], [], (1, 0, 0, 0, 0), id="50 mm3 is too small to miss"),
        pytest.param([(2, 4)], [(2, 9)], (1, 0, 0, 0, 0), id="a small lesion's match is no false positive"),
        pytest.param([(2, 6), (12, 16)], [(2, 6), (12, 16)], (1, 0, 1, 0, 0), id="a gap of 6 is closed"),
        pytest.param([(2, 6), (13, 17)], [(2, 6), (13, 17)], (1, 0, 2, 0, 0), id="a gap of 7 is not"),
    ],
)
def test_glioma_rules(truth, predicted, expected):
    assert score_lesions(bars(*truth), bars(*predicted), MM, COHORTS["GLI"]) == expected


def test_one_component_can_match_two_lesions_and_counts_whole_for_each():
    scores = score_lesions(bars((0, 5), (15, 20)), bars((0, 20)), MM, COHORTS["GLI"])
    assert scores == pytest.approx((2 * 5 / 25, 15, 2, 0, 0))


def test_the_size_threshold_is_in_cubic_millimetres():
    assert score_lesions(bars((2, 4)), bars(), (1.0, 1.0, 2.0), COHORTS["GLI"]).lesion_fn == 1


def test_cohort_comes_from_the_id_else_glioma():
    ids = "BraTS-MET-00001-000", "BraTS-MEN-00004-000", "Brats18_2013_2_1", "HELMET-7"
    assert [cohort_of(case) for case in ids] == ["MET", "MEN", "GLI", "GLI"]
