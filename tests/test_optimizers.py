import jax
import numpy as np
import optax
import pytest

from jaxseg.optimizers import AdamW, Muon

RNG = np.random.default_rng(0)
SHAPES = {"wide": (3, 3, 3, 2, 4), "pointwise": (1, 1, 1, 4, 4), "bias": (4,)}
PARAMS, GRADIENTS = ({name: np.float32(RNG.normal(size=shape)) for name, shape in SHAPES.items()} for _ in range(2))


def first_step(transformation):
    return jax.jit(lambda: transformation.update(GRADIENTS, transformation.init(PARAMS), PARAMS)[0])()


def test_adamw_is_optaxs():
    ours, theirs = first_step(AdamW(clip_norm=None).build()), first_step(optax.adamw(1, weight_decay=0.05))
    for name in SHAPES:
        np.testing.assert_allclose(ours[name], -theirs[name], atol=1e-4)


def test_the_rate_rises_and_then_follows_a_cosine():
    rates = AdamW(rate=2, warmup=0.1).rate_at(np.array([0, 0.05, 1 / 3, 0.5, 1]))
    assert rates == pytest.approx([0.02, 0.9938, 1.5, 1, 0], abs=1e-4)


def test_muon_evens_out_the_singular_values_of_wide_kernels_alone():
    muon, adamw = first_step(Muon().build()), first_step(AdamW().build())
    for name in ("pointwise", "bias"):
        np.testing.assert_allclose(muon[name], adamw[name], atol=1e-5)
    step = np.reshape(muon["wide"] - Muon().weight_decay * PARAMS["wide"], (54, 4)) / (0.2 * 54**0.5)
    left, _, right = np.linalg.svd(GRADIENTS["wide"].reshape(54, 4), full_matrices=False)
    in_its_basis = left.T @ step @ right.T
    np.testing.assert_allclose(in_its_basis, np.diag(np.diag(in_its_basis).clip(0.65, 1.25)), atol=1e-3)


def test_muon_is_optaxs_for_kernels_of_any_shape_and_rank():
    shapes = (3, 3, 3, 17, 5), (2, 2, 2, 1, 12), (3, 3, 3, 16, 1), (3, 3, 3, 2, 2), (2,)
    tall, flat, column, none, bias = (np.float32(RNG.normal(size=(3, *shape))) for shape in shapes)
    kernels = [1e-4 * tall, flat, column.repeat(8, -1), 0 * none]

    def directions(transformation, steps):
        start = transformation.init([leaf[0] for leaf in steps])
        return jax.lax.scan(lambda state, now: transformation.update(now, state, now)[::-1], start, steps)[1]

    axes = [optax.contrib.MuonDimensionNumbers((0, 1, 2, 3), 4)] * len(kernels)
    *ours, _ = directions(Muon(clip_norm=None, weight_decay=0).build(), [*kernels, bias])
    theirs = directions(optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=axes), kernels)
    for got, want, longer_side in zip(ours, theirs, (459, 12, 432, 54), strict=True):
        np.testing.assert_allclose(got / (0.2 * longer_side**0.5), want, atol=2e-4)
