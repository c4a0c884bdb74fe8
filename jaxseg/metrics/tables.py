"""Scores as tables, for a CSV file or a terminal."""

import csv
from collections.abc import Sequence
from pathlib import Path

from jaxseg.data.files import atomic
from jaxseg.metrics.overlap import Confusion

Table = list[Sequence[str | float]]
"""A header, then rows."""

_FORMULA_STARTS = ("=", "+", "-", "@")


def confusion_table(confusion: Confusion, classes: tuple[str, ...]) -> Table:
    return [["true", *classes], *([name, *row] for name, row in zip(classes, confusion.tolist(), strict=True))]


def write_csv(path: Path, table: Table) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_csv_cell(cell) for cell in row] for row in table)


def as_text(table: Table) -> str:
    cells = [
        [f"{cell:.4f}".replace("nan", "-") if isinstance(cell, float) else str(cell) for cell in row] for row in table
    ]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells)


def _csv_cell(cell: str | float) -> str:
    if isinstance(cell, str):
        # A spreadsheet would run such text as a formula; the apostrophe keeps it text.
        return "'" + cell if cell.lstrip().startswith(_FORMULA_STARTS) else cell
    return f"{cell:.6f}" if isinstance(cell, float) else str(cell)
