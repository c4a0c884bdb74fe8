"""Each sampler's draws against its law, worked out voxel by voxel from the definition."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxseg.data.task import IGNORED, Subject
from jaxseg.errors import UserError
from jaxseg.models.heads import Head
from jaxseg.sampling import (
    CASED,
    Balanced,
    BaseASS,
    BaseASSMedian,
    Clock,
    Dense,
    ForegroundBackground,
    HardNegatives,
    PerClass,
    Uniform,
)
from jaxseg.sampling.resident import Draws
from jaxseg.training.pool import Pool
from tests.support import team

SHAPE, PATCH, PROGRESS = (4, 5, 3), (2, 3, 4), 0.2
RNG = np.random.default_rng(0)
# The subjects differ in size, and the second lacks class 3, the third any lesion.
LABEL = np.stack([RNG.choice(4, SHAPE, p=p) for p in ([0.4, 0.3, 0.2, 0.1], [0.7, 0.1, 0.2, 0], [1, 0, 0, 0])])
LABEL[0, 0, 0] = IGNORED
BRAIN = RNG.random(LABEL.shape) < np.reshape([0.9, 0.6, 0.4], (3, 1, 1, 1))
ONE_HOT = LABEL[:, None] == np.arange(4).reshape(4, 1, 1, 1)
NOISE = np.moveaxis(RNG.dirichlet(np.ones(4), LABEL.shape), -1, 1)
TRUST = RNG.random(LABEL.shape)[:, None] ** 3
PROBABILITIES = np.float32((1 - TRUST) * ONE_HOT + TRUST * NOISE)
ERROR = np.where(LABEL == IGNORED, 0, 1 - (PROBABILITIES * ONE_HOT).sum(1))
LESION = (LABEL > 0) & (LABEL != IGNORED)


def pool_of(sampler, devices, probabilities=None, labels=LABEL, classes=4, shelves=None):
    number = np.arange(LABEL.size, dtype=np.float16).reshape(*LABEL.shape, 1) + 1
    subjects = [Subject(str(s), number[s], BRAIN[s], labels[s].astype(np.uint8), ()) for s in range(3)]
    shelves = shelves or {SHAPE: [0, 1, 2]}
    pool = Pool(
        subjects, sampler, team(devices), shape=max(shelves), shelves=shelves, slots=3, head=Head(classes), seed=0
    )

    def predict(images, held):
        margins = [(0, 0)] * 2 + [((box - side) // 2,) * 2 for box, side in zip(images.shape[2:5], SHAPE, strict=True)]
        logits = np.pad(np.log(probabilities + 1e-30), margins)
        for row, numbers in enumerate(held):
            yield np.full((devices, 1), row), logits[[[number or 0] for number in numbers]]

    pool.begin_epoch(0, None if probabilities is None else predict)
    return pool


def draws(sampler, steps=2000, devices=1, **options):
    def many(resident):
        def one(step):
            clock = Clock(jax.random.key(0), step, jnp.float32(PROGRESS))
            return sampler.draw(resident, 3, jax.random.key(step), clock)

        return jax.lax.map(one, jnp.arange(steps))

    slot, centre, _ = team(devices).pmap(many, out_axes=None)(pool_of(sampler, devices, **options).resident)
    return np.asarray(slot), *np.moveaxis(centre, -1, 0)


def fits(drawn, law):
    counts = np.zeros(LABEL.shape)
    np.add.at(counts, drawn, 1)
    expected = law / law.sum() * counts.sum()
    return not counts[law == 0].any() and stats.chisquare(counts[law > 0], expected[law > 0]).pvalue > 1e-3


def uniform_in(voxels):
    sizes = (voxels & BRAIN).sum((1, 2, 3), keepdims=True)
    return (voxels & BRAIN) / np.maximum(sizes, 1) / max(np.count_nonzero(sizes), 1)


PER_CLASS = sum(uniform_in(k == LABEL) for k in range(4))
MISTAKEN = uniform_in((LABEL == 0) & (PROBABILITIES.argmax(1) > 0))


def cased(slowness=1, mix=None, false_positives=True):
    p, h = (1 / 600) ** (PROGRESS / slowness), 0.5 * (1 - PROGRESS) * false_positives
    lesion = sum(share * uniform_in(k == LABEL) for k, share in enumerate(mix, 1)) if mix else uniform_in(LESION)
    return p * lesion + (1 - p) * (h * MISTAKEN + (1 - h) * uniform_in(BRAIN))


def patch_median():
    median = np.zeros(LABEL.shape)
    for s, *centre in np.argwhere(BRAIN):
        box = (s, *(slice(max(c - (n - 1) // 2, 0), c - (n - 1) // 2 + n) for c, n in zip(centre, PATCH, strict=True)))
        median[s, *centre] = np.quantile(ERROR[box][BRAIN[box]], 0.5, method="lower")
    return median


LESIONS = sum(uniform_in(k == LABEL) for k in (1, 2, 3)) / 3
LAWS = {
    "balanced": (Balanced(healthy_share=0.7), False, 0.7 * uniform_in(LABEL == 0) + 0.3 * LESIONS),
    "hard negatives": (HardNegatives(), True, uniform_in(LABEL == 0) + MISTAKEN + 2 * LESIONS),
    "uniform": (Uniform(), False, uniform_in(BRAIN)),
    "fg_bg": (ForegroundBackground(), False, uniform_in(LESION) + uniform_in(LABEL == 0)),
    "per_class": (PerClass(), False, PER_CLASS),
    "basass": (BaseASS(), True, PER_CLASS * np.minimum(1, ERROR + 0.01)),
    "basass, large epsilon": (BaseASS(epsilon=0.5), True, PER_CLASS * np.minimum(1, ERROR + 0.5)),
    "basass_median": (BaseASSMedian(PATCH), True, PER_CLASS * np.minimum(1, patch_median() + 0.01)),
    "cased": (CASED(), True, cased()),
    "cased before a refresh": (CASED(), False, cased(false_positives=False)),
    "cased_subregion": (CASED(class_mix=(0.6, 0.1, 0.3)), True, cased(mix=(0.6, 0.1, 0.3))),
    "cased_slow": (CASED(class_mix=(0.4, 0.3, 0.3), slowness=2), True, cased(2, (0.4, 0.3, 0.3))),
}


@pytest.mark.parametrize("name", LAWS)
def test_draws_fit_their_own_law_and_no_other(name):
    sampler, refreshed, _ = LAWS[name]
    drawn = draws(sampler, probabilities=PROBABILITIES if refreshed else None)
    assert [other for other, (_, _, law) in LAWS.items() if fits(drawn, law)] == [name]


@pytest.mark.parametrize(("name", "devices"), [("basass", 1), ("hard negatives", 2)])
def test_laws_hold_with_more_classes_than_bits(name, devices):
    (sampler, _, law), places = LAWS[name], np.array([0, 31, 40, 252])
    probabilities = np.zeros((3, 253, *SHAPE), np.float32)
    probabilities[:, places] = PROBABILITIES
    labels = np.where(LABEL == IGNORED, IGNORED, places[LABEL % 4])
    assert fits(draws(sampler, devices=devices, probabilities=probabilities, labels=labels, classes=253), law)


def test_too_many_sets_that_are_no_classes_are_refused():
    class Many(Uniform):
        def sets(self, volume):
            return [voxels & volume.lesion for voxels in volume.by_class]

    with pytest.raises(UserError, match="40 sets of its own"):
        pool_of(Many(), 1, classes=40)


@pytest.mark.parametrize("sampler", [BaseASS(), BaseASSMedian(PATCH)])
def test_basass_starts_from_the_per_class_law(sampler):
    assert fits(draws(sampler), PER_CLASS)


def test_basass_falls_back_to_the_proposal_when_nothing_is_acceptable():
    assert fits(draws(BaseASS(epsilon=0), probabilities=np.float32(ONE_HOT)), PER_CLASS)


def test_basass_class_shares_of_the_worked_example():
    errors = np.array([0, 0.5, 0.2, 1], np.float32)[LABEL % 4][:, None]
    guesses = np.where(ONE_HOT, 1 - errors, errors / 3)
    shares = np.bincount(LABEL[draws(BaseASS(), probabilities=guesses)].ravel()) / 20_000
    np.testing.assert_allclose(shares, [0.0058, 0.2948, 0.1214, 0.5780], atol=0.008)


def test_a_class_that_no_subject_has_is_dropped():
    labels = np.where(LABEL == 3, 0, LABEL)
    assert fits(draws(PerClass(), labels=labels), sum(uniform_in(labels == k) for k in range(3)))


def test_foreground_and_background_split_each_batch_exactly():
    lesions = LESION[draws(ForegroundBackground(batch=5))].sum(1)
    assert set(lesions) == {2, 3} and stats.binomtest(int((lesions == 3).sum()), len(lesions)).pvalue > 1e-3


@pytest.mark.parametrize(("slowness", "half_way", "end"), [(1, 0.0408, 0.00167), (2, 0.2021, 0.0408)])
def test_cased_curriculum(slowness, half_way, end):
    curve = [CASED(slowness=slowness).schedule(progress)["p"] for progress in (0, 0.5, 1)]
    assert curve == pytest.approx([1, half_way, end], rel=3e-3)


@pytest.mark.parametrize("sampler", [BaseASS(), BaseASSMedian(PATCH)])
def test_draws_depend_on_neither_the_device_count_nor_the_shelves(sampler):
    wide = (6, 7, 5)
    one = draws(sampler, 20, 1, probabilities=PROBABILITIES, shelves={wide: [0, 1, 2]})
    slot, *centre = draws(sampler, 20, 2, probabilities=PROBABILITIES, shelves={SHAPE: [0], wide: [1, 2]})
    np.testing.assert_array_equal(one, [slot, *(along + (slot == 0) for along in centre)])


def test_dense_visits_each_subject_once_an_epoch_in_fresh_orders():
    epochs = draws(Dense(), 60)[0].reshape(-1, 3)
    assert (np.sort(epochs) == [0, 1, 2]).all() and len(np.unique(epochs, axis=0)) > 3


def sampled(sampler, devices, step=0):
    def once(resident):
        arguments = resident, 3, jax.random.key(0), Clock(jax.random.key(0), jnp.int32(step), jnp.float32(0))
        return sampler.draw(*arguments), *sampler.sample(*arguments)

    drawn, batch, centres = team(devices).pmap(once, out_axes=(None, 0, None))(pool_of(sampler, devices).resident)
    return jax.device_get(drawn), jax.tree.map(np.concatenate, jax.device_get(batch)), centres


@pytest.mark.parametrize(("devices", "patch"), [(1, PATCH), (1, (8, 8, 8)), (2, (1, 1, 1)), (4, PATCH), (8, PATCH)])
def test_patches_are_cut_around_their_centres_with_zero_overhang(devices, patch):
    drawn, batch, centres = sampled(Uniform(patch), devices)
    number = np.arange(LABEL.size).reshape(LABEL.shape) + 1
    for index, (slot, centre) in enumerate(zip(drawn.slot, drawn.centre, strict=True)):
        box = tuple(slice(8 + c - (n - 1) // 2, 8 + c - (n - 1) // 2 + n) for c, n in zip(centre, patch, strict=True))
        np.testing.assert_array_equal(batch.image[index, ..., 0], np.pad(number[slot], 8)[box])
        np.testing.assert_array_equal(batch.label[index], np.pad(LABEL[slot], 8)[box])
        np.testing.assert_array_equal(batch.mask[index], batch.label[index] != IGNORED)
        assert centres[index] == LABEL[slot, *centre]
    assert batch.real.tolist() == [1] * 10 + [0] * (-10 % devices) and not batch.mask[10:].any()


def test_dense_masks():
    sampler = Dense(SHAPE, batch=3)
    (slots, *_), batch, _ = sampled(sampler, 2)
    np.testing.assert_array_equal(batch.mask[:3], (BRAIN & (LABEL != IGNORED))[slots])

    labels = np.zeros_like(LABEL)
    labels[:, 1, 3, 0] = labels[:, 2, 1, 1] = 2
    resident = pool_of(sampler, 1, labels=labels).resident
    boxed = replace(sampler, mask="lesion_box")
    mask = team(1).pmap(lambda held: boxed.gather(held, Draws(jnp.arange(3), None))[2])(resident)[0]
    expected = np.zeros_like(BRAIN)
    expected[:, 1:3, 1:4, :2] = True
    np.testing.assert_array_equal(mask, expected & BRAIN)
