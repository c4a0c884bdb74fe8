"""Which commands count as the same run."""

import json
import shutil
import tarfile
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxseg import config
from jaxseg.config import fingerprints, loading
from jaxseg.data import records
from jaxseg.planning import planner
from jaxseg.planning.plan import Asked
from jaxseg.planning.request import Request
from jaxseg.storage import migrations
from tests.data import scans
from tests.support import ROOT

CONFIG = """
from dataclasses import replace
import helpers
from jaxseg.config import load
from jaxseg.sampling import Uniform

class Mine(Uniform):
    def acceptance(self, volume):
        return helpers.FLOOR + volume.error

config = replace(load("basass"), loss=helpers.loss, sampler=Mine(), pool_gb=2)
"""
HELPERS = '''
FLOOR, POWER, UNUSED = 0.1, 2, 7

def weigh(p):
    return (1 - p) ** POWER

def loss(logits, labels, mask, context):
    """A loss."""
    return sum(weigh(p).mean() for p in [logits])
'''


def changes(before, after):
    return after.changes(before.asked(None), None)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("(1 - p)", "(2 - p)", ["the code of loss"]),
        ("0.1, 2,", "0.1, 3,", ["the code of loss"]),
        ("0.1, 2,", "0.2, 2,", ["the code of Mine"]),
        (".mean()", ".sum()", ["the code of loss"]),
        ("FLOOR + volume", "FLOOR * volume", ["the code of Mine"]),
        ("Mine()", "Mine(batch=3)", ["config.sampler.batch"]),
        ("2, 7", "2, 8", []),
        ("A loss.", "The loss,\n explained.", []),
        ("def weigh", "# A comment.\n\ndef weigh", []),
        ("pool_gb=2", "pool_gb=1", []),
    ],
)
def test_edits_to_a_config_and_to_the_modules_beside_it(tmp_path, old, new, expected):
    def request(edit):
        for name, text in (("mine.py", CONFIG), ("helpers.py", HELPERS)):
            (tmp_path / name).write_text(edit(text))
        return Request(tmp_path / "mine.py", tmp_path)

    stored = request(str).asked(None)
    assert request(lambda text: text.replace(old, new)).changes(stored, None) == expected


def test_a_function_that_is_edited_in_a_notebook():
    def request(power):
        return Request(config.Config(loss=lambda logits, *_: jnp.mean(logits**power)), None)

    (change,) = changes(request(2), request(3))
    assert changes(request(2), request(2)) == [] and change.startswith("the code of") and change.endswith("<lambda>")


def change_quick(tmp_path, monkeypatch, old, new):
    shipped = shutil.copytree(config.SHIPPED, tmp_path / "configs")
    text = (shipped / "quick.py").read_text()
    assert old in text
    (shipped / "quick.py").write_text(text.replace(old, new))
    for module in (config, loading):
        monkeypatch.setattr(module, "SHIPPED", shipped)


def test_a_later_release_may_change_a_shipped_config_but_a_user_may_not_change_a_setting(tmp_path, monkeypatch):
    def request(*settings):
        return Request("quick.py", None, settings=settings)

    stored = request("sampler.batch=2", "l2=0.1").asked(None)
    change_quick(tmp_path, monkeypatch, "rate=0.006", "rate=0.5")
    assert request("l2=1e-1", "sampler.batch=2", "pool_gb=1").changes(stored, None) == []
    assert request("sampler.batch=2").changes(stored, None) == ["config.l2"]
    assert request("sampler.batch=2", "l2=0.1", "sampler=CASED").changes(stored, None) == ["config.sampler.type"]


@pytest.mark.parametrize("own_file", [False, True])
def test_a_released_run_knows_which_values_its_user_set(tmp_path, monkeypatch, own_file):
    """Releases did not store `--set`. Their shipped configs tell it from what has changed in jaxseg since."""
    name = tmp_path / "mine.py" if own_file else "quick.py"
    (tmp_path / "mine.py").write_text("from jaxseg.config import load\nconfig = load('quick')")
    with tarfile.open(ROOT / "tests" / "fixtures" / "format2.tar.xz") as packed:
        stored = json.load(packed.extractfile("quick/unfinished/config.json"))
    if own_file:
        stored |= {"name": "mine", "config_code": fingerprints.of_file(name)}
    stored = records.restore(Asked, migrations.plan(stored)["asked"])
    arguments = json.loads((ROOT / "tests" / "fixtures" / "format2.json").read_text())["runs"]["quick"]["train"]
    settings = arguments[arguments.index("--set") + 1 :]

    change_quick(tmp_path, monkeypatch, "weight_decay=0.1", "weight_decay=0.5")
    assert Request(name, None, steps=90, settings=settings).changes(stored, None) == []
    for omitted in settings:
        changes = Request(name, None, steps=90, settings=[s for s in settings if s != omitted]).changes(stored, None)
        assert changes == [f"config.{omitted.partition('=')[0]}"]


def test_other_cases_another_fold_or_an_edited_label_are_another_run(phantom_folder, tmp_path):
    request = Request("fg_bg", shutil.copytree(phantom_folder, tmp_path / "data"), fold="0")
    plan, _ = planner.make(request)
    assert planner.resume(replace(request, data=phantom_folder), plan, None)[2] == []
    assert planner.resume(replace(request, fold="1"), plan, None)[2] == ["split"]
    label = request.data / "phantom_001" / "phantom_001_seg.nii.gz"
    scans.save(label, np.minimum(scans.voxels(label), 2), np.loadtxt(["-1 0 0 0", "0 -1 0 29", "0 0 1 0", "0 0 0 1"]))
    assert planner.resume(request, plan, None)[2] == ["data"]
    shutil.rmtree(label.parent)
    assert planner.resume(replace(request, folds=4), plan, None)[2] == ["split"]
