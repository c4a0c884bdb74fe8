"""Figures of axial slices: error maps, and truth beside prediction. Anterior is up and the patient's right is right."""

import textwrap

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from scipy import ndimage

from jaxseg.data.colours import class_colour
from jaxseg.data.task import IGNORED, Task
from jaxseg.metrics.overlap import dice
from jaxseg.reporting.style import legend, panels
from jaxseg.storage.run_folder import Slice
from jaxseg.storage.runs import Run

_OPACITY = 0.65
_IGNORED_COLOUR = "#9467bd"
_ERROR_COLOURS = {"missed": "#29b6f6", "false": "#ff4081"}
_SURROUNDINGS = 5
"""Pixels."""


def error_maps(task: Task, maps: dict[int, Slice]) -> Figure:
    figure, axes = panels(1 + len(maps), columns=1 + len(maps), height=2.8)
    first = next(iter(maps.values()))
    channel = _channel(task, preferred="t1")
    _show_labels(axes[0], task, first["image"][..., channel], first["label"])
    axes[0].set_title(f"Truth over {task.channels[channel]}")
    for ax, (epoch, arrays) in zip(axes[1:], maps.items(), strict=True):
        shown = _show(ax, task, arrays["error"].astype(np.float32), cmap="inferno", limits=(0, 1))
        ax.set_title(f"Epoch {epoch}")
    figure.colorbar(shown, cax=axes[-1].inset_axes((1.04, 0, 0.05, 1)), label="Error")
    _class_legend(figure, task, [first])
    return figure


def examples(run: Run, slices: dict[str, Slice]) -> Figure:
    task = run.task
    figure, axes = panels(3 * len(slices), columns=3, height=3.2)
    channel = _channel(task, preferred="flair")
    for (scan, truth, prediction), (rank, arrays) in zip(axes.reshape(-1, 3), slices.items(), strict=True):
        case, image = str(arrays["case"]), arrays["image"][..., channel]
        scores = (f"{region} {dice(run.cases[case], classes):.2f}" for region, classes in task.coding.regions[:3])
        _show_scan(scan, task, image)
        _show_labels(truth, task, image, arrays["label"])
        _show_labels(prediction, task, image, arrays["prediction"])
        scan.set_title(f"{rank.capitalize()}: {case}\n{task.channels[channel]}")
        truth.set_title("Truth")
        prediction.set_title(f"Prediction\n{textwrap.fill('  '.join(scores), 36, break_on_hyphens=False)}")
    _class_legend(figure, task, list(slices.values()))
    return figure


def worst(cases: list[tuple[Run, Slice]]) -> Figure:
    """Each case's worst region, on the channel that shows its error best."""
    figure, axes = panels(4 * len(cases), columns=4, height=2.9)
    for (scan, truth, prediction, errors), (run, arrays) in zip(axes.reshape(-1, 4), cases, strict=True):
        task, case, label = run.task, str(arrays["case"]), arrays["label"]
        score, region, classes = min(
            ((dice(run.cases[case], classes), region, classes) for region, classes in task.coding.regions),
            key=lambda each: each[0],
        )
        true, found = (np.isin(each, classes) & (label != IGNORED) for each in (label, arrays["prediction"]))
        image = arrays["image"][..., channel := telling_channel(arrays["image"], true, found)]
        _show_scan(scan, task, image)
        _show_labels(truth, task, image, label)
        _show_labels(prediction, task, image, arrays["prediction"])
        _show_scan(errors, task, image)
        colours = np.array([(0, 0, 0, 0), *(to_rgba(each, 0.85) for each in _ERROR_COLOURS.values())])
        _show(errors, task, colours[(true & ~found) + 2 * (found & ~true)], cmap="gray", limits=(0, 1))
        scan.set_title(f"{textwrap.fill(case, 28)}\n{task.channels[channel]}")
        truth.set_title("Truth")
        prediction.set_title("Prediction")
        errors.set_title(f"Errors in {textwrap.fill(region, 18)}\nDice {score:.2f}")
    _class_legend(figure, task, [arrays for _, arrays in cases], _ERROR_COLOURS)
    return figure


def telling_channel(image: np.ndarray, true: np.ndarray, found: np.ndarray) -> int:
    """In which the missed pixels, or the false if they are more, have most contrast to noise with those around."""
    wrong = max(true & ~found, found & ~true, key=np.sum)
    wrong = wrong if wrong.any() else true
    around = ndimage.binary_dilation(wrong, iterations=_SURROUNDINGS) & image.any(-1) & ~true & ~found
    if not around.any():
        return 0
    inside, outside = (image[mask].astype(np.float32) for mask in (wrong, around))
    return int(np.argmax(abs(inside.mean(0) - outside.mean(0)) / np.sqrt(inside.var(0) + outside.var(0) + 1e-6)))


def _channel(task: Task, *, preferred: str) -> int:
    names = [name.lower() for name in task.channels]
    return names.index(preferred) if preferred in names else task.channels.index(task.grid_channel)


def _show(ax: Axes, task: Task, pixels: np.ndarray, *, cmap: str, limits: tuple[float, float]) -> AxesImage:
    ax.set_axis_off()
    low, high = limits
    aspect = task.spacing[1] / task.spacing[0]
    return ax.imshow(
        pixels.swapaxes(0, 1), cmap=cmap, vmin=low, vmax=high, origin="lower", aspect=aspect, interpolation="nearest"
    )


def _show_scan(ax: Axes, task: Task, image: np.ndarray) -> None:
    brain = image != 0
    low, high = np.percentile(image[brain].astype(np.float32), [0.5, 99.8]) if brain.any() else (0, 1)
    # Standardising puts the brain's mean at 0, so its surroundings would otherwise be mid-grey.
    _show(ax, task, np.where(brain, image.astype(np.float32), low), cmap="gray", limits=(low, high))
    for side, position in (("L", 0.04), ("R", 0.96)):
        ax.text(position, 0.03, side, color="white", ha="center", transform=ax.transAxes)


def _show_labels(ax: Axes, task: Task, image: np.ndarray, labels: np.ndarray) -> None:
    _show_scan(ax, task, image)
    colours = np.zeros((256, 4))
    for index in range(1, len(task.coding.classes)):
        colours[index] = to_rgba(class_colour(index), _OPACITY)
    colours[IGNORED] = to_rgba(_IGNORED_COLOUR, _OPACITY)
    _show(ax, task, colours[labels], cmap="gray", limits=(0, 1))


def _class_legend(figure: Figure, task: Task, slices: list[Slice], others: dict[str, str] | None = None) -> None:
    entries: dict[str, Artist] = {
        name: Patch(color=class_colour(index)) for index, name in enumerate(task.coding.classes) if index
    }
    if any((arrays["label"] == IGNORED).any() for arrays in slices):
        entries["ignored"] = Patch(color=_IGNORED_COLOUR)
    legend(figure, entries | {name: Patch(color=each) for name, each in (others or {}).items()})
