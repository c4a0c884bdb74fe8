"""The comparison as a table, for a CSV file and a terminal."""

from pathlib import Path

from jaxseg.metrics.tables import Table, as_text, write_csv
from jaxseg.reporting.comparison import METRICS, Estimate, Estimates, Result

_FURTHER = [metric for metric in METRICS if metric != "dice"]
_HEADER = [
    *("config", "region", "runs", "seconds"),
    *("cases", "mean", "low", "high", "median"),
    *("shared_cases", "difference", "difference_low", "difference_high"),
    "published_on_other_data",
    *(f"{metric}{kind}{end}" for metric in _FURTHER for kind in ("", "_difference") for end in ("", "_low", "_high")),
]


def write_comparison(results: list[Result], out: Path) -> None:
    """A row for each entry and region. Columns that name no metric are of Dice."""
    table: Table = [_HEADER]
    regions = next(result.runs[0].task.coding.regions for result in results if result.runs)
    for result in results:
        for region, _ in regions:
            dice, both = result.dice.get(region), (result.means, result.differences)
            further = (each.get(metric, {}).get(region) for metric in _FURTHER for each in both)
            table.append(
                [
                    *(result.name, region, len(result.runs), round(result.seconds) if result.runs else ""),
                    *_cells(dice),
                    dice.median if dice else "",
                    *_cells(result.difference.get(region)),
                    result.published.get(region, ""),
                    *(cell for estimate in further for cell in _cells(estimate)[1:]),
                ]
            )
    write_csv(out, table)


def _cells(estimate: Estimate | None) -> list[str | float]:
    return [estimate.cases, estimate.mean, *(estimate.interval or ("", ""))] if estimate else [""] * 4


def summary(results: list[Result]) -> str:
    """Each entry's means, and then its paired differences from the first."""
    parts = [_block(f"{result.name}: means with 95% intervals", result.means, "") for result in results]
    for result in results[1:]:
        parts.append(_block(f"{result.name} minus {results[0].name}, paired by case", result.differences, "+"))
    for run in (run for result in results for run in result.runs if not run.finished):
        parts.append(f"{run.folder} has not finished, so it has no scores yet. Its log is at step {run.last['step']}")
    return "\n\n".join(filter(None, parts))


def _block(title: str, estimates: Estimates, sign: str) -> str:
    if not estimates:
        return ""
    table: Table = [["region", "cases", *(METRICS[metric] for metric in estimates)]]
    for region, first in next(iter(estimates.values())).items():
        cells = (with_interval(own.get(region), metric, sign) for metric, own in estimates.items())
        table.append([region, first.cases, *cells])
    return f"{title}\n{as_text(table)}"


def number(value: float | None, metric: str, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.{2 if metric == 'hd95_area' else 3}f}"


def interval(estimate: Estimate | None, metric: str, sign: str = "") -> str:
    return " to ".join(number(end, metric, sign) for end in (estimate and estimate.interval) or ())


def with_interval(estimate: Estimate | None, metric: str, sign: str) -> str:
    mean, ends = number(estimate.mean if estimate else None, metric, sign), interval(estimate, metric, sign)
    return f"{mean} ({ends})" if ends else mean
