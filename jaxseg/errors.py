"""The one exception that commands turn into a message."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or setting, and the cause."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
