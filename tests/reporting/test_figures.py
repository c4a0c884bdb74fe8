from dataclasses import replace

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from jaxseg.reporting import charts, overlays
from jaxseg.reporting.comparison import compare
from jaxseg.reporting.runs import load_run


@pytest.mark.parametrize(
    ("saved", "shown"), [(range(1, 41), [1, 15, 30]), (range(2, 20, 2), [2, 10, 18]), ([3, 4], [3, 4]), ([], [])]
)
def test_which_error_maps_are_shown(make_run, saved, shown):
    assert list(load_run(make_run(error_epochs=saved)).error_maps()) == shown


def test_curves_and_schedule_show_the_log(make_run):
    run = load_run(make_run(schedule=True))
    core = charts.learning_curves(compare([run])).axes[2]
    assert core.get_title() == "TC Dice"
    for line, kind in zip(core.lines, ("train", "validation"), strict=True):
        assert line.get_xydata().tolist() == [[r["epoch"], r["dice"]["TC"]] for r in run.log if r["kind"] == kind]
    assert charts.patch_centres(run).axes[1].lines[0].get_ydata() == pytest.approx([0.9, 0.81, 0.729])


def test_confusion_is_pooled_over_cases_with_true_classes_in_rows(make_run, stroke):
    run = load_run(make_run(task=stroke, dice={"a": 0.9, "b": 0.5}))
    shares = charts.confusion_matrix([run]).axes[0].images[0].get_array()
    assert shares[1].tolist() == pytest.approx([0.3, 0.7])


@pytest.mark.parametrize("missed", [True, False])
def test_the_channel_shown_is_that_of_the_error_and_not_of_the_lesion(missed):
    image, whole, part = np.random.default_rng(0).normal(size=(40, 40, 3)), *np.zeros((2, 40, 40), bool)
    whole[10:30, 10:30] = part[10:22, 10:30] = True
    image[part, 0] += 6
    image[whole & ~part, 2] -= 2
    assert overlays.telling_channel(image, *((whole, part) if missed else (part, whole))) == 2


def test_a_curve_of_whole_scans_ends_with_the_final_dice_of_its_own_cases(make_run):
    run = load_run(make_run())
    point = {"kind": "held_out", "epoch": 1, "dice": {"WT": 0.3}, "cases": ["a", "c"]}
    run = replace(run, log=[point, *run.records("train"), run.last])
    curve = charts.learning_curves(compare([run])).axes[1].lines[1]
    assert curve.get_xydata().ravel() == pytest.approx([1, 0.3, 3, (0.9 + 0.4) / 2])


def test_a_right_frontal_lesion_is_drawn_top_right_at_true_proportions(make_run, stroke):
    run = load_run(make_run(task=stroke))
    figure = overlays.examples(run, {"best": run.examples()["best"]})
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    box = figure.axes[1].get_window_extent()
    upwards = np.asarray(canvas.buffer_rgba(), int)[::-1][int(box.y0) : int(box.y1), int(box.x0) : int(box.x1)]
    up, right = np.nonzero(upwards[..., 0] - upwards[..., 2] > 60)
    assert (right.mean() / box.width, up.mean() / box.height) == pytest.approx((36.5 / 56, 44.5 / 68), abs=0.02)
    assert box.width / box.height == pytest.approx(56 * 2 / 68)
