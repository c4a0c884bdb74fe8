"""Warps and intensity changes against SciPy, and what must survive them."""

import mmap
import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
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
from jaxseg.sampling.resident import Draws, Resident, Warp
from tests import support

pytestmark = pytest.mark.usefixtures("unoptimised")

RNG = np.random.default_rng(0)
KEYS = jax.random.split(jax.random.key(0), 400)
SCAN = phantoms.subject(0, (20, 18, 16))
EFFECTS = ("contrast", "brightness", "gamma", "noise", "blur", "bias_field", "lesion_contrast", "channel_dropout")
NOTHING = replace(Augmentation.nothing(), chance=1)


def shade(settings, image, label, count=400, **options):
    return np.asarray(jax.jit(jax.vmap(lambda key: settings.shade(key, image, label, **options)))(KEYS[:count]))


@pytest.fixture(params=["cpu", "default"])
def either_way(request, monkeypatch):
    """Patches are read as a CPU does, or as the other devices do."""
    monkeypatch.setattr(lax, "platform_dependent", lambda *values, **ways: ways[request.param](*values))


def cut(rows, draws, patch):
    """From one shelf, which has nothing but these rows."""
    return Resident((rows,), (len(rows) * parallel.size(),), rows.shape[1:4]).cut(lambda rows: rows, draws, patch)


def cut_on(devices, scans, draws, patch):
    rows = scans.reshape(-1, devices, *scans.shape[1:]).swapaxes(0, 1)
    return np.asarray(support.team(devices).pmap(lambda rows: cut(rows, draws, patch))(rows))


@pytest.mark.parametrize("window", [(9, 10, 11), (9, 1, 4)])
@pytest.mark.parametrize("reading", ["nearest", "linear", "sliced"])
def test_a_warped_patch_is_scipys_on_the_device_that_holds_it_and_zero_elsewhere(reading, window, either_way):
    scans, patch = RNG.normal(size=(4, *window, 2)).astype(np.float32), (6, 7, 8)
    signs = np.array([[1, 1, -1], [-1, 1, 1], [1, 1, 1]])
    matrices = np.float32(np.eye(3) * signs[:, None] + RNG.normal(0, 0.3, (3, 3, 3)) * (reading != "sliced"))
    slots, centres = np.array([3, 0, 2]), np.minimum([[4, 5, 5], [0, 9, 2], [8, 0, 10]], np.array(window) - 1)
    warp = Warp(matrices, reading == "linear", (0, 2) if reading == "sliced" else None)
    patches, middle = cut_on(2, scans, Draws(slots, centres, warp), patch), (np.array(patch) - 1) / 2
    for got, slot, centre, matrix in zip(patches.swapaxes(0, 1), slots, centres, matrices, strict=True):
        offset = centre + middle % 1 - matrix @ middle
        for channel in range(2):
            source = scans[slot, ..., channel]
            want = ndimage.affine_transform(source, matrix, offset, patch, order=int(warp.linear), mode="grid-constant")
            np.testing.assert_allclose(got[slot % 2, ..., channel], want, atol=1e-4)
        assert not got[1 - slot % 2].any()


@pytest.mark.parametrize("warp", [None, Warp(np.eye(3)[None].repeat(2, 0), True, (0,))])
def test_an_accelerator_reads_an_unwarped_patch_as_one_block(warp):
    def patches(rows, slots, centres):
        return parallel.alone(lambda: cut(rows, Draws(slots, centres, warp), (4, 5, 6)))

    arguments = np.zeros((2, 9, 9, 9), np.uint8), np.arange(2), np.ones((2, 3), int)
    text = jax.export.export(jax.jit(patches), platforms=["tpu"])(*arguments).mlir_module()
    sizes = re.findall(r"slice_sizes = array<i64: (.*?)>", text)
    assert sizes and set(sizes) == {"1, 4, 5, 6"} and "stablehlo.while" not in text


