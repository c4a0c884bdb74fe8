"""One self-contained HTML page for a run or a comparison."""

import base64
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from jaxseg.data.files import atomic
from jaxseg.errors import require
from jaxseg.reporting import charts, overlays, rivals, table
from jaxseg.reporting.comparison import METRICS, OVERALL, Result, compare
from jaxseg.reporting.style import RC_PARAMS
from jaxseg.storage import studies
from jaxseg.storage.runs import WORST, Run

_PAGE_DPI = 140
_PRINT_DPI = 300


def write_report(
    entries: list[Path], out: Path, figures: Path | None = None, options: rivals.Options | None = None
) -> list[Result]:
    """The page for some runs, studies and other systems. Returns what it compares."""
    require(out.suffix.lower() in (".html", ".htm"), f"{out}: the report's name must end in .html")
    paths = {path.resolve(): path for entry in entries for path in studies.runs_in(entry)}.values()
    runs = {path: Run.load(path) for path in paths if not rivals.is_rival(path)}
    require(runs, f"{entries[0]} is no run or study, and a report needs at least one")
    own, options = list(runs.values()), options or rivals.Options()
    loaded = [runs.get(path) or rivals.load(path, own, options) for path in paths]
    # Other systems' folders are often called alike.
    names = [entry.name for entry in loaded]
    loaded = [
        entry if path in runs or names.count(entry.name) == 1 else replace(entry, name=str(path))
        for path, entry in zip(paths, loaded, strict=True)
    ]
    write_page(results := compare(loaded), out, figures)
    return results


def write_page(results: list[Result], out: Path, figures: Path | None = None) -> None:
    """Each figure also goes into the folder `figures`, as PNG and PDF."""
    trained = [result for result in results if result.runs]
    with matplotlib.rc_context(RC_PARAMS):
        overview = _render(_overview_figures(results, trained), figures, prefix="")
        details = [
            _render(_config_figures(result), figures, prefix=_prefix(number, result) if len(trained) > 1 else "")
            for number, result in enumerate(trained, start=1)
        ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxseg.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = lambda seconds: str(timedelta(seconds=round(seconds)))
    environment.globals |= {"METRICS": METRICS, "OVERALL": OVERALL, "number": table.number, "interval": table.interval}
    environment.globals["alone"] = lambda run: compare([run])[0]
    page = environment.get_template("page.html.jinja").render(
        results=results, trained=trained, overview=overview, details=details
    )
    with atomic(out) as partial:
        partial.write_text(page, encoding="utf-8")


def _overview_figures(results: list[Result], trained: list[Result]) -> Iterator[tuple[str, Figure]]:
    if any(result.dice for result in results):
        yield "dice", charts.dice_boxes(results)
    if any(run.records("train") for result in trained for run in result.runs):
        yield "curves", charts.learning_curves(trained)
        yield "throughput", charts.throughput(trained)


def _config_figures(result: Result) -> Iterator[tuple[str, Figure]]:
    run = next((run for run in result.runs if run.finished), result.runs[0])
    kept = {str(arrays["case"]): (each, arrays) for each in reversed(result.runs) for arrays in each.worst()}
    if worst := [kept[case] for case in result.ranked()[: len(WORST)] if case in kept]:
        yield "worst", overlays.worst(worst)
    if slices := run.examples():
        yield "examples", overlays.examples(run, slices)
    if result.dice:
        yield "confusion", charts.confusion_matrix(result.runs)
    if run.records("train"):
        yield "centres", charts.patch_centres(run)
        yield "voxels", charts.voxel_shares(run)
    if maps := run.error_maps():
        yield "errors", overlays.error_maps(run.task, maps)


def _prefix(number: int, result: Result) -> str:
    """The number keeps files apart when two names differ only in what a file name cannot hold."""
    return f"{number:02}_" + re.sub(r"[^\w-]", "_", result.name)[:100] + "_"


def _render(figures: Iterator[tuple[str, Figure]], folder: Path | None, *, prefix: str) -> dict[str, str]:
    """Each figure as a PNG in base 64, by name."""
    encoded = {}
    for name, figure in figures:
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=_PAGE_DPI)
        encoded[name] = base64.b64encode(png.getvalue()).decode()
        if folder is not None:
            for suffix in ("png", "pdf"):
                with atomic(folder / f"{prefix}{name}.{suffix}") as partial:
                    figure.savefig(partial, dpi=_PRINT_DPI, bbox_inches="tight")
    return encoded
