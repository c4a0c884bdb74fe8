import hashlib
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from jaxseg import config
from jaxseg.models import Act, DeepMedic, HighResNet, Mode, UNet, VNet
from jaxseg.models.layers import variable_shapes
from jaxseg.ops import FORMS
from tests.support import relative_error

SMALL = [VNet((4, 8, 8), append_channel=0), DeepMedic((3, 5), (6,)), HighResNet((4, 7), 1, 6)]
SMALL += [UNet((4, 6), (1,)), UNet((4, 6), (1,), "none", strided_stem=True)]
SMALL += [UNet((4, 6, 4), (0, 1), "batch", 0, strided_stem=True, thickness=(0, 2, 0), halvings=(2, 1, 3))]


@pytest.mark.parametrize(
    ("network", "classes", "count", "names"),
    [
        (VNet(), 4, 2_026_548, "b6a3f5f4"),
        (VNet(append_channel=0), 2, 2_026_748, "6a64b6e8"),
        (DeepMedic(), 4, 662_064, "b2f51863"),
        (HighResNet(), 4, 810_404, "a4b54d3a"),
        (config.load("unet").network, 3, 31_588_268, "6a9b1007"),
        (config.load("quick").network, 3, 658_392, "1262e68d"),
    ],
)
def test_parameter_count_and_stored_names(network, classes, count, names):
    variables = variable_shapes(network, 4, classes)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count
    # Users' weights.npz files hold these names and shapes, so a change to them needs a migration.
    layout = sorted((name, leaf.shape) for name, leaf in flatten_dict(variables, sep="/").items())
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:8] == names


def random_variables(network, rng):
    def fill(path, leaf):
        positive = path[-1].key in ("var", "scale")
        return np.float32(rng.uniform(0.5, 1.5, leaf.shape) if positive else rng.normal(0, 0.2, leaf.shape))

    return jax.tree.map_with_path(fill, variable_shapes(network, 4, 3))


@pytest.mark.parametrize("network", SMALL, ids=lambda network: type(network).__name__)
def test_every_form_gives_the_plain_outputs_statistics_and_gradients(network):
    rng = np.random.default_rng(0)
    images, variables = rng.normal(size=(2, 2, 8, 12, 8, 4)).astype(np.float32), random_variables(network, rng)

    @partial(jax.jit, static_argnums=0)
    def results(form, variables, image):
        def objective(params):
            mode = Mode(form, jnp.float32, train=True)
            logits, statistics = network.apply(variables | {"params": params}, image, 3, mode, mutable="batch_stats")
            return jnp.sin(logits).sum(), (logits, statistics)

        gradients, outputs = jax.grad(objective, has_aux=True)(variables["params"])
        return gradients, *outputs, network.apply(variables, image, 3, Mode(form, jnp.float32))

    def error(name, image):
        pairs = zip(*(results(FORMS[each], variables, image) for each in (name, "plain")), strict=True)
        return max(relative_error(got, want) for got, want in pairs if jax.tree.leaves(want))

    # In about one image of twenty, rounding decides a ReLU, and with it a part of the gradient.
    for name in ("folded", "fused"):
        assert any(error(name, image) < 1e-4 for image in images)


def test_gradients_at_a_size_that_takes_the_cpu_forms_long_paths():
    network, rng = VNet((8, 8)), np.random.default_rng(0)
    image, variables = rng.normal(size=(2, 32, 32, 32, 4)).astype(np.float32), random_variables(network, rng)

    def gradients(mode, image):
        def objective(params):
            logits, _ = network.apply(variables | {"params": params}, image, 3, mode, mutable="batch_stats")
            return jnp.square(logits - image[..., :3]).mean()

        return flatten_dict(jax.grad(objective)(variables["params"]))

    reference, single, half, lax_half = (
        jax.jit(gradients, static_argnums=0)(Mode(FORMS[form], dtype, True), image)
        for dtype in (jnp.float32, jnp.bfloat16)
        for form in (("plain", "fused") if dtype == jnp.float32 else ("fused", "plain"))
    )
    assert relative_error(single, reference) < 1e-3
    for name in (name for name in reference if name[-1] == "kernel"):
        assert relative_error(half[name], reference[name]) < 2 * relative_error(lax_half[name], reference[name]), name


