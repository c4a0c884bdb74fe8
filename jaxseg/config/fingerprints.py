"""Noticing that a user's own functions and classes have changed: in a config, a module or a notebook."""

import ast
import dataclasses
import dis
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from jaxseg.data import records

_STACK = ("jaxseg", "jax", "jaxlib", "flax", "optax", "numpy", *sys.stdlib_module_names)
_WRAPPED = ("__wrapped__", "wrapped", "func", "args", "keywords", "fget", "__func__", "__self__", "jvp", "fwd", "bwd")
"""Where decorators, partials, properties, methods and custom derivatives keep what they were given."""


def digest(facts: object) -> str:
    return f"{zlib.crc32(str(facts).encode()):08x}"


def of_file(path: Path) -> str:
    """Comments do not count."""
    return digest(ast.unparse(ast.parse(path.read_bytes())))


def of_parts(config: object) -> dict[str, str]:
    """For each function, class or object of the user's in `config`, a digest of its code and of what that refers to."""
    facts: dict[str, list[object]] = defaultdict(list)
    for part in records.parts(config):
        title = records.title(part.func if isinstance(part, partial) else part)
        if title.startswith(records.USER) or isinstance(part, partial):
            # A dataclass's fields are settings, which are compared one by one.
            code = type(part) if records.is_record(part) else part
            facts[title.removeprefix(records.USER)] += _Reader(_module_of(code)).facts(code)
    return {name: digest(found) for name, found in facts.items()}


def is_library(module: str) -> bool:
    folders = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    installed = module != "__main__" and ("site-packages" in folders or "dist-packages" in folders)
    return installed or module.partition(".")[0] in _STACK


def _module_of(value: Any) -> str:
    # A decorator's wrapper claims the module of what it wraps.
    name = value.__globals__.get("__name__") if isinstance(value, FunctionType) else getattr(value, "__module__", None)
    return str(name or type(value).__module__)


class _Reader:
    """Follows references through the user's code, and stops at libraries, which may be upgraded."""

    def __init__(self, home: str) -> None:
        """The module `home` is the user's even if it is installed."""
        self._home = None if home.partition(".")[0] in _STACK else home
        self._seen: dict[object, object] = {}

    def _is_own(self, module: str) -> bool:
        return module == self._home or not is_library(module)

    def facts(self, value: Any, names: tuple[str, ...] = ()) -> Iterator[object]:
        """`names` are the attributes that the code which refers to `value` may read from a module."""
        if isinstance(value, str | bytes | Number | Enum | range | slice | np.dtype | None):
            yield repr(value)
        elif isinstance(value, dict | tuple | list):
            for item in value.items() if isinstance(value, dict) else value:
                yield from self.facts(item, names)
        elif isinstance(value, set | frozenset):
            yield sorted(repr(list(_Reader("builtins").facts(item))) for item in value)
        elif hasattr(type(value), "tolist"):
            yield value.tolist()
        elif (visit := (value.__name__, names) if isinstance(value, ModuleType) else id(value)) not in self._seen:
            self._seen[visit] = value  # Held, so that no other object gets its id.
            yield from self.facts(self._contents(value, names), _names(value) or names)

    def _contents(self, value: Any, names: tuple[str, ...]) -> list[Any]:
        if isinstance(value, ModuleType):
            own = vars(value) if self._is_own(value.__name__) else {}
            return [own[name] for name in names if name in own and not name.startswith("__")]
        if isinstance(value, CodeType):
            return [(step.opname, step.argval) for step in _steps(value)]
        wrapped = [getattr(value, name) for name in _WRAPPED if hasattr(value, name)]
        if not self._is_own(_module_of(value)) and not isinstance(value, SimpleNamespace):
            return wrapped or [records.title(value)]
        if isinstance(value, FunctionType):
            return _of_function(value)
        if isinstance(value, type):
            # A dataclass's other special methods are generated from its fields.
            special = "__call__", "__post_init__" if dataclasses.is_dataclass(value) else "__init__"
            members = {name: each for name, each in vars(value).items() if name in special or not name.startswith("__")}
            return [value.__bases__, sorted(members.items())]
        kind = type(value)
        if wrapped and not self._is_own(kind.__module__):
            return wrapped
        state = getattr(value, "__dict__", {}).items()
        return [kind, {name: each for name, each in state if not isinstance(getattr(kind, name, 0), cached_property)}]


def _of_function(function: FunctionType) -> list[Any]:
    """Its code and all that the code takes from outside: defaults, globals, enclosed variables and imports."""
    found: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    scope = function.__globals__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that was never assigned.
            found.append(cell.cell_contents)
    for code in _codes(function.__code__):
        steps = _steps(code)
        for place, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not step.argval.startswith("__"):
                found.append(scope.get(step.argval))
            elif step.opname == "IMPORT_NAME":
                level, wanted = steps[place - 2].argval, steps[place - 1].argval
                with suppress(ImportError):
                    found.append(__import__(step.argval, scope, None, wanted, level))
    return found


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in _codes(inner))]


def _names(value: Any) -> tuple[str, ...]:
    codes = _codes(value.__code__) if isinstance(value, FunctionType) else []
    return tuple(name for code in codes for name in code.co_names)
