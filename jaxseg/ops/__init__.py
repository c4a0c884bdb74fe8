"""Convolutions and resampling in several forms, each equal to `lax` up to rounding."""

from jaxseg.ops.classes import likeliest, log_softmax, softmax
from jaxseg.ops.forms import Direct, Folded, Form, Plain
from jaxseg.ops.sliced import Sliced

__all__ = ["FORMS", "Form", "choose_form", "likeliest", "log_softmax", "softmax"]

FORMS: dict[str, Form] = {"plain": Plain(), "direct": Direct(), "folded": Folded(), "sliced": Sliced()}


def choose_form(name: str, platform: str) -> Form:
    """The form called `name`, or for "auto" the default on `platform`."""
    if name == "auto":
        name = "sliced" if platform == "cpu" else "folded"
    return FORMS[name]
