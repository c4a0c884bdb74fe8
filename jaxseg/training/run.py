"""One run from start to finish: plan or resume it, train each stage, and leave a model, scores and a report."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from jaxseg.data import merged, records
from jaxseg.data.task import Subject
from jaxseg.devices import parallel, runtime
from jaxseg.devices.parallel import Team, on_leader, say
from jaxseg.errors import UserError, require
from jaxseg.inference.model import Model, Stage
from jaxseg.inference.segmenter import Segmenter
from jaxseg.planning import planner
from jaxseg.planning.plan import Asked, Plan
from jaxseg.planning.planner import Subjects
from jaxseg.planning.request import Request
from jaxseg.storage import models, plans
from jaxseg.storage.checkpoints import Checkpoints
from jaxseg.storage.run_folder import RunFolder
from jaxseg.training import validation
from jaxseg.training.loop import Loop, TooShort
from jaxseg.training.pace import Pace
from jaxseg.training.trainer import Trainer

_ADVICE = (
    "repeat the command with a lower --set pool_gb, or start a new run with a lower sampler.batch or sampler.patch"
)


@dataclass(frozen=True)
class Outcome:
    folder: Path
    dice: dict[str, float]
    """Each region's mean over the held-out cases."""


def train(request: Request, out: Path | None, started: float) -> Outcome:
    """Train into `out`, or resume there. `started` is the `time.monotonic()` from which minutes count."""
    origin = models.load(request.start_from, [request.loaded]) if request.start_from else None
    plan, subjects = _plan(request, origin, RunFolder(out) if out else None, started)
    folder = RunFolder(out) if out else on_leader(lambda: RunFolder.new(plan.asked.name))
    devices = Team.for_batch(plan.config.sampler.batch).devices
    say(f"{plan.summary()}\nDevices: {len(devices)} x {devices[0].device_kind}\nRun: {folder.path}")

    with _claimed(folder, plan), runtime.memory_advice(_ADVICE):
        already = on_leader(lambda: _is_finished(folder, plan))
        try:
            if not already:
                _train_stages(plan, subjects, folder, origin, started)
        except TooShort:
            on_leader(folder.discard)
            raise
        on_leader(lambda: _report(folder))

    final: Any = on_leader(folder.final_record)
    say(f"{'Already finished' if already else 'Finished'} in {final['seconds']:.0f} s: {folder.report}")
    if final["dice"]:
        say("Held-out Dice: " + "  ".join(f"{region} {dice:.3f}" for region, dice in final["dice"].items()))
    return Outcome(folder.path, final["dice"])


def _plan(request: Request, origin: Model | None, folder: RunFolder | None, started: float) -> tuple[Plan, Subjects]:
    """The plan that the folder's run began with, or else a new one."""
    if not folder or not (stored := on_leader(folder.plan)):
        plan, subjects = planner.make(request, origin)
        spent = on_leader(lambda: time.monotonic() - started)
        require(
            not request.minutes or spent < 60 * request.minutes,
            f"preparing took {spent:.0f} s, which leaves none of --minutes {request.minutes} for training. "
            "The scans are now cached: repeat the command, or allow more minutes",
        )
        return plan, subjects
    changed = request.changes(records.restore(Asked, stored["asked"]), origin)
    if not changed:
        plan, subjects, changed = planner.resume(request, plans.restore(stored, request.configured(origin)), origin)
    require(not changed, f"{folder.path} holds another run, differing in {', '.join(changed)}; choose another --out")
    if kept := records.differences(plan.asked.config, request.asked(origin).config):
        say(f"This run keeps the settings that it began with, which differ from today's in {', '.join(kept)}")
    return plan, subjects


