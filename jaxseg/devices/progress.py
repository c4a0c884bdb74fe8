"""A progress bar on a terminal, and an occasional line in a log."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jaxseg.devices.parallel import is_leader

_LOG_SECONDS = 30

Show = Callable[[float, str], None]
"""Takes the share that is done, and a status."""


@contextmanager
def bar(title: str) -> Iterator[Show]:
    console = Console(stderr=True, quiet=not is_leader(), markup=False, highlight=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[status]}")
    logged = time.monotonic()
    with Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=1, status="")

        def show(done: float, status: str) -> None:
            nonlocal logged
            progress.update(task, completed=done, status=status)
            if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                console.print(f"{title}: {status}")
                logged = time.monotonic()

        yield show


@contextmanager
def counter(title: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call, with the number of items in all, whenever one is done."""
    done = itertools.count(1)
    with bar(title) as show:
        yield lambda total: show((count := next(done)) / total, f"{count}/{total}")
