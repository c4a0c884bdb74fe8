"""Frozen dataclasses as JSON data that is the same in every process, and back."""

import dataclasses
import functools
import types
import typing
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxseg.errors import require

UNIONS = (typing.Union, types.UnionType)
USER = "user:"
"""Begins the title of whatever jaxseg does not ship."""
_PLAIN = str | int | float | None | np.ndarray | np.generic


def field_names(settings: Any) -> list[str]:
    # A Flax module has two fields that say where it is used, and not what it is.
    hidden = ("parent", "name") if hasattr(settings, "is_initializing") else ()
    return [field.name for field in dataclasses.fields(settings) if field.name not in hidden]


def field_types(kind: type) -> dict[str, Any]:
    """`Any` for the fields of a user's class whose annotations name what is not imported."""
    hints: dict[str, Any] = defaultdict(lambda: Any)
    for ancestor in kind.__mro__:
        with suppress(NameError):
            return hints | typing.get_type_hints(ancestor)
    return hints


def shipped(base: type) -> list[type]:
    """jaxseg's own subclasses of `base`."""
    children: list[type] = base.__subclasses__()
    return [kind for child in children if child.__module__.startswith("jaxseg.") for kind in (child, *shipped(child))]


def title(value: Any) -> str:
    """A shipped class or function goes by its bare name, so that moving it does not orphan stored runs."""
    definition = value if hasattr(value, "__qualname__") else type(value)
    is_shipped = str(getattr(definition, "__module__", None)).startswith("jaxseg.")
    return definition.__qualname__ if is_shipped else USER + definition.__qualname__


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def describe(value: Any) -> Any:
    if is_record(value):
        return {"type": title(type(value))} | {name: describe(getattr(value, name)) for name in field_names(value)}
    if isinstance(value, functools.partial):
        return describe({"type": value.func, "args": value.args} | value.keywords)
    if isinstance(value, dict):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value if isinstance(value, _PLAIN) else title(value)


def parts(value: Any) -> Iterator[Any]:
    """The dataclasses in `value`, and all else that a description only names, to any depth."""
    if isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts(item)
    elif not isinstance(value, _PLAIN):
        yield value
        if is_record(value):
            yield from parts([getattr(value, name) for name in field_names(value)])


def restore(kind: Any, stored: Any, known: Sequence[Any] = ()) -> Any:
    """The value of type `kind` that `stored` describes. A function, or a user's class, must be among `known`."""
    if typing.get_origin(kind) in UNIONS:
        kind = typing.get_args(kind)[0]
    if kind in (str, dict[str, Any]):
        return stored
    for value in known:
        if callable(value) and describe(value) == stored:
            return value
    items = [item for item in typing.get_args(kind) if item is not ...] or [Any]
    if isinstance(stored, list):
        return tuple(restore(items[index % len(items)], item, known) for index, item in enumerate(stored))
    if not isinstance(stored, dict):
        return stored
    if not dataclasses.is_dataclass(kind) and ("type" not in stored or typing.get_origin(kind) is dict):
        return {key: restore(items[-1], item, known) for key, item in stored.items()}
    return _restore_record(kind, stored, known)


def _restore_record(kind: Any, stored: dict[str, Any], known: Sequence[Any]) -> Any:
    if name := stored.get("type"):
        classes = [*map(type, filter(is_record, known)), *([kind, *shipped(kind)] if isinstance(kind, type) else [])]
        kind = next((each for each in classes if title(each) == name), None)
        require(kind, f"{name.removeprefix(USER)} is not shipped; give the --config that defines it")
    # The likest known one supplies the fields that JSON cannot hold.
    alike = [value for value in known if type(value) is kind]
    base = min(alike, key=lambda value: len(differences(describe(value), stored)), default=None)
    same, hints = describe(base) or {"type": name}, field_types(kind)
    fields = {key: restore(hints[key], item, known) for key, item in stored.items() if same.get(key, ...) != item}
    # A setting that is newer than the record has the default, which is how jaxseg behaved without it.
    newer = (field for field in dataclasses.fields(kind) if field.name in same.keys() - stored.keys())
    fields |= {field.name: field.default for field in newer if field.default is not dataclasses.MISSING}
    return kind(**fields) if base is None else dataclasses.replace(base, **fields) if fields else base


def flatten(description: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A description's values by dotted name."""
    flat: dict[str, Any] = {}
    for key, value in description.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """The dotted names at which two descriptions differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [found for key in old | new for found in differences(old.get(key), new.get(key), f"{path}{key}.")]
    return [] if old == new else [path.rstrip(".")]
