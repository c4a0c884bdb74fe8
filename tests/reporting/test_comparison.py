from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from jaxseg.errors import UserError
from jaxseg.reporting.comparison import compare, estimate
from jaxseg.reporting.runs import load_run


def test_seeds_are_averaged_within_a_case_and_folds_are_pooled(make_run):
    folders = [
        make_run("0", dice={"a": 0.9, "b": 0.5}, seconds=10),
        make_run("1", dice={"a": 0.7}, seconds=20),
        make_run("2", dice={"c": 0.1}, seconds=60),
    ]
    (result,) = compare([load_run(folder) for folder in folders])
    whole = result.dice["WT"]
    assert (whole.cases, whole.mean, whole.median) == pytest.approx((3, (0.8 + 0.5 + 0.1) / 3, 0.5))
    assert (result.seconds, result.patches_per_second, result.difference) == (30, 4, {})


def test_differences_are_paired_on_shared_cases(make_run):
    folders = [
        make_run("0", name="first", dice={"a": 0.8, "b": 0.2, "c": 0.5}),
        make_run("1", name="better", dice={"b": 0.3, "a": 0.9, "d": 0.0}),
        make_run("2", name="apart", dice={"e": 0.3}),
    ]
    _, better, apart = compare([load_run(folder) for folder in folders])
    gain = better.difference["TC"]
    assert (gain.cases, gain.mean, *gain.interval) == pytest.approx((2, 0.1, 0.1, 0.1))
    assert apart.difference == {}
    assert apart.dice["TC"].interval is None


def test_the_interval_is_repeatable_and_agrees_with_scipy():
    values = np.random.default_rng(0).beta(5, 2, 40)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=np.random.default_rng(1))
    assert estimate(values).interval == pytest.approx(tuple(expected.confidence_interval), abs=0.004)
    assert estimate(values) == estimate(values)


def test_published_scores_go_by_region_name_and_only_with_tumour_regions(make_run, stroke):
    run = load_run(make_run("tumour", published=[0.9, 0.8, 0.7]))
    reversed_regions = replace(run.task.coding, regions=run.task.coding.regions[::-1])
    run = replace(run, task=replace(run.task, coding=reversed_regions))
    assert compare([run])[0].published == {"WT": 0.9, "TC": 0.8, "ET": 0.7}
    assert compare([load_run(make_run("stroke", task=stroke, published=[0.9, 0.8, 0.7]))])[0].published == {}


def test_runs_of_different_tasks_are_refused(make_run, stroke):
    with pytest.raises(UserError, match="different classes or regions"):
        compare([load_run(make_run("tumour")), load_run(make_run("stroke", task=stroke))])


def test_only_folds_and_seeds_are_pooled(make_run):
    folders = [
        make_run("0", steps=10, dice={"a": 0.3}),
        make_run("1", steps=10, dice={"b": 0.4}),
        make_run("2", steps=400, dice={"a": 0.9}),
        make_run("3", name="other", dice={"a": 0.5}),
        make_run("4", name="other", dice={"z": 0.5}),
        make_run("5", name="set", augmentation=None),
        make_run("6", name="set", augmentation={"type": "Augmentation", "blur": 1}),
    ]
    short, long, first, second, *switched = compare([load_run(folder) for folder in folders])
    assert (short.name, len(short.runs), long.name) == ("basass (steps=10)", 2, "basass (steps=400)")
    assert long.difference["WT"].mean == pytest.approx(0.6) and not short.difference
    assert first.name != second.name and second.name.startswith("other (data=")
    assert [result.name for result in switched] == ["set (augmentation=None)", "set (augmentation=Augmentation)"]


def test_a_name_leaves_out_what_most_runs_share(make_run):
    runs = [load_run(make_run(str(n), **own)) for n, own in enumerate([{"l2": 0}, {"l2": 1}, {"l2": 0, "steps": 9}])]
    assert [result.name for result in compare(runs)] == ["basass", "basass (l2=1)", "basass (steps=9)"]


def test_the_settings_leave_out_epochs_that_steps_overrule(make_run):
    folders = [make_run(str(steps), steps=steps) for steps in (9, None)]
    for path in (folder / "config.json" for folder in folders):
        path.write_text(path.read_text().replace('"published"', '"epochs": 50, "published"'))
    shown = [load_run(folder).settings for folder in folders]
    assert [(each.get("steps"), each.get("epochs")) for each in shown] == [(9, None), (None, 50)]


def test_a_region_that_no_truth_has_gets_no_score(make_run):
    run = load_run(make_run())
    for counts in run.cases.values():
        counts[3] = counts[:, 3] = 0
    assert list(compare([run])[0].dice) == ["WT", "TC"]
