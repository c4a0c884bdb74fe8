"""Calling a function in a process of its own, which is tuned as a command's is. The caller's is left as it was."""

import importlib.util
import io
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from types import ModuleType
from typing import Any, BinaryIO, TypeVar

import cloudpickle
import jax

from jaxseg.commands.cli import HUGE_PAGES
from jaxseg.devices import children, runtime
from jaxseg.errors import UserError

T = TypeVar("T")

_log = logging.getLogger("jaxseg")
_JITTED = type(jax.jit(abs))
_LOST_IN_A_COPY = ("__qualname__", "__module__", "__wrapped__")
"""Of classes and jitted functions. Plans and models know a user's code by these."""


def call(function: Callable[[], T], cpu_devices: int) -> T:
    """Its output, notices, result and errors come through. Where that would gain nothing, it is called right here."""
    if not _on_one_cpu():
        return function()
    try:
        pickled = _pickled(function)
    except (pickle.PicklingError, TypeError) as error:
        return _call_here(function, error)

    reader, writer = Pipe(duplex=False)
    ending: dict[str, Any] = {}
    listener = threading.Thread(target=_listen, args=(reader, ending), daemon=True)
    listener.start()
    with writer, tempfile.TemporaryFile() as task:
        task.write(pickled)
        task.seek(0)
        settings = writer.fileno(), cpu_devices, _log.getEffectiveLevel()
        command = [sys.executable, "-P", "-m", __name__, *map(str, settings)]
        imports = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {"GLIBC_TUNABLES": HUGE_PAGES, **os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": imports}
        status = children.run(command, stdin=task, env=environment, pass_fds=[writer.fileno()])
    listener.join()
    if "garbled" in ending:
        return _call_here(function, ending["garbled"])
    if "error" in ending:
        raise ending["error"]
    if status - 128 in (signal.SIGINT, signal.SIGTERM):
        raise KeyboardInterrupt
    if "result" not in ending:
        cause = "was killed, probably for lack of memory" if status == 128 + signal.SIGKILL else f"ended with {status}"
        raise UserError(f"the training process {cause}; the same call with the same `out` resumes")
    return ending["result"]


def _call_here(function: Callable[[], T], cause: object) -> T:
    _log.warning(f"the config cannot be sent to another process ({cause}), so it trains in this one, more slowly")
    return function()


def _on_one_cpu() -> bool:
    """An accelerator needs none of the tuning, and this process may hold its memory.

    Asking JAX fixes the host's devices for good, so it is asked only where there may be an accelerator.
    """
    plugins = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    surely = not plugins or jax.config.values["jax_platforms"] == "cpu"
    return (surely or jax.default_backend() == "cpu") and not jax.distributed.is_initialized()


def _pickled(function: Callable[[], Any]) -> bytes:
    """With the code of modules that another process could not import, such as a config file."""
    borrowed: list[ModuleType] = []
    names: list[tuple[object, str, object]] = []

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            name = getattr(part, "__module__", None) if callable(part) else None
            name = part.__name__ if isinstance(part, ModuleType) else name
            known = cloudpickle.list_registry_pickle_by_value()
            if name in sys.modules and name not in known and not _importable(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                borrowed.append(sys.modules[name])
            if isinstance(part, type | _JITTED):
                names.extend((part, key, getattr(part, key)) for key in _LOST_IN_A_COPY if hasattr(part, key))
            return super().reducer_override(part)

    try:
        pickler = Pickler(file := io.BytesIO())
        pickler.dump(function)
        pickler.dump(names.copy())
    finally:
        for module in borrowed:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _unpickled(file: BinaryIO) -> Any:
    unpickler = pickle.Unpickler(file)
    function = unpickler.load()
    for part, key, value in unpickler.load():
        if getattr(part, key, None) != value:
            setattr(part, key, value)
    return function


def _importable(module: str) -> bool:
    return any(finder.find_spec(module.partition(".")[0], None) for finder in sys.meta_path)


def _listen(reader: Connection, ending: dict[str, Any]) -> None:
    """Through `sys.stdout` and the logger, which a notebook or a program may have led elsewhere."""
    with reader, suppress(EOFError, OSError):
        while True:
            kind, content = reader.recv()
            if kind == "notice":
                _log.log(*content)
            elif kind in ("stdout", "stderr"):
                with suppress(OSError, ValueError):
                    print(content, end="", file=getattr(sys, kind), flush=True)
            else:
                ending[kind] = content


class _Relay(io.TextIOBase):
    def __init__(self, send: Callable[[str, Any], None], name: str) -> None:
        self._send, self._name, self._is_terminal = send, name, getattr(sys, name).isatty()

    def write(self, text: str) -> int:
        self._send(self._name, text)
        return len(text)

    def isatty(self) -> bool:
        return self._is_terminal


def _serve(descriptor: int, cpu_devices: int, log_level: int) -> None:
    writer, lock = Connection(descriptor, readable=False), threading.RLock()

    def send(kind: str, content: Any) -> None:
        with lock, suppress(OSError):  # If the caller has died, there is still a checkpoint to save.
            writer.send((kind, content))

    class Notices(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send("notice", (record.levelno, record.getMessage()))

    sys.stdout, sys.stderr = _Relay(send, "stdout"), _Relay(send, "stderr")
    _log.handlers, _log.propagate = [Notices()], False
    _log.setLevel(log_level)
    try:
        # Before unpickling, which may touch a device.
        runtime.start(cpu_devices)
        try:
            function = _unpickled(sys.stdin.buffer)
        except Exception as error:
            return send("garbled", str(error))
        send("result", function())
    except BaseException as error:
        if not isinstance(error, UserError | KeyboardInterrupt):
            error.add_note(f"In the training process:\n{traceback.format_exc()}")
        try:
            send("error", pickle.loads(pickle.dumps(error)))
        except Exception:
            send("error", RuntimeError("".join(traceback.format_exception(error))))


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
