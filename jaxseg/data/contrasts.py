"""Telling that a scan's channels were mixed up, by the shapes of their histograms and how they go together."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Contrasts = tuple[tuple[float, ...], ...]
"""A row for each channel: its skew, the length of its bright tail, then its correlation with each channel."""

_ODDS = 20
"""How much likelier a scan must be with two channels exchanged than as it is."""
_LEAST_SPREAD = 0.02
"""About the error of measuring them on a sample."""
_SAME = 0.999


def measure(samples: Float[np.ndarray, "channel voxel"]) -> Contrasts:
    with np.errstate(all="ignore"):  # A constant channel has none of them, and gets zeros.
        low, middle, high, top = np.quantile(samples, (0.05, 0.5, 0.95, 0.998), axis=1)
        skew, tail = (high + low - 2 * middle) / (high - low), np.log((top - high) / (high - low))
        scaled = (samples - samples.mean(1, keepdims=True)) / samples.std(1, keepdims=True)
        rows = np.column_stack([skew, tail, (scaled[:, None] * scaled).mean(2)])
    return _rounded(np.nan_to_num(rows, posinf=0, neginf=0))


@dataclass(frozen=True)
class Usual:
    """The contrasts of the training scans."""

    channels: tuple[str, ...]
    count: int
    mean: Contrasts
    spread: Contrasts

    @classmethod
    def of(cls, channels: Sequence[str], scans: Sequence[Contrasts]) -> "Usual | None":
        whole = np.array([scan for scan in scans if len(scan) == len(channels)])
        if len(whole) < 3 or len(channels) < 2:
            return None
        return cls(tuple(channels), len(whole), _rounded(whole.mean(0)), _rounded(whole.std(0, ddof=1)))

    def mix_up(self, channels: Sequence[str], contrasts: Contrasts) -> str | None:
        """What seems to have happened to a scan's `channels`, which may be fewer than in training."""
        if len(contrasts) < 2 or not set(channels) <= set(self.channels):
            return None
        known = [self.channels.index(name) for name in channels]
        mean, spread = _among(self.mean, known), np.maximum(_among(self.spread, known), _LEAST_SPREAD)

        def surprise(*exchanged: int) -> float:
            """-log likelihood, by Student's t for each figure, since a few scans say little about its spread."""
            order = np.arange(len(channels))
            order[list(exchanged)] = exchanged[::-1]
            squares = ((_among(contrasts, order.tolist()) - mean) / spread) ** 2 / (self.count - 1 / self.count)
            return self.count / 2 * np.log1p(squares).sum()

        pairs = list(itertools.combinations(range(len(channels)), 2))
        for a, b in pairs:
            if contrasts[a][2 + b] >= _SAME > self.mean[known[a]][2 + known[b]]:
                return f"its {channels[a]} and {channels[b]} are the same scan"
        a, b = min(pairs, key=lambda pair: surprise(*pair))
        swapped = surprise() - surprise(a, b) > np.log(_ODDS)
        return f"its {channels[a]} and {channels[b]} seem to be swapped" if swapped else None


def _among(contrasts: Contrasts, channels: list[int]) -> np.ndarray:
    """The figures of some channels, in that order, with each correlation once."""
    rows = np.array(contrasts)[channels]
    return np.concatenate([rows[:, :2].ravel(), rows[:, 2:][:, channels][np.triu_indices(len(channels), 1)]])


def _rounded(rows: np.ndarray) -> Contrasts:
    return tuple(map(tuple, rows.astype(float).round(3).tolist()))
