import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxseg import config, losses
from jaxseg.data import phantoms
from jaxseg.devices.parallel import Team
from jaxseg.models import Mode
from jaxseg.ops import FORMS, choose_dtype, choose_form
from jaxseg.sampling.sampler import Batch, Clock
from jaxseg.storage.checkpoints import Checkpoints
from jaxseg.training import loss_scale
from jaxseg.training.step import State, Tally, norm_momentum
from jaxseg.training.trainer import Trainer
from tests import support
from tests.support import relative_error, team

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.mark.parametrize(
    ("loss", "counts", "settings"),
    [
        ("cross_entropy_and_region_dice", (1, 2, 4, 8), ()),
        ("generalised_dice", (4,), ("rematerialise=true", "form=folded")),
    ],
)
def test_a_batch_of_ten_gives_the_same_loss_gradients_and_statistics_on_any_devices(loss, counts, settings):
    chosen = support.tiny("basass", "precision=float32", f"loss={loss}", *settings)
    trainer = Trainer(chosen, phantoms.TASK, support.subjects(), team(1))
    stepper, variables, rng = trainer.stepper, trainer.variables(), np.random.default_rng(0)
    shape = (10, 8, 8, 8)
    image = np.float16(rng.normal(size=(*shape, 4)) * rng.uniform(0.5, 2, (10, 1, 1, 1, 1)))
    batch = Batch(image, rng.integers(4, size=shape), rng.random(shape) < rng.random((10, 1, 1, 1)), np.ones(10))

    def unmapped(params):
        mode = Mode(FORMS["plain"], jnp.float32, True, 0.5)
        logits, statistics = stepper.config.network.apply(
            variables | {"params": params}, image, 4, mode, mutable="batch_stats"
        )
        value = losses.SHIPPED[loss](logits, batch.label, batch.mask, losses.Context((), stepper.regions))
        return value + losses.kernel_penalty(params, l1=1e-5, l2=5e-3), (statistics, value)

    gradients, (statistics, value) = jax.jit(jax.grad(unmapped, has_aux=True))(variables["params"])
    for devices in counts:
        filled = [np.concatenate([array, np.zeros_like(array[: -10 % devices])]) for array in batch]
        shares = Batch(*(array.reshape(devices, -1, *array.shape[1:]) for array in filled))
        mapped = team(devices).pmap(
            lambda b: stepper.gradients(variables, b, jnp.int32(10), jax.random.key(0)), 0, None
        )
        got_gradients, got_statistics, tally = mapped(shares)
        assert relative_error(got_gradients, gradients) < 1e-4
        assert relative_error(got_statistics, statistics) < 1e-5
        assert float(tally.loss) == pytest.approx(float(value), rel=1e-5)
        np.testing.assert_array_equal(tally.confusion.sum(1), np.bincount(batch.label[batch.mask]))


def test_running_statistics_forget_their_initial_values_and_reach_the_set_momentum():
    momenta = norm_momentum(jnp.arange(2000), 0.99)
    assert momenta[0] == 0 and np.prod(momenta[30:60]) < 0.01 and momenta[-1] == pytest.approx(0.99)


def test_dispatch_size_changes_nothing_and_epochs_compile_nothing():
    together, apart = (support.trainer(support.tiny(), 2, (4, 0), support.subjects(5)) for _ in range(2))
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    for epoch in range(4):
        if epoch == 2:
            assert any("compile" in event for event in compiled)
            compiled.clear()
        together.advance(3, 12)
        for count in (1, 2):
            apart.advance(count, 12)
        for trainer in (together, apart):
            assert trainer.end_epoch().centres.sum() == 12
            trainer.begin_epoch()
    assert not [event for event in compiled if "compile" in event]
    support.assert_same(together.snapshot(), apart.snapshot())


def light(precision):
    return support.trainer(
        support.tiny(*support.LIGHT, "sampler.batch=2", "form=direct", f"precision={precision}"), 2, (3, 0)
    )


@pytest.fixture(scope="module")
def looped():
    """A CPU's state after one step and after three."""
    trainer = light("float32")
    return [trainer.advance(count, 12) or trainer.snapshot()["state"] for count in (1, 2)]


def test_a_gpu_queues_single_steps_that_equal_the_loop(looped, monkeypatch):
    """CPU devices stand in for the cards, and their compiler ignores a card's options."""
    monkeypatch.setattr(Team, "platform", "gpu")
    queued = light("float32")
    for count in (1, 2):
        queued.advance(count, 12)
    state = queued.snapshot()["state"]
    assert state.step == 3 and relative_error(state.optimizer[1].mu, looped[1].optimizer[1].mu) < 1e-3
    assert queued.mapped_advance._cache_size() == 1


