"""A mask over its scan in three planes, as the page of `predict` shows it."""

import io

import matplotlib
import numpy as np
from jaxtyping import UInt8
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxseg.data.colours import class_colour
from jaxseg.data.task import Coding
from jaxseg.inference.pictures import PLANES
from jaxseg.reporting.style import RC_PARAMS, WIDTH, legend

Strip = UInt8[np.ndarray, "row column"]
_MARKS = (0.03, 0.5), (0.97, 0.5), (0.5, 0.97), (0.5, 0.03)


class _Shown(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only once `pyplot` has been set up."""
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def figure(grey: Strip, classes: Strip, coding: Coding, title: str) -> Figure:
    colours = np.array([to_rgba(class_colour(k), 0.5 * bool(k)) for k in range(len(coding.classes))])
    with matplotlib.rc_context(RC_PARAMS):
        drawn = _Shown(figsize=(WIDTH, WIDTH / 3 + 0.7), layout="constrained")
        panels = zip(drawn.subplots(1, 3), PLANES.values(), np.hsplit(grey, 3), np.hsplit(classes, 3), strict=True)
        for ax, sides, scan, labels in panels:
            ax.set_axis_off()
            ax.imshow(scan, cmap="gray", vmin=0, vmax=255)
            ax.imshow(colours[labels], interpolation="nearest")
            for side, place in zip(sides, _MARKS, strict=True):
                ax.text(*place, side, color="white", ha="center", va="center", transform=ax.transAxes)
        drawn.suptitle(title)
        legend(drawn, {name: Patch(color=class_colour(k)) for k, name in enumerate(coding.classes) if k})
    return drawn
