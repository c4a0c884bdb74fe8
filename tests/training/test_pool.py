from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxseg.data import phantoms
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.inference import window
from jaxseg.models import VNet
from jaxseg.models.heads import Head
from jaxseg.sampling import Clock, PerLesion
from jaxseg.sampling.resident import Warp
from jaxseg.training import pool
from jaxseg.training.shelves import TURNOVER, by_size, residents, slots_of
from tests import support


def shelved(*counts):
    return dict(
        enumerate(part.tolist() for part in np.split(np.arange(sum(counts)), np.cumsum(counts[:-1], dtype=int)))
    )


def mixed(small, large=(40, 36, 44)):
    return [*(phantoms.subject(seed, (14, 16 - seed % 3, 13)) for seed in range(small)), phantoms.subject(0, large)]


@pytest.mark.parametrize(
    ("counts", "slots"),
    [((180,), 14), ((7,), 6), ((1251,), 100), ((5,), 1), ((5,), 5), ((20, 1), 4), ((4, 4), 1), ((300, 90, 2), 70)],
)
def test_residents_are_distinct_and_all_get_the_same_share_of_turns(counts, slots):
    shelves, subjects = shelved(*counts), sum(counts)
    epochs = [residents(shelves, slots, 0, epoch) for epoch in range(subjects)]
    assert all(list(map(len, held)) == slots_of(shelves, slots) for held in epochs)
    flat = [[one for shelf in held for one in shelf] for held in epochs]
    present = [[one for one in held if one is not None] for held in flat]
    assert all(0 < len(set(held)) == len(held) < slots + len(counts) + 1 for held in present)
    assert set().union(*present[: -(-subjects // min(slots, TURNOVER))]) == set(range(subjects))
    turns = Counter(one for held in present for one in held).values()
    assert max(turns) <= 1.15 * min(turns)
    assert (np.array(flat)[1:] != np.array(flat)[:-1]).sum(1).max(initial=0) <= TURNOVER + 2 * (len(counts) - 1)


def test_the_order_follows_the_seed():
    assert residents(shelved(50), 5, 1, 3) == residents(shelved(50), 5, 1, 3) != residents(shelved(50), 5, 2, 3)


@pytest.mark.parametrize("seed", range(5))
def test_a_few_boxes_hold_scans_of_three_kinds_with_little_padding(seed):
    rng, kinds = np.random.default_rng(seed), {(140, 170, 140): 40, (70, 60, 70): 200, (400, 400, 90): 2}
    brains = rng.permutation(np.vstack([rng.uniform(0.9, 1.1, (n, 3)) * sides for sides, n in kinds.items()]).round())
    shelves = by_size(brains.astype(int), 4, (448, 448, 192))
    assert len(shelves) <= 4 and sorted(np.concatenate(list(shelves.values()))) == list(range(len(brains)))
    assert all((brains[members] <= box).all() for box, members in shelves.items())
    assert sum(np.prod(box) * len(members) for box, members in shelves.items()) < 1.6 * brains.prod(1).sum()


def test_scans_of_about_one_size_share_a_shelf_and_a_single_slice_stays_one():
    brains = np.random.default_rng(0).integers((125, 150, 1), (152, 185, 2), (14, 3))
    assert list(by_size(brains, (16, 16, 1), (160, 192, 1))) == [(160, 192, 1)]


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("devices", [1, 2])
def test_one_large_scan_costs_only_itself_on_each_device(devices):
    def size(train):
        shelves = pool.shelves_for(config, config.sampler, train)
        options = {"shape": pool.shape_for(config, train), "shelves": shelves, "slots": len(train), "seed": 0}
        held = pool.Pool(train, config.sampler, support.team(devices), head=Head(4), **options)
        return sum(leaf.nbytes for leaf in jax.tree.leaves(held.resident))

    config, train = support.tiny(), mixed(20, (64, 62, 60))
    assert size(train) == size(train[:-1]) + size(train[-1:]) < 1.1 * 13 * (20 * 16**3 + devices * 64**3)
    limited = replace(config, pool_gb=1.3 * size(train) / 1e9)
    assert pool.slots_for(limited, phantoms.TASK, train, (), support.team(devices)) == (21, 0)


@pytest.mark.usefixtures("unoptimised")
def test_shelves_give_the_batches_that_one_window_does_as_a_card_reads_them(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *values, **ways: ways["default"](*values))
    train, shape, team, key = mixed(3, (20, 17, 22)), (32, 32, 32), support.team(2), jax.random.key(0)
    warp = Warp(np.tile(np.float32([[1, 0.25, 0], [0, -1, 0], [0.5, 0, 0.75]]), (12, 1, 1)), linear=False)
    sampler = PerLesion((8, 6, 20), 12, middle=0)

    def batch(shelves):
        held = pool.Pool(train, sampler, team, shape=shape, shelves=shelves, slots=4, head=Head(2), seed=0)
        held.begin_epoch(0)
        return team.pmap(lambda resident: sampler.sample(resident, 4, key, Clock(key, 0, 0.0), warp))(held.resident)

    got, want = batch({(16, 16, 16): [0, 1, 2], (24, 32, 24): [3]}), batch({shape: [0, 1, 2, 3]})
    support.assert_same(got, want)


def test_the_devices_hold_each_epochs_residents_whatever_came_before():
    train, sampler = mixed(6), support.tiny("per_class").sampler
    shelves = {(16, 16, 16): list(range(6)), (40, 40, 48): [6]}
    options = {"shape": (64, 64, 64), "shelves": shelves, "slots": 3, "head": Head(4), "seed": 0}
    walked, jumped = (pool.Pool(train, sampler, support.team(2), **options) for _ in range(2))
    for epoch in range(4):
        walked.read_ahead(epoch)
        walked.begin_epoch(epoch)
        for shelf, box, held in zip(walked.resident.shelves, shelves, residents(shelves, 3, 0, epoch), strict=True):
            images = window.stack([None if one is None else train[one].image for one in held], box, train[0].image)
            np.testing.assert_array_equal(np.concatenate(np.swapaxes(shelf.scans.image, 0, 1))[: len(held)], images)
    jumped.begin_epoch(3)
    support.assert_same(walked.resident, jumped.resident)


def test_the_pool_keeps_within_its_limit():
    held = support.trainer(support.tiny("basass", "pool_gb=0.003"), 2, train=support.subjects(12)).pool
    assert 1.5e6 < sum(leaf.nbytes for leaf in jax.tree.leaves(held.resident)) <= 3e6 and held.slots < 12


def test_a_card_gives_the_pool_what_its_network_leaves(monkeypatch):
    monkeypatch.setattr(Team, "platform", "gpu")
    train, config = support.subjects(1) * 2000, support.tiny("per_class", "precision=float32")

    def share(memory, max_voxels):
        monkeypatch.setattr(runtime, "memory_bytes", lambda _: memory)
        monkeypatch.setattr(VNet, "max_voxels", max_voxels)
        return pool.slots_for(config, phantoms.TASK, train, (), support.team(1))[0] * 11 * 32**3 / memory

    assert share(5e8, 10**4) == pytest.approx(0.62, abs=0.01)
    assert share(5e8, 10**7) == pytest.approx(0.32, abs=0.01)
    monkeypatch.setattr(pool.sizing, "step_bytes", lambda *_: (3e8, 0))
    assert share(5e8, 10**4) == pytest.approx(0.17, abs=0.01), "a large step takes from the pool"


def test_scans_that_a_card_has_no_room_for_wait_on_the_host(monkeypatch):
    train = support.subjects(6)
    tight, roomy = (support.trainer(support.tiny("per_class"), 1, (3, 0), train).pool for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(Team, "platform", "gpu")
        patch.setattr(runtime, "memory_bytes", lambda _: 30 * 10 * 32**3)
        tight.read_ahead(1)
    assert [isinstance(read.result().image, jax.Array) for read in tight._coming.values()] == [True, False, False]
    for each in (tight, roomy):
        each.begin_epoch(1)
    support.assert_same(tight.resident, roomy.resident)
