"""Which scores may share a mean. Cases that the model trained on flatter it, and so do regions that no truth has."""

import math
from dataclasses import dataclass

import numpy as np

from jaxseg.data.task import Coding
from jaxseg.metrics.overlap import Confusion
from jaxseg.metrics.pairs import ScoredPair
from jaxseg.metrics.tables import Table

_NEED_NO_TRUTH = ("specificity", "lesion_tp", "lesion_fp", "lesion_fn")


@dataclass(frozen=True)
class Group:
    title: str
    trained_on: bool | None
    scores: dict[str, dict[str, dict[str, float]]]
    """By case, region and name. NaN where a region is absent."""
    confusion: Confusion
    absent: dict[str, list[int]]
    """The regions that none of these truths has, with the voxels predicted in each case."""


def group_by_training(scored: list[ScoredPair], coding: Coding) -> list[Group]:
    """The cases held out, those of which that is not known, and those trained on, as far as there are any."""
    titles = {False: "held-out cases", None: "cases not known to be held out", True: "cases that the model trained on"}
    if all(pair.trained_on is None for pair in scored):
        titles = {None: "cases"}
    members = {trained_on: [pair for pair in scored if pair.trained_on is trained_on] for trained_on in titles}
    return [_group(f"{titles[key]} ({len(pairs)})", pairs, coding) for key, pairs in members.items() if pairs]


def _group(title: str, pairs: list[ScoredPair], coding: Coding) -> Group:
    confusion = np.sum([pair.scores.confusion for pair in pairs], axis=0)
    absent = {
        region: [int(pair.scores.confusion[:, classes].sum()) for pair in pairs]
        for region, classes in coding.regions
        if not confusion[classes, :].any()
    }

    def shown(region: str, scores: dict[str, float]) -> dict[str, float]:
        return scores | {name: math.nan for name in scores if region in absent and name not in _NEED_NO_TRUTH}

    scores = {pair.case: {key: shown(key, values) for key, values in pair.scores.regions.items()} for pair in pairs}
    return Group(title, pairs[0].trained_on, scores, confusion, absent)


def case_table(groups: list[Group]) -> Table:
    """A row for each case and region, in order of id. `trained_on` is a last column, if it is known of any case."""
    rows: list[dict[str, str | float]] = []
    known = any(group.trained_on is not None for group in groups)
    for group in groups:
        last = {"trained_on": {True: "true", False: "false", None: ""}[group.trained_on]} if known else {}
        for case, regions in group.scores.items():
            rows += [{"case": case, "region": region, **values, **last} for region, values in regions.items()]
    return [list(rows[0]), *(list(row.values()) for row in sorted(rows, key=lambda row: row["case"]))]


def mean_table(group: Group) -> Table:
    """Each region's mean ± standard deviation over cases, then those of the cases' means over the present regions."""
    first, *_ = cases = list(group.scores.values())
    scores = np.array([[list(values.values()) for values in case.values()] for case in cases], float)
    present = scores[:, [region not in group.absent for region in first]]
    overall = present.mean(axis=1) if present.size else np.full_like(scores[:, 0], np.nan)
    rows = zip([*first, "overall"], [*scores.swapaxes(0, 1), overall], strict=True)
    return [["region", *next(iter(first.values()))], *([name, *map(_spread, values.T)] for name, values in rows)]


def _spread(values: np.ndarray) -> str | float:
    mean = float(values.mean())
    return f"{mean:.4f} ± {values.std(ddof=1):.4f}" if len(values) > 1 and not math.isnan(mean) else mean
