"""What the first release stored still opens."""

import json
import shutil

import pytest

from jaxseg import config
from jaxseg.data.records import describe
from jaxseg.storage import migrations, models
from tests.support import assert_same, jaxseg, weights

# The keys that format 1 had.
RUN = "format config seed steps minutes task split data name config_code slots versions devices"
MODEL = "format network task window precision"
CONFIG = (
    "type network sampler loss optimizer l1 l2 epochs mirror locator train_fraction validation_patches "
    "norm_momentum precision form pool_gb checkpoint_seconds published"
)


def only(keys, values):
    return {key: values[key] for key in keys.split()}


@pytest.fixture
def old_run(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    described = only(RUN, json.loads((run / "config.json").read_text()))
    (run / "config.json").write_text(json.dumps(described | {"format": 1, "config": only(CONFIG, described["config"])}))
    model = run / "model" / "model.json"
    model.write_text(json.dumps(only(MODEL, json.loads(model.read_text())) | {"format": 1}))
    return run


def test_a_model_of_format_1_is_the_same_model(old_run, tiny_run):
    old, new = (vars(models.load(run)) for run in (old_run, tiny_run))
    assert_same(old.pop("variables"), new.pop("variables"))
    assert old == new


def test_a_run_of_format_1_resumes_and_is_reported(old_run, tiny_run, tiny_command):
    log = old_run / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    (old_run / "report.html").unlink()
    assert "Finished" in jaxseg(*tiny_command, "--steps", 90, "--out", old_run) and (old_run / "report.html").exists()
    assert_same(weights(old_run), weights(tiny_run))


def test_both_stages_of_a_cascade_are_upgraded(tmp_path):
    new = describe(config.load("cascade"))
    old = only(CONFIG, new) | {"locator": new["locator"] | {"config": only(CONFIG, new["locator"]["config"])}}
    (tmp_path / "config.json").write_text(json.dumps({"format": 1, "config": old, "split": {}}))
    assert migrations.read(tmp_path)["config"] == new
