"""Noticing that a user's own functions and classes have changed: in a config, a module or a notebook."""

import ast
import dataclasses
import dis
import functools
import importlib
import inspect
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from jaxseg import __version__
from jaxseg.config.schema import Config
from jaxseg.data import records

_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib"))


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def of_file(path: Path) -> str:
    """Comments do not count."""
    return _digest(ast.unparse(ast.parse(path.read_bytes())))


def of_release(shipped: Path) -> str:
    return _digest(repr([__version__, records.describe(Config()), *map(of_file, sorted(shipped.glob("*.py")))]))


def of_parts(config: Config) -> dict[str, str]:
    """For each function or class of the user's in `config`, a digest of its code and of what that refers to."""
    parts = (part.func if isinstance(part, functools.partial) else part for part in records.parts(config))
    own = [
        part for part in parts if (callable(part) or dataclasses.is_dataclass(part)) and "user:" in records.title(part)
    ]
    return {records.title(part): _digest(repr(list(_facts(part, (), [], top=True)))) for part in own}


def is_library(module: str | None) -> bool:
    package = (module or "builtins").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and (package in ("jaxseg", *sys.stdlib_module_names) or file.startswith(_LIBRARIES))


def _facts(value: Any, names: tuple[str, ...], seen: list[Any], top: bool = False) -> Iterator[Any]:
    """`names` are the attributes that the code which refers to `value` may read from it."""
    if isinstance(value, dict | tuple | list | functools.partial):
        items = (value.func, value.args, value.keywords) if isinstance(value, functools.partial) else value
        for item in items.items() if isinstance(items, dict) else items:
            yield from _facts(item, names, seen)
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, ModuleType):
        if not is_library(value.__name__):
            yield from _facts([vars(value)[name] for name in names if name in vars(value)], (), seen)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        yield from _facts(value.co_consts, names, seen)
    elif isinstance(value, str | bytes | int | float | None):
        yield value
    elif hasattr(value, "tolist") and not isinstance(value, type):
        yield value.tolist()
    elif not any(value is earlier for earlier in seen):
        seen.append(value)
        yield from _facts(_contents(value, top), _names(value), seen)


def _contents(value: Any, top: bool) -> list[Any]:
    value = inspect.unwrap(getattr(value, "fget", value))
    if is_library(getattr(value, "__module__", None)) and not top:
        return [records.title(value)]
    if isinstance(value, type):
        members = [vars(kind).items() for kind in value.__mro__ if kind is value or not is_library(kind.__module__)]
        return [
            member for items in members for name, member in items if name == "__call__" or not name.startswith("__")
        ]
    if not isinstance(value, FunctionType):
        # A config's own values are compared one by one, and some of them may change.
        return [type(value), {} if top and dataclasses.is_dataclass(value) else getattr(value, "__dict__", {})]
    code, imported = value.__code__, []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):
                imported.append(importlib.import_module(instruction.argval))
    constants = tuple(None if constant == value.__doc__ else constant for constant in code.co_consts)
    read = [value.__globals__[name] for name in _names(value) if name in value.__globals__]
    enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
    return [code.replace(co_consts=constants), value.__defaults__, value.__kwdefaults__, read, enclosed, imported]


def _names(value: Any) -> tuple[str, ...]:
    code = value if isinstance(value, CodeType) else getattr(inspect.unwrap(value), "__code__", None)
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)] if code else []
    return (*code.co_names, *(name for inner in nested for name in _names(inner))) if code else ()
