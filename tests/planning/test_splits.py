import json
from dataclasses import replace

import pytest

from jaxseg.data.cases import Case, patient_of
from jaxseg.errors import UserError
from jaxseg.planning.splits import folds_of, require_apart, split


def cases(patients, visits=1):
    ids = [f"BraTS-GLI-{patient:05d}-{visit:03d}" for patient in range(patients) for visit in range(visits)]
    return [Case(name, patient_of(name), {}) for name in ids]


@pytest.mark.parametrize(
    ("patients", "fraction", "training"), [(285, 0.6, 171), (45, 0.7, 32), (5, 0.5, 3), (2, 0.9, 1), (1, 0.3, 1)]
)
def test_patients_stay_on_one_side_whatever_the_order(patients, fraction, training):
    train, val = split(cases(patients, 2), fraction=fraction)
    assert (len(train), len(val)) == (2 * training, 2 * (patients - training))
    assert not {case.id[:-4] for case in train} & {case.id[:-4] for case in val}
    assert split(cases(patients, 2)[::-1], fraction=fraction) == (train, val)


def test_the_split_is_shuffled():
    assert split(cases(20), fraction=0.5)[0] != cases(10)


def test_folds_hold_out_each_case_once():
    held_out = [split(cases(12), fraction=0.6, fold=str(fold))[1] for fold in range(5)]
    assert sorted(case.id for val in held_out for case in val) == [case.id for case in cases(12)]
    assert {len(val) for val in held_out} == {2, 3}
    assert split(cases(3), fraction=0.6, fold="all") == (cases(3), [])


@pytest.mark.parametrize(("patients", "fold"), [(10, 5), (10, -1), (10, "first"), (3, 0)])
def test_impossible_folds_are_refused(patients, fold):
    with pytest.raises(UserError, match="--fold"):
        split(cases(patients), fraction=0.6, fold=fold)


def test_nnunets_splits_file(tmp_path):
    a, b = cases(2)
    path = tmp_path / "splits_final.json"
    path.write_text(json.dumps([{"train": [b.id], "val": [a.id]}, {"train": [a.id], "val": [a.id]}]))
    assert split([a, b], fraction=0.6, splits_file=path) == ([b], [a])
    with pytest.raises(UserError, match="both trains and validates"):
        split([a, b], fraction=0.6, splits_file=path, fold=1)
    with pytest.raises(UserError, match=f"not in the data: {b.id}"):
        split([a], fraction=0.6, splits_file=path)


def test_the_folds_are_those_that_are_held_out():
    found = cases(7, 2)
    assert folds_of(found, 3) == [[c.id for c in split(found, fraction=1, fold=k, folds=3)[1]] for k in range(3)]


def test_a_leak_is_refused_with_its_cases_and_cause(tmp_path):
    first, second, other, _ = cases(2, 2)
    path = tmp_path / "splits.json"
    path.write_text(json.dumps([{"train": [first.id], "val": [second.id, other.id]}]))
    assert folds_of([first, second, other], 5, path) == [[second.id, other.id]]
    with pytest.raises(UserError, match=rf"splits.json.*\n.*{first.id} trains and {second.id} is held out.*ids"):
        split([first, second, other], fraction=1, splits_file=path)
    with pytest.raises(UserError, match="copied scan"):
        require_apart([first], [replace(other, patient=first.patient)], "--val")
    require_apart([first, second], [other], "--val")
