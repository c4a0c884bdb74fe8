"""`volumes.csv`: a row for each mask, with each region's volume in ml."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxseg.data.task import Coding
from jaxseg.metrics.tables import write_csv

Volumes = dict[str, float]

_OUR_CELL = re.compile(r"(\d+\.\d{3}000)?")


def measure(classes: np.ndarray, coding: Coding, voxel_ml: float) -> Volumes:
    voxels = classes.ravel("K")
    counts = np.bincount(voxels[voxels > 0], minlength=len(coding.classes))
    return {name: round(float(counts[list(region)].sum() * voxel_ml), 3) for name, region in coding.regions}


def write(path: Path, rows: dict[str, Volumes], regions_if_empty: Iterable[str] = ()) -> None:
    """A cell is empty where a mask has no such region."""
    cases = sorted(rows)
    regions = list(dict.fromkeys(region for case in cases for region in rows[case]) or regions_if_empty)
    cells = ([case, *(f"{rows[case][r]:.6f}" if r in rows[case] else "" for r in regions)] for case in cases)
    write_csv(path, [["case", *(f"{region}_ml" for region in regions)], *cells])


def read(path: Path) -> dict[str, Volumes] | None:
    """None unless there is a table that holds nothing but what `write` puts in one."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            (first, *columns), *lines = csv.reader(file)
        # The apostrophe is `write_csv`'s, before what a spreadsheet would take for a formula.
        rows = {re.sub(r"^'(?=\s*[-+=@])", "", case): dict(zip(columns, cells, strict=True)) for case, *cells in lines}
    except (OSError, ValueError, csv.Error):
        return None
    if first != "case" or len(rows) < len(lines) or not all(column.endswith("_ml") for column in columns):
        return None
    if not all(_OUR_CELL.fullmatch(cell) for row in rows.values() for cell in row.values()):
        return None
    return {
        case: {column.removesuffix("_ml"): float(cell) for column, cell in row.items() if cell}
        for case, row in rows.items()
    }
