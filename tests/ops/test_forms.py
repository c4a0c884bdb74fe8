"""Every form against `lax`, called here directly, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxseg.ops import FORMS, choose_form, forms
from jaxseg.ops.seam import ONES, TWOS, Stencil

THICK = (1, 2, 2)


def lax_conv(x, kernel, padding="SAME", strides=ONES, dilation=1):
    numbers = ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, None, [dilation] * 3, numbers, precision="highest")


def repeat(x, factors=TWOS):
    return jax.image.resize(x, tuple(np.multiply(x.shape, (1, *factors, 1))), "nearest")


def pool(x, start, operation, factors=TWOS):
    return lax.reduce_window(x, start, operation, (1, *factors, 1), (1, *factors, 1), "VALID")


def conv(**stencil):
    return lambda form, x, kernel: form.conv(x, kernel, Stencil(**stencil))


def two_parts(form, x, kernel):
    return form.conv_joined(jnp.split(x, [2], form.channel_axis), kernel, Stencil(), None, None)


def merge(form, x, kernel):
    coarse, other = jnp.split(x, [1], form.channel_axis)
    return form.conv_joined([coarse, form.repeat(other)], kernel, Stencil(up=TWOS), None, None)


# name: (input shape, kernel sides, the form's way, the reference)
OPS = {
    "conv": ((2, 5, 6, 8, 3), 3, conv(), lax_conv),
    "conv of one voxel": ((2, 1, 1, 1, 3), 3, conv(), lax_conv),
    "conv of two parts": ((1, 4, 5, 12, 5), 3, two_parts, lax_conv),
    "conv in a plane": ((2, 3, 6, 8, 3), (1, 3, 3), conv(), lax_conv),
    "pointwise": ((2, 3, 4, 8, 3), 1, conv(), lax_conv),
    "dilated": ((2, 9, 3, 6, 3), 3, conv(dilation=4), lambda x, w: lax_conv(x, w, dilation=4)),
    "down": ((2, 4, 6, 8, 3), 2, conv(down=TWOS), lambda x, w: lax_conv(x, w, "VALID", TWOS)),
    "down in a plane": ((2, 3, 6, 8, 3), THICK, conv(down=THICK), lambda x, w: lax_conv(x, w, "VALID", THICK)),
    "up": ((2, 3, 2, 4, 3), 3, conv(up=TWOS), lambda x, w: lax_conv(repeat(x), w)),
    "up in a plane": ((1, 4, 32, 32, 2), 3, conv(up=THICK), lambda x, w: lax_conv(repeat(x, THICK), w)),
    "pointwise up": ((2, 3, 2, 4, 3), 1, conv(up=TWOS), lambda x, w: lax_conv(repeat(x), w)),
    "coarse residual": (
        (2, 4, 6, 8, 3),
        3,
        lambda form, x, w: form.conv(x, w, Stencil(), plus=form.conv(form.mean_pool(x), w, Stencil())),
        lambda x, w: lax_conv(x, w) + repeat(lax_conv(pool(x, 0.0, lax.add) / 8, w)),
    ),
    "merge": ((1, 16, 16, 16, 4), 3, merge, lambda x, w: lax_conv(repeat(x), w)),
    "small merge": ((2, 3, 2, 4, 4), 3, merge, lambda x, w: lax_conv(repeat(x), w)),
    "max": ((2, 4, 6, 8, 3), 1, lambda f, x, w: f.max_pool(x), lambda x, w: pool(x, -np.inf, lax.max)),
    "max in a plane": (
        (2, 3, 6, 8, 3),
        1,
        lambda f, x, w: f.max_pool(x, THICK),
        lambda x, w: pool(x, -np.inf, lax.max, THICK),
    ),
    "mean": ((2, 4, 6, 8, 3), 1, lambda f, x, w: f.mean_pool(x), lambda x, w: pool(x, 0.0, lax.add) / 8),
    "repeat": ((2, 3, 2, 4, 3), 1, lambda f, x, w: f.repeat(x), lambda x, w: repeat(x)),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients_match_lax(op, name, monkeypatch):
    monkeypatch.setattr(forms, "_JOINING_PAYS", 16**3)
    shape, side, fast, reference = OPS[op]
    form, rng = FORMS[name], np.random.default_rng(0)
    # Distinct values that bfloat16 holds exactly, so that no rounding makes a tie in a max-pool.
    x = rng.permutation(np.prod(shape)).reshape(shape) % 509 / 128 - 2 if "max" not in op else _distinct(rng, shape)
    x = jnp.asarray(x, jnp.bfloat16).astype(jnp.float32)
    kernel = jnp.asarray(rng.normal(size=(*np.broadcast_to(side, 3), shape[-1], 4)), jnp.float32)
    cotangent = jnp.asarray(rng.normal(size=jax.eval_shape(reference, x, kernel).shape), jnp.float32)

    def with_gradients(function):
        y, pull_back = jax.vjp(function, x, kernel)
        return y, *pull_back(cotangent)

    def in_form(dtype):
        return with_gradients(lambda x, w: form.leave(fast(form, form.enter(x).astype(dtype), w)).astype(jnp.float32))

    expected, single, half = jax.jit(lambda: (with_gradients(reference), in_form("float32"), in_form("bfloat16")))()
    for results, tolerance in ((single, 1e-5), (half, 1e-2)):
        for got, want in zip(results, expected, strict=True):
            assert got.shape == want.shape
            assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


def _distinct(rng, shape):
    place = np.indices(shape)[1:4] % 2
    return rng.permutation(8)[place[0] * 4 + place[1] * 2 + place[2]] + 8 * rng.integers(-8, 8, shape)


@pytest.mark.parametrize("name", FORMS)
def test_a_tie_in_a_max_pool_passes_the_gradient_once(name):
    form = FORMS[name]
    assert jax.grad(lambda x: form.max_pool(form.enter(x)).sum())(jnp.zeros((1, 2, 2, 2, 1))).sum() == 1


@pytest.mark.parametrize("name", FORMS)
def test_sums_over_space_of_a_large_volume(name):
    form, (x, y) = FORMS[name], np.random.default_rng(0).random((2, 2, 44, 48, 48, 3), np.float32)
    weights = np.float32([0.5, 0])

    @jax.jit
    def sums(a, b):
        a, b = form.enter(a), form.enter(b)
        return [(form.sums(a, other), form.batch_sums(a, other, weights)) for other in (a, b)]

    for (each, together), other in zip(sums(x, y), (x, y), strict=True):
        expected = np.sum([x, x * other], (2, 3, 4), float)
        np.testing.assert_allclose(each, expected, rtol=1e-5)
        np.testing.assert_allclose(together, weights @ expected, rtol=1e-5)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_the_cpu_form_is_not_an_accelerator_default(platform):
    assert all(choose_form(name, platform) is not FORMS["fused"] for name in ("auto", "fused", "sliced"))
    assert choose_form("auto", "cpu") is choose_form("sliced", "cpu") is FORMS["fused"]
