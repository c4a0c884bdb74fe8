"""How much work a run has time for. It is reckoned, not timed, so that one machine always makes the same plan."""

import jax

from jaxseg.data.files import cores
from jaxseg.devices.parallel import on_leader

_CARD = 50
"""A card over two cores. It is a cautious guess, which no card has checked."""


def of(minutes: float | None) -> float:
    """Over that of ten minutes on two cores. Without minutes, a card is given ten, and a CPU has the effort 1."""
    if jax.default_backend() != "cpu":
        return _CARD * jax.device_count() * (minutes or 10) / 10
    # A small network keeps many cores less busy than few.
    return minutes / 10 * on_leader(lambda: (cores() / 2) ** 0.75) if minutes else 1
