"""The rules by which quick.py and unet.py fit themselves to the data. docs/recipe.md gives them on one page."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from jaxseg.config import Config
from jaxseg.data.task import Coding, Shape
from jaxseg.models import UNet
from jaxseg.planning.fingerprint import Fingerprint

_SMALL_LESION_ML, _SMALL_LESION_SIDE = 0.25, 32
_AROUND_ANATOMY, _AROUND_LESION = 2, 0.7
"""A patch's side over the span of the labels."""
_CELLS = 56_000
"""The voxels of the network's finest scale that quick.py affords for a patch, and that a batch has at least."""
_FULL_PATCH = 128**3
_LAST_SIDE = 5.5
"""Halving ends when a patch's sides average no more than this."""
_QUICK_WIDTHS = (16, 32, 48, 64, 80, 96)
_SIZES = ((3, 1, 1), (12, 1.5, 1), (48, 2, 2), (math.inf, 3, 4))
"""Up to each effort: by how much quick.py's widths, and its batch, are multiplied."""


@dataclass
class Draft:
    """A config that the rules fill in, one key after another, so that each rule sees what the user has set."""

    config: Config
    given: Collection[str] = ()
    reasons: list[str] = field(default_factory=list)

    def choose(self, reason: str, **values: Any) -> None:
        """A `__` in a key is a dot. Parts that the config lacks are passed over."""
        told = []
        for key, value in ((key.replace("__", "."), value) for key, value in values.items()):
            *owners, name = path = key.split(".")
            if key not in self.given and hasattr(reduce(getattr, owners, self.config), name):
                self.config = _with(self.config, path, value)
                told.append(f"{key}={_text(value)}")
        if told:
            self.reasons.append(f"{' '.join(told)}: {reason}")