def test_float16_skips_a_step_that_overflows_and_otherwise_gives_float32s_gradients(looped, monkeypatch):
    monkeypatch.setattr(Team, "platform", "gpu")
    half = light("float16")
    first = half.snapshot()

    def step_from(power):
        half.restore(first | {"state": first["state"]._replace(loss_scale=np.float32(power))})
        half.advance(1, 12)
        return half.snapshot()["state"]

    skipped, taken = step_from(24), step_from(12)
    support.assert_same(*((state.variables["params"], state.optimizer) for state in (skipped, first["state"])))
    assert (skipped.step, skipped.loss_scale, skipped.tally.gradient_norm) == (1, 23, 0)
    assert 12 < taken.loss_scale < 12.01
    assert taken.tally.gradient_norm == pytest.approx(looped[0].tally.gradient_norm, rel=0.01)
    assert relative_error(taken.optimizer[1].mu, looped[0].optimizer[1].mu) < 0.03


def test_gradients_that_overflow_unscaled_are_not_hidden():
    assert loss_scale.judge(jnp.float32(0), jnp.inf)[0] and not loss_scale.judge(jnp.float32(1), jnp.nan)[0]


def test_a_run_that_moves_to_a_card_without_bfloat16_gets_a_loss_scale(tmp_path):
    state, checkpoints = State(np.int32(5), {}, (), Tally.empty(2)), Checkpoints(tmp_path)
    checkpoints.save(5, {"state": state})
    checkpoints.close()
    restored = checkpoints.restore({"state": state._replace(step=np.int32(0), loss_scale=np.float32(16))})["state"]
    assert (restored.step, restored.loss_scale) == (5, 16)


def test_a_dispatch_and_a_turn_of_the_epoch_read_nothing_back_from_the_devices(monkeypatch):
    """JAX's own transfer guard never fires on a CPU, so the ways of reading an array are watched instead."""
    trainer, reads = support.trainer(support.tiny(), 2, (4, 0), support.subjects(5)), []
    kind = type(trainer.state.step)
    value = kind._value
    monkeypatch.setattr(kind, "_value", property(lambda array: reads.append(array.shape) or value.fget(array)))
    trainer.advance(3, 12)
    assert not reads
    trainer.begin_epoch()
    assert len(reads) <= 1  # The slice of an error map that the report shows.
    reads.clear()
    trainer.tally()
    assert reads


def test_error_maps_are_the_networks_own():
    trainer = support.trainer(support.tiny(), 2)
    trainer.advance(3, 9)
    trainer.begin_epoch()
    scans, survey = jax.tree.map(lambda array: array[1, 0], jax.device_get(trainer.pool.resident.shelves[0]))
    logits = trainer.config.network.apply(trainer.variables(), scans.image[None], 4, Mode(FORMS["plain"], jnp.float32))
    right = np.take_along_axis(np.asarray(jax.nn.softmax(logits[0])), scans.label[..., None], -1)[..., 0]
    assert relative_error(survey.acceptance, np.minimum(1.01 - right, 1)) < 0.01


@pytest.fixture(scope="module")
def unet():
    changes = ["sampler=BaseASS", "network.widths=4,4,4", "precision=float32", "averaging=0.5", "window_overlap=none"]
    return support.trainer(support.tiny("unet", *changes), 2)


def test_the_model_is_the_weights_average_and_error_maps_follow_the_regions(unet):
    history = []
    for _ in range(3):
        unet.advance(1, 9)
        history.append(unet.variables())
    # With a share of ½, the weights of step t count in proportion to t.
    expected = jax.tree.map(lambda *values: np.average(values, 0, [1, 2, 3]), *history)
    assert relative_error(unet.model().stages[0].variables, expected) < 1e-6 < relative_error(history[-1], expected)

    unet.begin_epoch()
    scans, survey = jax.tree.map(lambda array: array[1, 0], jax.device_get(unet.pool.resident.shelves[0]))
    logits = unet.config.network.apply(history[-1], scans.image[None], 3, Mode(FORMS["plain"], jnp.float32))
    truth = np.stack([np.isin(scans.label, region) for region in unet.stepper.regions], -1)
    error = np.abs(jax.nn.sigmoid(logits[0]) - truth).max(-1)
    assert relative_error(survey.acceptance, np.minimum(error + 0.01, 1)) < 0.01


