"""The files that sum up a folder of predictions: two tables and a page."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxseg.data.colours import class_colour
from jaxseg.inference.findings import Findings
from jaxseg.inference.pictures import PLANES
from jaxseg.metrics.tables import Table, write_csv

Cases = Mapping[str, Findings]


def write_volumes(path: Path, cases: Cases) -> None:
    """A cell is empty where a mask has no such region."""
    regions = list(dict.fromkeys(region for case in cases.values() for region in case["ml"]))
    table: Table = [["case", *(f"{region}_{what}" for what in ("ml", "lesions") for region in regions), "doubt"]]
    for name, case in cases.items():
        figures = [each.get(region, "") for each in (case["ml"], _counts(case)) for region in regions]
        table.append([_text(name), *figures, _or_empty(case["doubt"])])
    write_csv(path, table)


def write_lesions(path: Path, cases: Cases) -> None:
    table: Table = [["case", "region", "ml", "x_mm", "y_mm", "z_mm", "i", "j", "k", "confidence", "dropped"]]
    for name, case in cases.items():
        for dropped, lesions in enumerate((case["lesions"], case["removed"])):
            for one in lesions:
                figures = one["ml"], *one["mm"], *one["voxel"], _or_empty(one["confidence"]), dropped
                table.append([_text(name), one["region"], *figures])
    write_csv(path, table)


def write_page(path: Path, cases: Cases) -> None:
    def rank(name: str) -> tuple[bool, float]:
        """Those that nothing is known about come first, and those that somebody has seen last."""
        doubt = cases[name]["doubt"]
        return cases[name]["corrected"], -2 if doubt is None else -doubt

    codings = (case["coding"] for case in cases.values() if case["coding"])
    legend = {(name, class_colour(k)): None for coding in codings for k, name in enumerate(coding["classes"]) if k}
    data = {"planes": PLANES, "legend": list(legend), "cases": [_card(n, cases[n]) for n in sorted(cases, key=rank)]}
    before, after = Path(__file__).with_name("review.html").read_text(encoding="utf-8").split("/* data */")
    with path.open("w", encoding="utf-8") as file:
        # Without a <, no name can end the script that holds it.
        file.writelines([before, json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"), after])


WRITERS: dict[str, Callable[[Path, Cases], None]] = {
    "volumes.csv": write_volumes,
    "lesions.csv": write_lesions,
    "review.html": write_page,
}


def _card(name: str, case: Findings) -> dict[str, Any]:
    counts, dropped = _counts(case), Counter(lesion["region"] for lesion in case["removed"])
    return {
        "name": _text(name),
        "doubt": case["doubt"],
        "corrected": case["corrected"],
        "notices": case["notices"],
        "regions": [[region, ml, counts[region], dropped[region]] for region, ml in case["ml"].items()],
        "views": case["views"],
    }


def _counts(case: Findings) -> dict[str, int]:
    return dict.fromkeys(case["ml"], 0) | Counter(lesion["region"] for lesion in case["lesions"])


def _or_empty(figure: float | None) -> float | str:
    return "" if figure is None else figure


def _text(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")
