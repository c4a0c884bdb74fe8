import json
from pathlib import Path

import numpy as np
import pytest

from jaxseg.data import codings
from jaxseg.data.codings import CODINGS
from jaxseg.data.task import IGNORED
from jaxseg.errors import UserError

SOURCE = Path("truth.nii.gz")


@pytest.mark.parametrize(
    ("name", "regions"),
    [
        ("brats2017", {"WT": {1, 2, 4}, "TC": {1, 4}, "ET": {4}}),
        ("brats2023", {"WT": {1, 2, 3}, "TC": {1, 3}, "ET": {3}}),
        ("decathlon", {"WT": {1, 2, 3}, "TC": {2, 3}, "ET": {3}}),
        ("brats2024gli", {"WT": {1, 2, 3}, "TC": {1, 3}, "ET": {3}, "NETC": {1}, "SNFH": {2}, "RC": {4}}),
        ("brats2024ped", {"WT": {1, 2, 3, 4}, "TC": {1, 2, 3}, "ET": {1}, "NETC": {2}, "CC": {3}, "ED": {4}}),
        ("wmh", {"lesion": {1}}),
    ],
)
def test_regions_hold_the_challenges_values(name, regions):
    coding = CODINGS[name]
    assert {region: set(codings.encode(np.array(parts), coding)) for region, parts in coding.regions} == regions
    assert codings.decode(np.array(coding.values), coding, SOURCE).tolist() == list(range(len(coding.classes)))


@pytest.mark.parametrize(
    ("values", "name", "shown"),
    [
        ([1, 2, 4], "brats2023", "value 4"),
        ([0, 255], "binary", "value 255"),
        ([0, 257], "binary", "value 257"),
        ([0.0, -1.0], "binary", "value -1"),
        ([0, 0.5], "binary", "0.5"),
        ([0, np.nan], "binary", "nan"),
        ([0, np.inf], "binary", "inf"),
    ],
)
def test_undeclared_values_are_refused(values, name, shown):
    with pytest.raises(UserError, match=rf"truth\.nii\.gz.*{shown}"):
        codings.decode(np.array(values), CODINGS[name], SOURCE)


def test_scaled_labels_are_rounded_and_ignore_is_kept():
    assert codings.decode(np.array([0, 0.9882, 2.0235]), CODINGS["wmh"], SOURCE).tolist() == [0, 1, IGNORED]


def described(folder, labels):
    (folder / "dataset.json").write_text(json.dumps({"labels": labels}))
    return codings.named(str(folder / "dataset.json"))


def test_names_not_numbers_place_brats_classes(tmp_path):
    assert described(tmp_path, {"background": 0, "NCR": 1, "ED": 2, "ET": 3}) == CODINGS["brats2023"]
    assert described(tmp_path, {"WT": [1, 2, 4], "TC": [1, 4], "ET": 4}) == CODINGS["brats2017"]
    coding = described(tmp_path, {"enhancing": 1, "edema": 2, "non-enhancing tumour core": 3, "ignore": 4})
    assert (coding.classes, coding.values, coding.ignore) == (CODINGS["brats2017"].classes, (0, 3, 2, 1), 4)


def test_other_tasks_keep_their_own_regions_in_order(tmp_path):
    coding = described(tmp_path, {"background": 0, "stroke": [1, 2], "bleed": 2, "ignore": 3})
    assert (coding.regions, coding.ignore) == ((("stroke", (1, 2)), ("bleed", (2,))), 3)
    assert described(tmp_path, {"background": 0, "plaque": 255}).values == (0, 255)


@pytest.mark.parametrize(
    "labels", [None, {}, {"a": "b"}, {"background": 1, "a": 2}, {"a": 2**24}, {"a": 1, "ignore": 1}]
)
def test_bad_descriptions_are_named(tmp_path, labels):
    with pytest.raises(UserError, match=r"dataset\.json"):
        described(tmp_path, labels)
