"""Calling a Numba kernel from inside `jit`, on XLA's own threads, through its foreign function interface.

A kernel is `kernel(buffers, part, item)`: the addresses of its operands and then its results, which of the call's
parts to do, and the NumPy type that stores the features. Structures are read as 64-bit words, by `c_api.h`.
"""

import ctypes
import hashlib
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import caching, cgutils

from jaxseg.errors import require
from jaxseg.ops.fused import vectors
from jaxseg.ops.fused.vectors import instruction, jitable, moved, pointer

VERSION = (0, 3)
"""Later minor versions only add to the structures. XLA itself refuses one that it has outgrown."""
_EXTENSION, _API, _CONTEXT, _OPERANDS, _RESULTS, _FUTURE = 1, 2, 3, 5, 10, 21
_COUNT, _ITEMS, _DATA, _RANK, _SIDES = 2, 4, 3, 4, 5  # Of a list of buffers, and of a buffer.
_DESTROY_ERROR, _SCHEDULE, _CREATE_FUTURE, _SET_AVAILABLE = 8, 17, 19, 20
# The call's first result is its own record, which outlives the call's frame. The buffers' addresses follow these.
_BEGUN, _LEFT, _KERNEL, _PROMISE, _KEEP_PROMISE, _BUFFERS = range(6)
_HUGE_PAGE, _USE_HUGE_PAGES, _BFLOAT16 = 2**21, 14, 16
_WORD = ir.IntType(64)

_ADDRESSES = (ctypes.c_int64 * 64)()
"""Of `_task`, `madvise` and the kernels. Cached code cannot hold addresses, so it finds these under a symbol."""
binding.add_symbol("jaxseg_kernels", ctypes.addressof(_ADDRESSES))
_LOCK = threading.Lock()


@instruction(types.CPointer(types.int64))
def _addresses(b: Any) -> Any:
    return b.module.globals.get("jaxseg_kernels") or ir.GlobalVariable(b.module, _WORD, "jaxseg_kernels")


@instruction(types.int64)
def _call(b: Any, address: Any, *values: Any) -> Any:
    return b.call(b.inttoptr(address, ir.FunctionType(_WORD, [value.type for value in values]).as_pointer()), values)


@instruction(types.CPointer(types.int64))
def _structure(b: Any, *fields: Any) -> Any:
    """Its size, no extension, and the fields."""
    words = [_WORD(8 * (len(fields) + 2)), _WORD(0), *fields]
    return b.bitcast(cgutils.alloca_once_value(b, cgutils.pack_array(b, words)), _WORD.as_pointer())


@instruction(types.int64)
def _fetch_and_add(b: Any, words: Any, index: Any, change: Any) -> Any:
    return b.atomic_rmw("add", b.gep(words, [index]), change, "acq_rel")


@jitable
def _words(address: int) -> Any:
    return pointer(address, np.int64)


@jitable
def _data(buffers: Any, index: int) -> int:
    return _words(_words(buffers[_ITEMS])[index])[_DATA]


@jitable
def _ask_for_huge_pages(buffer: int) -> None:
    """XLA maps its workspace anew for each call, and faulting that in by 4 KB would cost a fifth of a pass."""
    fields, size = _words(buffer), 2 if pointer(buffer, np.int32)[4] == _BFLOAT16 else 4
    for axis in range(fields[_RANK]):
        size *= _words(fields[_SIDES])[axis]
    start, end = (fields[_DATA] + _HUGE_PAGE - 1) & -_HUGE_PAGE, (fields[_DATA] + size) & -_HUGE_PAGE
    if _addresses()[1] and start < end:
        _call(_addresses()[1], start, end - start, _USE_HUGE_PAGES)


def _task(address: int) -> int:
    """Do one part. Whoever ends the last lets XLA go on."""
    record = _words(address)
    _call(record[_KERNEL], address + 8 * _BUFFERS, _fetch_and_add(record, _BEGUN, 1))
    if _fetch_and_add(record, _LEFT, -1) == 1 and record[_PROMISE]:
        _call(record[_KEEP_PROMISE], _structure(record[_PROMISE]))
    return 0