def test_averaged_weights_get_batch_statistics_of_their_own():
    changes = ["network.widths=4,", "precision=float32", "averaging=1", "optimizer.rate=0.05", "augmentation=false"]
    trainer = support.trainer(
        support.tiny("quick", *changes, "sampler=Dense", "sampler.batch=1"), train=support.subjects(1)
    )
    trainer.advance(60, 60)
    model, mode = trainer.model().stages[0], Mode(FORMS["plain"], jnp.float32, True, 0.0)
    image = trainer.pool.resident.shelves[0].scans.image[0]
    _, own = jax.jit(lambda: model.network.apply(model.variables, image, 3, mode, mutable="batch_stats"))()
    assert relative_error(model.variables["batch_stats"], own) < 1e-3


def test_deep_supervision_adds_the_coarser_output_at_half_the_weight(unet):
    stepper, variables, rng = unet.stepper, unet.variables(), np.random.default_rng(0)
    shape = (3, 8, 8, 8)
    batch = Batch(
        np.float32(rng.normal(size=(*shape, 4))), rng.integers(4, size=shape), rng.random(shape) < 0.7, np.ones(3)
    )

    def unmapped(params):
        mode, context = Mode(FORMS["plain"], jnp.float32, True), losses.Context((), stepper.regions)
        logits, sown = stepper.config.network.apply({"params": params}, batch.image, 3, mode, mutable="side_logits")
        fine, coarse = (
            losses.sigmoid_dice_and_cross_entropy(output, batch.label[part], batch.mask[part], context)
            for output, part in ((logits, ...), (*jax.tree.leaves(sown), np.s_[:, 1::2, 1::2, 1::2]))
        )
        return (2 * fine + coarse) / 3

    value, gradients = jax.jit(jax.value_and_grad(unmapped))(variables["params"])
    shares = Batch(
        *(np.concatenate([array, 0 * array[:1]]).astype(array.dtype).reshape(2, 2, *array.shape[1:]) for array in batch)
    )
    got, _, tally = team(2).pmap(lambda b: stepper.gradients(variables, b, jnp.int32(0), jax.random.key(0)), 0, None)(
        shares
    )
    assert float(tally.loss) == pytest.approx(float(value), rel=1e-5) and relative_error(got, gradients) < 1e-3


def test_mirroring_reverses_left_and_right_in_half_of_the_patches_and_does_nothing_else():
    trainer = support.trainer(
        support.tiny("dense_ce", "mirror=true", "sampler.batch=40", "network.widths=2,"), train=support.subjects(1)
    )
    key, scans = jax.random.key(0), jax.device_get(trainer.pool.resident.shelves[0].scans)
    batch = team(1).pmap(lambda held: trainer.stepper.sample(held, 1, key, Clock(key, 0, 0.0))[0])(
        trainer.pool.resident
    )
    same, flipped = (
        np.all([(got == scan[:, :, ::way]).reshape(40, -1).all(1) for got, scan in zip(batch, scans, strict=False)], 0)
        for way in (1, -1)
    )
    assert (same ^ flipped).all() and 10 < flipped.sum() < 30
    both = support.tiny("quick", "mirror=true", "augmentation.flips=2")
    assert both.augmentation_with_mirror() == replace(both.augmentation, flips=(0, 2))


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        ("quick", "tpu"),
        ("unet", "cuda"),
        *(pytest.param("basass", each, marks=pytest.mark.thorough) for each in ("cuda", "tpu")),
    ],
)
def test_the_real_step_lowers_for_accelerators(name, platform):
    narrower = ["network.widths=8,16,32,32"] if name == "unet" else []
    trainer = Trainer(config.load(name, narrower), phantoms.TASK, [phantoms.subject(0)] * 2, team(2))
    dtype = choose_dtype(trainer.config.precision, platform)
    trainer.stepper = replace(trainer.stepper, form=choose_form("auto", platform), dtype=dtype)
    exported = jax.export.export(trainer.mapped_advance, platforms=[platform])(*trainer.advance_arguments(60, 3000))
    text = exported.mlir_module()
    convolutions = [line.rpartition(" : ")[2] for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) > 50 and all(set(re.findall(r"x(\w?f\d+)>", line)) == {"bf16"} for line in convolutions)
    assert text.count("stablehlo.while") == 1, "the steps"
    assert "stablehlo.all_reduce" in text and not re.search("callback|infeed|outfeed|stablehlo.(send|recv)", text)
