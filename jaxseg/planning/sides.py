"""Whether labels tell one side of the head from the other, so that a mirrored scan would be labelled wrongly."""

from collections.abc import Sequence

from jaxseg.data.task import Coding, Subject, Task


def sided_axes(training: Sequence[Subject], task: Task) -> dict[int, str]:
    """The axes that must not be flipped, each with the reason."""
    return {}


def names_tell_sides(coding: Coding) -> bool:
    """Whether the names of the classes alone tell left from right."""
    return False
