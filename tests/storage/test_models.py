import json
import shutil
from collections.abc import Callable
from dataclasses import replace

import jax
import pytest

from jaxseg.config import Config
from jaxseg.errors import UserError
from jaxseg.inference.model import Crop
from jaxseg.models import VNet
from jaxseg.planning import planner
from jaxseg.planning.request import Request
from jaxseg.storage import models
from jaxseg.storage.run_folder import RunFolder
from jaxseg.training import run
from tests.support import assert_same


@pytest.fixture(scope="module")
def model(tiny_run):
    return models.load(tiny_run)


def without_weights(model):
    return replace(model, stages=tuple(replace(stage, variables=None) for stage in model.stages))


def test_a_cascade_is_stored_whole(model, tmp_path):
    (stage,) = model.stages
    first = replace(stage, variables=jax.tree.map(lambda x: -x, stage.variables), crop=Crop(30, 2))
    cascade = replace(model, stages=(first, stage))
    models.save(cascade, tmp_path)
    again = models.load(tmp_path)
    assert without_weights(again) == without_weights(cascade) and again.profile and again.roster
    assert_same(*([stage.variables for stage in each.stages] for each in (again, cascade)))


def test_a_cascade_does_without_a_channel_only_if_both_networks_do(model, phantom_folder, tmp_path):
    plan, _ = planner.make(Request("cascade", phantom_folder))
    models.save(replace(model, spare_channels=0), tmp_path / "locator" / "model")
    delivered = run._whole(replace(model, spare_channels=1), plan, RunFolder(tmp_path))
    assert [stage.crop for stage in delivered.stages] == [Crop(3000, 0), None] and delivered.spare_channels == 0


def own_network(gain):
    class Own(VNet):
        squash: Callable = jax.nn.relu

        def __call__(self, image, classes, mode):
            return super().__call__(gain * image, classes, mode)

    return Own


def test_a_users_network_gets_back_its_settings_and_must_not_have_changed(model, tmp_path):
    kind = own_network(1)
    models.save(replace(model, stages=(replace(model.stages[0], network=kind((4, 8))),)), tmp_path)
    assert models.load(tmp_path, [Config(kind())]).stages[0].network == kind((4, 8))
    with pytest.raises(UserError, match="Own is not the network that was trained"):
        models.load(tmp_path, [Config(own_network(1.1)())])


def test_a_released_model_has_no_answers_to_compare_but_its_weights_must_fit(model):
    def with_widths(*widths):
        return replace(model, stages=(replace(model.stages[0], network=own_network(1)(widths)),))

    models.verify(with_widths(4, 8), "run")
    with pytest.raises(UserError, match="Own is not the network that was trained"):
        models.verify(with_widths(4, 6), "run")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.npz", lambda data: data[:500], "damaged.*train command makes it again"),
        ("weights.npz", lambda data: b"", "damaged"),
        ("model.json", lambda data: data[:50], "damaged"),
        ("model.json", lambda data: json.dumps(json.loads(data) | {"format": 9}).encode(), "format 9"),
        ("model.json", lambda data: data.replace(b'"VNet"', b'"user:Mine"'), "Mine is not shipped; give the --config"),
    ],
)
def test_a_model_that_cannot_be_opened_says_why(tiny_run, tmp_path, name, change, message):
    path = shutil.copytree(tiny_run / "model", tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        models.load(path.parent)
