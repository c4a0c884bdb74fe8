"""Making a run's plan from the request and the data; and finding the data again for a plan that is resumed."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxseg.config import Config
from jaxseg.data import cache, identity, prepare
from jaxseg.data.cases import Case, Dataset
from jaxseg.data.layouts import find_dataset
from jaxseg.data.task import Subject, Task
from jaxseg.data.traits import Profile
from jaxseg.devices import progress
from jaxseg.errors import require
from jaxseg.inference.model import Model
from jaxseg.planning import choices, patients, sides, splits
from jaxseg.planning.plan import Fitted, Plan
from jaxseg.planning.request import Request

Subjects = Mapping[str, Subject]
"""By case."""


def make(request: Request, origin: Model | None = None) -> tuple[Plan, Subjects]:
    """Every file is read here, so that a bad one stops the run before it trains."""
    asked, config = request.asked(origin), request.configured(origin)
    datasets, task, subjects = prepare_all(request)
    signatures = {case: subject.signature for case, subject in subjects.items()}
    cases, reasons = patients.join([case for dataset in datasets for case in dataset.cases], signatures)
    whole = _digest([subjects[case] for case in sorted(subjects)])

    train, val = _split(request, config, datasets[0], cases)
    if request.val:
        splits.require_apart(train, val, f"{request.val} and {request.data}")
    if origin and origin.roster:
        named = {case.id: case.patient for dataset in datasets for case in dataset.cases}
        seen = {case.patient for case in cases if origin.roster.knows(named[case.id], signatures[case.id], case.id)}
        if unscored := [case.id for case in val if case.patient in seen]:
            reasons.append(
                f"The starting model was trained on the patients of {len(unscored)} held-out cases, "
                f"which are not scored: {', '.join(unscored[:5])}"
            )
        val = [case for case in val if case.patient not in seen]
    elif origin and val:
        reasons.append("The starting model is too old to know whom it was trained on. Its run folder does know.")

    if (learnt := prepare.fit_task(task, [subjects[case.id] for case in train])) != task:
        task, subjects = learnt, _prepare(datasets, learnt)
    training = [subjects[case.id] for case in train]
    require(
        any(any(subject.class_counts[1:]) for subject in training),
        "no training case has any lesion inside its brain, so there is nothing to learn",
    )
    sided = sides.sided_axes(training, task)
    brains = [subjects[case.id].brain.shape for case in datasets[0].cases]
    config, chosen = choices.resolve(config, asked.settings, task, brains, sided)
    by_fold = (request.fold or request.splits) and request.fold != "all"
    plan = Plan(
        asked,
        config,
        task,
        patients={case.id: case.patient for case in cases},
        dataset=whole,
        folds=tuple(map(tuple, splits.folds_of(cases, request.folds or 5, request.splits))) if by_fold else (),
        split={"train": tuple(case.id for case in train), "val": tuple(case.id for case in val)},
        data=_digest([subjects[case.id] for case in (*train, *val)]),
        fitted=None,
        reasons=(*reasons, *chosen),
    )
    return replace(plan, fitted=_fit(plan, datasets[0], training, tuple(sided), origin)), subjects


def resume(request: Request, plan: Plan, origin: Model | None) -> tuple[Plan, Subjects, list[str]]:
    """The subjects of a stored plan, prepared as they were; and in what the request's data differs from the plan's."""
    datasets = _datasets(request)
    found = [case for dataset in datasets for case in dataset.cases]
    # A file of splits names cases, so whose they are changes nothing.
    cases = [
        replace(case, patient=case.id if request.splits else plan.patients.get(case.id, case.id)) for case in found
    ]
    train, val = ({case.id for case in side} for side in _split(request, plan.config, datasets[0], cases))
    if train != set(plan.split["train"]) or not (
        val >= set(plan.split["val"]) if origin else val == set(plan.split["val"])
    ):
        return plan, {}, ["split"]
    assert datasets[0].coding
    if (datasets[0].channels, datasets[0].coding.values) != (plan.task.channels, plan.task.coding.values):
        return plan, {}, ["channels or labels"]
    subjects = _prepare(datasets, plan.task)
    if not plan.fitted:
        training = [subjects[case] for case in plan.split["train"]]
        plan = replace(
            plan, fitted=_fit(plan, datasets[0], training, tuple(sides.sided_axes(training, plan.task)), origin)
        )
    same = plan.data == _digest([subjects[case] for case in (*plan.split["train"], *plan.split["val"])])
    return plan, subjects, [] if same else ["data"]


def prepare_all(request: Request) -> tuple[list[Dataset], Task, Subjects]:
    """What no fold has a say in, so that all of them share one spacing and one cache."""
    datasets = _datasets(request)
    task = prepare.plan_task(datasets[0].cases, datasets[0])
    return datasets, task, _prepare(datasets, task)


def _datasets(request: Request) -> list[Dataset]:
    datasets = [find_dataset(path, coding=request.labels) for path in (request.data, request.val) if path]
    ids = [{case.id for case in dataset.cases} for dataset in datasets]
    both = sorted(ids[0] & ids[1]) if request.val else []
    require(not both, f"{request.val} and {request.data} share {len(both)} patients, such as {', '.join(both[:3])}")
    return datasets


def _prepare(datasets: Sequence[Dataset], task: Task) -> Subjects:
    subjects: list[Subject] = []
    total, done = sum(len(dataset.cases) for dataset in datasets), itertools.count(1)
    with progress.bar("preparing") as show:
        for dataset in datasets:
            assert dataset.coding
            subjects += cache.prepare(
                dataset.cases, task, dataset.coding, lambda: show((n := next(done)) / total, f"{n}/{total}")
            )
    return {subject.id: subject for subject in subjects}


def _split(request: Request, config: Config, data: Dataset, cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    if request.val:
        own = {case.id for case in data.cases}
        return [case for case in cases if case.id in own], [case for case in cases if case.id not in own]
    return splits.split(
        cases, fraction=config.train_fraction, fold=request.fold, folds=request.folds or 5, splits_file=request.splits
    )


def _fit(
    plan: Plan, data: Dataset, training: Sequence[Subject], sided: tuple[int, ...], origin: Model | None
) -> Fitted:
    own = set(plan.split["train"])
    names = [name for case in data.cases if case.id in own for name in (case.patient, plan.patients[case.id])]
    roster = identity.Roster.of(names, [subject.signature for subject in training])
    return Fitted(
        plan.config.cleanup.fit(training, plan.task) if plan.config.cleanup else None,
        sided,
        Profile.of([subject.traits for subject in training]),
        roster | origin.roster if origin and origin.roster else roster,
    )


def _digest(subjects: Sequence[Subject]) -> str:
    digest = hashlib.sha256()
    for subject in subjects:
        digest.update(repr(subject.class_counts).encode() + subject.image[len(subject.brain) // 2].tobytes())
    return digest.hexdigest()
