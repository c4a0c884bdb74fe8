"""One self-contained HTML page for a run or a comparison."""

import base64
import io
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from jaxseg.data.files import atomic
from jaxseg.errors import UserError
from jaxseg.reporting import charts, overlays
from jaxseg.reporting.comparison import Result, case_dice, compare
from jaxseg.reporting.runs import load_run
from jaxseg.reporting.style import RC_PARAMS

_PAGE_DPI = 140
_PRINT_DPI = 300


def write_report(runs: list[Path], out: Path, figures: Path | None = None) -> None:
    """Write the page for finished runs to `out`, and each figure as PNG and PDF into the folder `figures`."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{out}: the report's name must end in .html")
    distinct = {folder.resolve(): folder for folder in runs}.values()
    results = compare([load_run(folder) for folder in distinct])
    with matplotlib.rc_context(RC_PARAMS):
        overview = _render(_overview_figures(results), figures, prefix="")
        details = [
            _render(_config_figures(result), figures, prefix=_prefix(number, result) if len(results) > 1 else "")
            for number, result in enumerate(results, start=1)
        ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxseg.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = lambda seconds: str(timedelta(seconds=round(seconds)))
    page = environment.get_template("page.html.jinja").render(
        results=results, overview=overview, details=details, case_dice=case_dice
    )
    with atomic(out) as partial:
        partial.write_text(page, encoding="utf-8")


def _overview_figures(results: list[Result]) -> Iterator[tuple[str, Figure]]:
    if any(result.dice for result in results):
        yield "dice", charts.dice_boxes(results)
    if any(run.records("train") for result in results for run in result.runs):
        yield "curves", charts.learning_curves(results)
        yield "throughput", charts.throughput(results)


def _config_figures(result: Result) -> Iterator[tuple[str, Figure]]:
    run = result.runs[0]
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
