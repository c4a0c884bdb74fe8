from dataclasses import replace

import numpy as np
import pytest

from jaxseg.data import phantoms
from jaxseg.data.task import IGNORED, Coding, Subject
from jaxseg.planning.sides import names_tell_sides, sided_axes

SHAPE = (48, 40, 32)
MIDDLE = (np.array(SHAPE) - 1) / 2


def ball(offset, radii):
    axes = zip(np.ogrid[tuple(map(slice, SHAPE))], MIDDLE + offset, np.broadcast_to(radii, 3), strict=True)
    return sum(((x - centre) / radius) ** 2 for x, centre, radius in axes) <= 1


def coding(*names):
    return Coding("own", ("background", *names), tuple(range(len(names) + 1)), ())


def axes(draw, cases, air=False):
    """`draw(rng, case)` gives the class, offset and radius of each ball."""
    subjects, classes, rng = [], 1, np.random.default_rng(0)
    for case in range(cases):
        label, brain = np.zeros(SHAPE, np.uint8), ball(0, (22, 18, 14))
        for index, offset, radius in draw(rng, case):
            label[ball(offset, radius)], classes = index, max(classes, index)
        label[:4] = IGNORED
        image = np.float16(brain)[..., None]
        if air:
            before = rng.integers(25)
            image, label = (np.pad(x, [(before, 24 - before)] + [(0, 0)] * (x.ndim - 1)) for x in (image, label))
            brain = np.ones(label.shape, bool)
        subjects.append(Subject(str(case), image, brain, label, tuple(np.bincount(label[brain])[: classes + 1])))
    return set(sided_axes(subjects, replace(phantoms.TASK, coding=coding(*map(str, range(classes))))))


def near(rng, *offset):
    return np.add(offset, rng.uniform(-1.5, 1.5, 3))


@pytest.mark.parametrize("cases", [3, 70])
@pytest.mark.parametrize("axis", range(3))
def test_classes_in_a_fixed_order(axis, cases):
    assert axes(lambda rng, _: [(k, near(rng, *np.eye(3)[axis] * at), 5) for k, at in ((1, -7), (2, 7))], cases) == {
        axis
    }


@pytest.mark.parametrize("air", [False, True])
@pytest.mark.parametrize("cases", [3, 12])
def test_one_structure_always_on_one_side(cases, air):
    assert axes(lambda rng, _: [(1, near(rng, -10, 0, 0), rng.uniform(4.6, 5))], cases, air) == {0}


def test_lesions_labelled_by_their_side_one_to_a_case():
    def draw(rng, case):
        return [(1 + case % 2, (rng.uniform(6, 14) * (-1) ** case, *rng.uniform(-8, 8, 2)), rng.uniform(2, 6))]

    assert axes(draw, 10) == {0}


def test_a_hundred_classes():
    places = [(x, y, 0) for x in np.linspace(-18, 18, 10) for y in np.linspace(-14, 14, 10)]
    assert axes(lambda *_: [(k, place, (1.5, 1.5, 4)) for k, place in enumerate(places, 1)], 3) == {0, 1}


def test_lesions_keep_their_flips_though_they_prefer_a_side_and_a_height():
    def draw(rng, _):
        centre, radius = rng.uniform((-14, -9, 2), (-6, 9, 7)), rng.uniform(3, 8)
        return [(1, centre, radius), (2, centre + rng.uniform(-2, 2, 3), radius / 2)]

    assert axes(draw, 12) == axes(draw, 60) == set()
    subjects = [phantoms.subject(seed, (28, 30, 26)) for seed in range(12)]
    assert not any(sided_axes(subjects[:count], phantoms.TASK) for count in range(13))


def test_a_structure_on_both_sides_under_one_label_keeps_its_flips():
    assert axes(lambda rng, _: [(1, near(rng, side, 0, 0), 4) for side in (-10, 10)], 8) == set()


@pytest.mark.parametrize(
    "names", ["left hippocampus", "Right-Putamen", "ctx-lh-insula", "L_caudate,R_caudate", "HippoL,HippoR", "LeftEye"]
)
def test_names_that_tell_sides(names):
    assert names_tell_sides(coding(*names.split(",")))
    assert set(sided_axes([], replace(phantoms.TASK, coding=coding(*names.split(","))))) == {0}


@pytest.mark.parametrize("names", ["bright spot,cleft", "RT necrosis,RC", "L", "Anterior,Posterior", "L1,L2"])
def test_names_that_do_not(names):
    assert not names_tell_sides(coding(*names.split(",")))
