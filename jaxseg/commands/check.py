"""Describe a data set, and list every problem that would stop training or prediction."""

import argparse
import logging
import sys
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxseg.data.survey import Survey


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxseg check", description=__doc__)
    parser.add_argument("data", type=Path, help="a case folder, a folder of cases or a CSV manifest")
    parser.add_argument("--labels", metavar="CODING", help="the label coding, such as brats2023, or a dataset.json")
    args = parser.parse_args(argv)

    from rich.console import Console
    from rich.progress import Progress

    from jaxseg.data.survey import survey

    log, notices = logging.getLogger("jaxseg"), BufferingHandler(capacity=sys.maxsize)
    log.addHandler(notices)
    try:
        with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
            bar = progress.add_task("Reading", total=None)
            found = survey(args.data, args.labels, lambda total: progress.update(bar, total=total, advance=1))
    finally:
        log.removeHandler(notices)

    for heading, text in _facts(found):
        print(f"{heading:<10}{text}")
    for notice in sorted({record.getMessage() for record in notices.buffer}):
        print(f"notice: {notice}")
    for problem in found.problems:
        print(f"problem: {problem}")
    print(f"\n{_count(len(found.problems), 'problem') if found.problems else 'No problems'} found.")
    return 2 if found.problems else 0


def _facts(found: "Survey") -> Iterator[tuple[str, str]]:
    from jaxseg.data import codings

    cases, coding = found.dataset.cases, found.dataset.coding
    labelled = sum(case.label is not None for case in cases)
    yield "Layout", found.dataset.layout
    yield "Cases", f"{len(cases)} of {_count(len({case.patient for case in cases}), 'patient')}, {labelled} labelled"
    yield "Channels", ", ".join(found.dataset.channels)
    yield "Coding", codings.describe(coding) if coding else "undecided" if labelled else "none"
    for name, grids in found.grids.items():
        common = [f"{grid} ({_count(cases, 'case')})" for grid, cases in grids.most_common(3)]
        others = [_count(len(grids) - 3, "other grid")] if len(grids) > 3 else []
        yield "Grid", f"{name}: {'; '.join(common + others) or 'unknown'}"
    if found.task and labelled:
        spacing = "×".join(f"{length:g}" for length in found.task.spacing)
        yield "Model", f"would work at {spacing} mm, and write on the grid of {found.task.grid_channel}"
    if coding and found.class_counts:
        yield "Regions", "; ".join(f"{n}: {', '.join(coding.classes[c] for c in parts)}" for n, parts in coding.regions)
        brain = sum(map(sum, found.class_counts))
        for name, counts in zip(coding.classes, zip(*found.class_counts, strict=True), strict=True):
            present = f"{sum(map(bool, counts))} of {_count(len(counts), 'sound case')}"
            yield "Class", f"{name}: {sum(counts) / max(brain, 1):.2%} of the brain, in {present}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
