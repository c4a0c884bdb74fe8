"""Compare configs by their Dice on held-out cases.

The case is the unit: its Dice is first averaged over the runs of a config that held it out, so that more seeds
do not pass for more patients.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.errors import UserError
from jaxseg.metrics.overlap import dice
from jaxseg.storage.runs import Run

PUBLISHED_REGIONS = ("WT", "TC", "ET")
RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    cases: int
    mean: float
    median: float
    interval: tuple[float, float] | None
    """The 95% percentile-bootstrap interval of the mean; one case gives none."""


@dataclass(frozen=True)
class Result:
    """One config's row in a comparison. Dictionaries go by region, and are empty when there is nothing to say."""

    name: str
    runs: list[Run]
    dice: dict[str, Estimate]
    difference: dict[str, Estimate]
    """This config minus the first, on the cases that both held out."""
    published: dict[str, float]
    """Published on other data."""
    seconds: float
    """Mean time of a run."""
    patches_per_second: float
    """Median over epochs, so that the one that compiles does not count."""


def compare(runs: list[Run]) -> list[Result]:
    """One result for each experiment, in order of first appearance."""
    groups = experiments(runs)
    baseline = case_dice(next(iter(groups.values())))
    results: list[Result] = []
    for name, group in groups.items():
        scores = case_dice(group)
        shared = paired_differences(scores, baseline) if results else {}
        rates = [record["patches_per_second"] for run in group for record in run.records("train")]
        results.append(
            Result(
                name=name,
                runs=group,
                dice=_estimates(scores),
                difference=_estimates(shared),
                published=_published(group[0]),
                seconds=float(np.mean([run.seconds for run in group])),
                patches_per_second=float(np.median(rates or [np.nan])),
            )
        )
    return results


def experiments(runs: list[Run]) -> dict[str, list[Run]]:
    """Only folds and seeds are pooled. Other runs of one config are named by what differs between them."""
    groups: dict[tuple[str, str], list[Run]] = {}
    expected = runs[0].task.coding
    for run in runs:
        if (run.task.coding.classes, run.task.coding.regions) != (expected.classes, expected.regions):
            raise UserError(f"{run.folder} and {runs[0].folder} have different classes or regions: report them apart")
        groups.setdefault((run.name, json.dumps(run.recipe, sort_keys=True)), []).append(run)

    firsts = [group[0] for group in groups.values()]
    names = [_name(run, [other.recipe for other in firsts if other.name == run.name]) for run in firsts]
    names = [f"{text} #{place + 1}" if names.count(text) > 1 else text for place, text in enumerate(names)]
    return dict(zip(names, groups.values(), strict=True))


def _name(run: Run, recipes: list[dict[str, Any]]) -> str:
    """With those of its values that most of `recipes` do not share."""
    shown = []
    for key, value in run.recipe.items():
        # A part that is swapped or switched is named once, and not by each of its settings.
        is_part = key.endswith(".type") or "." not in key
        values = [recipe.get(key, ...) for recipe in recipes if is_part or key in recipe]
        if 2 * values.count(value) <= len(values):
            shown.append(f"{key.removesuffix('.type')}={value}")
    return f"{run.name} ({', '.join(shown)})" if shown else run.name


def case_dice(runs: list[Run]) -> dict[str, dict[str, float]]:
    """Dice by region and case, averaged over the runs that held the case out. A region that no truth has gets none."""
    cases = sorted({case for run in runs for case in run.cases})
    return {
        region: {
            case: float(np.mean([dice(run.cases[case], classes) for run in runs if case in run.cases]))
            for case in cases
        }
        if any(counts[list(classes)].any() for run in runs for counts in run.cases.values())
        else {}
        for region, classes in runs[0].task.coding.regions
    }


def paired_differences(
    scores: dict[str, dict[str, float]], baseline: dict[str, dict[str, float]]
) -> dict[str, dict[str, float]]:
    return {
        region: {case: score - baseline[region][case] for case, score in cases.items() if case in baseline[region]}
        for region, cases in scores.items()
    }


def estimate(values: Iterable[float], *, seed: int = 0) -> Estimate:
    sample = np.fromiter(values, float)
    means = np.random.default_rng(seed).choice(sample, (RESAMPLES, len(sample))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    return Estimate(
        len(sample), float(sample.mean()), float(np.median(sample)), (low, high) if len(sample) > 1 else None
    )


def _estimates(scores: dict[str, dict[str, float]]) -> dict[str, Estimate]:
    return {region: estimate(cases.values()) for region, cases in scores.items() if cases}


def _published(run: Run) -> dict[str, float]:
    """The published Dice, unless the run's regions are those of another task."""
    scores = run.published
    if not scores or not set(PUBLISHED_REGIONS) <= dict(run.task.coding.regions).keys():
        return {}
    return dict(zip(PUBLISHED_REGIONS, scores, strict=True))
