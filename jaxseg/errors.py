"""The one exception that commands turn into a message."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or setting, and the cause."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def extra(name: str, purpose: str) -> Iterator[None]:
    """Around the import of a library that only the extra `name` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{purpose} needs {error.name}; install it with: pip install 'jaxseg[{name}]'") from error
