import numpy as np
import pytest

from jaxseg.data.task import IGNORED
from jaxseg.metrics.overlap import confusion, dice, row_shares, sensitivity, specificity


def test_confusion_counts_each_pair_and_leaves_out_ignored_voxels():
    rng = np.random.default_rng(0)
    classes = 20  # Pairs of these overflow uint8.
    truth = rng.choice([0] * 20 + [*range(classes), IGNORED], (9, 10, 11)).astype(np.uint8)
    predicted = rng.choice([0] * 20 + [*range(classes)], truth.shape).astype(np.uint8)
    expected = np.zeros((classes, classes), int)
    for true, given in zip(truth.flat, predicted.flat, strict=True):
        if true != IGNORED:
            expected[true, given] += 1
    np.testing.assert_array_equal(confusion(truth, predicted, classes), expected)


def test_region_scores_equal_those_of_the_masks():
    truth, predicted = np.random.default_rng(1).integers(4, size=(2, 8, 8, 8))
    true, given = (truth == 1) | (truth == 3), (predicted == 1) | (predicted == 3)
    counts = confusion(truth, predicted, 4)
    assert dice(counts, (1, 3)) == pytest.approx(2 * (true & given).sum() / (true.sum() + given.sum()))
    assert sensitivity(counts, (1, 3)) == pytest.approx(given[true].mean())
    assert specificity(counts, (1, 3)) == pytest.approx((~given[~true]).mean())


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[8, 0], [0, 0]], (1, 1, 1)),
        ([[6, 2], [0, 0]], (0, 0, 0.75)),
        ([[6, 0], [2, 0]], (0, 0, 1)),
        ([[0, 0], [0, 8]], (1, 1, 1)),
    ],
)
def test_empty_and_full_regions(counts, expected):
    assert tuple(score(np.array(counts), (1,)) for score in (dice, sensitivity, specificity)) == expected


def test_a_class_without_true_voxels_has_no_shares():
    np.testing.assert_array_equal(row_shares(np.array([[3, 1], [0, 0]])), [[0.75, 0.25], [np.nan, np.nan]])
