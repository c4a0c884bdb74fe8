"""Another system's scores on the cases that some runs held out: read from a CSV file, or worked out from its masks."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxseg.data import codings
from jaxseg.data.cases import scan_stem
from jaxseg.data.layouts import find_truths, manifest
from jaxseg.data.layouts.folders import niftis_in
from jaxseg.data.task import Coding
from jaxseg.errors import UserError, require
from jaxseg.metrics.cohorts import choose_cohorts
from jaxseg.metrics.pairs import pair_up, score_pairs
from jaxseg.reporting.comparison import METRICS, Rival, Scores, metrics_of, scored_regions, scores_of
from jaxseg.storage.runs import Run

_TABLES = (".csv", ".tsv", ".txt")
_COUNTS = ("lesion_tp", "lesion_fp", "lesion_fn")
_BLANKS = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "–", "—")
_log = logging.getLogger("jaxseg")

Row = tuple[str, str, dict[str, float]]
"""A case, a region, and their scores by name."""


@dataclass(frozen=True)
class Options:
    """Those of `jaxseg report` that say how masks are scored."""

    truth: Path | None = None
    labels: str | None = None
    prediction_labels: str | None = None


def is_rival(path: Path) -> bool:
    if path.is_dir():
        return not (path / "config.json").exists() and any(map(niftis_in, _folds(path)))
    require(
        path.suffix.lower() in _TABLES or not path.is_file(),
        f"{path}: another system's results are a CSV file of scores, or a folder of masks such as nnU-Net's",
    )
    return path.suffix.lower() in _TABLES


def _folds(folder: Path) -> list[Path]:
    """nnU-Net leaves each fold's masks in a folder of its own. Those of `fold_all` are of its training cases."""
    return sorted(folder.glob("fold_[0-9]*/validation")) or [folder]


def load(path: Path, runs: Sequence[Run], options: Options) -> Rival:
    """Only held-out cases count, so that the means beside each other are of the same cases."""
    cases = sorted({case for run in runs for case in run.cases})
    require(cases, f"{path} has nothing to be compared with, as no finished run has held-out cases")
    scores = _from_masks(path, runs, cases, options) if path.is_dir() else _from_table(path, runs, cases)
    dice, regions = scores.get("dice", {}), scored_regions([run.held_out.scores for run in runs], runs[0].task.coding)
    if lacking := [(case, region) for case in cases for region in regions if case not in dice.get(region, ())]:
        _log.warning(
            f"{path}: lacks a Dice for {len(dict(lacking))} of the {len(cases)} held-out cases, such as that of "
            f"{' in '.join(lacking[0])}. Differences are taken over the others"
        )
    return Rival(path.name or path.resolve().name, scores)


def _from_masks(folder: Path, runs: Sequence[Run], cases: list[str], options: Options) -> Scores:
    own = runs[0].task.coding
    truths = {case: path for run in runs for case, path in run.held_out.truths.items()}
    coding = next((run.held_out.coding for run in runs if run.held_out.coding), own)
    if options.truth:
        truths, coding = find_truths(options.truth, options.labels)
    if lost := [case for case in cases if case not in truths or not truths[case].exists()]:
        where = f"is not in {options.truth}" if options.truth else "is not where the runs left it; give --truth"
        raise UserError(f"{folder} cannot be scored, as the truth of {lost[0]} {where}")
    require(coding.regions == own.regions, f"{options.truth} has other regions than the runs; give --labels")
    # Lesions are counted as they were for the runs.
    cohorts = choose_cohorts(cases, coding, refuse=False)
    cohorts |= {case: rules for run in runs for case, rules in run.held_out.cohorts.items()}
    wanted = {case: truths[case] for case in cases}
    folds = [fold for fold in _folds(folder) if wanted.keys() & niftis_in(fold).values()] or _folds(folder)[:1]
    pairs = [pair for fold in folds for pair in pair_up(fold, wanted, subset=True)[0]]
    named = codings.named(options.prediction_labels) if options.prediction_labels else None
    scored = score_pairs(pairs, coding, prediction_coding=named, cohorts=cohorts)
    unseen = {pair.case: pair.scores for pair in scored if not pair.trained_on}
    require(unseen, f"{folder}: its model was trained on all of the held-out cases, which would flatter it")
    if seen := len(scored) - len(unseen):
        _log.warning(f"{folder}: its model was trained on {seen} of the held-out cases, so those are left out")
    return scores_of([unseen], coding)


