import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxseg.cleanup import Rule
from jaxseg.data import phantoms
from jaxseg.data.codings import CODINGS
from jaxseg.devices.parallel import Team
from jaxseg.errors import UserError
from jaxseg.inference import volume
from jaxseg.inference.cascade import lesion_box
from jaxseg.inference.doubt import FAINTEST
from jaxseg.inference.model import Crop, Model, Stage
from jaxseg.inference.segmenter import Segmenter
from jaxseg.models import Mode, VNet
from tests.support import SHAPE, team

SCAN, LONG = phantoms.subject(9, SHAPE), phantoms.subject(2, (40, 20, 20))
RULE = Rule((("WT", 0.1), ("TC", 0.1), ("ET", 0.1)))


@pytest.fixture(scope="module")
def model():
    network = VNet((4, 8))
    variables = jax.jit(lambda: network.init(jax.random.key(0), SCAN.image[None, :8, :8, :8], 4, Mode()))()
    return Model(phantoms.TASK, (Stage(network, jax.device_get(variables), phantoms.TASK.coding, "float32"),))


@pytest.fixture
def passes(monkeypatch):
    """The shape of the images in each call of a network."""
    calls, mapped = [], volume.mapped

    def spy(*arguments):
        def forward(variables, images, sizes):
            calls.append(images.shape[:4])
            return mapped(*arguments)(variables, images, sizes)

        return forward

    monkeypatch.setattr(volume, "mapped", spy)
    return calls


def segment(members, scans=(SCAN,), devices=1, **options):
    return [found for _, found in Segmenter(members, team(devices), keep_probabilities=True, **options).segment(scans)]


def staged(model, **changes):
    return replace(model, stages=(replace(model.stages[0], **changes),))


def with_classifier(model, change):
    variables = model.stages[0].variables
    classifier = jax.tree.map(change, variables["params"]["classifier"])
    return staged(model, variables=variables | {"params": variables["params"] | {"classifier": classifier}})


def favouring(model, kind, by):
    return with_classifier(
        model, lambda weights: weights + np.float32(by) * (np.arange(4) == kind) * (weights.ndim == 1)
    )


def test_outside_the_brain_is_exactly_background(model):
    (found,) = segment([with_classifier(model, np.negative)])
    assert (found.probabilities[~SCAN.brain] == [1, 0, 0, 0]).all() and not found.labels[~SCAN.brain].any()
    assert found.labels[SCAN.brain].any()


def test_results_keep_their_order_and_do_not_depend_on_their_neighbours(model):
    scans = [SCAN, phantoms.subject(1, (20, 20, 9)), LONG, phantoms.subject(3, SHAPE)]
    for scan, found in zip(scans, segment([model], scans, devices=3), strict=True):
        assert found.labels.shape == scan.brain.shape
        np.testing.assert_allclose(found.probabilities, segment([model], [scan])[0].probabilities, atol=1e-6)


def test_an_ensemble_is_the_mean(model):
    other = with_classifier(model, lambda weights: weights[..., ::-1])
    first, second, both = (segment(members)[0] for members in ([model], [other], [model, other]))
    np.testing.assert_allclose(both.probabilities, (first.probabilities + second.probabilities) / 2, atol=1e-6)
    np.testing.assert_array_equal(both.labels, both.probabilities.argmax(-1))


def test_an_ensemble_of_different_tasks_is_refused(model):
    with pytest.raises(UserError, match="channels and classes"):
        segment([model, replace(model, task=replace(model.task, coding=CODINGS["binary"]))])


def test_mirroring_averages_both_hands(model):
    straight, flipped = segment([model], [SCAN, replace(SCAN, image=SCAN.image[::-1], brain=SCAN.brain[::-1])])
    expected = (straight.probabilities + flipped.probabilities[::-1]) / 2
    np.testing.assert_allclose(segment([model], mirror=True)[0].probabilities, expected, atol=1e-6)


def test_a_model_with_sides_is_not_mirrored_but_its_fellows_are(model, caplog):
    other = with_classifier(model, np.negative)
    expected = (segment([model])[0].probabilities + segment([other], mirror=True)[0].probabilities) / 2
    both, _ = segment([replace(model, sided=True), other], [SCAN, SCAN], mirror=True)
    np.testing.assert_allclose(both.probabilities, expected, atol=1e-6)
    assert caplog.text.count("left from right") == 1


def test_each_member_sees_the_scan_its_own_way(model):
    other = replace(model, task=replace(model.task, grid_channel="t1"))
    half = replace(SCAN, image=-SCAN.image, brain=SCAN.brain & (np.arange(SHAPE[2]) < 13))

    class Scan:
        image, brain = SCAN.image, SCAN.brain

        def seen_by(self, task):
            return half if task is other.task else SCAN

    first, second = segment([model], [SCAN, half])
    (both,) = segment([model, other], [Scan()])
    np.testing.assert_allclose(both.probabilities, (first.probabilities + second.probabilities) / 2, atol=1e-6)
    np.testing.assert_array_equal(both.labels, both.probabilities.argmax(-1))


