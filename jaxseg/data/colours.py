"""The colour of each class, in figures and pages alike."""

# Okabe and Ito's, which colour-blind readers can tell apart, then ten of Matplotlib's tab20b.
_PALETTE = ["#d55e00", "#009e73", "#f0c800", "#56b4e9", "#cc79a7", "#0072b2", "#393b79", "#8c6d31"]
_PALETTE += ["#7b4173", "#637939", "#843c39", "#6b6ecf", "#e7ba52", "#ce6dbd", "#b5cf6b", "#d6616b"]


def class_colour(index: int) -> str:
    return _PALETTE[(index - 1) % len(_PALETTE)] if index else "#8a929c"
