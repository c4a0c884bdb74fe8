"""`--set`: changing one value of nested frozen dataclasses, from text."""

import ast
import dataclasses
import difflib
import typing
from typing import Any, TypeVar

from jaxseg import losses
from jaxseg.data.records import UNIONS, field_names, field_types, shipped
from jaxseg.errors import UserError

T = TypeVar("T")


def override(settings: T, assignment: str) -> T:
    """Apply one `dotted.key=value`."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise UserError(f"--set {assignment}: expected key=value")
    try:
        return _replace(settings, key.strip().split("."), text.strip())
    except UserError as error:
        raise UserError(f"--set {assignment}: {error}") from error


def _replace(settings: Any, path: list[str], text: str) -> Any:
    name, *rest = path
    names = field_names(settings) if dataclasses.is_dataclass(settings) else []
    if name not in names:
        close = difflib.get_close_matches(name, names, 1)
        hint = f"did you mean '{close[0]}'?" if close else f"the settings here are: {', '.join(names) or 'none'}"
        raise UserError(f"there is no setting '{name}'; {hint}")
    value, kind = getattr(settings, name), field_types(type(settings))[name]
    part = next(iter(typing.get_args(kind)), None) if typing.get_origin(kind) in UNIONS else kind
    if rest and value is None:
        raise UserError(f"{name} is off in this config; {name}=true ahead of this turns it on")
    if rest:
        value = _replace(value, rest, text)
    elif not (isinstance(part, type) and dataclasses.is_dataclass(part)):
        value = _parse(text, kind)
    elif part is not kind and text.lower() in ("none", "false"):
        value = None
    else:
        value = _choose(text, part, value)
    return dataclasses.replace(settings, **{name: value})


def _choose(text: str, base: type, old: Any) -> Any:
    """The shipped part that `text` names, with the settings of `old` that every such part has."""
    choices = {kind.__name__.lower(): kind for kind in shipped(base)} or {"true": base}
    if text.lower() not in choices:
        names = sorted(kind.__name__ for kind in choices.values()) if len(choices) > 1 else ["true", "false"]
        raise UserError(f"the choices are: {', '.join(names)}")
    if type(old) is choices[text.lower()]:
        return old
    shared = {field.name for field in dataclasses.fields(base)}
    try:
        return choices[text.lower()](
            **{name: getattr(old, name) for name in field_names(old) if name in shared} if old else {}
        )
    except TypeError:
        raise UserError("this has no defaults, so set it in a config file") from None


def _parse(text: str, kind: Any) -> Any:
    if typing.get_origin(kind) is typing.Literal and text in typing.get_args(kind):
        return text
    if kind == losses.Loss:
        if text not in losses.SHIPPED:
            raise UserError(f"the losses are: {', '.join(losses.SHIPPED)}")
        return losses.SHIPPED[text]
    try:
        value = ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(text.lower(), text))
    except (ValueError, SyntaxError):
        value = text
    try:
        return _conform(value, kind)
    except TypeError:
        expected = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
        raise UserError(f"expected {expected}") from None


def _conform(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in UNIONS:
        return None if value is None and type(None) in arguments else _conform(value, arguments[0])
    if origin is tuple:
        items = value if isinstance(value, tuple | list) else [value] * (1 if ... in arguments else len(arguments))
        if ... in arguments or len(items) == len(arguments):
            return tuple(_conform(item, arguments[0]) for item in items)
    if kind is float and type(value) in (int, float):
        return float(value)
    if type(value) is kind or kind is Any or (origin is typing.Literal and value in arguments):
        return value
    raise TypeError
