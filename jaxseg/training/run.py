"""One run from start to finish: plan or resume it, train each stage, and leave a model, scores and a report."""

import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jaxseg.data import records
from jaxseg.data.task import Subject
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team, on_leader, say
from jaxseg.errors import UserError, require
from jaxseg.inference.model import Model
from jaxseg.inference.segmenter import Segmenter
from jaxseg.metrics.cohorts import choose_cohorts
from jaxseg.planning import planner
from jaxseg.planning.plan import Plan, Subjects
from jaxseg.planning.request import Request
from jaxseg.storage import models, plans
from jaxseg.storage.checkpoints import Checkpoints
from jaxseg.storage.run_folder import RunFolder
from jaxseg.storage.runs import Run
from jaxseg.training import held_out, pool, tuning, validation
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
    seconds: float


def train(request: Request, out: Path | None, started: float, *, longer: bool = False) -> Outcome:
    """Train into `out`, or resume there, with `longer` to a greater length than it had.

    `started` is the `time.monotonic()` from which minutes count.
    """
    require(
        not longer or (out and (request.steps or request.minutes)), "--longer needs --out, and --steps or --minutes"
    )
    origin = models.load(request.start_from, [request.loaded]) if request.start_from else None
    resumed = _stored_plan(request, origin, RunFolder(out), longer) if out else None
    plan, subjects = resumed or _new_plan(request, origin, started)
    folder = RunFolder(out) if out else on_leader(lambda: RunFolder.new(plan.asked.name))
    devices = Team.for_batch(plan.config.sampler.batch).devices
    say(f"{plan.summary()}\nDevices: {len(devices)} x {devices[0].device_kind}\nRun: {folder.path}")

    with ExitStack() as claim, runtime.memory_advice(_ADVICE):
        on_leader(lambda: claim.enter_context(folder.claimed(plans.describe(plan))))
        if (plan.asked.steps, plan.asked.minutes) != (request.steps, request.minutes):
            plan = replace(plan, asked=replace(plan.asked, steps=request.steps, minutes=request.minutes))
            on_leader(lambda: _lengthen(plan, folder))
        already = on_leader(lambda: _is_finished(plan, folder))
        try:
            if not already:
                _train_stages(plan, subjects, folder, origin, started)
        except TooShort:
            on_leader(lambda: None if folder.has_model() else folder.discard())
            raise
        outcome = on_leader(lambda: _report(folder))

    say(f"{'Already finished' if already else 'Finished'} in {outcome.seconds:.0f} s: {folder.report}")
    if outcome.dice:
        say("Held-out Dice: " + "  ".join(f"{region} {dice:.3f}" for region, dice in outcome.dice.items()))
    return outcome


def _new_plan(request: Request, origin: Model | None, started: float) -> tuple[Plan, Subjects]:
    plan, subjects = planner.make(request, origin)
    spent = on_leader(lambda: time.monotonic() - started)
    require(
        not request.minutes or spent < 60 * request.minutes,
        f"preparing took {spent:.0f} s, which leaves none of --minutes {request.minutes} for training. "
        "The scans are now cached: repeat the command, or allow more minutes",
    )
    return plan, subjects


def _stored_plan(
    request: Request, origin: Model | None, folder: RunFolder, longer: bool
) -> tuple[Plan, Subjects] | None:
    """The plan that the folder's run began with, if it has a run. The request must be for the same one."""
    if not (asked := plans.asked(folder)):
        return None
    lengths = [change for change in request.changes(asked, origin) if change in ("steps", "minutes")]
    if not (changes := [change for change in request.changes(asked, origin) if change not in lengths]):
        plan, subjects, changes = planner.resume(request, plans.load(folder, request.configured(origin)), origin)
    refusal = f"{folder.path} holds another run, differing in {', '.join(changes + lengths)}; choose another --out"
    require(not changes, refusal)
    require(longer or not lengths, f"{refusal}, or add --longer to train this one on to a greater length")
    if kept := records.differences(asked.config, request.asked(origin).config):
        say(f"This run keeps the settings that it began with, which differ from today's in {', '.join(kept)}")
    return plan, subjects


def _lengthen(plan: Plan, folder: RunFolder) -> None:
    steps, last = Checkpoints(folder.checkpoints).steps(), Run.load(folder.path).last
    require(steps, f"{folder.path} has no checkpoint to go on from; start a new run from its model, with --from")
    require(
        (plan.asked.steps or 0) > max(steps[-1], last["step"]) or 60 * (plan.asked.minutes or 0) > last["seconds"],
        f"{folder.path} has had {max(steps[-1], last['step'])} steps and {last['seconds'] / 60:.1f} minutes; "
        "--longer needs a greater length, which is that of the whole run",
    )
    folder.lengthen(plans.describe(plan), steps[-1])


