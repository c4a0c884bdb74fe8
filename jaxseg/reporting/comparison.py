"""Compare configs, and other systems, by their scores on held-out cases.

The case is the unit: its score is first averaged over the runs of a config that held it out, so that more seeds
do not pass for more patients.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxseg.data.task import Coding
from jaxseg.errors import UserError
from jaxseg.metrics.overlap import dice
from jaxseg.metrics.scores import CaseScores
from jaxseg.storage.runs import Run

METRICS = {"dice": "Dice", "hd95_area": "HD95 (mm)", "lesion_f1": "Lesion F1"}
"""By the name of their column in `scores.csv`."""
OVERALL = "All regions"
"""Stands for each case's mean over the regions."""
PUBLISHED_REGIONS = ("WT", "TC", "ET")
RESAMPLES = 2000

Scores = dict[str, dict[str, dict[str, float]]]
"""By metric, region and case. What has no score is left out, at any depth."""


@dataclass(frozen=True)
class Estimate:
    cases: int
    mean: float
    median: float
    interval: tuple[float, float] | None
    """The 95% percentile-bootstrap interval of the mean; one case gives none."""


Estimates = dict[str, dict[str, Estimate]]
"""By metric and region."""


@dataclass(frozen=True)
class Rival:
    """Another system."""

    name: str
    scores: Scores


@dataclass(frozen=True)
class Result:
    """One entry of a comparison: a config's runs, or another system, which has none."""

    name: str
    runs: list[Run]
    scores: Scores
    means: Estimates
    differences: Estimates = field(default_factory=dict)
    """This entry minus the first, on the cases that both have."""

    @property
    def dice(self) -> dict[str, Estimate]:
        """By region."""
        return _by_region(self.means)

    @property
    def difference(self) -> dict[str, Estimate]:
        """Of Dice, by region."""
        return _by_region(self.differences)

    @property
    def published(self) -> dict[str, float]:
        """Dice on other data, unless the run's regions are those of another task."""
        fits = self.runs and set(PUBLISHED_REGIONS) <= dict(self.runs[0].task.coding.regions).keys()
        scores = self.runs[0].published if fits else None
        return dict(zip(PUBLISHED_REGIONS, scores, strict=True)) if scores else {}

    @property
    def seconds(self) -> float:
        """Mean time of a run, of those that have finished if any has."""
        return float(np.mean([run.seconds for run in [run for run in self.runs if run.finished] or self.runs]))

    @property
    def patches_per_second(self) -> float:
        """Median over epochs, so that the one that compiles does not count."""
        rates = [record["patches_per_second"] for run in self.runs for record in run.records("train")]
        return float(np.median(rates or [np.nan]))

    def ranked(self) -> list[str]:
        """Its runs' cases, worst first by their mean Dice."""
        regions = [self.scores["dice"][region] for region in self.dice]
        return sorted(regions[0] if regions else (), key=lambda case: sum(own[case] for own in regions))


def _by_region(estimates: Estimates) -> dict[str, Estimate]:
    return {region: value for region, value in estimates.get("dice", {}).items() if region != OVERALL}


def compare(entries: Sequence[Run | Rival]) -> list[Result]:
    """One result for each experiment and each other system, in order of first appearance."""
    groups = experiments(runs := [entry for entry in entries if isinstance(entry, Run)])
    regions = scored_regions([run.held_out.scores for run in runs], runs[0].task.coding)
    names = {id(group[0]): name for name, group in groups.items()}
    results: list[Result] = []
    for entry in entries:
        if isinstance(entry, Rival):
            name, runs, scores = entry.name, [], entry.scores
        elif id(entry) in names:
            runs = groups[name := names[id(entry)]]
            scores = scores_of([run.held_out.scores for run in runs], entry.task.coding)
        else:
            continue
        scores = _with_overall(scores, regions)
        differences = _paired(scores, results[0].scores) if results else {}
        results.append(Result(name, runs, scores, _estimates(scores), _estimates(differences)))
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


def scored_regions(runs: Sequence[dict[str, CaseScores]], coding: Coding) -> dict[str, tuple[int, ...]]:
    """A region that no truth has gets no score, as in `evaluate`."""
    counts = [found.confusion for run in runs for found in run.values()]
    return {region: classes for region, classes in coding.regions if any(each[list(classes)].any() for each in counts)}


def scores_of(runs: Sequence[dict[str, CaseScores]], coding: Coding) -> Scores:
    """Averaged over the runs that have a case."""
    cases = {
        case: [run[case] for run in runs if case in run] for case in sorted({case for run in runs for case in run})
    }
    scores: Scores = {}
    for region, classes in scored_regions(runs, coding).items():
        for case, found in cases.items():
            each = [metrics_of(one.regions.get(region, {})) | {"dice": dice(one.confusion, classes)} for one in found]
            for metric in METRICS:
                if values := [one[metric] for one in each if metric in one]:
                    scores.setdefault(metric, {}).setdefault(region, {})[case] = float(np.mean(values))
    return scores


def metrics_of(row: dict[str, float]) -> dict[str, float]:
    """Of a row of `scores.csv`. BraTS's rules give the counts of lesions, but not their F1."""
    if {"lesion_tp", "lesion_fp", "lesion_fn"} <= row.keys():
        errors = row["lesion_fp"] + row["lesion_fn"]
        row = {"lesion_f1": 2 * row["lesion_tp"] / (2 * row["lesion_tp"] + errors) if errors else 1.0} | row
    return {metric: row[metric] for metric in METRICS if metric in row}


def _with_overall(scores: Scores, regions: Collection[str]) -> Scores:
    """For the cases that have a score in each of several regions."""

    def overall(own: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
        whole = [case for case in next(iter(own.values())) if all(case in own.get(each, ()) for each in regions)]
        means = {case: sum(own[each][case] for each in regions) / len(regions) for case in whole}
        return {OVERALL: means} if means else {}

    return {metric: own | overall(own) for metric, own in scores.items()} if len(regions) > 1 else scores


def _paired(scores: Scores, baseline: Scores) -> Scores:
    differences: Scores = {}
    for metric, regions in scores.items():
        for region, cases in regions.items():
            others = baseline.get(metric, {}).get(region, {})
            if shared := {case: score - others[case] for case, score in cases.items() if case in others}:
                differences.setdefault(metric, {})[region] = shared
    return differences


def estimate(values: Iterable[float], *, seed: int = 0) -> Estimate:
    sample = np.fromiter(values, float)
    means = np.random.default_rng(seed).choice(sample, (RESAMPLES, len(sample))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    return Estimate(
        len(sample), float(sample.mean()), float(np.median(sample)), (low, high) if len(sample) > 1 else None
    )


def _estimates(scores: Scores) -> Estimates:
    return {
        metric: {region: estimate(cases.values()) for region, cases in regions.items()}
        for metric, regions in scores.items()
    }
