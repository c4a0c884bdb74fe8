"""What a channel shows: a brain alone, or a head around it. Channels have a background of 0."""

import numpy as np

from jaxseg.data import background, boxes, hounsfield

FILLED = 0.8
"""A brain fills about half of its box, and a scan without a blank background nearly all."""


def kind(channel: np.ndarray, name: str) -> str:
    """One of the values of `Traits.kind`."""
    values = boxes.sample(channel)
    tissue = values[values != 0]
    if not tissue.size:
        return "block"
    black = min(0.0, float(np.quantile(tissue, 0.02)))  # below 0 if it was standardised
    level, filled = background.typical(tissue - black) or 1, tissue.size >= FILLED * values.size
    sampled = [boxes.lines(channel, axis) for axis in range(3)]
    sampled = [(lines != 0) * (lines - black) / np.float32(level) for lines in sampled]
    inner = [boxes.between(lines > 0.3) for lines in sampled]
    air = sum(np.count_nonzero(lines[~inside]) for lines, inside in zip(sampled, inner, strict=True))
    if air > (0.25 if filled else 0.45) * sum(map(np.count_nonzero, sampled)):
        return "head in air"
    profiles = [side for lines, inside in zip(sampled, inner, strict=True) for side in _inwards(lines, inside)]
    scalp = max(0.55, -1.15 * black / level)  # resampling blends a standardised brain's edge with 0, its mean
    fatty = name == "t1" and not filled
    # Three sides of the six are enough: the face and the neck are no shells, and a field of view may cut others off.
    if sum(_has_bone(profile, scalp) or (fatty and _has_fat(profile, scalp)) for profile in profiles) >= 3:
        return "head"
    return "block" if filled else "brain"


def _inwards(lines: np.ndarray, inside: np.ndarray) -> list[np.ndarray]:
    """From either end to the middle, the median intensity at each depth of the lines that meet the tissue head-on."""
    lengths = inside.sum(1)
    long = np.sort(lengths[lengths >= 12])
    if not long.size:
        return []
    central = lengths >= 0.8 * long[int(0.95 * long.size)]
    first, depths = inside[central].argmax(1)[:, None], np.arange(lengths[central].min() // 2)
    sides = first + depths, first + lengths[central, None] - 1 - depths
    return [np.sort(np.take_along_axis(lines[central], side, 1), axis=0)[len(first) // 2] for side in sides]


def _has_fat(profile: np.ndarray, scalp: float) -> bool:
    """In T1 the cortex is darker than what it covers, and only the scalp is brighter."""
    return bool(profile[: len(profile) // 4].max() > 1.35 * max(profile[len(profile) // 2 :].max(), scalp))


def _has_bone(profile: np.ndarray, scalp: float) -> bool:
    """A dark shell between a bright one and the brain."""
    outer, inner = np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1]
    dark = (profile < 0.6 * np.minimum(outer, inner)) & (outer > scalp)
    return bool(dark[: len(dark) // 2 + 1].any())


def lit_share(channel: np.ndarray) -> float:
    """The share of its voxels that are neither background nor as dark as air, bone and fluid can be."""
    values = boxes.sample(channel)
    black = min(0.0, float(values.min()))
    return float(np.mean((values != 0) & (values - black > 0.4 * background.typical(values[values != 0] - black))))


def kind_of_ct(channel: np.ndarray) -> str:
    values = boxes.sample(channel) + hounsfield.OFFSET
    return "head" if np.sum(values > hounsfield.BONE) > 0.02 * np.sum(values > -200) else "brain"
