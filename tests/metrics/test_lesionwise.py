import numpy as np
import pytest
import surface_distance
from scipy import ndimage

from jaxseg.data.codings import CODINGS
from jaxseg.data.task import Coding
from jaxseg.metrics.cohorts import COHORTS, choose_cohorts, cohort_of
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


def lesion_scores(truth, predicted, cohort="GLI", spacing=MM):
    return tuple(score_lesions(truth, predicted, spacing, COHORTS[cohort]).values())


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
    by_lesion = [value for name, value in scores.regions["lesion"].items() if name.startswith("lesion_")]
    assert by_lesion == pytest.approx(reference(truth, predicted, spacing, dilations, threshold))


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
    assert lesion_scores(bars(*truth), bars(*predicted)) == expected


def test_one_component_can_match_two_lesions_and_counts_whole_for_each():
    scores = lesion_scores(bars((0, 5), (15, 20)), bars((0, 20)))
    assert scores == pytest.approx((2 * 5 / 25, 15, 2, 0, 0))


def test_the_size_threshold_is_in_cubic_millimetres():
    assert score_lesions(bars((2, 4)), bars(), (1.0, 1.0, 2.0), COHORTS["GLI"])["lesion_fn"] == 1


def test_cohort_comes_from_the_id_else_glioma():
    ids = "BraTS-MET-00001-000", "BraTS-MEN-00004-000", "Brats18_2013_2_1", "HELMET-7"
    assert [cohort_of(case) for case in ids] == ["MET", "MEN", "GLI", "GLI"]


@pytest.mark.parametrize(
    ("cases", "coding", "expected"),
    [
        (["patient01", "patient02"], "binary", "components"),
        (["Utrecht_0"], "wmh", "components"),
        (["BraTS-GLI-00001-000", "sub-strokecase0001"], "binary", "components"),
        (["bratslava_1"], "binary", "components"),
        (["patient01"], "brats2017", "GLI"),
        (["BRATS_001"], "decathlon", "GLI"),
        (["Brats18_2013_2_1"], "binary", "GLI"),
        (["BraTS-MET-00001-000"], "binary", "MET"),
    ],
)
def test_only_brats_data_gets_brats_rules(cases, coding, expected):
    assert choose_cohorts(cases, CODINGS[coding]) == dict.fromkeys(cases, expected)


@pytest.mark.parametrize(
    ("truth", "predicted", "expected"),
    [
        pytest.param([], [], (1, 0, 0, 0, 0, 1, 1, 1), id="both empty"),
        pytest.param([(2, 3)], [], (0, 374, 0, 0, 1, 0, 0, 0), id="no lesion is too small to miss"),
        pytest.param([], [(2, 3)], (0, 374, 0, 1, 0, 0, 0, 0), id="nothing true"),
        pytest.param([(2, 3)], [(3, 4)], (0, 374, 0, 1, 1, 0, 0, 0), id="a neighbour is no match"),
        pytest.param([(2, 3), (4, 5)], [(2, 3)], (0.5, 187, 1, 0, 1, 1, 0.5, 2 / 3), id="a gap of 1 parts lesions"),
        pytest.param([(2, 5)], [(2, 3), (4, 5), (9, 10)], (0.4, 187.5, 1, 1, 0, 0.5, 1, 2 / 3), id="in pieces"),
        pytest.param([(0, 5), (15, 20)], [(0, 20)], (2 / 3, 5, 2, 0, 0, 1, 1, 1), id="a blob is shared out"),
    ],
)
def test_plain_components(truth, predicted, expected):
    assert lesion_scores(bars(*truth), bars(*predicted), "components") == pytest.approx(expected, abs=0.0001)


@pytest.mark.parametrize("seed", range(6))
def test_plain_components_score_as_by_brute_force(seed):
    rng, spacing = np.random.default_rng(seed), (0.7071, 1.2345, 3.1416)
    truth, predicted = rng.random((2, 14, 12, 10)) < np.reshape([0.05, 0.04 + 0.03 * seed], (2, 1, 1, 1))
    (lesions, count), (pieces, piece_count) = (ndimage.label(mask, np.ones((3, 3, 3))) for mask in (truth, predicted))
    tp = sum(predicted[lesions == lesion].any() for lesion in range(1, count + 1))
    fp = sum(not truth[pieces == piece].any() for piece in range(1, piece_count + 1))
    # A voxel as near to one lesion as to another may go to either, so the Dice has two bounds.
    certain, possible = np.zeros((2, count + 1))
    for voxel in np.argwhere(predicted):
        touched = np.argwhere(truth & (pieces == pieces[*voxel]))
        distances = np.linalg.norm((touched - voxel) * spacing, axis=1)
        nearest = np.unique(lesions[*touched[distances < distances.min(initial=np.inf) + 1e-6].T])
        possible[nearest] += 1
        certain[nearest] += len(nearest) == 1
    true, both = (np.bincount(lesions[mask], minlength=count + 1)[1:] for mask in (truth, predicted))
    low, high = (np.sum(2 * both / (true + own[1:])) / (count + fp) for own in (possible, certain))

    dice, _, *counts = lesion_scores(truth, predicted, "components", spacing)
    fn = count - tp
    assert counts == pytest.approx([tp, fp, fn, tp / (tp + fp), tp / count, 2 * tp / (2 * tp + fp + fn)])
    assert low - 1e-9 <= dice <= high + 1e-9