def _with(settings: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    return replace(settings, **{name: _with(getattr(settings, name), rest, value) if rest else value})


def _text(value: Any) -> str:
    """As `--set` takes it."""
    if isinstance(value, tuple):
        return ",".join(map(_text, value)) or "()"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _triple(values: Any) -> Any:
    return tuple(np.asarray(values).tolist())


def _thickness(data: Fingerprint) -> Shape:
    """The halvings that each axis sits out, until the finest one's voxels are over half as long as its own."""
    finest = min(np.compress(data.scan > 1, data.spacing), default=1)
    return _triple(np.log2(np.maximum(np.divide(data.spacing, finest), 1) * 1.01).astype(int) * (data.scan > 1))


def _fine(data: Fingerprint) -> np.ndarray:
    return np.equal(_thickness(data), 0) & (data.scan > 1)


def _has_small_lesions(data: Fingerprint) -> bool:
    return not data.anatomy and data.lesion_ml < _SMALL_LESION_ML


def _context(data: Fingerprint) -> np.ndarray:
    """The voxels along each axis that a patch should span."""
    if data.anatomy:
        return np.minimum(_AROUND_ANATOMY * data.span / data.spacing, data.scan)
    least = _SMALL_LESION_SIDE * min(np.compress(_fine(data), data.spacing), default=1)
    side = least if _has_small_lesions(data) else max(_AROUND_LESION * _mean(data.span[_fine(data)]), 1.5 * least)
    return np.minimum(np.maximum(side / np.array(data.spacing), 8), data.scan)


def _mean(sides: Any) -> float:
    return float(np.prod(sides) ** (1 / max(len(sides), 1)))


def _spacing(draft: Draft, data: Fingerprint) -> None:
    fine = _fine(data)
    excess = _context(data).prod() / 2 ** fine.sum() / _CELLS
    finest = min(np.compress(fine, data.spacing), default=math.inf)
    most = min(1.2 * excess ** (1 / max(fine.sum(), 1)), data.thinnest / (3 * finest))
    if factor := max((factor for factor in (1.5, 2, 3, 4, 6, 8) if factor <= most), default=0):
        draft.choose(
            f"the labels span {data.span.max():.0f} mm, and none is thinner than {data.thinnest:.0f} mm",
            spacing=_triple(np.maximum(data.spacing, factor * finest).round(4)),
        )


def fit(config: Config, given: Collection[str], data: Fingerprint, coding: Coding, effort: float) -> Draft:
    """`given` keys stand. `effort` is the work that the run has time for, over that of ten minutes on two cores."""
    draft = Draft(replace(config, recipe=None), given)
    quick = config.recipe == "quick"
    if quick:
        _spacing(draft, data)
        data = data.at(draft.config.spacing or data.spacing)
        _stem(draft, data)
    _shape(draft, data, quick)
    if quick:
        _size(draft, effort)
    if not (data.anatomy or _has_small_lesions(data)):
        draft.choose("a large lesion's patches need much of it in them", sampler__middle=0.2)
    _augmentation(draft, data)
    nested = any(len(classes) > 1 for _, classes in coding.regions)
    draft.choose(
        "scored regions hold several classes" if nested else "each class is scored alone",
        outputs="regions" if nested else "classes",
    )
    if data.anatomy:
        draft.choose("no structure is much smaller than usual", cleanup__organ_fraction=0.25)
    return draft


def _stem(draft: Draft, data: Fingerprint) -> None:
    if _has_small_lesions(data):
        reason, strided = f"half of the lesions are under {data.lesion_ml:.2g} ml, which a stride would lose", False
    elif data.anatomy and _context(data).prod() <= 2 * _CELLS and _mean(_context(data)[_fine(data)]) <= 64:
        reason, strided = "the labels and their surroundings are few enough voxels for full resolution", False
    else:
        reason, strided = "the labels are large enough for half resolution, which is several times as fast", True
    draft.choose(reason, network__strided_stem=strided)


def _shape(draft: Draft, data: Fingerprint, quick: bool) -> None:
    """The patch, and a U-Net that halves it down to a few voxels."""
    network, fine = draft.config.network, _fine(data)
    strided = getattr(network, "strided_stem", False)
    patch = np.array(draft.config.sampler.patch, float)
    if "sampler.patch" not in draft.given:
        patch = _context(data) if quick else data.scan.copy()
        while patch.prod() > (_CELLS * 2 ** (fine.sum() * strided) if quick else _FULL_PATCH):
            patch[np.argmax(patch * data.spacing * (patch > 8))] -= 1

    if isinstance(network, UNet):
        steps = ", ".join(f"{mm:.3g}" for mm in data.spacing)
        draft.choose(f"voxels are {steps} mm", network__thickness=_thickness(data))
        widths = _QUICK_WIDTHS if quick else network.widths
        count = max(math.ceil(math.log2(_mean(patch[fine]) / _LAST_SIDE)), 1 + strided)
        draft.choose("enough halvings to leave a few voxels of a patch", network__widths=widths[: count + 1 - strided])
        most = np.log2(np.maximum(patch / 3, 1)).astype(int)
        short = (patch < patch.max() / 2) & (most < np.log2(draft.config.network.multiples))
        if (short := short | (data.scan == 1)).any():
            halvings = np.where(short, most, np.log2(draft.config.network.multiples).astype(int))
            draft.choose("a patch has too few slices for more", network__halvings=_triple(halvings))

    step = np.array(draft.config.network.multiples)
    whole = not quick and (patch == data.scan).all()
    sides = np.maximum((np.ceil if whole else np.round)(patch / step), 1).astype(int) * step
    if not quick:
        reason = "the median scan" if whole else "as much of the median scan as fits 128³ voxels"
    elif _has_small_lesions(data):
        reason = "small lesions need little around them"
    else:
        reason = f"the {'anatomy' if data.anatomy else 'largest lesion'} spans {data.span.max():.0f} mm"
    draft.choose(reason, sampler__patch=_triple(sides))


def _size(draft: Draft, effort: float) -> None:
    _, wider, more = next(size for size in _SIZES if effort < size[0])
    network, sampler = draft.config.network, draft.config.sampler
    cells = math.prod(sampler.patch)
    if isinstance(network, UNet):
        cells //= math.prod(network.factors(int(network.strided_stem)))
        if wider > 1:
            widths = tuple(int(wider * width) for width in network.widths)
            draft.choose(f"there is {effort:.0f} times the work of ten minutes on two cores", network__widths=widths)
    draft.choose(
        "as many as leave time for thousands of steps",
        sampler__batch=more * min(max(round(_CELLS / cells), 2), 16),
    )


def _augmentation(draft: Draft, data: Fingerprint) -> None:
    """Only ever milder than the config's."""

    def limit(reason: str, **most: float) -> None:
        now = draft.config.augmentation
        draft.choose(reason, **{f"augmentation__{key}": top for key, top in most.items() if getattr(now, key, 0) > top})

    if data.anatomy:
        limit("the labels are anatomy, not lesions", lesion_contrast=0, class_contrast=0)
        limit("anatomy varies little", chance=0.5, scaling=0.15, contrast=0.3, brightness=0.2, gamma=0.4, noise=0.1)
        draft.choose("a body is alike only from left to right", augmentation__flips=(0,))
    elif _has_small_lesions(data):
        mild = {"chance": 0.6, "scaling": 0.25, "noise": 0.15, "blur": 0.6, "lesion_contrast": 0.3, "class_contrast": 0}
        limit("small lesions are easily erased", **mild)
    if data.anatomy or _has_small_lesions(data):
        limit("thin parts must stay in sight", thick_slices=3.0, low_resolution=0.5)
        draft.choose("edges matter to the voxel", augmentation__interpolation="linear")
    coarseness = np.where(data.scan > 1, _thickness(data), 9)
    if flat := np.count_nonzero(coarseness) == 1:
        reason = "a patch that was turned out of its slices would mix distant ones"
        draft.choose(reason, augmentation__slice_axis=int(coarseness.argmax()))
    if data.anatomy:
        degrees = min(5.0 * round(2 + data.pose / 2.5), 90.0 if flat else 30.0)
        draft.choose(f"its direction varies by about {data.pose:.0f}°", augmentation__rotation=degrees)
