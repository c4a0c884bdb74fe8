import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from jaxseg.data import cache, phantoms, records
from jaxseg.data.cases import Case
from jaxseg.data.identity import Gallery, Roster, signature
from jaxseg.data.layouts import find_dataset
from jaxseg.data.prepare import plan_task
from jaxseg.planning.patients import join
from jaxseg.planning.splits import split


def signed(raw):
    """Of channels-last voxels that are 0 outside the brain."""
    brain = (raw != 0).any(-1)
    image = (raw - raw[brain].mean(0)) / np.maximum(raw[brain].std(0), 1e-9) * brain[..., None]
    box = ndimage.find_objects(brain.view(np.uint8))[0]
    return signature(image[box].astype(np.float16), brain[box])


def head(seed):
    subject = phantoms.subject(seed, (44, 48, 40))
    return np.pad((np.float32(subject.image) + 6) * subject.brain[..., None], [(2, 2)] * 3 + [(0, 0)])


def resampled(raw, operation):
    channels = np.stack([operation(channel) for channel in np.moveaxis(raw, -1, 0)], -1)
    return channels * (operation(np.float32(raw[..., 0] != 0)) > 0.5)[..., None]


def noise(raw, size):
    return np.random.default_rng(0).normal(0, size, raw.shape)


HEADS = [head(seed) for seed in range(6)]
SIGNED = list(map(signed, HEADS))
COPIES = {
    "another scale and dtype": lambda raw: np.rint(raw * [30, 50, 700, 9]).astype(np.int16),
    "noise": lambda raw: raw + noise(raw, 0.1) * (raw != 0),
    "padded with a faint background": lambda raw: (
        (padded := np.pad(raw, [(1, 4)] * 3 + [(0, 0)])) + noise(padded, 1e-4)
    ),
    "shifted by half a voxel": lambda raw: resampled(raw, lambda x: ndimage.shift(x, 0.5, order=1)),
    "another spacing": lambda raw: resampled(raw, lambda x: ndimage.zoom(x, (1.3, 1, 0.9), order=1)),
    "mirrored": lambda raw: raw[::-1, :, ::-1],
    "one channel": lambda raw: raw[..., 2:3],
    "a blank channel, and another order": lambda raw: raw[..., ::-1] * [1, 0, 1, 1],
}


@pytest.mark.parametrize("change", COPIES)
def test_a_copy_is_found_and_no_other_scan(change):
    assert [Gallery(SIGNED).copies(signed(COPIES[change](raw))) for raw in HEADS[:2]] == [[0], [1]]


@pytest.mark.parametrize(
    ("shape", "deviation"), [((40, 36, 32), 30), ((40, 36, 32), 0), ((6, 6, 5), 30), ((30, 30, 1), 30)]
)
def test_one_brain_with_other_noise_or_another_small_lesion_is_another_scan(shape, deviation):
    axes, found = np.ogrid[tuple(map(slice, shape))], []
    brain = sum(((x - (n - 1) / 2) / (n / 2)) ** 2 for x, n in zip(axes, shape, strict=True)) <= 1
    for seed in range(40):
        rng = np.random.default_rng(seed)
        lesion = sum((x - n / 2 - rng.uniform(-3, 3)) ** 2 for x, n in zip(axes, shape, strict=True)) < 16
        found.append(signed(((400 + 300 * lesion + rng.normal(0, deviation, shape)) * brain)[..., None]))
    assert list(map(Gallery(found).copies, found)) == [[index] for index in range(40)]


@pytest.mark.parametrize("deviation", [0, 0.02])
def test_lesions_drawn_on_one_template_are_not_copies(deviation):
    scans = []
    for seed in range(8):
        rng, raw = np.random.default_rng(seed), HEADS[0].copy()
        raw[tuple(slice(start, start + 6) for start in rng.integers(14, 26, 3))] = 12
        scans.append(raw + rng.normal(0, deviation, raw.shape) * (raw != 0))
    gallery = Gallery(list(map(signed, scans[:7])))
    assert [gallery.copies(signed(3 * raw)) for raw in scans] == [*([index] for index in range(7)), []]


def test_what_shows_nothing_or_is_one_shared_atlas_joins_nobody():
    brain = HEADS[0][..., 0] != 0
    assert signature(np.ones_like(HEADS[0]), brain) == signature(HEADS[0], brain & False) == ""
    assert Gallery(["", SIGNED[0]]).copies("") == Gallery([]).copies(SIGNED[0]) == []
    first, second = (f"{own.split()[0]} {SIGNED[5].split()[0]}" for own in SIGNED[:2])
    assert Gallery([first]).copies(second) == []


def test_patients_are_joined_through_names_and_scans_in_any_order():
    rows = [("d", "D", 0), ("b1", "B", 0), ("b2", "B", 1), ("a", "A", 1), ("e1", "E", 2), ("e2", "E", 2), ("f", "F", 3)]
    cases = [*(Case(name, patient, {}) for name, patient, _ in rows), Case("g", "G", {}), Case("h", "H", {})]
    signatures = {name: SIGNED[scan] for name, _, scan in rows} | {"d": signed(COPIES["noise"](HEADS[0]))}
    joined, notes = join(cases, signatures)
    assert joined == [replace(case, patient=name) for case, name in zip(cases, "AAAAEEFGH", strict=True)]
    assert notes == ["a, b1, b2 and d hold copies of a scan, so they count as one patient, A"]
    assert join(cases[::-1], signatures) == (joined[::-1], notes)


def test_a_roster_knows_scans_and_names_and_shows_neither():
    stored = json.dumps(records.describe(Roster.of(["Smith"], SIGNED[:1]) | Roster.of(["case_001"], SIGNED[1:2])))
    roster, stranger = records.restore(Roster, json.loads(stored)), SIGNED[2]
    assert "smith" not in stored.lower() and "case_001" not in stored
    assert roster.knows("renamed", SIGNED[0]) and roster.knows(None, SIGNED[1])
    assert roster.knows("SMITH", stranger, "SMITH") and roster.knows("case_001", stranger, "case_001_tp2")
    assert not roster.knows("Jones", stranger) and not roster.knows(None, None)
    # A serial number alone is a coincidence, but only where the scans can be compared.
    assert not roster.knows("case_001", stranger, "case_001")
    assert roster.knows("case_001", None, "case_001")
    assert (roster | Roster.of(["case_002"])).knows("case_002", stranger, "case_002")


@pytest.mark.thorough
def test_no_real_hippocampi_are_joined_so_nnunets_folds_stand(real_data):
    dataset = find_dataset(real_data / "hippocampus")
    subjects = cache.prepare(dataset.cases, plan_task(dataset.cases, dataset), dataset.coding)
    cases, notes = join(dataset.cases, {subject.id: subject.signature for subject in subjects})
    assert notes == []
    for fold in range(5):
        assert (
            len(split(cases, fraction=1, fold=fold, splits_file=real_data / "hippocampus/splits_final.json")[1]) == 52
        )