def test_vnet_is_the_published_layer_list():
    """The same weights through stock Flax layers, with no folding, commuting or splitting."""
    network, rng = VNet((4, 8)), np.random.default_rng(0)
    image, variables = rng.normal(size=(1, 8, 4, 6, 4)).astype(np.float32), random_variables(network, rng)
    params, stats = (flatten_dict(variables[kind], sep="/") for kind in ("params", "batch_stats"))

    def conv(name, x, stride=1):
        kernel, bias = params[f"{name}/kernel"], params[f"{name}/bias"]
        return nn.Conv(len(bias), kernel.shape[:3], stride).apply({"params": {"kernel": kernel, "bias": bias}}, x)

    def act(x, *names):
        mean, var = (np.concatenate([stats[f"{name}/{key}"] for name in names]) for key in ("mean", "var"))
        scale, offset = (np.concatenate([params[f"{name}/{key}"] for name in names]) for key in ("scale", "offset"))
        return np.maximum((x - mean) / np.sqrt(var + 1e-3) * scale + offset, 0)

    def up(x):
        return np.kron(x, np.ones((1, 2, 2, 2, 1), np.float32))

    e1 = conv("Conv_0", act(conv("Conv_1", image), "Conv_1/act")) + conv("Conv_2", image)
    x = act(conv("Down_0/Conv_0", act(e1, "Down_0/Act_0"), 2), "Down_0/Conv_0/act")
    x = conv("Down_0/Conv_2", act(conv("Down_0/Conv_1", x), "Down_0/Conv_1/act"))
    e2 = x + conv("Down_0/Conv_3", nn.max_pool(e1, (2, 2, 2), (2, 2, 2)))
    x = np.concatenate([conv("Up_0/Conv_0", up(act(e2, "Up_0/Act_0"))), e1], -1)
    x = act(conv("Up_0/Conv_1", act(x, "Up_0/Conv_0/act", "Up_0/Act_1")), "Up_0/Conv_1/act")
    d1 = conv("Up_0/Conv_2", x) + conv("Up_0/Conv_3", up(e2))
    expected = conv("classifier", act(conv("Conv_3", act(d1, "Act_0")), "Conv_3/act"))
    assert (
        relative_error(jax.jit(lambda: network.apply(variables, image, 3, Mode(dtype=jnp.float32)))(), expected) < 1e-5
    )


@pytest.mark.parametrize("form", ["plain", "fused"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_act_is_flax_batch_norm_over_the_real_examples(form, dtype, tolerance):
    rng, form = np.random.default_rng(0), FORMS[form]
    x = rng.normal(1, 2, (3, 4, 5, 6, 2)).astype(dtype).astype(np.float32)
    cotangent, (scale, offset) = rng.normal(size=x[:2].shape), rng.uniform(0.5, 1.5, (2, 2)).astype(np.float32)
    stats = {"mean": np.ones(2, np.float32), "var": np.ones(2, np.float32)}

    def ours(x, scale, offset):
        mode = Mode(form, dtype, True, 0.9, jnp.array([1.0, 1.0, 0.0]))
        variables = {"params": {"scale": scale, "offset": offset}, "batch_stats": stats}
        y, new = Act().apply(variables, mode.enter(x), mode, mutable="batch_stats")
        return (form.leave(y)[:2] * cotangent).sum(), (form.leave(y)[:2], new)

    def theirs(x, scale, offset):
        variables = {"params": {"scale": scale, "bias": offset}, "batch_stats": stats}
        y, new = nn.BatchNorm(False, momentum=0.9, epsilon=1e-3).apply(variables, x[:2], mutable="batch_stats")
        return (nn.relu(y) * cotangent).sum(), (nn.relu(y), new)

    (got, got_outputs), (want, want_outputs) = (
        jax.grad(f, (0, 1, 2), has_aux=True)(x, scale, offset) for f in (ours, theirs)
    )
    for mine, reference in zip((*got, *got_outputs), (*want, *want_outputs), strict=True):
        assert relative_error(mine, reference) < tolerance
