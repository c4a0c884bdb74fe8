"""The look that all figures share."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

WIDTH = 10.0
"""Inches."""
MOST_SHOWN = 12
"""Regions that get a panel each, and classes that get a name in a figure. The page's tables have them all."""
_LINE_LETTERS = 140
INK = "#333a44"

RC_PARAMS: dict[Any, Any] = {
    # Names of cases, configs and classes are the user's, and a $ in one is no formula.
    "text.parse_math": False,
    "text.usetex": False,
    # Journals refuse the default Type 3 fonts.
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.edgecolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 3,
}

# Okabe and Ito's colours, which colour-blind readers can tell apart, then more for long comparisons.
_PALETTE = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"] + [
    to_hex(colormaps["tab20b"](index)) for index in (0, 8, 16, 4, 12, 2, 10, 18, 6, 14)
]


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def panels(count: int, *, columns: int, height: float) -> tuple[Figure, np.ndarray]:
    """A figure of `count` axes, filled row by row, each row `height` inches high."""
    rows = -(-count // columns)
    figure = Figure(figsize=(WIDTH, height * rows + 0.4), layout="constrained")
    return figure, np.array([figure.add_subplot(rows, columns, index + 1) for index in range(count)])


def legend(figure: Figure, entries: dict[str, Artist]) -> None:
    if len(entries) <= 3 * MOST_SHOWN:
        columns = max(min(len(entries), 5, _LINE_LETTERS // (8 + max(map(len, entries), default=0))), 1)
        figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=columns)
