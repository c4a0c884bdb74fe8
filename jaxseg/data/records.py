"""Frozen dataclasses as JSON data that is the same in every process, and back."""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxseg.errors import require

UNIONS = (typing.Union, types.UnionType)


def field_names(settings: Any) -> list[str]:
    # A Flax module has two fields that say where it is used, and not what it is.
    hidden = ("parent", "name") if hasattr(settings, "is_initializing") else ()
    return [field.name for field in dataclasses.fields(settings) if field.name not in hidden]


def shipped(base: type) -> list[type]:
    """jaxseg's own subclasses of `base`."""
    children: list[type] = base.__subclasses__()
    return [kind for child in children if child.__module__.startswith("jaxseg.") for kind in (child, *shipped(child))]


def title(value: Any) -> str:
    """A shipped class or function goes by its bare name, so that moving it does not orphan stored runs."""
    definition = value if hasattr(value, "__qualname__") else type(value)
    return definition.__qualname__ if definition.__module__.startswith("jaxseg.") else f"user:{definition.__qualname__}"


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def describe(value: Any) -> Any:
    if _is_record(value):
        return {"type": title(type(value))} | {name: describe(getattr(value, name)) for name in field_names(value)}
    if isinstance(value, functools.partial):
        return describe({"type": value.func, "args": value.args} | value.keywords)
    if isinstance(value, dict):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    return title(value)


def parts(value: Any) -> Iterator[Any]:
    """`value`, and all that its fields hold, to any depth."""
    yield value
    for name in field_names(value) if _is_record(value) else ():
        yield from parts(getattr(value, name))


def restore(kind: Any, stored: Any, known: Sequence[Any] = ()) -> Any:
    """The value of type `kind` that `stored` describes. A function, or a user's class, must be among `known`."""
    if kind == dict[str, Any]:
        return stored
    for value in known:
        if callable(value) and describe(value) == stored:
            return value
    if typing.get_origin(kind) in UNIONS:
        kind = typing.get_args(kind)[0]
    arguments = typing.get_args(kind)
    if isinstance(stored, list):
        kinds = arguments if len(arguments) == len(stored) and ... not in arguments else (*arguments, Any)[:1]
        return tuple(restore(kinds[index % len(kinds)], item, known) for index, item in enumerate(stored))
    if not isinstance(stored, dict):
        return stored
    if not dataclasses.is_dataclass(kind) and ("type" not in stored or typing.get_origin(kind) is dict):
        return {key: restore((Any, *arguments)[-1], item, known) for key, item in stored.items()}
    classes = [*map(type, filter(_is_record, known)), *([kind, *shipped(kind)] if isinstance(kind, type) else [])]
    found = [each for each in classes if title(each) == stored["type"]] if "type" in stored else [kind]
    require(found, f"{str(stored.get('type')).removeprefix('user:')} is not shipped; give the --config that defines it")
    # A known one has the fields that JSON cannot hold.
    alike: list[Any] = [(describe(value), value) for value in known if type(value) is found[0]]
    own, base = min(alike, key=lambda pair: len(differences(pair[0], stored)), default=({}, None))
    hints, changed = typing.get_type_hints(found[0]), [name for name in stored if own.get(name, ...) != stored[name]]
    fields = {name: restore(hints[name], stored[name], known) for name in changed if name != "type"}
    return found[0](**fields) if base is None else dataclasses.replace(base, **fields)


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