def test_patches_are_read_from_beyond_two_to_the_31_elements(either_way):
    # Pages that are never written take no memory, and JAX does not copy an array that starts on one.
    scans = np.frombuffer(mmap.mmap(-1, 130 * 256**3 * 2), np.float16).reshape(130, 256, 256, 256, 1)
    scans[-1, 10:12, 20:22, 30:32] = want = np.arange(1, 9).reshape(2, 2, 2, 1)
    warps = None, *(Warp(np.eye(3)[None], linear) for linear in (False, True))

    def patches(rows):
        return [cut(rows, Draws(np.array([129]), np.array([[10, 20, 30]]), warp), (2, 2, 2)) for warp in warps]

    assert (np.array(jax.jit(lambda rows: parallel.alone(lambda: patches(rows)))(scans)) == want).all()


def test_matrices_are_rigid_in_millimetres_and_within_their_limits():
    spacing = np.array([0.5, 1.0, 4.0])
    settings = Augmentation(chance=0.7, flips=(0,), rotation=20, scaling=0.25)
    matrices = np.asarray(jax.jit(jax.vmap(lambda key: settings.matrix(key, tuple(spacing))))(KEYS))
    matrices = matrices * spacing[:, None] / spacing
    signed = np.cbrt(np.linalg.det(matrices))
    unit = matrices / abs(signed)[:, None, None]
    np.testing.assert_allclose(unit @ unit.swapaxes(1, 2), np.broadcast_to(np.eye(3), unit.shape), atol=1e-5)
    assert 0.8 <= abs(signed).min() < 0.83 and 1.2 < abs(signed).max() <= 1.25
    assert 0.4 < (unit[:, 0, 0] < 0).mean() < 0.6 and unit[:, [1, 2], [1, 2]].min() > 0.8
    assert 0.22 < (unit[:, 0, 1] == 0).mean() < 0.38


def test_thick_slices_are_turned_scaled_and_blurred_only_within_themselves():
    settings = replace(NOTHING, rotation=90, scaling=0.5, blur=1, lesion_contrast=0.5, slice_axis=1)
    matrices = np.asarray(jax.jit(jax.vmap(lambda key: settings.matrix(key, (1, 8, 1))))(KEYS))
    assert (matrices[:, 1] == [0, 1, 0]).all() and (matrices[:, :, 1] == [0, 1, 0]).all()
    assert abs(matrices[:, 0, 2]).max() > 1
    image, label = np.ones((5, 3, 5, 1), np.float32), np.zeros((5, 3, 5), np.uint8)
    image[2, 1, 2], label[2, 1, 2] = 9, 1
    shaded = shade(settings, image, label, 20)
    assert abs(shaded[:, :, [0, 2]] - 1).max() < 1e-3 < abs(shaded[:, 1, 1, 2] - 1).max()


@pytest.mark.parametrize("axis", range(3))
def test_coarsening_averages_slabs_and_interpolates_between_their_middles(axis, either_way):
    image, widths = RNG.normal(size=(2, 12, 12, 12)).astype(np.float32), np.ones((3, 2), np.float32)
    widths[axis, 1] = 3
    got = intensity.coarsen(image, widths, np.full((3, 2), 2 / 3, np.float32), np.float32([[0.7, 0]] * 3))
    lines = np.moveaxis(image[1], axis, -1)
    slabs = np.stack([slab.mean(-1) for slab in np.split(lines, [1, 4, 7, 10], -1)], -1)
    expected = np.apply_along_axis(lambda means: np.interp(range(12), range(-1, 12, 3), means), -1, slabs)
    total, weight = (ndimage.gaussian_filter(x, 0.7, mode="constant") for x in (image[0], np.ones((12, 12, 12))))
    np.testing.assert_allclose(got[0], total / weight, atol=1e-4)
    np.testing.assert_allclose(np.moveaxis(got[1], axis, -1), expected, atol=1e-5)


