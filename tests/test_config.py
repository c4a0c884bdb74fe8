import json

import pytest

from jaxseg import config, losses
from jaxseg.data.records import describe, differences
from jaxseg.errors import UserError
from jaxseg.models import UNet
from jaxseg.sampling import CASED, Augmentation

SHIPPED = sorted(path.name for path in config.SHIPPED.glob("*.py"))


def test_shipped_configs_load_and_all_differ():
    described = {json.dumps(describe(config.load(name)) | {"published": None}) for name in SHIPPED}
    assert len(described) == len(SHIPPED) == 17


def test_set_reaches_nested_values_with_their_types():
    changes = ["sampler.patch=32,48,64", "network.widths=[4, 8]", "optimizer.clip_norm=none", "l2=0", "loss=dice"]
    changed = config.load("cascade", [*changes, "locator.config.mirror=False", "precision=float32"])
    assert (changed.sampler.patch, changed.network.widths, changed.loss) == ((32, 48, 64), (4, 8), losses.dice)
    assert changed.optimizer.clip_norm is None and changed.locator.config.mirror is False
    assert len(differences(describe(config.load("cascade")), describe(changed))) == 7


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sampler.bacth=4", "'bacth'; did you mean 'batch'"),
        ("epochs.x=1", "no setting 'x'"),
        ("epochs", "expected key=value"),
        ("epochs=1.5", "expected int"),
        ("epochs=0", "at least 1"),
        ("mirror=maybe", "expected bool"),
        ("sampler.batch=0", "at least 1"),
        ("sampler.patch=1,2", "expected tuple"),
        ("sampler.patch=50", "multiples of 16: try 48,48,48"),
        ("sampler.patch=0", "try 16,16,16"),
        ("network.widths=0,8", "widths"),
        ("network.widths=[]", "widths"),
        ("l2=-1", "negative"),
        ("network.widths=100000,100000", "from 1 to 4096"),
        ("sampler.batch=100000", "up to 4096 patches"),
        ("sampler.patch=4096", "voxels in all"),
        ("optimizer.betas=1", "betas"),
        ("precision=half", "bfloat16"),
        ("loss=focal", "cross_entropy"),
        ("optimizer.rate=-1", "rate"),
        ("augmentation.rotation=5", "augmentation=true"),
        ("augmentation=maybe", "true, false"),
        ("sampler=Border", "BaseASS, BaseASSMedian"),
        ("sampler=none", "choices"),
        ("locator=true", "config file"),
        ("averaging=2", "averaging"),
        ("window_overlap=1", "window_overlap"),
    ],
)
def test_bad_settings_are_named(assignment, message):
    with pytest.raises(UserError, match=message):
        config.load("basass.py", [assignment])


@pytest.mark.parametrize(
    ("text", "message"), [("\nx = y", "line 2: NameError"), ("x = (", "SyntaxError"), ("", "must assign")]
)
def test_a_broken_config_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(UserError, match=f"mine.py.*{message}"):
        config.load(tmp_path / "mine.py")


def test_set_swaps_parts_and_turns_them_on_and_off():
    changes = [
        "sampler.batch=3",
        "sampler=CASED",
        "network=UNet",
        "augmentation=true",
        "augmentation.flips=0",
        "network.norm=none",
    ]
    changed = config.load("basass", changes)
    assert (changed.sampler, changed.network) == (CASED(batch=3), UNet(norm="none"))
    assert changed.augmentation == Augmentation(flips=(0,))
    assert config.load("quick", ["augmentation=none", "cleanup=false"]).augmentation is None
    assert config.load("quick", ["augmentation=true"]).augmentation == config.load("quick").augmentation


def test_a_cascades_first_stage_follows_the_second():
    first = config.load("cascade", ["epochs=6", "pool_gb=1", "precision=float32"]).first_stage()
    assert (first.epochs, first.pool_gb, first.precision, first.loss) == (3, 1, "float32", losses.lesion_dice)
    assert config.load("cascade").first_stage().epochs == 50


def test_a_third_network_is_refused():
    with pytest.raises(UserError, match="cannot have a locator"):
        config.Config(locator=config.Locator(config.load("cascade"))).check()


def test_an_edited_copy_is_never_silently_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "basass.py").write_text("from jaxseg.config import Config\nconfig = Config(epochs=7)")
    with pytest.raises(UserError, match=r"say \./basass\.py"):
        config.load("basass.py")
    assert (config.load("./basass.py").epochs, config.load("basass_gdl.py").epochs) == (7, 50)