def _train_stages(plan: Plan, subjects: Subjects, folder: RunFolder, origin: Model | None, started: float) -> None:
    """A cascade's first stage is a run of its own, on lesion against background."""
    earlier: list[Stage] = []
    seconds = 0.0
    for stage in plan.stages[:-1]:
        own, lesions = folder.first_stage, {case: merged.lesion_subject(subject) for case, subject in subjects.items()}
        start = replace(origin, stages=origin.stages[:-1]) if origin and origin.stages[:-1] else None
        with _claimed(own, stage):
            if not on_leader(partial(_is_finished, own, stage)):
                _train(stage, lesions, own, start, [], started, seconds)
            on_leader(partial(_report, own))
        if parallel.is_leader():
            earlier.append(replace(models.load(own.path, [plan.config]).stages[-1], crop=stage.crop))
        final: Any = on_leader(own.final_record)
        seconds, started = final["seconds"], time.monotonic()
    _train(plan, subjects, folder, origin, earlier, started, seconds)


def _train(
    plan: Plan,
    subjects: Subjects,
    folder: RunFolder,
    origin: Model | None,
    earlier: list[Stage],
    started: float,
    seconds: float,
) -> None:
    """One network, from wherever its folder left off. `seconds` went before `started`."""
    config, asked, fitted, team = plan.config, plan.asked, plan.fitted, Team.for_batch(plan.config.sampler.batch)
    assert fitted
    train, val = ([subjects[case] for case in plan.split[side]] for side in ("train", "val"))
    if on_leader(lambda: not Checkpoints(folder.checkpoints).steps() and _has_model(folder, plan)):
        on_leader(lambda: _score_again(plan, val, team.local, folder))
        return
    train = [subject for subject in train if config.sampler.usable(subject)]
    with closing(Trainer(config, plan.task, train, team, val=val, seed=asked.seed, origin=origin)) as trainer:
        if trainer.slots[0] < len(train):
            say(f"{trainer.slots[0]} of {len(train)} cases are held at a time (pool_gb); they take turns by epoch")
        steps = None if asked.minutes else asked.steps or config.epochs * config.sampler.epoch_steps(len(train))
        loop = Loop(
            trainer, folder, Pace(trainer.epoch_steps, steps, asked.minutes and 60 * asked.minutes), started, seconds
        )
        loop.run(len(plan.stages))
        model = trainer.model()
    model = replace(
        model,
        stages=(*earlier, *model.stages),
        cleanup=fitted.cleanup,
        sided=0 in fitted.sided_axes,
        profile=fitted.profile,
        roster=fitted.roster,
    )
    on_leader(lambda: models.save(model, folder.model))
    loop.log("final", dice=on_leader(lambda: _score(model, val, team.local, config.form, folder)))


def _score(model: Model, val: list[Subject], team: Team, form: str, folder: RunFolder) -> dict[str, float]:
    results = validation.score(Segmenter([model], team, form=form), val)
    folder.write_confusions({case: found.confusion for case, found in results.items()})
    for name, arrays in validation.examples(results).items():
        folder.write_slice(name, arrays)
    return validation.mean_dice(results, model.task)


def _score_again(plan: Plan, val: list[Subject], team: Team, folder: RunFolder) -> None:
    """Of a run that has only its model left, which training anew would overwrite."""
    last = [{"step": 0, "epoch": 0, "seconds": 0.0}, *folder.records()][-1]
    dice = _score(models.load(folder.path, [plan.config]), val, team, plan.config.form, folder)
    folder.rewind(last["step"])
    folder.log({"kind": "final", "dice": dice} | {key: last[key] for key in ("step", "epoch", "seconds")})


def _has_model(folder: RunFolder, plan: Plan) -> bool:
    with suppress(UserError):
        return bool(models.load(folder.path, [plan.config]))
    return False


def _is_finished(folder: RunFolder, plan: Plan) -> bool:
    """Whether the run ended and left its results whole. If not, they are made again from what is left."""
    with suppress(UserError):
        folder.confusions()
        return folder.final_record() is not None and _has_model(folder, plan)
    return False


@contextmanager
def _claimed(folder: RunFolder, plan: Plan) -> Iterator[None]:
    with ExitStack() as stack:
        on_leader(lambda: stack.enter_context(folder.claimed(plans.describe(plan))))
        yield


def _report(folder: RunFolder) -> None:
    if not folder.report.exists():
        from jaxseg.reporting.page import write_report  # Late, to reach the first step sooner.

        write_report([folder.path], folder.report)