def test_a_share_of_patches_get_thick_slices_across_one_axis_and_stay_blank_outside_the_brain():
    settings = replace(NOTHING, thick_slices=6, coarse_share=0.4)
    waves = np.float32(5 + sum(np.ix_(*[(-1.0) ** np.arange(side) for side in (6, 6, 14)])))
    image = np.stack([np.pad(waves, [(0, 0), (0, 0), (0, 2)])] * 2, -1)
    coarse = shade(settings, image, np.zeros(image.shape[:3], np.uint8))
    assert not coarse[:, :, :, 14:].any()
    damped = np.stack([abs(np.diff(coarse[:, :, :, :4], axis=axis)).mean((1, 2, 3)) < 1.9 for axis in (1, 2, 3)])
    assert damped.sum(0).max() == 1 and 0.28 < damped.any(0).mean() < 0.4 and damped.mean((1, 2)).min() > 0.07


def test_blur_is_scipys_gaussian():
    image, deviations = RNG.normal(size=(2, 5, 6, 7)), np.array([0.0, 0.7])
    blurred = intensity.blur(image, deviations.reshape(2, 1, 1, 1), 0.7)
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
    shaded = shade(replace(NOTHING, **{effect: 0.5}), SCAN.image, SCAN.label, 8)
    assert np.abs(shaded - SCAN.image).max() > 0.1 and np.isfinite(shaded).all() and not shaded[:, ~SCAN.brain].any()


def test_lesion_contrast_scales_lesions_and_nothing_far_from_them():
    label = np.zeros((30, 1, 1), np.uint8)
    label[:10], label[20:] = 2, IGNORED
    settings, image = replace(NOTHING, lesion_contrast=0.4), np.ones((30, 1, 1, 2))
    gains = shade(settings, image, label)[:, :, 0, 0]
    np.testing.assert_allclose(gains[:, 15:], 1, atol=1e-4)
    assert (gains[:, 0].min(), gains[:, 0].max()) == pytest.approx((0.6, 1.2), abs=0.01)
    assert 0.4 < (gains[:, 0] == 1).all(1).mean() < 0.6


def test_in_a_whole_head_a_faded_lesion_stays_brighter_than_the_tissue_around_it():
    label = np.uint8(np.arange(30) < 10).reshape(30, 1, 1)
    settings, image = replace(NOTHING, lesion_contrast=0.6, class_contrast=0.3), 1.5 + 1.5 * label[..., None]
    shaded = shade(settings, image, label, stripped=False)
    assert 1.6 < shaded[:, 0].min() < 2 and np.allclose(shaded[:, -1], 1.5)


def test_dropout_blanks_one_channel_in_its_share_of_patches():
    def blanks(image):
        return ~shade(Augmentation(channel_dropout=0.4), image, np.zeros((2, 2, 2), int)).any((1, 2, 3))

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
    batch = jax.jit(partial(draw_batch, sampler, augmentation=replace(NOTHING, flips=(1,))))(held, KEYS[1])
    assert all(any(np.array_equal(image[:, ::way], SCAN.image) for way in (1, -1)) for image in batch.image)


def test_a_batch_is_augmented_alike_on_any_number_of_devices():
    coarse = "augmentation.low_resolution=1", "augmentation.coarse_share=0.6"

    def batch(devices):
        trainer = support.trainer(support.tiny("per_class", "augmentation=true", *coarse), devices)
        clock = Clock(KEYS[0], 0, 0.0)
        shares = trainer.team.pmap(lambda held: trainer.stepper.sample(held, 3, KEYS[1], clock)[0][:2])
        return [np.concatenate(array)[:4] for array in shares(trainer.pool.resident)]

    assert support.relative_error(batch(3), batch(1)) < 1e-3


def test_alone_an_adaptive_sampler_follows_the_logits():
    wrong_about_class_1 = 20 * np.eye(4)[np.where(SCAN.label == 1, 0, SCAN.label)]
    for sampler, expected in ((BaseASS((1, 1, 1), 200, epsilon=0), 1), (PerClass((1, 1, 1), 200), 0.25)):
        held = hold(sampler, SCAN.image[None], SCAN.label[None], 4, wrong_about_class_1[None])
        labels = jax.jit(partial(draw_batch, sampler))(held, KEYS[0]).label
        assert (labels == 1).mean() == pytest.approx(expected, abs=0.08)
