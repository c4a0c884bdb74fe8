"""The comparison as a table, for a CSV file and a terminal."""

from pathlib import Path

from jaxseg.metrics.tables import Table, as_text, write_csv
from jaxseg.reporting.comparison import Estimate, compare
from jaxseg.reporting.runs import load_run

_HEADER = [
    *("config", "region", "runs", "seconds"),
    *("cases", "mean", "low", "high", "median"),
    *("shared_cases", "difference", "difference_low", "difference_high"),
    "published_on_other_data",
]


def write_comparison(runs: list[Path], out: Path) -> str:
    """Write a row for each config and region to the CSV file `out`, and return the same table as text."""
    table: Table = [_HEADER]
    for result in compare([load_run(folder) for folder in runs]):
        for region, _ in result.runs[0].task.coding.regions:
            dice = result.dice.get(region)
            table.append(
                [
                    *(result.name, region, len(result.runs), round(result.seconds)),
                    *_cells(dice),
                    dice.median if dice else "",
                    *_cells(result.difference.get(region)),
                    result.published.get(region, ""),
                ]
            )
    write_csv(out, table)
    return as_text(table)


def _cells(estimate: Estimate | None) -> list[str | float]:
    return [estimate.cases, estimate.mean, *(estimate.interval or ("", ""))] if estimate else [""] * 4
