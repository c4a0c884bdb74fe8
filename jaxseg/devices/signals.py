"""Turning SIGTERM, Ctrl-C and a closed terminal into a request to checkpoint and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


class Stopped(Exception):
    """The run is checkpointed and can be resumed."""

    def __init__(self, signal_number: int, step: int, folder: Path) -> None:
        super().__init__(f"stopped at step {step}")
        self.status, self.step, self.folder = 128 + signal_number, step, folder


@contextmanager
def deferred() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the signal received so far, or 0. A second Ctrl-C is not deferred."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Under nohup a closed terminal is no reason to stop.
    numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) == signal.SIG_DFL)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in numbers if in_main_thread}
    try:
        yield lambda: received[0] if received else 0
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
