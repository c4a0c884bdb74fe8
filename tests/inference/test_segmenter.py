import json
import shutil
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxseg.config import Config
from jaxseg.data import phantoms
from jaxseg.data.merged import lesion_task
from jaxseg.errors import UserError
from jaxseg.inference.cascade import lesion_box
from jaxseg.inference.segmenter import Segmenter
from jaxseg.models import VNet
from jaxseg.storage import models
from tests.support import SHAPE, assert_same, team

SCAN = phantoms.subject(9, SHAPE)


@pytest.fixture(scope="module")
def model(tiny_run):
    return models.load(tiny_run)


def segment(members, scans=(SCAN,), devices=1, **options):
    return [found for _, found in Segmenter(members, team(devices), keep_probabilities=True, **options).segment(scans)]


def with_classifier(model, change):
    params = model.variables["params"]
    return replace(
        model,
        variables=model.variables | {"params": params | {"classifier": jax.tree.map(change, params["classifier"])}},
    )


def test_outside_the_brain_is_exactly_background(model):
    (found,) = segment([with_classifier(model, np.negative)])
    assert (found.probabilities[~SCAN.brain] == [1, 0, 0, 0]).all() and not found.labels[~SCAN.brain].any()
    assert found.labels[SCAN.brain].any()


def test_results_keep_their_order_and_do_not_depend_on_their_neighbours(model):
    scans = [SCAN, phantoms.subject(1, (20, 20, 9)), phantoms.subject(2, (40, 20, 20)), phantoms.subject(3, SHAPE)]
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
        segment([model, replace(model, task=lesion_task(model.task))])


def test_mirroring_averages_both_hands(model):
    straight, flipped = segment([model], [SCAN, replace(SCAN, image=SCAN.image[::-1], brain=SCAN.brain[::-1])])
    expected = (straight.probabilities + flipped.probabilities[::-1]) / 2
    np.testing.assert_allclose(segment([model], mirror=True)[0].probabilities, expected, atol=1e-6)


def test_a_cascade_answers_only_inside_the_box_and_survives_storage(model, tmp_path):
    second = with_classifier(model, np.negative)
    models.save(replace(second, locator=models.BoxFinder(model, 3000, 0)), tmp_path)
    (first,), (alone,), (cascade,) = segment([model]), segment([second]), segment([models.load(tmp_path)])
    box = lesion_box(first.labels > 0, 3000, 0)
    assert alone.labels[~box].any() and box.any()
    np.testing.assert_array_equal(cascade.labels, np.where(box, alone.labels, 0))


class Own(VNet):
    squash: Callable = jax.nn.relu


def test_a_users_network_gets_back_its_functions_and_its_overrides(model, tmp_path):
    models.save(replace(model, network=Own((4, 8))), tmp_path)
    assert models.load(tmp_path, (Config(Own()),)).network == Own((4, 8))


def test_storage_keeps_everything(model, tmp_path):
    models.save(model, tmp_path)
    again = models.load(tmp_path)
    assert replace(again, variables=None) == replace(model, variables=None)
    assert_same(again.variables, model.variables)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.npz", lambda data: data[:500], "damaged"),
        ("model.json", lambda data: data[:50], "damaged"),
        ("model.json", lambda data: json.dumps(json.loads(data) | {"format": 9}).encode(), "format 9"),
        ("model.json", lambda data: data.replace(b'"VNet"', b'"user:Mine"'), "Mine is not a shipped network"),
    ],
)
def test_a_model_that_cannot_be_opened_says_why(tiny_run, tmp_path, name, change, message):
    path = shutil.copytree(tiny_run / "model", tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        models.load(path.parent)