def _from_table(path: Path, runs: Sequence[Run], cases: list[str]) -> Scores:
    coding = runs[0].task.coding
    scored = scored_regions([run.held_out.scores for run in runs], coding)
    found: dict[tuple[str, str], dict[str, float]] = {}
    for case, region, values in _rows(path, coding, {_plain(case): case for case in cases}):
        own = found.setdefault((case, region), {})
        same = all(own.get(name, value) == value for name, value in values.items())
        require(same, f"{path}: has two different scores for {case}; keep one system, and one row for each case")
        own |= values
    scores: Scores = {}
    for region in scored:
        for case in cases:
            for metric, value in metrics_of(found.get((case, region), {})).items():
                scores.setdefault(metric, {}).setdefault(region, {})[case] = value
    require(scores, f"{path}: scores none of the held-out cases, such as {cases[0]}, in {' or '.join(scored)}")
    return {metric: scores[metric] for metric in METRICS if metric in scores}


def _rows(path: Path, coding: Coding, cases: dict[str, str]) -> Iterator[Row]:
    """From a row for each case and region, as `evaluate` writes, or from a column for each region."""
    header, rows = manifest.table(path, "region")
    names, regions = list(map(_key, header)), {_key(region): region for region, _ in coding.regions}
    columns = _columns(names, regions)
    require(
        columns,
        f"{path}: needs a column of Dice for each region ({', '.join(regions.values())}), or the columns region and "
        f"dice, but has {', '.join(filter(None, header))}",
    )
    for line, row in rows:
        cells = dict(zip(names, row, strict=False))
        name = re.sub(r"^'(?=\s*[-+=@])", "", cells.get("case", ""))  # As `write_csv` guards what looks like a formula.
        case = cases.get(_plain(scan_stem(name) or name))
        if not case or cells.get("trainedon", "").lower() == "true":
            continue
        require(
            not any(row[len(names) :]), f"{path}, line {line}: has more cells than the header; quote decimal commas"
        )
        for index, (region, score) in columns.items():
            region = region or regions.get(_key(cells.get("region", "")))
            if region and index < len(row) and row[index].lower() not in _BLANKS:
                yield case, region, {score: _number(row[index], score, f"{path}, line {line}")}


def _columns(names: list[str], regions: dict[str, str]) -> dict[int, tuple[str | None, str]]:
    """By its place, each column's region, unless rows name that, and its score."""
    scores = {_key(score): score for score in (*METRICS, *_COUNTS)}
    known: dict[str, tuple[str | None, str]] = {key: (None, score) for key, score in scores.items()}
    if "region" not in names:
        known = {key: (region, "dice") for key, region in regions.items()}
        for key, region in regions.items():
            known |= {both: (region, score) for name, score in scores.items() for both in (key + name, name + key)}
            known |= {name: (region, score) for name, score in scores.items() if len(regions) == 1}
    return {index: known[name] for index, name in enumerate(names) if name in known}


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", _plain(name))


def _number(cell: str, score: str, where: str) -> float:
    most = 1 if score in ("dice", "lesion_f1") else math.inf
    try:
        value = float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        raise UserError(f"{where}: {cell!r} is not a number") from None
    limits = "from 0 to 1, or has a % sign" if most == 1 else "finite, and not negative"
    require(0 <= value <= most and math.isfinite(value), f"{where}: {cell} is no {score}, which is {limits}")
    return value
