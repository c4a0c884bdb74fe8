"""How a model's scans are turned into its input. It is stored with the model."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    """The fixed scaling of a CT channel: clipped to `low` and `high`, less `centre`, over `unit`. All are in HU."""

    channel: str
    low: float = -1000.0
    high: float = 8000.0
    centre: float = 0.0
    unit: float = 500.0

    @property
    def provisional(self) -> bool:
        """Whether it is the default, which loses no Hounsfield units, so that a window can be fitted through it."""
        return self == Window(self.channel)


@dataclass(frozen=True)
class Preprocessing:
    """A channel that has no window and is not `unscaled` is standardised within each scan's brain."""

    mend: bool = True
    """Whether a faint background and hot voxels are removed first."""
    peaks: bool = False
    """Whether the scans' very bright voxels are lesions, so that only values that no scanner gives are hot."""
    strip: bool = True
    """Whether channels that are skull-stripped give the brain to those that are not."""
    windows: tuple[Window, ...] = ()
    unscaled: tuple[str, ...] = ()

    def window(self, channel: str) -> Window | None:
        return next((window for window in self.windows if window.channel == channel), None)

    def standardises(self, channel: str) -> bool:
        return self.window(channel) is None and channel not in self.unscaled

    def summary(self, channels: Sequence[str]) -> str:
        parts = []
        if names := ", ".join(filter(self.standardises, channels)):
            hot = ", but with their bright peaks" if self.peaks else " or hot voxels"
            parts.append(f"{names} standardised in each scan" + f", without faint background{hot}" * self.mend)
        for window in self.windows:
            fitted = f"{window.low:g} to {window.high:g} HU, as (HU - {window.centre:g}) / {window.unit:g}"
            parts.append(f"{window.channel} {'in Hounsfield units' if window.provisional else fitted}")
        return "; ".join([*parts, *(f"{name} as it is" for name in self.unscaled)])


BEFORE_FORMAT_3 = Preprocessing(mend=False, strip=False)