def _handler(address: int) -> int:
    frame = _words(address)
    if frame[_EXTENSION] and pointer(frame[_EXTENSION], np.int32)[2] == 1:  # XLA only asks for the metadata.
        metadata = pointer(_words(frame[_EXTENSION])[3], np.int32)
        metadata[6], metadata[7], metadata[8] = VERSION[0], VERSION[1], 0
        return 0
    api, operands, results = _words(frame[_API]), moved(frame, _OPERANDS), moved(frame, _RESULTS)
    call, place = pointer(_data(operands, 0), np.int32), _data(results, 0)
    record, parts, task = _words(place), call[1], _addresses()[0]
    for index in range(1, operands[_COUNT]):
        record[_BUFFERS + index - 1] = _data(operands, index)
    for index in range(1, results[_COUNT]):
        record[_BUFFERS + operands[_COUNT] + index - 2] = _data(results, index)
        _ask_for_huge_pages(_words(results[_ITEMS])[index])
    record[_BEGUN], record[_LEFT], record[_KERNEL], record[_PROMISE] = 0, parts, _addresses()[call[0]], 0
    if parts > 1:
        future = _structure(0)
        _call(api[_CREATE_FUTURE], future)
        frame[_FUTURE], record[_PROMISE], record[_KEEP_PROMISE] = future[2], future[2], api[_SET_AVAILABLE]
    for _ in range(parts - 1):
        error = _call(api[_SCHEDULE], _structure(frame[_CONTEXT], task, place))
        if error:  # XLA has no threads to lend.
            _call(api[_DESTROY_ERROR], _structure(error))
            _call(task, place)
    return _call(task, place)


def check_version(header: str) -> None:
    major, minor = (int(re.findall(rf"#define XLA_FFI_API_{part} (\d+)", header)[0]) for part in ("MAJOR", "MINOR"))
    require(
        major == VERSION[0] and minor >= VERSION[1],
        f"this jaxlib's foreign function interface is version {major}.{minor}, and the CPU's kernels are written for "
        f"{VERSION[0]}.{VERSION[1]}: install a JAX that this jaxseg supports, or train with --set form=direct",
    )


def _compiled(function: Any, name: str, arguments: int) -> Any:
    # Numba keys its cache on the function's name and its own file, and would miss a change to the others.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    settings = vars(numba.config)
    machine = f"{vectors.FEATURES} {settings['OPT']}".encode()
    function.__qualname__ = f"{name}_{hashlib.sha256(sources + machine).hexdigest()[:12]}"
    signature = types.int64(*[types.int64] * arguments)
    disabled, settings["DISABLE_JIT"] = settings["DISABLE_JIT"], 0  # Kernels cannot run as Python.
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except Exception:  # There is nowhere to keep it, or what was kept is damaged, and the next process replaces it.
        with suppress(RuntimeError, OSError):
            caching.FunctionCache(function).flush()
        return numba.cfunc(signature, error_model="numpy")(function)
    finally:
        settings["DISABLE_JIT"] = disabled


@cache
def _entry() -> Any:
    check_version(Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())
    task, handler = _compiled(_task, "task", 1), _compiled(_handler, "handler", 1)
    _ADDRESSES[0] = task.address
    if sys.platform == "linux":
        _ADDRESSES[1] = ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0
    return task, handler


@cache
def _target(kernel: Callable[..., None], item: type, slot: int) -> tuple[str, Any]:
    def typed(buffers: int, part: int) -> int:
        kernel(buffers, part, item)
        return 0

    name = f"jaxseg_{kernel.__name__}_{item.__name__}"
    compiled = _compiled(typed, name, 2)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(_entry()[1].address)), platform="cpu")
    _ADDRESSES[slot] = compiled.address
    return name, compiled


def call(
    kernels: Sequence[Any], kernel: Any, dtype: Any, parts: int, buffers: Sequence[Any], *, in_place: bool = False
) -> Any:
    """`kernel`'s results, which are the `buffers` that are only shapes. The first may take the last operand's place.

    A kernel's place among all `kernels` names it alike in every process, as cached programs need.
    """
    results = [buffer for buffer in buffers if isinstance(buffer, jax.ShapeDtypeStruct)]
    operands, aliases = buffers[: -len(results)], {len(buffers) - len(results): 1} if in_place else {}
    wide = np.dtype(dtype).itemsize == 4
    slot = 2 + 2 * kernels.index(kernel) + wide
    with _LOCK:
        name, _ = _target(kernel, np.float32 if wide else np.uint16, slot)
    record = jax.ShapeDtypeStruct((2 * (_BUFFERS + len(buffers)),), np.int32)
    function = jax.ffi.ffi_call(name, [record, *results], vmap_method="sequential", input_output_aliases=aliases)
    return function(np.array([slot, parts], np.int32), *operands)[1:]
