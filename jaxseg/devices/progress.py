"""A progress bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jaxseg.devices.parallel import is_leader

_LOG_SECONDS = 30


class Show(Protocol):
    def __call__(self, done: float, status: str) -> None:
        """`done` runs from 0 to 1."""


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
