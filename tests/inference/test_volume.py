import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal.windows import gaussian

from jaxseg.inference import volume, window
from jaxseg.inference.cascade import lesion_box
from jaxseg.models import DeepMedic, HighResNet, Mode, Network, UNet, VNet
from jaxseg.ops import likeliest
from tests.support import team


def both_ways(network, shape, limit, monkeypatch):
    image, mode = np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32), Mode(dtype=jnp.float32)
    variables = jax.jit(lambda: network.init(jax.random.key(0), image[None, :8, :8, :8], 3, mode))()
    whole = jax.jit(lambda image: volume.logits(network, 3, mode, variables, image))(image)
    monkeypatch.setattr(type(network), "max_voxels", limit)
    assert sum(len(starts) > 1 for _, starts in volume._tiling(shape, network)) == 2
    return whole, jax.jit(lambda image: volume.logits(network, 3, mode, variables, image))(image)


@pytest.mark.parametrize(
    "network", [DeepMedic((4, 4, 4), (6,)), HighResNet((4, 6), 1, 6)], ids=["DeepMedic", "HighResNet"]
)
def test_tiles_equal_one_pass(network, monkeypatch):
    whole, tiled = both_ways(network, (110, 8, 76), 48 * 48 * 8, monkeypatch)
    np.testing.assert_allclose(tiled, whole, atol=1e-5 * np.abs(whole).max())


def test_blended_tiles_are_close_to_one_pass(monkeypatch):
    whole, tiled = both_ways(VNet((2, 2, 2)), (128, 8, 120), 96 * 96 * 8, monkeypatch)
    assert np.abs(tiled - whole).mean() < 1e-3 * np.abs(whole).mean()


@pytest.mark.parametrize("batch", [1, 4])
def test_a_sliding_window_is_the_gaussian_mean_of_its_patches(batch):
    network, mode = UNet((4, 4), (1,)), Mode(dtype=jnp.float32)
    image = np.random.default_rng(0).normal(size=(16, 6, 22, 2)).astype(np.float32)
    variables = jax.jit(lambda: network.init(jax.random.key(0), image[None], 3, mode))()
    answer = jax.jit(lambda patch: network.apply(variables, patch[None], 3, mode)[0])
    bell = np.einsum("x,y,z->xyz", *(gaussian(side, side / 8) for side in (8, 6, 12)))[..., None]
    total, weight = np.zeros((2, 16, 6, 22, 3))
    for x, z in itertools.product((0, 4, 8), (0, 5, 10)):
        box = np.s_[x : x + 8, :, z : z + 12]
        total[box] += bell * np.asarray(answer(image[box]))
        weight[box] += bell
    sliding, voxels = volume.Sliding((8, 8, 12), 0.5), batch * bell.size
    got = jax.jit(lambda image: volume.logits(network, 3, mode, variables, image, sliding, None, voxels))(image)
    np.testing.assert_allclose(np.moveaxis(got, 0, -1), total / weight, atol=1e-4)


def test_likeliest_is_argmax_ties_included():
    scores = np.random.default_rng(0).integers(3, size=(5, 200)).astype(np.float32)
    np.testing.assert_array_equal(likeliest(scores), scores.argmax(0))


def test_the_window_grows_only_where_a_scan_does_not_fit():
    assert window.fit([(20, 20, 9), (33, 1, 1)], 16) == (64, 32, 32)
    assert window.fit([(150, 193, 100)], 16, (176, 192, 160)) == (176, 224, 160)


@pytest.mark.parametrize(("low", "high"), [(20, 64), (33, 100), (60, 130), (120, 190)])
def test_forty_shapes_share_a_few_windows(low, high):
    shapes = np.random.default_rng(0).integers(low, high, (40, 3))
    windows = [window.standard(shape, (1, 1, 1), 16) for shape in shapes]
    assert (windows >= shapes).all() and len(set(windows)) <= 4


@pytest.mark.parametrize(
    ("shape", "spacing", "expected"),
    [
        ((146, 179, 143), (1, 1, 1), (160, 192, 160)),
        ((140, 170, 48), (1, 1, 3), (160, 192, 64)),
        ((240, 240, 40), (1, 1, 1), (256, 256, 64)),
        ((20, 20, 9), (1, 1, 1), (32, 32, 32)),
    ],
)
def test_a_window_follows_the_scans_own_size(shape, spacing, expected):
    assert window.standard(shape, spacing, 16) == expected


def test_sliding_tiles_weigh_every_voxel_of_a_scan_and_its_mirror_image_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        side = rng.integers(1, 70)
        need, patch = rng.integers(1, side + 1), rng.integers(4, 80)
        tiles, total = volume.Sliding((patch,) * 3, 0.5).tiles((side,) * 3, (need,) * 3)[0], np.zeros(side)
        for start, weights in zip(tiles.starts[: tiles.used], tiles.weights, strict=False):
            total[start : start + len(weights)] += weights
        box = window.box((need,) * 3, (side,) * 3)[0]
        np.testing.assert_allclose([total[box], total[::-1][box]], 1, atol=1e-6)


def test_lesion_box_drops_small_components_but_never_the_largest():
    found = np.zeros((20, 20, 20), bool)
    found[2:5, 2:5, 2:5] = found[5, 5, 5] = found[10:12, 10:12, 10:12] = found[19, 19, 19] = True

    def extent(*settings):
        at = np.argwhere(box := lesion_box(found, *settings))
        assert box.sum() == np.prod(np.ptp(at, axis=0) + 1)
        return at.min(), at.max()

    assert (extent(3000, 0), extent(8, 0), extent(9, 3), extent(0, 0)) == ((2, 5), (2, 11), (0, 8), (2, 19))
    assert not lesion_box(np.zeros((3, 3, 3), bool), 1, 1).any()


def test_a_network_of_one_layer_is_mapped():
    class OneLayer(Network):
        @nn.compact
        def __call__(self, image, classes, mode):
            return nn.Dense(classes)(image)

    variables = {"params": {"Dense_0": {"kernel": np.eye(3, dtype=np.float32), "bias": np.ones(3, np.float32)}}}
    forward = volume.mapped(OneLayer(), 3, "plain", "float32", team(2))
    assert (np.asarray(forward(variables, np.ones((2, 4, 4, 4, 3), np.float32))) == 2).all()
