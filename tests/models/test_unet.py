import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from jaxseg.models import Act, Mode, UNet
from jaxseg.models.layers import SIDE_LOGITS
from jaxseg.ops import FORMS
from tests.models.test_networks import random_variables
from tests.support import relative_error


@pytest.mark.parametrize(("form", "side"), [("plain", 5), ("fused", 5), ("fused", 48)])
def test_instance_norm_is_flaxs(form, side):
    rng, form = np.random.default_rng(0), FORMS[form]
    x = np.float32(rng.normal(1, 2, (2, side, side, side, 3)) * rng.uniform(0.5, 2, (2, 1, 1, 1, 3)))
    cotangent, (scale, offset) = rng.normal(size=x.shape), rng.uniform(0.5, 1.5, (2, 3)).astype(np.float32)

    def ours(x, scale, offset):
        mode = Mode(form, jnp.float32)
        return form.leave(
            Act(norm="instance").apply({"params": {"scale": scale, "offset": offset}}, mode.enter(x), mode)
        )

    def theirs(x, scale, offset):
        return nn.relu(nn.InstanceNorm(epsilon=1e-3).apply({"params": {"scale": scale, "bias": offset}}, x))

    def with_gradients(function):
        y, pull_back = jax.vjp(function, x, scale, offset)
        return y, *pull_back(jnp.float32(cotangent))

    for got, want in zip(*jax.jit(lambda: (with_gradients(ours), with_gradients(theirs)))(), strict=True):
        assert relative_error(got, want) < 2e-3


def test_the_unet_is_its_layer_list():
    """The same weights through stock Flax layers."""
    network, rng = UNet((3, 4, 5), (1, 0), deep_supervision=1), np.random.default_rng(0)
    image, variables = rng.normal(size=(2, 8, 8, 12, 4)).astype(np.float32), random_variables(network, rng)
    params = flatten_dict(variables["params"], sep="/")

    def conv(name, x, stride=1):
        kernel = params[f"{name}/kernel"]
        layer = nn.Conv(kernel.shape[-1], kernel.shape[:3], stride, use_bias=False)
        return layer.apply({"params": {"kernel": kernel}}, x) + params.get(f"{name}/bias", 0)

    def act(name, x):
        x = (x - x.mean((1, 2, 3), keepdims=True)) / np.sqrt(x.var((1, 2, 3), keepdims=True) + 1e-3)
        return np.maximum(x * params[f"{name}/scale"] + params[f"{name}/offset"], 0)

    def up(merge, narrow, x, skip):
        both = np.concatenate([conv(narrow, np.kron(x, np.ones((1, 2, 2, 2, 1), np.float32))), skip], -1)
        return act(f"{merge}/act", conv(merge, both))

    x = conv("Conv_0", image)
    x = x + conv("Stage_0/Conv_1", act("Stage_0/Conv_0/act", conv("Stage_0/Conv_0", act("Stage_0/Act_0", x))))
    fine = act("Stage_0/Act_1", x)
    middle = act("Stage_1/Act_0", conv("Conv_1", fine, 2))
    middle = up("Conv_3", "Conv_4", act("Stage_2/Act_0", conv("Conv_2", middle, 2)), middle)
    expected = conv("classifier", up("Conv_5", "Conv_6", middle, fine)), conv("side_1", middle)

    mode = Mode(dtype=jnp.float32, train=True)
    logits, sown = jax.jit(lambda: network.apply(variables, image, 3, mode, mutable=SIDE_LOGITS))()
    for got, want in zip((logits, *jax.tree.leaves(sown)), expected, strict=True):
        assert relative_error(got, want) < 1e-4


@pytest.mark.parametrize("name", FORMS)
def test_blocks_become_channels_and_go_back(name):
    form, x = FORMS[name], np.random.default_rng(0).normal(size=(2, 4, 2, 6, 3)).astype(np.float32)
    blocks = form.to_channels(form.enter(x))
    expected = np.concatenate([x[:, i::2, j::2, k::2] for i, j, k in np.ndindex(2, 2, 2)], -1)
    np.testing.assert_array_equal(form.leave(blocks), expected)
    np.testing.assert_array_equal(form.leave(form.to_space(blocks)), x)
