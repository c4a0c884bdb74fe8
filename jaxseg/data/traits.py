"""What kind of scan this is, and what kinds a model was trained on."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxseg.data import anatomy, boxes
from jaxseg.data.channels import Channel
from jaxseg.data.contrasts import Contrasts, Usual, measure

_KINDS = {
    "head in air": "heads with the air around them",
    "head": "heads with their skulls",
    "brain": "skull-stripped brains",
    "block": "blocks of tissue without a background",
}
HUMAN_BRAIN_ML = 700, 2100
"""The upper end allows for a loose strip, or a brain enlarged to a template's size."""
_RARE = 0.05
"""What fewer of the training scans show, a model has not learnt."""

Range = tuple[float, float]


@dataclass(frozen=True)
class ChannelTraits:
    name: str
    units: str
    """Its `hounsfield.likeness`."""
    windowed: bool
    thickness: float
    """The longest side of its file's voxels, in mm."""
    skew: float
    """How much farther its 95th percentile lies from the median than its 5th, from -1 to 1."""


@dataclass(frozen=True)
class Traits:
    """Of one scan, measured as it is prepared."""

    kind: str = "brain"
    """One of "brain", "head", "head in air", and "block" for a scan that is tissue throughout."""
    partly_stripped: bool = False
    """Whether some channels were stripped with the brain of the others."""
    fill: float = 0.5
    """The share of its box that the brain fills. As everywhere, that is all which is not background."""
    millilitres: float = 0.0
    """Of tissue, without what is as dark as air, bone or fluid."""
    extent: tuple[float, ...] = (0.0, 0.0, 0.0)
    """Of the box, in mm."""
    channels: tuple[ChannelTraits, ...] = ()
    """Those that are not blank."""
    contrasts: Contrasts = ()

    @classmethod
    def of(
        cls,
        channels: Mapping[str, Channel],
        image: np.ndarray,
        brain: np.ndarray,
        spacing: Iterable[float],
        file_spacings: Mapping[str, Sequence[float]],
        partly_stripped: bool = False,
    ) -> "Traits":
        present = {name: channel for name, channel in channels.items() if channel.values.size}
        kinds = {"brain"} if partly_stripped else {channel.kind for channel in present.values()}
        inside = boxes.sample(brain) > 0
        samples = [boxes.sample(image[..., index])[inside] for index, name in enumerate(channels) if name in present]
        contrasts = measure(np.stack(samples) if inside.any() else np.zeros((len(present), 1)))
        each = tuple(
            ChannelTraits(name, channel.units, channel.windowed, max(file_spacings[name]), skew)
            for (name, channel), (skew, *_) in zip(present.items(), contrasts, strict=True)
        )
        extent = tuple(round(float(mm) * count, 2) for mm, count in zip(spacing, brain.shape, strict=True))
        fill = int(np.count_nonzero(brain)) / brain.size
        lit = min(float(np.median([channel.lit for channel in present.values()])) / brain.size, fill)
        millilitres = round(lit * float(np.prod(extent)) / 1000, 3)
        kind = next(filter(kinds.__contains__, _KINDS))
        return cls(kind, partly_stripped, round(fill, 3), millilitres, extent, each, contrasts)


@dataclass(frozen=True)
class ChannelProfile:
    name: str
    windowed: bool
    ct: float
    """The share of scans that are plainly CT."""
    thickness: Range
    skew: Range


