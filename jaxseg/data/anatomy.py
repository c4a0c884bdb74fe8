"""What a channel shows: a brain alone, or a head around it. Channels have a background of 0."""

import numpy as np

from jaxseg.data import background, boxes, hounsfield

FILLED = 0.8
"""A brain fills about half of its box, and a scan without a blank background nearly all."""


def kind(channel: np.ndarray) -> str:
    """One of the values of `Traits.kind`."""
    values = boxes.sample(channel)
    tissue = values[values != 0]
    if not tissue.size:
        return "block"
    black = min(0.0, float(np.quantile(tissue, 0.02)))  # below 0 if it was standardised
    level, filled = background.typical(tissue - black) or 1, tissue.size >= FILLED * values.size
    sampled = [boxes.lines(channel, axis) for axis in range(3)]
    sampled = [np.where(lines != 0, (lines - black) / np.float32(level), 0) for lines in sampled]
    air = sum(np.count_nonzero(lines[~boxes.between(lines > 0.3)]) for lines in sampled)
    if air > (0.25 if filled else 0.45) * sum(map(np.count_nonzero, sampled)):
        return "head in air"
    if sum(_crosses_skull(lines[:, ::way]) for lines in sampled for way in (1, -1)) >= 3:
        return "head"
    return "block" if filled else "brain"


def _crosses_skull(lines: np.ndarray) -> bool:
    """Whether most lines that enter the tissue head-on meet bright scalp, then dark bone, then brain."""
    lengths = boxes.between(lines > 0.3).sum(1)
    if lengths.max() < 12:
        return False
    central = lengths >= 0.8 * np.quantile(lengths[lengths > 0], 0.95)
    depths = (lines[central] > 0.3).argmax(1)[:, None] + np.arange(max(2, lengths[central].min() // 2))
    profile = np.median(np.take_along_axis(lines[central], depths.clip(max=lines.shape[1] - 1), 1), axis=0)
    outer, inner = np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1]
    dark = (profile < 0.6 * np.minimum(outer, inner)) & (outer > 0.55)
    return bool(dark[: len(dark) // 2 + 1].any())


def kind_of_ct(channel: np.ndarray) -> str:
    values = boxes.sample(channel) + hounsfield.OFFSET
    return "head" if np.sum(values > hounsfield.BONE) > 0.02 * np.sum(values > -200) else "brain"
