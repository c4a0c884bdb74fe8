import itertools
import json

import numpy as np
import pytest

from jaxseg.data import contrasts, records

NAMES = ["a", "b", "c"]


def scan(seed):
    """One tissue map, seen as it is, inverted, and with a long bright tail."""
    rng = np.random.default_rng(seed)
    tissue, noise = rng.gamma(rng.uniform(3, 5), size=4000), rng.normal(size=(3, 4000))
    return np.stack([tissue, -tissue, tissue**2 / 4]) + noise


@pytest.fixture(scope="module")
def usual():
    fitted = contrasts.Usual.of(NAMES, [contrasts.measure(scan(seed)) for seed in range(8)])
    return records.restore(contrasts.Usual, json.loads(json.dumps(records.describe(fitted))))


@pytest.mark.parametrize("seed", range(10, 15))
def test_each_swap_is_named_and_a_sound_scan_is_not(usual, seed):
    assert usual.mix_up(NAMES, contrasts.measure(scan(seed))) is None
    for a, b in itertools.combinations(range(3), 2):
        swapped = scan(seed)
        swapped[[a, b]] = swapped[[b, a]]
        assert f"{NAMES[a]} and {NAMES[b]} seem to be swapped" in usual.mix_up(NAMES, contrasts.measure(swapped))


def test_fewer_channels_copies_and_constants(usual):
    a, b, c = scan(20)
    assert usual.mix_up(["b", "c"], contrasts.measure(np.stack([b, c]))) is None
    assert "b and c seem" in usual.mix_up(["b", "c"], contrasts.measure(np.stack([c, b])))
    assert "a and c are the same" in usual.mix_up(NAMES, contrasts.measure(np.stack([a, b, 2 * a + 1])))
    rows = np.array(contrasts.measure(np.stack([a, b, 0 * c])))
    assert not rows[2].any() and rows[0, 3] == pytest.approx(np.corrcoef(a, b)[0, 1], abs=1e-3)
