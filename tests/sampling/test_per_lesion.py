import jax
import numpy as np
import pytest
from scipy import ndimage

from jaxseg.sampling import Balanced, PerLesion, draw_batch, hold

pytestmark = pytest.mark.usefixtures("unoptimised")


def patches(sampler, label):
    """Each voxel's own number from 1, and its label."""
    numbers = np.arange(1, label.size + 1, dtype=np.float32).reshape(1, *label.shape, 1)
    batch = jax.jit(lambda: draw_batch(sampler, hold(sampler, numbers, label[None], 2), jax.random.key(0)))()
    return np.asarray(batch.image[..., 0], int), np.asarray(batch.label)


def test_lesions_are_drawn_by_the_patches_that_show_them_and_not_by_their_voxels():
    label = np.zeros((40, 20, 20), np.uint8)
    label[8, 9, 9] = label[24:30, 7:13, 7:13] = 1
    reach = ndimage.maximum_filter(label, 5)
    shares = {}
    for kind in (Balanced, PerLesion):
        numbers, labels = patches(kind((9, 9, 9), 1000, healthy_share=0), label)
        assert labels[:, 2:7, 2:7, 2:7].any((1, 2, 3)).all()
        shares[kind] = np.mean(numbers[:, 4, 4, 4] <= label.size // 2)
    assert shares[Balanced] < 0.015 and shares[PerLesion] == pytest.approx(reach[:20].sum() / reach.sum(), abs=0.03)
    assert labels[:, 4, 4, 4].mean() < 0.3


def test_a_patch_nearly_as_large_as_its_scan_stays_on_it_and_keeps_the_voxel_drawn():
    label = np.zeros((18, 16, 3), np.uint8)
    label[0, 15, 2] = 1
    numbers, _ = patches(PerLesion((16, 16, 3), 200, healthy_share=1), label)
    assert (numbers > 0).mean((1, 2, 3)).min() >= (14 / 16) ** 2 and len(np.unique(numbers)) == 1 + label.size
    _, labels = patches(PerLesion((16, 16, 3), 20, healthy_share=0, middle=0), label)
    assert labels.any((1, 2, 3)).all()
