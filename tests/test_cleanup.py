import itertools
import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from jaxseg import config
from jaxseg.cleanup import Cleanup, Removed, Rule
from jaxseg.data import nifti, records
from jaxseg.data.codings import CODINGS
from jaxseg.data.phantoms import TASK
from jaxseg.data.task import IGNORED, Coding
from jaxseg.errors import UserError

NECROSIS, OEDEMA, ENHANCING, CAVITY = 1, 2, 3, 4
BINARY = replace(TASK, coding=CODINGS["binary"])
GLIOMA = Rule((("WT", 1.0), ("TC", 1.0), ("ET", 1.0)), 0.25)


def drawn(*blocks, on=None):
    """Each block is a class, a corner, and a side or three."""
    labels = np.zeros((90, 60, 60), np.uint8) if on is None else on.copy()
    for kind, corner, sides in blocks:
        labels[tuple(map(slice, corner, np.add(corner, sides)))] = kind
    return labels


TUMOUR = drawn((OEDEMA, (2, 2, 2), 46), (NECROSIS, (4, 4, 4), 26), (ENHANCING, (4, 4, 4), 16))


def cleaned(labels, confidence=0.7, rule=GLIOMA, task=TASK):
    def probabilities(voxels):
        rows = np.zeros((len(voxels), len(task.coding.classes)))
        rows[:, 0], rows[np.arange(len(voxels)), labels[*voxels.T]] = 1 - confidence, confidence
        return rows

    return rule.apply(labels, probabilities, task)


def fitted(*labels, task=TASK, **settings):
    return Cleanup(**settings).fit([SimpleNamespace(label=label) for label in labels], task)


def untouched(labels, *arguments, **options):
    found, removed = cleaned(labels, *arguments, **options)
    return not removed and (found == labels).all()


def test_specks_join_what_is_around_them_and_are_named():
    specks = (OEDEMA, (70, 5, 5), 4), (ENHANCING, (40, 40, 40), 3), (ENHANCING, (25, 25, 25), 2)
    speckled = drawn(*specks, on=TUMOUR)
    found, removed = cleaned(speckled)
    np.testing.assert_array_equal(found, TUMOUR)
    np.testing.assert_array_equal(speckled, drawn(*specks, on=TUMOUR), "the input is left alone")
    sure = pytest.approx(0.7)
    assert removed == (
        Removed("WT", 0.064, sure, (71.5, 6.5, 6.5)),
        Removed("TC", 0.027, sure, (41, 41, 41)),
        Removed("ET", 0.008, sure, (25.5, 25.5, 25.5)),
    )


@pytest.mark.parametrize(
    ("sides", "confidence", "stays"),
    [
        (10, 0.4, True),
        (7, 0.65, True),
        (7, 0.55, False),
        (6, 0.99, True),
        (5, 0.99, False),
        ((2, 25, 25), 0.85, True),
        ((2, 25, 25), 0.7, False),
        ((2, 45, 45), 0.4, True),
    ],
)
def test_a_piece_is_judged_by_itself_whatever_the_largest(sides, confidence, stays):
    for first in (TUMOUR, drawn((OEDEMA, (2, 2, 2), 16))):
        assert untouched(drawn((OEDEMA, (70, 5, 5), sides), on=first), confidence) == stays


def test_a_small_second_tumour_keeps_its_smaller_core():
    assert untouched(drawn((OEDEMA, (70, 5, 5), 10), (NECROSIS, (72, 7, 7), 5), (ENHANCING, (72, 7, 7), 4), on=TUMOUR))


def test_a_recurrence_stays_beside_a_cavity():
    task = replace(TASK, coding=CODINGS["brats2024gli"])
    rule = fitted(drawn((CAVITY, (55, 2, 2), 30), on=TUMOUR), task=task)
    assert dict(rule.piece_ml) == dict.fromkeys(dict(task.coding.regions), 1)
    assert untouched(
        drawn((CAVITY, (2, 2, 2), 45), (OEDEMA, (70, 5, 5), 9), (ENHANCING, (72, 7, 7), 5)), 0.7, rule, task
    )


def test_a_scans_only_lesion_and_an_empty_scan_are_kept():
    assert untouched(drawn()) and untouched(drawn((ENHANCING, (0, 0, 0), 1)), 0.4)
    np.testing.assert_array_equal(cleaned(drawn((2, (9, 9, 9), 3), (2, (30, 9, 9), 1)))[0], drawn((2, (9, 9, 9), 3)))


def test_sizes_are_in_millimetres():
    labels = drawn((OEDEMA, (70, 5, 5), (8, 8, 1)), on=TUMOUR)
    assert not untouched(labels) and untouched(labels, task=replace(TASK, spacing=(1, 1, 6)))


def test_faint_enhancement_in_a_large_tumour_becomes_core():
    plain = np.where(TUMOUR == ENHANCING, NECROSIS, TUMOUR).astype(np.uint8)
    faint = drawn((ENHANCING, (9, 9, 9), 6), on=plain)
    np.testing.assert_array_equal(cleaned(faint, 0.99)[0], plain)
    assert untouched(faint, 0.99, replace(GLIOMA, enhancing_ml=0.2))


def test_a_stray_piece_of_anatomy_takes_its_neighbours_class_among_a_hundred():
    names = tuple(map(str, range(101)))
    task = replace(TASK, coding=Coding("", names, tuple(range(101)), tuple((names[k], (k,)) for k in range(1, 101))))
    atlas = np.kron(np.arange(1, 101).reshape(5, 5, 4), np.ones((8, 8, 8))).astype(np.uint8)
    rule = fitted(atlas, task=task)
    np.testing.assert_array_equal(cleaned(drawn((100, (2, 2, 2), 2), on=atlas), 0.7, rule, task)[0], atlas)
    assert "100 regions" in rule.summary()


