"""Warps and intensity changes against SciPy, and what must survive them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, stats

from jaxseg.data import phantoms
from jaxseg.data.task import IGNORED
from jaxseg.devices import parallel
from jaxseg.sampling import (
    CASED,
    Augmentation,
    BaseASS,
    BaseASSMedian,
    Clock,
    Dense,
    ForegroundBackground,
    PerClass,
    draw_batch,
    hold,
    intensity,
)
from jaxseg.sampling.resident import Draws, Warp, cut
from tests import support

pytestmark = pytest.mark.usefixtures("unoptimised")

RNG = np.random.default_rng(0)
KEYS = jax.random.split(jax.random.key(0), 400)
SCAN = phantoms.subject(0, (20, 18, 16))
EFFECTS = ("contrast", "brightness", "gamma", "noise", "blur", "bias_field", "lesion_contrast", "channel_dropout")
NOTHING = Augmentation(1, (), 0, 0, **dict.fromkeys(EFFECTS, 0))


@pytest.mark.parametrize("linear", [False, True])
def test_a_warped_patch_is_scipys(linear):
    scans, patch = RNG.normal(size=(2, 9, 10, 11, 2)).astype(np.float32), (6, 7, 8)
    matrices = np.float32(np.eye(3) + RNG.normal(0, 0.3, (2, 3, 3)))
    draws = Draws(jnp.array([1, 0]), jnp.array([[4, 5, 5], [0, 9, 2]]), Warp(matrices, linear))
    patches = parallel.alone(lambda: cut(jnp.asarray(scans), draws, patch))
    middle = (np.array(patch) - 1) / 2
    for got, slot, centre, matrix in zip(patches, draws.slot, draws.centre, matrices, strict=True):
        offset = centre + middle % 1 - matrix @ middle
        for channel in range(2):
            source = scans[slot, ..., channel]
            want = ndimage.affine_transform(source, matrix, offset, patch, order=int(linear), mode="grid-constant")
            np.testing.assert_allclose(got[..., channel], want, atol=1e-4)


def test_matrices_are_rigid_in_millimetres_and_within_their_limits():
    spacing = np.array([0.5, 1.0, 4.0])
    settings = Augmentation(chance=0.7, flips=(0,), rotation=20, scaling=0.25)
    matrices = np.asarray(jax.vmap(lambda key: settings.matrix(key, tuple(spacing)))(KEYS)) * spacing[:, None] / spacing
    signed = np.cbrt(np.linalg.det(matrices))
    unit = matrices / abs(signed)[:, None, None]
    np.testing.assert_allclose(unit @ unit.swapaxes(1, 2), np.broadcast_to(np.eye(3), unit.shape), atol=1e-5)
    assert 0.8 <= abs(signed).min() < 0.83 and 1.2 < abs(signed).max() <= 1.25
    assert 0.4 < (unit[:, 0, 0] < 0).mean() < 0.6 and unit[:, [1, 2], [1, 2]].min() > 0.8
    assert 0.22 < (unit[:, 0, 1] == 0).mean() < 0.38


def test_blur_is_scipys_gaussian():
    image, deviations = RNG.normal(size=(2, 5, 6, 7)), np.array([0.0, 0.7])
    blurred = intensity.blur(image, deviations.reshape(2, 1, 1, 1))
    for got, channel, deviation in zip(blurred, image, deviations, strict=True):
        total, weight = (ndimage.gaussian_filter(x, deviation, mode="constant") for x in (channel, np.ones((5, 6, 7))))
        np.testing.assert_allclose(got, total / weight, atol=1e-4)


def test_gamma_and_the_bias_field_act_on_the_signal_above_black():
    signal = RNG.uniform(0.1, 3, (1, 3, 3, 3))
    image = 3 * signal - 3
    np.testing.assert_allclose(intensity.gamma(image, 1.4), 3 * stats.boxcox(signal, 1.4), atol=1e-5)
    np.testing.assert_allclose(intensity.gamma(image - 5, 1.0), image - 5, atol=1e-5)
    terms = np.reshape([0.1, 0, 0, 0, 0, 0.3], (6, 1, 1, 1, 1))
    gain = np.exp(np.array([-0.1, 0, 0.1])[:, None, None] + np.array([0.2, -0.1, 0.2]))
    np.testing.assert_allclose(intensity.bias_field(image, terms), 3 * signal * gain - 3, atol=1e-5)


def test_noise_is_white_and_nearly_gaussian():
    noise, other = (np.asarray(intensity.white_noise(key, (4, 32, 32, 32))) for key in KEYS[:2])
    assert stats.kstest(noise.ravel(), "norm").statistic < 0.015 and noise.std() == pytest.approx(1, abs=0.01)
    assert all(abs((noise * shifted).mean()) < 0.015 for shifted in (other, *(np.roll(noise, 1, a) for a in range(4))))


@pytest.mark.parametrize("effect", EFFECTS)
def test_each_effect_changes_the_brain_alone(effect):
    np.testing.assert_array_equal(NOTHING.shade(KEYS[0], SCAN.image, SCAN.label), SCAN.image)
    shaded = np.asarray(
        jax.vmap(lambda key: replace(NOTHING, **{effect: 0.5}).shade(key, SCAN.image, SCAN.label))(KEYS[:8])
    )
    assert np.abs(shaded - SCAN.image).max() > 0.1 and np.isfinite(shaded).all() and not shaded[:, ~SCAN.brain].any()


def test_lesion_contrast_scales_lesions_and_nothing_far_from_them():
    label = np.zeros((30, 1, 1), np.uint8)
    label[:10], label[20:] = 2, IGNORED
    settings, image = replace(NOTHING, lesion_contrast=0.4), np.ones((30, 1, 1, 2))
    gains = np.asarray(jax.vmap(lambda key: settings.shade(key, image, label))(KEYS))[:, :, 0, 0]
    np.testing.assert_allclose(gains[:, 15:], 1, atol=1e-4)
    assert (gains[:, 0].min(), gains[:, 0].max()) == pytest.approx((0.6, 1.2), abs=0.01)
    assert 0.4 < (gains[:, 0] == 1).all(1).mean() < 0.6


def test_in_a_whole_head_a_faded_lesion_stays_brighter_than_the_tissue_around_it():

    label = np.uint8(np.arange(30) < 10).reshape(30, 1, 1)
    settings, image = replace(NOTHING, lesion_contrast=0.6, class_contrast=0.3), 1.5 + 1.5 * label[..., None]
    shaded = jax.vmap(lambda key: settings.shade(key, image, label, stripped=False))(KEYS)
    assert 1.6 < shaded[:, 0].min() < 2 and np.allclose(shaded[:, -1], 1.5)


def test_dropout_blanks_one_channel_in_its_share_of_patches():
    def blanks(image):
        return ~np.asarray(
            jax.vmap(lambda key: Augmentation(channel_dropout=0.4).shade(key, image, np.zeros((2, 2, 2), int)))(KEYS)
        ).any((1, 2, 3))

    blank = blanks(np.ones((2, 2, 2, 4)))
    assert blank.sum(1).max() == 1 and np.allclose(blank.mean(0), 0.1, atol=0.05)
    assert not blanks(np.ones((2, 2, 2, 1))).any()


@pytest.mark.parametrize("kind", [ForegroundBackground, BaseASSMedian, CASED, Dense])
def test_images_and_labels_move_together_with_every_sampler(kind):
    sampler = kind(patch=(8, 8, 8), batch=4)
    held = hold(sampler, np.float32(SCAN.label + SCAN.brain)[None, ..., None], SCAN.label[None], 4)
    warps = replace(NOTHING, flips=(0, 1, 2), rotation=30, scaling=0.3, interpolation="nearest")
    batch = jax.jit(lambda key: draw_batch(sampler, held, key, augmentation=warps))(KEYS[0])
    assert batch.label.any() and len({patch.tobytes() for patch in np.asarray(batch.image)}) == 4
    np.testing.assert_array_equal(batch.label, np.maximum(batch.image[..., 0] - 1, 0))
    if kind is Dense:
        np.testing.assert_array_equal(batch.mask, batch.image[..., 0] > 0)


def test_flips_lose_no_voxel():
    sampler = Dense(patch=(8, 8, 8), batch=4)
    held = hold(sampler, SCAN.image[None], SCAN.label[None], 4)
    batch = draw_batch(sampler, held, KEYS[1], augmentation=replace(NOTHING, flips=(1,)))
    assert all(any(np.array_equal(image[:, ::way], SCAN.image) for way in (1, -1)) for image in batch.image)


def test_a_batch_is_augmented_alike_on_any_number_of_devices():
    def batch(devices):
        trainer = support.trainer(support.tiny("per_class", "augmentation=true"), devices)
        clock = Clock(KEYS[0], 0, 0.0)
        shares = trainer.team.pmap(lambda held: trainer.stepper.sample(held, 3, KEYS[1], clock)[0][:2])
        return [np.concatenate(array)[:4] for array in shares(trainer.pool.resident)]

    assert support.relative_error(batch(3), batch(1)) < 1e-3


def test_alone_an_adaptive_sampler_follows_the_logits():
    wrong_about_class_1 = 20 * np.eye(4)[np.where(SCAN.label == 1, 0, SCAN.label)]
    for sampler, expected in ((BaseASS((1, 1, 1), 200, epsilon=0), 1), (PerClass((1, 1, 1), 200), 0.25)):
        held = hold(sampler, SCAN.image[None], SCAN.label[None], 4, wrong_about_class_1[None])
        assert (draw_batch(sampler, held, KEYS[0]).label == 1).mean() == pytest.approx(expected, abs=0.08)
