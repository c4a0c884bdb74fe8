"""What the commands share: some argument types, and how they start and end."""

import argparse
import atexit
import ctypes
import errno
import gc
import importlib
import io
import os
import platform
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from jaxseg.devices import plugins
from jaxseg.errors import UserError

Number = TypeVar("Number", int, float)

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_LARGEST_REUSED_BYTES = 2**28

_alone = False
"""Whether the process is one command and no more. Any other, such as a notebook's, is left as it is."""


def positive(kind: type[Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < kind(text) < 2**30:
            raise argparse.ArgumentTypeError(f"must be above 0 and below 2³⁰, not {text}")
        return kind(text)

    return number


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="change settings, as in sampler.batch=4",
    )


def add_length(parser: argparse.ArgumentParser) -> None:
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=positive(int), metavar="N", help="train N steps instead of the config's epochs")
    length.add_argument("--minutes", type=positive(float), metavar="M", help="fit the whole run into M minutes")
    parser.add_argument("--longer", action="store_true", help="train what is in --out on, to these steps or minutes")


def tune_for_scans() -> None:
    """For threads that each work through one scan after another. Call it before NumPy is imported."""
    if not _alone:
        return
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its own threads would spin on the cores that these need.
    sys.setswitchinterval(2e-4)  # A thread that runs Python would hold up each of the others' NumPy calls for 5 ms.
    if platform.libc_ver()[0] == "glibc":
        # Reuse freed memory: having the system clear it again for each scan takes a fifth of the time.
        trim_threshold, mmap_threshold, arenas, set_option = -1, -3, -8, ctypes.CDLL(None).mallopt
        if set_option(mmap_threshold, _LARGEST_REUSED_BYTES):
            set_option(trim_threshold, 2 * _LARGEST_REUSED_BYTES)
            set_option(arenas, 1)
    # nibabel would spend a quarter of a second importing pydicom, for header extensions that jaxseg does not read.
    modules: dict[str, Any] = sys.modules
    if modules.setdefault("pydicom", None) is None:
        importlib.import_module("nibabel")
        del modules["pydicom"]


class _Output(io.FileIO):
    """A reader that has left, as `head` or a closed terminal does, costs the text and not the work."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):
                raise
            return len(data)


def _outlive_readers() -> None:
    # Fill any standard stream that is closed, or the next file to be opened would get a library's messages.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)
    for name, errors in (("stdout", "replace"), ("stderr", "backslashreplace")):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            output = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(output, stream.encoding, errors, line_buffering=True))


def run(main: Callable[[], int | None]) -> NoReturn:
    """Exit with `main`'s status; a user's mistake or a refusal by the system gives one message and status 2."""
    global _alone
    _alone = bool(arguments := sys.argv[1:]) and sys.orig_argv[-len(arguments) :] == arguments
    if _alone:
        # Python would look through the libraries' million objects for garbage many times, and again as it exits.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    _outlive_readers()
    plugins.skip_idle()
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def main_of(command: str) -> Callable[..., int]:
    return importlib.import_module(f"jaxseg.commands.{command}").main