@pytest.mark.parametrize("seed", range(5))
def test_nested_regions_only_shrink_and_by_what_is_reported(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 40, 40)), 1.5)
    labels = np.array([0, OEDEMA, NECROSIS, ENHANCING], np.uint8)[np.digitize(field / field.std(), (1, 1.5, 2))]
    found, removed = cleaned(labels)
    for _, classes in TASK.coding.regions:
        assert (np.isin(found, classes) <= np.isin(labels, classes)).all()
    gone = np.count_nonzero(labels) - np.count_nonzero(found)
    assert 0 < gone == round(1000 * sum(piece.ml for piece in removed if piece.region == "WT"))


def test_crumbs_and_a_slip_of_the_pen_are_not_lesions():
    crumbs = [(ENHANCING, (33, y, z), 2) for y, z in itertools.product((5, 10, 15), repeat=2)]
    crumbs += [(ENHANCING, (26, 26, 26), 3), (OEDEMA, (51, 5, 5), 3)]
    slipped = drawn((ENHANCING, (80, 50, 50), 1), on=TUMOUR)
    assert fitted(drawn(*crumbs, on=TUMOUR), slipped) == replace(GLIOMA, enhancing_ml=0.5)


@pytest.mark.parametrize("side", range(1, 9))
@pytest.mark.parametrize("kind", ["alone", "in an organ"])
def test_lesions_like_the_training_sets_stay_however_little_volume_they_hold(side, kind):
    small = [(ENHANCING, (65, y, z), side) for y, z in itertools.product((5, 25, 45), repeat=2)]
    labels = drawn(*small, on=np.where(TUMOUR, TUMOUR, OEDEMA if kind == "in an organ" else 0).astype(np.uint8))
    assert untouched(labels, 0.75, fitted(labels, labels))


def test_the_bound_is_a_share_of_lesions():
    large = drawn(*((1, (x, y, z), 8) for x, y, z in itertools.product((0, 20, 40), repeat=3)))
    one, two = (drawn(*((1, (70, y, 5), 3) for y in ys), on=large) for ys in ((5,), (5, 40)))
    assert fitted(one, task=BINARY).piece_ml == fitted(two, task=BINARY, lesions_lost=0.1).piece_ml == (("lesion", 1),)
    assert untouched(two, 0.75, fitted(two, task=BINARY), BINARY)


def test_without_true_lesions_to_judge_by_nothing_is_removed():
    assert "nothing" in fitted(drawn(), drawn((IGNORED, (5, 5, 5), 20)), task=BINARY).summary()


@pytest.mark.skipif("JAXSEG_TEST_DATA" not in os.environ, reason="needs real masks")
def test_any_three_patients_with_multiple_sclerosis_protect_the_other_three():
    files = sorted(Path(os.environ["JAXSEG_TEST_DATA"], "ms_masks").glob("*.nii.gz"))
    masks = [(nifti.read_labels(file).values > 0).astype(np.uint8) for file in files]
    masks = [np.ascontiguousarray(mask[ndimage.find_objects(mask)[0]]) for mask in masks]
    for rule in {fitted(*three, task=BINARY) for three in itertools.combinations(masks, 3)}:
        assert all(untouched(mask, 0.51, rule, BINARY) for mask in masks)


@pytest.mark.parametrize(
    ("stored", "task", "limit"),
    [
        ((0.1, 0.03125), TASK, 1),
        ((0.025, 0.03125), TASK, 0.25),
        ((0.05, 0), TASK, 0),
        ((0.1, 0), TASK, 0.0625),
        ((0.0125, 0.5), BINARY, 0),
        ((0, 0.5), TASK, 0),
    ],
)
def test_a_stored_model_is_as_bold_as_its_old_thresholds_show_to_be_safe(stored, task, limit):
    rule = Rule.from_format_2(*stored, task)
    assert {own for _, own in rule.piece_ml} == {limit}
    assert records.restore(Rule, json.loads(json.dumps(records.describe(rule)))) == rule


def test_an_ensemble_takes_the_mildest_of_each():
    other = Rule((("WT", 0.5), ("TC", 2.0)), 0.5)
    assert Rule.mildest([GLIOMA, other]) == Rule((("WT", 0.5), ("TC", 1), ("ET", 0)), 0.25)


def test_an_organs_limit_follows_its_size():
    organ = drawn((1, (2, 2, 2), 40))
    rule, stray = fitted(organ, task=BINARY, organ_fraction=0.25), drawn((1, (60, 5, 5), 15), on=organ)
    assert rule.piece_ml == (("lesion", 16),) and untouched(stray, 0.9, fitted(organ, task=BINARY), BINARY)
    np.testing.assert_array_equal(cleaned(stray, 0.9, rule, BINARY)[0], organ)


def test_settings():
    assert fitted(TUMOUR, piece_ml=0.3, enhancing_ml=0.1) == Rule((("WT", 0.3), ("TC", 0.3), ("ET", 0.3)), 0.1)
    with pytest.raises(UserError, match=r"no setting 'component_share'.*piece_ml"):
        config.load("quick", ["cleanup.component_share=0.2"])
    with pytest.raises(TypeError):
        Cleanup(0.1, 0.5)


@pytest.mark.parametrize(("confidence", "stays"), [(0.7, True), (0.55, False)])
def test_a_small_tumours_core_stays_unless_the_network_is_unsure_of_it(confidence, stays):
    labels = drawn((OEDEMA, (65, 5, 5), 12), (NECROSIS, (68, 8, 8), 5), on=TUMOUR)
    assert untouched(labels, confidence) == stays
