"""Describe a data set, list every problem with it, and print the plan that training would follow."""

import argparse
import logging
import sys
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING

from jaxseg.commands import train
from jaxseg.errors import UserError

if TYPE_CHECKING:
    from jaxseg.data.survey import Survey
    from jaxseg.planning.request import Request


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxseg check", description=__doc__)
    parser.add_argument("data", type=Path, help="a case folder, a folder of cases or a CSV manifest")
    train.add_plan_options(parser)
    args = parser.parse_args(argv)

    from jaxseg.data.survey import survey
    from jaxseg.devices import progress
    from jaxseg.planning.request import Request

    request = Request.of(vars(args))
    request.configured()  # A mistake in the options is named before the data is read.
    log, notices = logging.getLogger("jaxseg"), BufferingHandler(capacity=sys.maxsize)
    log.addHandler(notices)
    try:
        with progress.counter("reading") as count:
            found = survey(args.data, args.labels, count)
        plan = _plan(request, found)
    finally:
        log.removeHandler(notices)

    for heading, text in _facts(found):
        print(f"{heading:<10}{text}")
    if plan:
        print(f"\nThe plan for {args.config}\n{plan}\n")
    for notice in sorted({record.getMessage() for record in notices.buffer}):
        print(f"notice: {notice}")
    for problem in found.problems:
        print(f"problem: {problem}")
    print(f"\n{_count(len(found.problems), 'problem') if found.problems else 'No problems'} found.")
    return 2 if found.problems else 0


def _plan(request: "Request", found: "Survey") -> str | None:
    if found.problems or not found.class_counts:
        return None
    from jaxseg.planning import planner

    try:
        return planner.make(request)[0].summary()
    except UserError as error:
        found.problems.append(str(error))
        return None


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
    if coding and found.class_counts:
        yield "Regions", "; ".join(f"{n}: {', '.join(coding.classes[c] for c in parts)}" for n, parts in coding.regions)
        brain = sum(map(sum, found.class_counts))
        for name, counts in zip(coding.classes, zip(*found.class_counts, strict=True), strict=True):
            present = f"{sum(map(bool, counts))} of {_count(len(counts), 'sound case')}"
            yield "Class", f"{name}: {sum(counts) / max(brain, 1):.2%} of the brain, in {present}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
