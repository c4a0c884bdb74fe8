from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from jaxseg.cleanup import Cleanup
from jaxseg.data.codings import CODINGS
from jaxseg.data.phantoms import TASK
from jaxseg.data.task import IGNORED


def tumour(enhancing_side=9, satellite_side=0):
    labels = np.zeros((40, 40, 40), np.uint8)
    labels[2:22, 2:22, 2:22] = 2
    labels[(slice(5, 5 + enhancing_side),) * 3] = 3
    labels[(slice(28, 28 + satellite_side),) * 3] = 2
    return labels


def limited(*labels, task=TASK):
    return Cleanup().fit([SimpleNamespace(label=label) for label in labels], task)


def test_small_lesions_go_and_large_ones_stay():
    speckled = tumour(satellite_side=9)
    np.testing.assert_array_equal(Cleanup().apply(speckled, TASK), tumour())
    np.testing.assert_array_equal(speckled, tumour(satellite_side=9), "the input is left alone")
    np.testing.assert_array_equal(Cleanup().apply(tumour(satellite_side=10), TASK), tumour(satellite_side=10))


def test_a_lone_speck_and_an_empty_scan_are_kept():
    for labels in (np.zeros((3, 3, 3), np.uint8), np.pad(np.full((1, 1, 1), 2, np.uint8), 2)):
        np.testing.assert_array_equal(Cleanup(1, 1).apply(labels, TASK), labels)


def test_little_enhancing_tumour_becomes_core_by_its_volume():
    labels = tumour(7)
    np.testing.assert_array_equal(Cleanup().apply(labels, TASK), np.where(labels == 3, 1, labels))
    np.testing.assert_array_equal(Cleanup().apply(labels, replace(TASK, spacing=(1, 1, 2))), labels)
    other = replace(TASK, coding=replace(TASK.coding, regions=(("a", (1, 2)), ("b", (3,)))))
    np.testing.assert_array_equal(Cleanup().apply(labels, other), labels)


def test_thresholds_fall_below_the_training_sets_real_lesions():
    assert limited(tumour(), tumour(0, 2), np.zeros((3, 3, 3), np.uint8)) == Cleanup(0.1, 0.25)
    delicate = tumour(5, 7)
    rule = limited(delicate, tumour())
    assert rule == Cleanup(0.025, 0)
    np.testing.assert_array_equal(rule.apply(delicate, TASK), delicate)


def test_the_enhancing_rule_is_as_bold_as_the_training_set_has_scans_without_any():
    thresholds = [limited(*[tumour(17)] * 9, *[tumour(0)] * without).enhancing_ml for without in (0, 1, 5)]
    assert thresholds == [0.03125, 0.125, 0.5]


def test_ignored_voxels_are_no_lesion():
    labels = np.minimum(tumour(), 1)
    labels[30:38, 30:38, 30:38] = IGNORED
    assert limited(labels, task=replace(TASK, coding=CODINGS["wmh"])).component_share == 0.1


def test_an_ensemble_takes_the_mildest():
    assert Cleanup.mildest([Cleanup(0.1, 0.2), Cleanup(0.05, 0.5)]) == Cleanup(0.05, 0.2)
