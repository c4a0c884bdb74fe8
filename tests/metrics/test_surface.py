import numpy as np
import pytest
import surface_distance
from scipy import ndimage
from scipy.spatial.distance import cdist

from jaxseg.metrics.surface import hd95_area, hd95_pooled

SPACINGS = [(1.0, 1.0, 1.0), (0.45, 0.7, 5.0), (3.0, 1.0, 0.5)]


def blobs(seed):
    """Two ragged masks that touch the edges of the image."""
    noise = np.random.default_rng(seed).normal(size=(2, 16, 13, 11))
    return ndimage.gaussian_filter(noise, (0, 1.5, 1.5, 1.5)) > 0.05


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("seed", range(3))
def test_pooled_equals_all_pairs_of_border_voxels(seed, spacing):
    masks = blobs(seed)
    distances = cdist(*(np.argwhere(mask ^ ndimage.binary_erosion(mask)) * spacing for mask in masks))
    expected = np.percentile([*distances.min(axis=0), *distances.min(axis=1)], 95)
    assert hd95_pooled(*masks, spacing) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("seed", range(3))
def test_area_weighted_equals_deepmind(seed, spacing):
    masks = blobs(seed)
    distances = surface_distance.compute_surface_distances(*masks, spacing)
    expected = surface_distance.compute_robust_hausdorff(distances, 95)
    assert hd95_area(*masks, spacing) == pytest.approx(expected)
    assert hd95_area(*map(np.asfortranarray, masks), spacing) == pytest.approx(expected)


@pytest.mark.parametrize("hd95", [hd95_pooled, hd95_area])
def test_voxels_one_thick_slice_apart(hd95):
    first, second = np.zeros((2, 3, 3, 4), bool)
    first[1, 1, 1] = second[1, 1, 2] = True
    assert hd95(first, second, (1.0, 1.0, 5.0)) == 5


@pytest.mark.parametrize("hd95", [hd95_pooled, hd95_area])
def test_empty_masks_score_as_in_brats_2023(hd95):
    empty, full = np.zeros((3, 3, 3), bool), np.ones((3, 3, 3), bool)
    pairs = (empty, empty), (empty, full), (full, empty), (full, full)
    assert [hd95(*pair, SPACINGS[0]) for pair in pairs] == [0, 374, 374, 0]