def _stages(plan: Plan, folder: RunFolder) -> list[tuple[Plan, RunFolder]]:
    """Each stage is a run in a folder of its own. The last is the run itself."""
    return list(zip(plan.stages, folder.stages(len(plan.stages)), strict=True))


def _train_stages(plan: Plan, subjects: Subjects, folder: RunFolder, origin: Model | None, started: float) -> None:
    seconds = 0.0
    for number, (stage, own) in enumerate(_stages(plan, folder), start=1):
        # Stages are matched with the starting model's from the last one back.
        lent = origin.stages[: number - len(plan.stages) or None] if origin else ()
        start = replace(origin, stages=lent) if origin and lent else None
        on_leader(partial(own.keep_plan, plans.describe(stage)))
        with closing(own):
            if not on_leader(partial(_is_finished, stage, own)):
                _train(stage, subjects, own, start, started, seconds)
        seconds, started = on_leader(partial(_report, own)).seconds, time.monotonic()


def _train(
    plan: Plan, subjects: Subjects, folder: RunFolder, origin: Model | None, started: float, seconds: float
) -> None:
    """One network, from wherever its folder left off. `seconds` went before `started`."""
    config, asked, team = plan.config, plan.asked, Team.for_batch(plan.config.sampler.batch)
    train, val = list(filter(config.sampler.usable, plan.cases("train", subjects))), plan.cases("val", subjects)
    if on_leader(lambda: not Checkpoints(folder.checkpoints).steps() and bool(_stored_model(plan, folder))):
        # Training anew would overwrite the model, which is all that is left.
        on_leader(lambda: folder.finish_again(_score(models.load(folder.model, [config]), plan, val, folder)))
        return
    steps = None if asked.minutes else asked.steps or config.epochs * config.sampler.epoch_steps(len(train))
    budget = asked.minutes and 60 * asked.minutes
    build = partial(Trainer, task=plan.task, train=train, team=team, val=val, seed=asked.seed, origin=origin)
    window, length = pool.shape_for(config, train), lambda step_seconds: budget or steps * step_seconds
    with closing(tuning.fastest(build, config, team, window, folder, length)) as trainer:
        if trainer.slots[0] < len(train):
            say(f"{trainer.slots[0]} of {len(train)} cases are held at a time (pool_gb); they take turns by epoch")
        loop = Loop(trainer, folder, Pace(trainer.epoch_steps, steps, budget), started, seconds)

        def keep() -> None:
            models.save(_whole(trainer.model(), plan, folder), folder.interim, probed=False)

        loop.run(len(plan.stages), _cohorts(plan), keep)
        model = trainer.model()
    loop.log("final", dice=on_leader(lambda: _deliver(_whole(model, plan, folder), plan, val, folder)))


def _whole(model: Model, plan: Plan, folder: RunFolder) -> Model:
    """The trained network behind those of any earlier stages, with what was fitted to the training cases."""
    for stage, own in reversed(_stages(plan, folder)[:-1]):
        earlier = models.load(own.model, [plan.config])
        stages = replace(earlier.stages[-1], crop=stage.crop), *model.stages
        model = replace(model, stages=stages, spare_channels=min(model.spare_channels, earlier.spare_channels))
    fitted = plan.fitted
    assert fitted
    return replace(
        model, cleanup=fitted.cleanup, sided=0 in fitted.sided_axes, profile=fitted.profile, roster=fitted.roster
    )


def _deliver(model: Model, plan: Plan, val: list[Subject], folder: RunFolder) -> dict[str, float]:
    models.save(model, folder.model)
    dice = _score(model, plan, val, folder)
    folder.drop_interim()
    return dice


def _score(model: Model, plan: Plan, val: list[Subject], folder: RunFolder) -> dict[str, float]:
    team = Team.for_batch(plan.config.sampler.batch).local
    scores = held_out.score(Segmenter([model], team, form=plan.config.form), val, _cohorts(plan), folder).scores
    return validation.mean_dice([case.confusion for case in scores.values()], model.task)


def _cohorts(plan: Plan) -> dict[str, str]:
    """As a bare `--lesionwise` chooses for the whole data set. A cascade's first stage has no truth in a file."""
    return {} if plan.crop else choose_cohorts(plan.patients, plan.task.coding, refuse=False)


def _stored_model(plan: Plan, folder: RunFolder) -> Model | None:
    with suppress(UserError):
        return models.load(folder.model, [plan.config])
    return None


def _is_finished(plan: Plan, folder: RunFolder) -> bool:
    """Whether the run ended and left its results whole. If not, they are made again from what is left."""
    with suppress(UserError):
        return bool(Run.load(folder.path).finished and _stored_model(plan, folder))
    return False


def _report(folder: RunFolder) -> Outcome:
    if not folder.report.exists():
        from jaxseg.reporting.page import write_report  # Late, to reach the first step sooner.

        write_report([folder.path], folder.report)
    run = Run.load(folder.path)
    return Outcome(folder.path, run.dice, run.seconds)
