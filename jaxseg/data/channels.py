"""One channel on its way from a file's values to the model's input, and how a scan's channels are joined."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy

from jaxseg.data import anatomy, background, boxes, hounsfield, intensities, spikes
from jaxseg.data.boxes import Box
from jaxseg.data.preprocessing import Preprocessing

HOT = "hot voxels"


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
    windowed: bool = False
    """Whether it is prepared as CT."""

    @cached_property
    def lit(self) -> float:
        """About how many of its voxels are plainly tissue."""
        return anatomy.lit_share(self.values) * self.values.size


def clean(volume: np.ndarray, name: str, preprocessing: Preprocessing) -> Channel:
    """Voxels that are not finite become background, in `volume` too."""
    units = hounsfield.likeness(boxes.sample(volume))
    if preprocessing.window(name):
        return Channel(*hounsfield.body(volume), units, windowed=True)
    bad = ~np.isfinite(volume) if volume.dtype.kind == "f" else slice(0)
    if name in preprocessing.unscaled:
        volume[bad] = 0
        return Channel(*background.remove(volume, background.Background()), units)

    exact, blank = background.at_corners(volume), background.on_faces(volume)
    volume[bad] = blank.value
    mended = _mend(volume, blank, units, preprocessing.peaks)
    if preprocessing.mend or (blank == exact and not mended.damage):
        return mended
    volume[bad] = exact.value
    return Channel(*background.remove(volume, exact), units, mended.damage or ("an offset background",))


def _mend(volume: np.ndarray, blank: background.Background, units: str, peaks: bool) -> Channel:
    values, box = background.remove(volume, blank)
    if not values.size:
        return Channel()
    damage = [HOT] if spikes.remove(values, blank.value, peaks) else []
    if damage:
        values, box = boxes.crop(values, box, values != 0)
    blurred = bool(values.size) and background.has_ringing(values)
    if blurred:
        near = scipy.ndimage.maximum_filter(background.solid(values), 3)
        values, box = boxes.crop(values * near, box, near)
    if blurred or blank.ripple:
        damage.append("a faint background")
    return Channel(values, box, units, tuple(damage), blurred)


def has_peaks(volume: np.ndarray) -> bool:
    """Whether some of its tissue is bright enough to pass for hot voxels, and yet could be a lesion."""
    blank = background.on_faces(volume)
    values, _ = background.remove(np.where(np.isfinite(volume), volume, np.float32(blank.value)), blank)
    spikes.remove(values, blank.value, peaks=True)
    return spikes.remove(values, blank.value) > 0


def with_kind(channel: Channel, name: str, preprocessing: Preprocessing) -> Channel:
    if name in preprocessing.unscaled:
        return channel
    return replace(
        channel, kind=anatomy.kind_of_ct(channel.values) if channel.windowed else anatomy.kind(channel.values, name)
    )


def brain_of(channels: Mapping[str, Channel], preprocessing: Preprocessing) -> tuple[np.ndarray, Box, bool]:
    """The brain, its box, and whether it leaves out the skull that some channels have."""
    givers = [channel for channel in channels.values() if channel.values.size]
    if any(channel.windowed for channel in givers):  # air within the body can be labelled too
        box = boxes.union([channel.box for channel in givers])
        return np.ones(boxes.shape_of(box), bool), box, False
    stripped = _stripped_among_heads(givers) if preprocessing.strip else []
    givers = stripped or givers
    sharp = [channel for channel in givers if not channel.blurred]
    if 0 < len(sharp) < len(givers) and _most_tissue(sharp) > 0.85 * _most_tissue(givers):
        givers = sharp
    box = boxes.union([channel.box for channel in givers])
    brain = np.zeros(boxes.shape_of(box), bool)
    for channel in givers:
        brain[boxes.within(channel.box, box)] |= (
            background.solid(channel.values) if channel.blurred else channel.values != 0
        )
    return *boxes.crop(brain, box, brain), bool(stripped)


def _stripped_among_heads(channels: list[Channel]) -> list[Channel]:
    """The channels that hold a whole brain and no more, if others hold a head."""
    heads = [channel for channel in channels if channel.kind.startswith("head")]
    # One that is as large as a head with a blank background is that head, though its skull may not show.
    blanked = min((np.count_nonzero(head.values) for head in heads if head.kind == "head"), default=np.inf)
    brains = [
        one for one in channels if heads and one.kind == "brain" and np.count_nonzero(one.values) < 0.85 * blanked
    ]
    return brains if brains and _most_tissue(brains) > 0.25 * _most_tissue(heads) else []


def _most_tissue(channels: list[Channel]) -> float:
    return max(channel.lit for channel in channels)


def image_of(channels: Mapping[str, Channel], brain: np.ndarray, box: Box, preprocessing: Preprocessing) -> np.ndarray:
    arrays = [boxes.move(channel.values, channel.box, box) for channel in channels.values()]
    image = intensities.standardise(arrays, brain, robust=preprocessing.mend and not preprocessing.peaks)
    for index, (name, array) in enumerate(zip(channels, arrays, strict=True)):
        window = preprocessing.window(name)
        if channels[name].values.size and not preprocessing.standardises(name):
            for slab in boxes.slabs(brain.shape):
                values = hounsfield.scale(array[slab], window) if window else array[slab].astype(np.float32)
                image[slab, ..., index] = values.clip(-intensities.LARGEST, intensities.LARGEST) * brain[slab]
    return image
