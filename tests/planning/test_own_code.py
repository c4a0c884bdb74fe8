"""A user's own functions and classes: unchanged they are the same run in any process, and edited they are another."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxseg import config
from jaxseg.config import fingerprints
from jaxseg.data import records
from jaxseg.planning.request import Request
from tests.support import ROOT

FILES = {
    "mine.py": """
from __future__ import annotations
import enum, functools, types
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
import flax.linen as nn
import jax
import numpy as np
import parcel.inner
from jaxseg.config import Locator, load
from jaxseg.models import Network
from jaxseg.sampling import Uniform as Base

if TYPE_CHECKING:
    from numbers import Real

OPTIONS, NAMES, shape = types.SimpleNamespace(gain=101), {"a", "b", "c", "d102"}, 900

def scaled(gain):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(x):
            return gain * function(x) + 103
        return wrapper
    return decorate

@scaled(104)
def decorated(x):
    return x.shape[0] + 105 + OPTIONS.gain + len(NAMES)

@jax.custom_vjp
def steep(x):
    return x + 106
steep.defvjp(lambda x: (x, None), lambda _, g: (107 * g,))

def far(x, power):
    from parcel import late
    return x**power + parcel.inner.GAIN + late.GAIN

class Kind(enum.Enum):
    SOFT, HARD = 1, 2

class Plain:
    def __init__(self, gain):
        self.gain = gain
    @property
    def offset(self):
        return 108
    def method(self, x):
        return self.gain * x + self.offset

@dataclass(frozen=True)
class Sum:
    terms: tuple[Callable, ...]
    weights: jax.Array
    kind: Kind = Kind.SOFT
    def __call__(self, logits, *_):
        return sum(term(logits) for term in self.terms) * 109

@dataclass(frozen=True)
class Mine(Base):
    floor: Real = 0.5
    def __post_init__(self):
        object.__setattr__(self, "top", 110)

class Own(Network):
    squash: Callable = nn.gelu
    @property
    def gain(self):
        return 111
    @nn.compact
    def __call__(self, image, classes, mode):
        return self.squash(nn.Dense(classes)(image)) * self.gain * 112

terms = decorated, steep, jax.jit(functools.partial(far, power=113)), Plain(114).method, lambda x: 115, lambda x: 116
first = replace(load("basass"), loss=functools.partial(lambda *_, then: 117, then=lambda: 118))
config = replace(
    load("basass"), loss=Sum(terms, jax.numpy.array([119]), kind=Kind.SOFT), sampler=Mine(), network=Own(),
    locator=Locator(first),
)
""",
    "parcel/__init__.py": "",
    "parcel/inner.py": "GAIN = 120",
    "parcel/late.py": "GAIN = 121",
}
EDITS = [(str(number), "7") for number in range(101, 122)]
EDITS += [("kind=Kind.SOFT", "kind=Kind.HARD"), ("Uniform as", "PerClass as"), ("nn.gelu", "nn.relu")]


def written(folder, old="", new=""):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text.replace(old, new))
    return Request(folder / "mine.py", folder)


def test_every_edit_is_noticed_and_nothing_else(tmp_path):
    stored = written(tmp_path).asked(None)
    assert [old for old, new in EDITS if not written(tmp_path, old, new).changes(stored, None)] == []
    assert written(tmp_path, "112", "7").changes(stored, None) == ["the code of Own"]
    for old, new in [("", ""), ("900", "7"), ("def steep(x):", 'def steep(x):\n    """Explained."""')]:
        assert written(tmp_path, old, new).changes(stored, None) == []


def test_the_code_is_the_same_after_use_and_in_another_process(tmp_path):
    loaded = written(tmp_path, "decorated, steep,", "decorated,").loaded
    expected = fingerprints.of_parts(loaded)
    assert loaded.loss.terms[1](1) == 1 + 120 + 121
    loaded.network.init(jax.random.key(0), np.ones((1, 2)), 2, None)
    script = (
        "import json, sys; from jaxseg import config;"
        "print(json.dumps(config.fingerprints.of_parts(config.load(sys.argv[1]))))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    command = [sys.executable, "-B", "-c", script, tmp_path / "mine.py"]
    assert json.loads(subprocess.check_output(command, env=environment)) == expected


def test_what_an_object_caches_is_no_edit():
    class Loss:
        gain = functools.cached_property(lambda self: 2)

    loss = Loss()
    before = fingerprints.of_parts(loss)
    assert loss.gain and fingerprints.of_parts(loss) == before != {}


def test_annotations_that_do_not_resolve_hinder_neither_set_nor_resuming(tmp_path):
    path = written(tmp_path).config
    changed = config.load(path, ["sampler.patch=16", "sampler.floor=0.1"])
    assert (changed.sampler.patch, changed.sampler.floor) == ((16, 16, 16), 0.1)
    loaded = config.load(path)
    restored = records.restore(config.Config, records.describe(changed), list(records.parts(loaded)))
    assert restored == replace(loaded, sampler=replace(loaded.sampler, patch=(16, 16, 16), floor=0.1))


@pytest.mark.parametrize("folder", [".local/lib/python3/site-packages", "usr/lib/python3/dist-packages"])
def test_a_library_is_not_the_users_wherever_it_is_installed(tmp_path, monkeypatch, folder):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "installed.py").write_text("import os\nSTATE = os.urandom(8)\ndef f(): return STATE")
    (tmp_path / "mine.py").write_text(
        "import installed\nfrom jaxseg.config import Config\nconfig = Config(loss=lambda *_: installed.f())"
    )
    monkeypatch.syspath_prepend(tmp_path / folder)
    stored = Request(tmp_path / "mine.py", None).asked(None)
    del sys.modules["installed"]
    assert Request(tmp_path / "mine.py", None).changes(stored, None) == []
    del sys.modules["installed"]
