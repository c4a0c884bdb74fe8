"""Making a run's plan from the request and the data; and finding the data again for a plan that is resumed."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from jaxseg.config import Config
from jaxseg.data import cache, identity, prepare
from jaxseg.data.cases import Case, Dataset
from jaxseg.data.layouts import find_dataset
from jaxseg.data.task import Subject, Task
from jaxseg.data.traits import Profile
from jaxseg.devices import progress
from jaxseg.errors import UserError, require
from jaxseg.inference.model import Model
from jaxseg.planning import choices, effort, patients, recipe, sides, splits
from jaxseg.planning.fingerprint import Fingerprint
from jaxseg.planning.plan import Fitted, Plan, Subjects
from jaxseg.planning.request import Request

Ids = tuple[str, ...]
_FOLDS, _MEASURED_CASES = 5, 20
_NOTHING_TO_LEARN = "no training case has any lesion inside its brain, so there is nothing to learn"


def make(request: Request, origin: Model | None = None) -> tuple[Plan, Subjects]:
    """Every file is read here, so that a bad one stops the run before it trains."""
    asked = request.asked(origin)
    datasets = _datasets(request)
    draft, task = _draft(request, datasets[0], origin, effort.of(request.minutes))
    config, subjects = draft.config, _prepare(datasets, task)
    whole = _digest(subjects, sorted(subjects))

    named = [case for dataset in datasets for case in dataset.cases]
    cases, reasons = patients.join(named, {case: subject.signature for case, subject in subjects.items()})
    patient_of = {case.id: case.patient for case in cases}
    train, val = _split(request, config, datasets[0], cases)
    if origin and val:
        val, why = _unseen_by(origin, val, named, patient_of, subjects)
        reasons += why

    if (learnt := prepare.fit_task(task, [subjects[case] for case in train])) != task:
        task, subjects = learnt, _prepare(datasets, learnt)
    training = [subjects[case] for case in train]
    require(any(any(subject.class_counts[1:]) for subject in training), _NOTHING_TO_LEARN)
    sided = sides.sided_axes(training, task)
    brains = [subjects[case.id].brain.shape for case in datasets[0].cases]
    config, chosen = choices.resolve(config, asked.settings, task, brains, sided)
    by_fold = (request.fold or request.splits) and request.fold != "all"
    plan = Plan(
        asked,
        config,
        task,
        patients=patient_of,
        dataset=whole,
        folds=tuple(map(tuple, splits.folds_of(cases, request.folds or _FOLDS, request.splits))) if by_fold else (),
        split={"train": train, "val": val},
        data=_digest(subjects, train + val),
        fitted=None,
        reasons=(*reasons, *draft.reasons, *chosen),
    )
    return _fitted(plan, datasets[0], subjects, sided, origin), subjects


def resume(request: Request, plan: Plan, origin: Model | None) -> tuple[Plan, Subjects, list[str]]:
    """The subjects of a stored plan, prepared as they were; and in what the request's data differs from the plan's."""
    data, *_ = datasets = _datasets(request)
    # Where the user names each side's cases, whose they are changes nothing.
    whose = {} if request.splits or request.val else plan.patients
    cases = [replace(case, patient=whose.get(case.id, case.id)) for dataset in datasets for case in dataset.cases]
    train, val = map(set, _split(request, plan.config, data, cases))
    unscored = val - set(plan.split["val"]) if origin else set()
    if (train, val - unscored) != (set(plan.split["train"]), set(plan.split["val"])):
        return plan, {}, ["split"]
    assert data.coding
    if (data.channels, data.coding.values) != (plan.task.channels, plan.task.coding.values):
        return plan, {}, ["channels or labels"]
    subjects = _prepare(datasets, plan.task)
    if plan.data != _digest(subjects, plan.split["train"] + plan.split["val"]):
        return plan, {}, ["data"]
    if not plan.fitted:
        plan = _fitted(plan, data, subjects, sides.sided_axes(plan.cases("train", subjects), plan.task), origin)
    return plan, subjects, []


def prepare_all(request: Request) -> None:
    """Fill the cache with what no fold has a say in. It leaves the devices alone, as no effort changes the task."""
    datasets = _datasets(request)
    _prepare(datasets, _draft(request, datasets[0], None, 1)[1])


def _draft(request: Request, data: Dataset, origin: Model | None, work: float) -> tuple[recipe.Draft, Task]:
    """The config and the task that all folds share, so that their models can be compared and joined."""
    config, task = request.configured(origin), prepare.plan_task(data.cases, data)
    task = replace(task, spacing=config.spacing or task.spacing)
    if not config.recipe:
        return recipe.Draft(config), task
    # Every so-manyth case, and failing any label among those, the ones beside them.
    step = -(-len(data.cases) // _MEASURED_CASES)
    samples = (cache.prepare(data.cases[first::step], task, task.coding) for first in range(step))
    sample = next((each for each in samples if any(any(one.class_counts[1:]) for one in each)), None)
    if not sample:
        raise UserError(_NOTHING_TO_LEARN)
    given = request.own_settings(origin)
    if origin and origin.task.coding.classes == task.coding.classes and "outputs" not in given:
        config, given = replace(config, outputs=origin.stages[-1].outputs), {*given, "outputs"}
    draft = recipe.fit(config, given, Fingerprint.of(sample, task), task.coding, work)
    draft.config.check()
    return draft, replace(task, spacing=draft.config.spacing or task.spacing)


def _datasets(request: Request) -> list[Dataset]:
    datasets = [find_dataset(path, coding=request.labels) for path in (request.data, request.val) if path]
    ids = [{case.id for case in dataset.cases} for dataset in datasets]
    both = sorted(ids[0] & ids[1]) if request.val else []
    require(not both, f"{request.val} and {request.data} share {len(both)} patients, such as {', '.join(both[:3])}")
    return datasets


def _prepare(datasets: Sequence[Dataset], task: Task) -> Subjects:
    subjects: list[Subject] = []
    total = sum(len(dataset.cases) for dataset in datasets)
    with progress.counter("preparing") as count:
        for dataset in datasets:
            assert dataset.coding
            subjects += cache.prepare(dataset.cases, task, dataset.coding, lambda: count(total))
    return {subject.id: subject for subject in subjects}


def _split(request: Request, config: Config, data: Dataset, cases: Sequence[Case]) -> tuple[Ids, Ids]:
    if request.val:
        own = {case.id for case in data.cases}
        train, val = [case for case in cases if case.id in own], [case for case in cases if case.id not in own]
        splits.require_apart(train, val, f"{request.val} and {request.data}")
    else:
        folds, fraction = request.folds or _FOLDS, config.train_fraction
        train, val = splits.split(cases, fraction=fraction, fold=request.fold, folds=folds, splits_file=request.splits)
    return tuple(case.id for case in train), tuple(case.id for case in val)


def _unseen_by(
    origin: Model, val: Ids, named: Sequence[Case], patient_of: dict[str, str], subjects: Subjects
) -> tuple[Ids, list[str]]:
    """The held-out cases of patients that `origin` was not trained on, and what there is to say of that."""
    if not (roster := origin.roster):
        return val, ["The starting model is too old to know whom it was trained on. Its run folder does know."]
    seen = {patient_of[case.id] for case in named if roster.knows(case.patient, subjects[case.id].signature, case.id)}
    unscored = [case for case in val if patient_of[case] in seen]
    reason = (
        f"The starting model was trained on the patients of {len(unscored)} held-out cases, "
        f"which are not scored: {', '.join(unscored[:5])}"
    )
    return tuple(case for case in val if case not in unscored), [reason] if unscored else []


def _fitted(plan: Plan, data: Dataset, subjects: Subjects, sided: Iterable[int], origin: Model | None) -> Plan:
    own, training = set(plan.split["train"]), plan.cases("train", subjects)
    names = [name for case in data.cases if case.id in own for name in (case.patient, plan.patients[case.id])]
    roster = identity.Roster.of(names, [subject.signature for subject in training])
    fitted = Fitted(
        plan.config.cleanup.fit(training, plan.task) if plan.config.cleanup else None,
        tuple(sided),
        Profile.of([subject.traits for subject in training]),
        roster | origin.roster if origin and origin.roster else roster,
    )
    return replace(plan, fitted=fitted)


def _digest(subjects: Subjects, cases: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for subject in (subjects[case] for case in cases):
        digest.update(repr(subject.class_counts).encode() + subject.image[len(subject.brain) // 2].tobytes())
    return digest.hexdigest()
