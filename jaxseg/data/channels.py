"""One channel on its way from a file's values to the model's input, and how a scan's channels are joined."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from jaxseg.data import anatomy, background, boxes, hounsfield, intensities, spikes
from jaxseg.data.boxes import Box
from jaxseg.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class Channel:
    """Cropped to its tissue, with a background of 0. The default is a blank one."""

    values: np.ndarray = field(default_factory=lambda: np.zeros((0, 0, 0), np.float32))
    box: Box = field(default_factory=lambda: boxes.whole((0, 0, 0)))
    units: str = "other"
    """Its `hounsfield.likeness`."""
    damage: tuple[str, ...] = ()
    """What was mended, or would have been."""
    blurred: bool = False
    """Whether resampling has blurred the edge of its tissue, so that `values` reach a little beyond it."""
    kind: str = "block"


def clean(volume: np.ndarray, name: str, preprocessing: Preprocessing) -> Channel:
    """Voxels that are not finite become background, in `volume` too."""
    units = hounsfield.likeness(boxes.sample(volume))
    if preprocessing.window(name):
        return Channel(*hounsfield.body(volume), units)
    bad = ~np.isfinite(volume) if volume.dtype.kind == "f" else slice(0)
    if name in preprocessing.unscaled:
        volume[bad] = 0
        return Channel(*background.remove(volume, background.Background()), units)

    exact, blank = background.at_corners(volume), background.on_faces(volume)
    volume[bad] = blank.value
    mended = _mend(volume, blank, units)
    if preprocessing.mend or (blank == exact and not mended.damage):
        return mended
    volume[bad] = exact.value
    return Channel(*background.remove(volume, exact), units, mended.damage or ("an offset background",))


def _mend(volume: np.ndarray, blank: background.Background, units: str) -> Channel:
    values, box = background.remove(volume, blank)
    if not values.size:
        return Channel()
    damage = ["hot voxels"] if spikes.remove(values, blank.value) else []
    if damage:
        values, box = boxes.crop(values, box, values != 0)
    blurred = bool(values.size) and background.has_ringing(values)
    if blurred:
        near = ndimage.maximum_filter(background.solid(values), 3)
        values, box = boxes.crop(values * near, box, near)
    if blurred or blank.ripple:
        damage.append("a faint background")
    return Channel(values, box, units, tuple(damage), blurred)


def with_kind(channel: Channel, name: str, preprocessing: Preprocessing) -> Channel:
    judge = anatomy.kind_of_ct if preprocessing.window(name) else anatomy.kind
    return channel if name in preprocessing.unscaled else replace(channel, kind=judge(channel.values))


def brain_of(channels: Mapping[str, Channel], preprocessing: Preprocessing) -> tuple[np.ndarray, Box, bool]:
    """The brain, its box, and whether it leaves out the skull that some channels have."""
    present = {name: channel for name, channel in channels.items() if channel.values.size}
    if any(map(preprocessing.window, present)):  # air within the body can be labelled too
        box = boxes.union([channel.box for channel in present.values()])
        return np.ones(boxes.shape_of(box), bool), box, False
    givers = list(present.values())
    heads, brains = ([channel for channel in givers if channel.kind.startswith(kind)] for kind in ("head", "brain"))
    stripped = preprocessing.strip and bool(heads and brains) and _voxels(brains) > 0.25 * _voxels(heads, 0.3)
    givers = brains if stripped else givers
    sharp = [channel for channel in givers if not channel.blurred]
    if sharp and len(sharp) < len(givers) and _voxels(sharp, 0.3) > 0.85 * _voxels(givers, 0.3):
        givers = sharp
    box = boxes.union([channel.box for channel in givers])
    brain = np.zeros(boxes.shape_of(box), bool)
    for channel in givers:
        brain[boxes.within(channel.box, box)] |= (
            background.solid(channel.values) if channel.blurred else channel.values != 0
        )
    return *boxes.crop(brain, box, brain), stripped


def _voxels(channels: list[Channel], above: float = 0) -> float:
    """About how many voxels the largest has that are brighter than `above` times its tissue."""
    samples = ((boxes.sample(channel.values), channel.values.size) for channel in channels)
    return max(float(np.mean(abs(sample) > above * background.typical(sample))) * size for sample, size in samples)


def image_of(channels: Mapping[str, Channel], brain: np.ndarray, box: Box, preprocessing: Preprocessing) -> np.ndarray:
    arrays = [boxes.move(channel.values, channel.box, box) for channel in channels.values()]
    image = intensities.standardise(arrays, brain, robust=preprocessing.mend)
    for index, (name, array) in enumerate(zip(channels, arrays, strict=True)):
        window = preprocessing.window(name)
        if channels[name].values.size and not preprocessing.standardises(name):
            for slab in boxes.slabs(brain.shape):
                values = hounsfield.scale(array[slab], window) if window else array[slab].astype(np.float32)
                image[slab, ..., index] = values.clip(-intensities.LARGEST, intensities.LARGEST) * brain[slab]
    return image