def test_each_stage_of_a_cascade_answers_only_inside_the_box_of_the_one_before(model):
    corner = replace(SCAN, image=SCAN.image * (np.indices(SHAPE).max(0) < 12)[..., None])
    shy, last = favouring(model, 0, 0.1), favouring(model, 1, 0.1)
    stages, box = [], np.ones(SHAPE, bool)
    for member in (model, shy):
        box = lesion_box((segment([member], [corner])[0].labels > 0) & box, 3000, 0)
        stages.append(replace(member.stages[0], crop=Crop(3000, 0)))
    (alone,), (cascade,) = (segment([m], [corner]) for m in (last, replace(last, stages=(*stages, *last.stages))))
    assert alone.labels[~box].any() and alone.labels[box].any()
    np.testing.assert_array_equal(cascade.labels, np.where(box, alone.labels, 0))


@pytest.mark.parametrize("members", [1, 2])
def test_the_clean_up_reads_the_networks_confidence(model, members):
    model = favouring(model, 0, 2)
    (raw,) = segment([replace(model, cleanup=RULE)], raw=True)
    _, (_, found) = Segmenter([replace(model, cleanup=RULE)] * members, team(3), keep_beliefs=True).segment(
        [phantoms.subject(3, SHAPE), SCAN]
    )
    labels, removed = RULE.apply(raw.labels, lambda voxels: raw.probabilities[*voxels.T], model.task)
    assert removed and not raw.removed
    np.testing.assert_array_equal(found.labels, labels)
    assert [piece.confidence for piece in found.removed] == pytest.approx([r.confidence for r in removed], abs=1e-5)
    believed = found.beliefs.at([1, 3], np.indices(labels.shape).reshape(3, -1))
    np.testing.assert_allclose(believed, raw.probabilities[..., [1, 3]].sum(-1).ravel(), atol=2 * FAINTEST)


def test_a_member_without_clean_up_is_the_mildest(model):
    assert not segment([replace(model, cleanup=RULE), model])[0].removed


def test_alternating_shapes_fill_the_devices_and_keep_their_own_windows(model, passes):
    segment([model], [SCAN, LONG] * 3, devices=3)
    assert sorted(passes) == [(3, 32, 32, 32), (3, 64, 64, 64)]


def test_a_stored_window_stands(model, passes):
    segment([staged(model, least_window=(30, 32, 32))])
    assert passes == [(1, 30, 32, 32)]


def test_a_sliding_window_covers_the_scan_and_not_its_padding(model):
    sliding = staged(model, sliding=volume.Sliding((16, 16, 16), 0.25))
    stage, (found,) = sliding.stages[0], segment([sliding], [LONG])
    forward = volume.mapped(stage.network, 4, "auto", "float32", team(1), stage.sliding)
    expected = np.moveaxis(jax.nn.softmax(forward(stage.variables, LONG.image[None])[0], 0), 0, -1)
    np.testing.assert_allclose(found.probabilities[LONG.brain], expected[LONG.brain], atol=1e-5)


def test_weights_are_uploaded_once(model, monkeypatch):
    uploads = []
    monkeypatch.setattr(Team, "replicate", lambda _, tree: uploads.append(tree) or jax.device_put(tree))
    segmenter = Segmenter([model], team(1))
    assert len([*segmenter.segment([SCAN, SCAN]), *replace(segmenter, raw=True).segment([SCAN])]) == 3
    assert len(uploads) == 1


def test_a_scan_that_runs_out_of_memory_loses_no_other(model, monkeypatch):
    bad, failures, mapped = replace(SCAN, id="bad", image=SCAN.image + 100), [], volume.mapped

    def limited(*arguments):
        def forward(variables, images, sizes):
            if images.max() > 50:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while allocating")
            return mapped(*arguments)(variables, images, sizes)

        return forward

    monkeypatch.setattr(volume, "mapped", limited)
    segmenter, scans = Segmenter([model], team(3)), [SCAN, bad, SCAN, LONG]
    done = [scan.id for scan, _ in segmenter.segment(scans, lambda scan, why: failures.append((scan.id, why)))]
    assert done == [SCAN.id, SCAN.id, LONG.id]
    assert len(failures) == 1 and failures[0][0] == "bad" and "memory" in failures[0][1]
    with pytest.raises(jax.errors.JaxRuntimeError):
        list(segmenter.segment(scans))


def test_clean_ups_overlap_the_next_pass_but_few_scans_are_under_way(model, monkeypatch):
    monkeypatch.setattr("jaxseg.inference.segmenter.cores", lambda: 2)
    pair, taken = threading.Barrier(2, timeout=60), []

    def clean(_, labels, *rest):
        pair.wait()
        return labels, ()

    monkeypatch.setattr(Rule, "apply", clean)
    results = Segmenter([model], team(1)).segment(taken.append(number) or SCAN for number in range(12))
    assert all(len(taken) <= done + 4 for done, _ in enumerate(results)) and len(taken) == 12
