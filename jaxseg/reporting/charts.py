"""Figures of a run's numbers: learning curves, Dice by case, what was sampled, confusion and throughput."""

import textwrap
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from jaxseg.data.colours import class_colour
from jaxseg.metrics.overlap import row_shares
from jaxseg.reporting.comparison import Result, scores_of
from jaxseg.reporting.style import INK, MOST_SHOWN, colour, legend, panels
from jaxseg.storage.run_folder import Record
from jaxseg.storage.runs import Run

_CURVES: dict[str, tuple[str, Literal["-", "--"]]] = {
    "train": ("training patches", "-"),
    "validation": ("held-out patches", "--"),
    "held_out": ("whole held-out scans", "--"),
}


def learning_curves(results: list[Result]) -> Figure:
    regions = [name for name, _ in results[0].runs[0].task.coding.regions[:MOST_SHOWN]]
    figure, axes = panels(1 + len(regions), columns=2, height=2.5)
    kinds: dict[str, Artist] = {}
    for index, result in enumerate(results):
        for run in result.runs:
            for position, (kind, (label, style)) in enumerate(_CURVES.items()):
                if not (records := _whole_scans(run) if kind == "held_out" else run.records(kind)):
                    continue
                line = colour(index if len(results) > 1 else min(position, 1))
                _plot(axes[0], records, [record.get("loss", np.nan) for record in records], line, style)
                marks: dict[str, Any] = {"marker": "s", "markersize": 4} if kind == "held_out" else {}
                for ax, region in zip(axes[1:], regions, strict=True):
                    drawn = _plot(ax, records, [record["dice"].get(region, np.nan) for record in records], line, style)
                    drawn.set(**marks)
                kinds[label] = Line2D([], [], color=INK if len(results) > 1 else line, linestyle=style, **marks)
    _by_epoch(axes[0], "Loss")
    for ax, region in zip(axes[1:], regions, strict=True):
        _by_epoch(ax, f"{region} Dice")
        ax.set_ylim(0, 1)
    legend(figure, (_config_lines(results) if len(results) > 1 else {}) | kinds)
    return figure


def _whole_scans(run: Run) -> list[Record]:
    """Ending with the delivered model's Dice on the same cases, which is all that a very short run has."""
    records = run.records("held_out")
    if run.records("validation") or not run.cases:
        return records
    cases = {case: run.held_out.scores[case] for case in (records[-1]["cases"] if records else run.cases)}
    final = scores_of([cases], run.task.coding).get("dice", {})
    return [*records, run.last | {"dice": {region: np.mean([*own.values()]) for region, own in final.items()}}]


def dice_boxes(results: list[Result]) -> Figure:
    scores = [result.scores.get("dice", {}) for result in results]
    regions = list(dict.fromkeys(region for result in results for region in result.dice))[:MOST_SHOWN]
    columns = min(len(regions), 3)
    names = [textwrap.fill(result.name, 30) for result in results]
    row = 0.4 + 0.15 * max(name.count("\n") for name in names)
    figure, axes = panels(len(regions), columns=columns, height=0.7 + row * len(results))
    for panel, (ax, region) in enumerate(zip(axes, regions, strict=True)):
        for index, by_region in enumerate(scores):
            values = list(by_region.get(region, {}).values())
            ax.boxplot(
                [values],
                positions=[index],
                orientation="horizontal",
                widths=0.6,
                patch_artist=True,
                boxprops={"facecolor": (colour(index), 0.3), "edgecolor": colour(index)},
                medianprops={"color": INK, "linewidth": 1.8},
                flierprops={"markersize": 6},
            )
            ax.plot(values, [index] * len(values), "o", color=colour(index), alpha=0.6)
        ax.set_yticks(range(len(names)), [""] * len(names) if panel % columns else names)
        ax.set(title=region, xlabel="Dice", xlim=(-0.03, 1.03), ylim=(len(results) - 0.4, -0.6))
        ax.grid(axis="x")
    return figure


def patch_centres(run: Run) -> Figure:
    records = run.records("train")
    schedules = list(records[0]["schedule"])
    figure, axes = panels(1 + len(schedules), columns=1 + len(schedules), height=2.4)
    _plot_classes(figure, axes[0], run, "centres")
    _by_epoch(axes[0], "Patches by class of the centre voxel")
    axes[0].set_ylim(bottom=0)
    for ax, name in zip(axes[1:], schedules, strict=True):
        _plot(ax, records, [record["schedule"][name] for record in records], INK)
        _by_epoch(ax, f"{name}(t)")
    return figure


def voxel_shares(run: Run) -> Figure:
    figure, (ax,) = panels(1, columns=1, height=2.4)
    _plot_classes(figure, ax, run, "voxels")
    # Background outnumbers the lesions by orders of magnitude.
    ax.set_yscale("log", nonpositive="mask")
    ax.set_ylim(min(ax.get_ylim()[0], 0.01), 1.2)
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    ax.yaxis.set_minor_formatter(NullFormatter())
    _by_epoch(ax, "Share of sampled voxels")
    return figure


def confusion_matrix(runs: list[Run]) -> Figure:
    classes = runs[0].task.coding.classes
    shares = row_shares(np.sum([counts for run in runs for counts in run.cases.values()], axis=0))
    figure, (ax,) = panels(1, columns=1, height=0.6 + 0.5 * min(len(classes), MOST_SHOWN))
    if len(classes) > MOST_SHOWN:
        figure.colorbar(ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest"), ax=ax)
        ax.set(xlabel="Predicted class, by number", ylabel="True")
        return figure
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect=0.35)
    for (row, column), share in np.ndenumerate(shares):
        text = "–" if np.isnan(share) else f"{share:.4f}"
        ax.text(column, row, text, ha="center", va="center", color="white" if share > 0.55 else INK)
    ax.set_xticks(range(len(classes)), classes)
    ax.set_yticks(range(len(classes)), classes)
    ax.set(xlabel="Predicted", ylabel="True")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return figure


def throughput(results: list[Result]) -> Figure:
    figure, (ax,) = panels(1, columns=1, height=2.2)
    for index, result in enumerate(results):
        for run in result.runs:
            records = run.records("train")
            _plot(ax, records, [record["patches_per_second"] for record in records], colour(index))
    _by_epoch(ax, "Patches a second")
    ax.set_ylim(0, 1.1 * ax.dataLim.ymax)
    legend(figure, _config_lines(results))
    return figure


def _plot(ax: Axes, records: list[Record], values: list[float], line: str, style: str = "-") -> Line2D:
    # A line through a single epoch would be invisible without its marker.
    marker = "o" if len(records) < 16 else ""
    return ax.plot([record["epoch"] for record in records], values, color=line, linestyle=style, marker=marker)[0]


def _plot_classes(figure: Figure, ax: Axes, run: Run, key: str) -> None:
    records = run.records("train")
    lines: dict[str, Artist] = {
        name: _plot(ax, records, [record[key][index] for record in records], class_colour(index))
        for index, name in enumerate(run.task.coding.classes)
    }
    legend(figure, lines)


def _by_epoch(ax: Axes, title: str) -> None:
    ax.set(title=title, xlabel="Epoch")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.grid()


def _config_lines(results: list[Result]) -> dict[str, Artist]:
    return {result.name: Line2D([], [], color=colour(index)) for index, result in enumerate(results)}
