"""CT, whose values mean the same in every scan."""

from collections.abc import Iterable

import numpy as np
import scipy

from jaxseg.data import background, boxes, spikes
from jaxseg.data.preprocessing import Window

AIR = -1000
OFFSET = AIR - 1
"""Taken from a CT channel while it is prepared, so that as in the others 0 is the blank beyond the scan."""
BONE = 300
_NOT_AIR = -500


def likeness(values: np.ndarray) -> str:
    """Of a sample of a scan: "ct" if air and soft tissue have CT's values, "possible" if either has, or "other"."""
    values = values[np.isfinite(values) & (values != 0)]
    body = values[values > _NOT_AIR]
    if not body.size:
        return "other"
    air = np.mean(values < -900) > 0.02
    soft = np.mean((body > -130) & (body < 100)) > 0.45 and np.ptp(np.quantile(body, (0.01, 0.99))) > 10
    if air and soft:
        return "ct"
    return "possible" if air or (soft and np.mean(body < -5) > 0.002) else "other"


def body(volume: np.ndarray) -> tuple[np.ndarray, boxes.Box]:
    """The box of all that is denser than air, less OFFSET, and that box. Padding of any value becomes air."""
    result = boxes.copy_across(np.empty(volume.shape, np.float32), volume)
    padding = background.at_corners(volume).value
    if padding > AIR and volume[0, 0, 0] == padding and np.mean(boxes.sample(volume) < -900) > 0.02:
        pieces, _ = scipy.ndimage.label(result == padding)
        result[np.isin(pieces, pieces[np.ix_([0, -1], [0, -1], [0, -1])]) & (pieces > 0)] = AIR
    result[~np.isfinite(result) | (result < AIR)] = AIR
    result -= OFFSET
    spikes.remove(result, OFFSET)
    return boxes.crop(result, boxes.whole(result.shape), result > _NOT_AIR - OFFSET)


def scale(channel: np.ndarray, window: Window) -> np.ndarray:
    """From values less OFFSET. None comes out as 0, which samplers take for the outside of a scan."""
    values = (np.clip(channel + np.float32(OFFSET), window.low, window.high) - window.centre) / window.unit
    return np.where(abs(values) < 1e-4, 1e-4, values)


def fit(provisional: Window, labelled: Iterable[np.ndarray]) -> Window:
    """The window for the labelled voxels of each case, as `provisional` scaled them.

    As in nnU-Net it follows their 0.5th and 99.5th percentiles, but is wider, to show the tissue around them too.
    """
    values = np.concatenate([each[:: 1 + each.size // 10_000] for each in labelled], dtype=np.float64)
    if not values.size:
        return provisional
    values = values * provisional.unit + provisional.centre
    low, high = np.quantile(values, (0.005, 0.995))
    margin, values = max(high - low, 80) / 2, values.clip(low, high)
    fitted = max(low - margin, AIR), high + margin, values.mean(), max(values.std(), margin / 2)
    return Window(provisional.channel, *(float(round(value)) for value in fitted))
