"""Timing the forms, with a clock that only the stand-in trainers move."""

import itertools
from types import SimpleNamespace

import pytest

from jaxseg import config
from jaxseg.storage.run_folder import RunFolder
from jaxseg.training import tuning
from tests import support

HOUR = 3600


class Card:
    """Stands for a team, and makes trainers whose steps and error maps take set times."""

    platform = "gpu"

    def __init__(self, root):
        self.root, self.now, self.built, self.open, self.runs = root, 0.0, [], 0, itertools.count()
        self.devices = [SimpleNamespace(device_kind="card")]
        self.steps, self.maps = {"folded": 0.010, "direct": 0.008, "plain": 0.020}, {}

    def __len__(self):
        return 1

    def _wait(self, seconds):
        if seconds is None:
            raise MemoryError
        self.now += seconds
        return 1

    def _build(self, config):
        assert not self.open, "two pools would not fit"
        self.built.append(form := config.form)
        self.open, step = 1, self.steps.get(form)
        return SimpleNamespace(
            config=config,
            epoch_steps=100,
            advance=lambda count, _: self._wait(step and count * step),
            rehearse_error_maps=lambda: self._wait(self.maps.get(form, 0)),
            close=lambda: setattr(self, "open", 0),
            **dict.fromkeys(("snapshot", "restore", "begin_epoch"), lambda *_: None),
        )

    def run(self, *settings, length=lambda _: HOUR, name=None):
        self.built, self.open, folder = [], 0, RunFolder(self.root / (name or str(next(self.runs))))
        chosen = config.load("basass", settings)
        return tuning.fastest(self._build, chosen, self, (64,) * 3, folder, length, lambda: self.now).config.form


@pytest.fixture
def card(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "choose_form", lambda *_: tuning.FORMS["folded"])
    return Card(tmp_path)


def test_the_winner_is_remembered_for_that_card_and_shape(card):
    assert card.run() == "direct" and card.built == ["folded", "direct", "plain", "direct"]
    assert card.run(length=lambda _: 1) == "direct" and card.built == ["direct"]
    assert card.run("sampler.batch=3", length=lambda _: 1) == "folded"
    card.devices[0].device_kind = "another"
    assert card.run(length=lambda _: 1) == "folded"


def test_a_run_too_short_to_repay_it_takes_the_default(card):
    assert card.run(length=lambda step: 100 * step) == "folded" and card.now == 0
    assert card.run(length=lambda step: 10_000 * step) == "folded" and card.built == ["folded"]
    assert card.run(length=lambda step: 250_000 * step) == "direct"


def test_a_resume_keeps_its_form_whatever_has_won_since(card):
    assert card.run(length=lambda _: 1, name="first") == "folded"
    assert card.run() == "direct"
    assert card.run(name="first") == "folded" and card.built == ["folded"]


@pytest.mark.parametrize(
    ("steps", "maps", "winner"),
    [
        pytest.param({"direct": 0.0099}, {}, "folded", id="within noise"),
        pytest.param({"direct": None, "plain": 0.009}, {}, "plain", id="out of memory"),
        pytest.param({}, {"direct": 0.3}, "folded", id="slow error maps"),
    ],
)
def test_what_counts(card, steps, maps, winner):
    card.steps, card.maps = card.steps | steps, maps
    assert card.run() == winner


def test_the_first_hosts_times_decide(card, monkeypatch):
    times = iter([(0.01, 1), (0.01, 1), (0.001, 1)])
    leader = lambda action: next(times) if isinstance(own := action(), tuple) else own  # noqa: E731
    monkeypatch.setattr(tuning, "on_leader", leader)
    assert card.run() == "plain"


def test_the_users_form_and_a_cpus_stand(card):
    assert card.run("form=plain") == "plain" and card.now == 0
    card.platform = "cpu"
    assert card.run() == "auto" and card.now == 0


def test_damaged_notes_are_passed_over(card):
    card.run(name="run")
    for path in (card.root / "run" / "forms.json", *card.root.glob("cache/forms/*")):
        path.write_bytes(b"\xff[")
    assert card.run(name="run") == "direct" and len(card.built) == 4


@pytest.mark.usefixtures("unoptimised")
def test_a_trial_leaves_no_trace_in_the_training():
    trainer = support.trainer(support.tiny(), 2, (4, 0), support.subjects(5))
    untrained, ends = trainer.snapshot(), []
    for tried in (False, True):
        trainer.restore(untrained)
        if tried:
            tuning._trial(trainer, itertools.count().__next__)
        for _ in range(2):
            trainer.begin_epoch()
            trainer.advance(3, 6)
        ends.append(trainer.snapshot())
    support.assert_same(*ends)