@dataclass(frozen=True)
class Profile:
    """The traits of a model's training scans."""

    count: int = 0
    kinds: tuple[str, ...] = ()
    """All but the rare ones, the commonest first."""
    stripped: bool = True
    """Whether most have a blank background."""
    millilitres: Range = (0.0, 0.0)
    extent: tuple[Range, ...] = ()
    channels: tuple[ChannelProfile, ...] = ()
    contrasts: Usual | None = None

    @classmethod
    def of(cls, training: Sequence[Traits]) -> "Profile":
        by_name: dict[str, list[ChannelTraits]] = {}
        for channel in (channel for traits in training for channel in traits.channels):
            by_name.setdefault(channel.name, []).append(channel)
        channels = tuple(
            ChannelProfile(
                name,
                each[0].windowed,
                sum(one.units == "ct" for one in each) / len(each),
                _range(one.thickness for one in each),
                _range(one.skew for one in each),
            )
            for name, each in by_name.items()
        )
        fullest = max((traits.channels for traits in training), key=len, default=())
        kinds = Counter(sorted(traits.kind for traits in training)).most_common()
        return cls(
            len(training),
            tuple(kind for kind, count in kinds if count >= _RARE * len(training)),
            bool(np.median([traits.fill for traits in training]) < anatomy.FILLED),
            _range(traits.millilitres for traits in training),
            tuple(map(_range, zip(*(traits.extent for traits in training), strict=True))),
            channels,
            Usual.of([channel.name for channel in fullest], [traits.contrasts for traits in training]),
        )

    def summary(self) -> str:
        thickness = _range(mm for channel in self.channels for mm in channel.thickness)
        kinds = " and ".join(_KINDS[kind] for kind in self.kinds)
        return f"{kinds}, {_span(self.millilitres)} ml, in slices of {_span(thickness)} mm"

    def objection(self, traits: Traits) -> str | None:
        """Why a scan is plainly of another kind, so that its segmentation would be wrong."""
        for known, given in self._pairs(traits):
            if given.units == "ct" and not known.windowed and known.ct < _RARE:
                return f"its {given.name} channel is CT, in Hounsfield units, and the model was not trained on CT"
            if given.units == "other" and known.ct > 1 - _RARE:
                return f"its {given.name} channel is not in Hounsfield units, and the model was trained on CT"
        trained = f"the model was trained on {' and '.join(_KINDS[kind] for kind in self.kinds)}"
        largest = self.millilitres[1]
        if self.kinds == ("brain",) and (sign := self.sign_of_skull(traits)):
            return f"it is not skull-stripped (it has {sign}), and {trained}; strip it first"
        # Air counts in a scan's mean and variance, and a blank background does not.
        if self.kinds == ("head in air",) and traits.kind in ("brain", "head") and traits.fill < anatomy.FILLED:
            done = "it is skull-stripped" if traits.kind == "brain" else "the air around its head is blanked"
            return f"{done}, and {trained}; give the scan as it was before"
        if self.stripped and traits.kind == "head in air" and set(self.kinds) <= {"brain", "head"}:
            return f"the air around its head is not blank, and {trained} on a blank background; mask it first"
        if self.kinds[:1] == ("block",) and traits.kind != "block" and traits.millilitres > 8 * largest:
            return f"it holds {traits.millilitres:,.0f} ml, and {trained} of {_span(self.millilitres)} ml; crop it"
        return None

    def sign_of_skull(self, traits: Traits) -> str | None:
        """What shows a scan to be more than the stripped brains that this describes."""
        if traits.kind.startswith("head"):
            return "a skull and scalp" if traits.kind == "head" else "noise where the background should be blank"
        largest, whole = self.millilitres[1], traits.fill * float(np.prod(traits.extent)) / 1000
        # A head whose scalp is dark in most channels has little tissue, but its outline is larger than any halo's.
        size = max(traits.millilitres, whole / 1.25)
        too_large = largest > HUMAN_BRAIN_ML[0] and size > max(HUMAN_BRAIN_ML[1], 1.2 * largest)
        return f"{size:,.0f} ml of tissue, more than any brain" if too_large else None

    def doubts(self, traits: Traits) -> list[str]:
        """How a scan differs from the training scans, where the result may still be right."""
        if not self.channels:
            return []
        found = []
        if traits.kind not in self.kinds and "block" not in (traits.kind, *self.kinds):
            found.append(f"it is among {_KINDS[traits.kind]}, and the model was trained on {_KINDS[self.kinds[0]]}")
        if any(not low / 1.5 <= mm <= high * 1.5 for mm, (low, high) in zip(traits.extent, self.extent, strict=True)):
            usual = " × ".join(map(_span, self.extent))
            found.append(f"its tissue spans {_sides(traits.extent)} mm, and the training scans' {usual} mm")
        pairs = self._pairs(traits)
        if thick := [(known, given) for known, given in pairs if given.thickness > 2.01 * known.thickness[1]]:
            names, (known, given) = ", ".join(given.name for _, given in thick), thick[0]
            usual = _span(known.thickness)
            found.append(f"its {names} slices are {given.thickness:.3g} mm thick, and in training {usual} mm")
        margin = 0.25 + 1 / self.count  # a few scans say little about the range
        mri = [(given.name, given.skew, *known.skew) for known, given in pairs if not known.windowed]
        given_names = [channel.name for channel in traits.channels]
        if mix_up := self.contrasts and self.contrasts.mix_up(given_names, traits.contrasts):
            found.append(mix_up)
        elif odd := " and ".join(name for name, skew, low, high in mri if not low - margin <= skew <= high + margin):
            found.append(f"the intensities of its {odd} are unlike those in training; are channels mixed up?")
        return found

    def _pairs(self, traits: Traits) -> list[tuple[ChannelProfile, ChannelTraits]]:
        return [(known, given) for known in self.channels for given in traits.channels if known.name == given.name]


def doubts_without_profile(traits: Traits, window: Sequence[int] | None, spacing: Sequence[float]) -> list[str]:
    """For a model that knows only the `window` of voxels that held each of its training brains, if that."""
    if ct := [channel.name for channel in traits.channels if channel.units == "ct"]:
        return [
            f"its {ct[0]} channel is CT, which this model standardises like MRI, so that padding changes the result "
            "and 0 HU is never labelled; a model that is trained with this release scales CT as CT"
        ]
    held = np.multiply(window or (0, 0, 0), spacing)
    head = traits.kind.startswith("head") or traits.millilitres > HUMAN_BRAIN_ML[1]
    if not head or not np.any(traits.extent > held):
        return []
    size = f" of {_sides(traits.extent)} mm, and the training scans fitted in {_sides(held)} mm" if window else ""
    return [f"it looks like a whole head{size}; if the model was trained on skull-stripped brains, the result is wrong"]


def _range(values: Iterable[float]) -> Range:
    ordered = sorted(values) or [0.0]
    return round(ordered[0], 3), round(ordered[-1], 3)


def _span(values: Range) -> str:
    return " to ".join(dict.fromkeys(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values))


def _sides(extent: Iterable[float]) -> str:
    return "×".join(f"{mm:.0f}" for mm in extent)
