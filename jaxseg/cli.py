"""What every command shares: how it ends."""

import sys
from collections.abc import Callable
from typing import NoReturn

from jaxseg.errors import UserError


def run(main: Callable[[], int]) -> NoReturn:
    """Exit with `main`'s status; a user's mistake or a refusal by the system gives one message and status 2."""
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
