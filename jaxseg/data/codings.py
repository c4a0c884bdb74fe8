"""Label codings: the known ones, those that a dataset.json defines, and conversion between values and classes."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.data.task import IGNORED, Coding
from jaxseg.errors import UserError

ROUNDING = 0.05
"""How far header scaling may move a label from a whole number."""
MAX_VALUE = 2**24 - 1
"""Labels pass through float32, which holds every integer up to this."""
_UNKNOWN = IGNORED - 1

_GLIOMA = Coding(
    "brats2017",
    ("background", "necrosis", "oedema", "enhancing"),
    (0, 1, 2, 4),
    (("WT", (1, 2, 3)), ("TC", (1, 3)), ("ET", (3,))),
)
_TREATED = (*_GLIOMA.classes, "cavity")
_BINARY = Coding("binary", ("background", "lesion"), (0, 1), (("lesion", (1,)),))

CODINGS: dict[str, Coding] = {
    coding.name: coding
    for coding in (
        _GLIOMA,
        replace(_GLIOMA, name="brats2023", values=(0, 1, 2, 3)),
        replace(_GLIOMA, name="decathlon", values=(0, 2, 1, 3)),
        Coding("brats2025met", _TREATED, (0, 1, 2, 3, 4), (*_GLIOMA.regions, ("RC", (4,)))),
        Coding(
            "brats2024gli",
            _TREATED,
            (0, 1, 2, 3, 4),
            (*_GLIOMA.regions, ("NETC", (1,)), ("SNFH", (2,)), ("RC", (4,))),
        ),
        Coding(
            "brats2024ped",
            ("background", "enhancing", "non-enhancing", "cyst", "oedema"),
            (0, 1, 2, 3, 4),
            (("WT", (1, 2, 3, 4)), ("TC", (1, 2, 3)), ("ET", (1,)), ("NETC", (2,)), ("CC", (3,)), ("ED", (4,))),
        ),
        _BINARY,
        replace(_BINARY, name="wmh", ignore=2),
    )
}
CHOICES = f"{', '.join(CODINGS)}, or the path of a dataset.json"

# The first pattern to match wins, so that "non-enhancing tumour core" is neither TC nor enhancing.
_GLIOMA_PARTS = {
    "necrosis": r"necro|non.?enh|^(ncr|net|netc|ncr.net)$",
    "oedema": r"edema|^(ed|snfh)$",
    "enhancing": r"enhanc|^et$",
    "WT": r"whole|^wt$",
    "TC": r"core|^tc$",
}


def as_written(coding: Coding) -> Coding:
    """The coding of predictions for labels in `coding`."""
    if not coding.written:
        return coding
    return _known(Coding(coding.name, coding.classes, coding.written, coding.regions))


def named(name: str) -> Coding:
    """The coding that a `--labels` flag asks for."""
    if name in CODINGS:
        return CODINGS[name]
    if name.endswith(".json"):
        return from_dataset_json(Path(name))
    raise UserError(f"unknown label coding {name!r}; choose from {CHOICES}")


def describe(coding: Coding) -> str:
    parts = [f"{value} {name}" for value, name in sorted(zip(coding.values, coding.classes, strict=True))]
    if len(parts) > 12:
        parts[10:-1] = [f"{len(parts) - 11} more"]
    if coding.ignore is not None:
        parts.append(f"{coding.ignore} ignored")
    return f"{coding.name} ({', '.join(parts)})"


def whole_numbers(values: np.ndarray, source: Path) -> np.ndarray:
    """`values` as integers: rounded where scaling has moved them a little, and otherwise refused."""
    if values.dtype.kind != "f":
        return values
    rounded = np.rint(values)
    with np.errstate(invalid="ignore"):
        error = values - rounded
    near = np.abs(error, out=error) <= ROUNDING
    if not near.all():
        raise UserError(
            f"{source}: labels must be whole numbers, but {near.size - np.count_nonzero(near)} voxels hold values "
            f"such as {values[~near][0]:.4g}; if the file was resampled, use nearest-neighbour interpolation"
        )
    low, high = rounded.min(), rounded.max()
    if max(-low, high) >= 2**31:
        raise UserError(f"{source}: {max(low, high, key=abs):.4g} is too large to be a label")
    return rounded.astype(np.uint8 if low >= 0 and high <= 255 else np.int32)


def decode(values: np.ndarray, coding: Coding, source: Path) -> np.ndarray:
    """The uint8 class of each of a file's `values`, or IGNORED."""
    values = whole_numbers(values, source)
    table = {value: index for each in (as_written(coding), coding) for index, value in enumerate(each.values)}
    if coding.ignore is not None:
        table[coding.ignore] = IGNORED
    lookup = np.full(max(table) + 2, _UNKNOWN, np.uint8)
    lookup[list(table)] = list(table.values())
    classes = _look_up(lookup, values)
    if values.min() < 0 or (classes == _UNKNOWN).any():
        unknown = [str(value) for value in np.unique(values) if value not in table]
        listed = ", ".join(unknown[:8]) + (", ..." if len(unknown) > 8 else "")
        raise UserError(
            f"{source}: holds the value {listed}, which is not in the label coding {describe(coding)}; "
            "mend the file, or name the right coding with --labels"
        )
    return classes


def encode(classes: np.ndarray, coding: Coding) -> np.ndarray:
    """The file value of each class, in the narrowest type that all viewers open.

    IGNORED becomes background in a coding that has no value for it.
    """
    coding = as_written(coding)
    lookup = np.zeros(IGNORED + 1, np.int32)
    lookup[: len(coding.values)], lookup[IGNORED] = coding.values, coding.ignore or 0
    dtype = next(kind for kind in (np.uint8, np.int16, np.int32) if lookup.max() <= np.iinfo(kind).max)
    return _look_up(lookup.astype(dtype), classes)


def _look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    # In runs, since indexing makes a 64-bit copy of its indices. Most runs of a label are all background.
    result = np.zeros_like(indices, table.dtype)
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([indices, result], flags, [["readonly"], ["readwrite"]], buffersize=2**15) as runs:
        for source, target in runs:
            if source.any():
                table.take(source, out=target, mode="clip")
    return result


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: cannot be read as JSON: {error}") from error


def from_dataset_json(path: Path) -> Coding:
    """The coding in `labels`: number to name (Decathlon), or name to number or list of numbers (nnU-Net)."""
    try:
        content = read_json(path)
        labels = content["labels"]
        pairs = [(name, key) for key, name in labels.items()] if all(map(str.isdigit, labels)) else labels.items()
        regions: dict[str, set[int]] = {}
        for name, values in pairs:
            regions.setdefault(str(name), set()).update(_integers(values))
        (ignore,) = regions.pop("ignore", {None})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f'{path}: needs "labels", as in {{"labels": {{"background": 0, "lesion": 1}}}}') from error
    coding = from_regions(regions, path, ignore)
    order = content.get("regions_class_order")
    lesions = [values for values in regions.values() if values != {0}]
    return _painted(coding, lesions, order, path) if order and any(len(values) > 1 for values in lesions) else coding


def _integers(values: Any) -> list[int]:
    """One or several, which scripts also write as 1.0 or "1"."""
    numbers = [float(value) for value in np.atleast_1d(values)]
    if not all(number.is_integer() for number in numbers):
        raise ValueError(values)
    return [int(number) for number in numbers]


def from_regions(regions: dict[str, set[int]], source: Path, ignore: int | None = None) -> Coding:
    """The coding of a table of names, each with its values."""
    if any(name.lower() == "background" and values != {0} for name, values in regions.items()):
        raise UserError(f"{source}: the background label must be 0")
    regions = {name: values - {0} for name, values in regions.items() if values - {0}}
    values = (0, *sorted(set().union(*regions.values())))
    in_range = all(0 <= value <= MAX_VALUE for value in (*values, ignore or 0))
    if not 1 < len(values) < IGNORED or not in_range or ignore in values:
        raise UserError(f'{source}: needs 1 to 253 lesion labels between 1 and {MAX_VALUE:,}, apart from "ignore"')

    if glioma := _glioma_values(regions):
        coding = replace(_GLIOMA, values=glioma)
    elif len(values) == 2:
        coding = replace(_BINARY, values=values)
    else:
        names = {0: "background"} | {min(members): name for name, members in regions.items() if len(members) == 1}
        coding = Coding(
            "",
            tuple(names.get(value, f"label {value}") for value in values),
            values,
            tuple((name, tuple(sorted(map(values.index, members)))) for name, members in regions.items()),
        )
    return _known(replace(coding, name="dseg.tsv" if source.suffix == ".tsv" else "dataset.json", ignore=ignore))


def _known(coding: Coding) -> Coding:
    return next((known for known in CODINGS.values() if replace(known, name=coding.name) == coding), coding)


def _painted(coding: Coding, regions: list[set[int]], order: Any, path: Path) -> Coding:
    """nnU-Net paints each region in turn with its entry of `order`, so a class gets that of its last region."""
    try:
        order = _integers(order)
    except (TypeError, ValueError):
        order = []
    if len(order) != len(regions) or not all(0 < value <= MAX_VALUE for value in order):
        raise UserError(f'{path}: "regions_class_order" needs a label for each of the {len(regions)} regions')
    inside = [tuple(index for index, region in enumerate(regions) if value in region) for value in coding.values[1:]]
    written = (0, *(order[indices[-1]] for indices in inside))
    if written == coding.values:
        return coding
    meanings = set(zip(written[1:], inside, strict=True))
    if len(meanings) > len(dict(meanings)):
        logging.getLogger("jaxseg").warning(
            f'{path}: painting its regions in their order with "regions_class_order" would give labels of one region '
            'the value of another, so predictions keep the values of "labels"'
        )
        return coding
    return replace(coding, name="dataset.json", written=written)


def _glioma_values(regions: dict[str, set[int]]) -> tuple[int, ...] | None:
    """The values of BraTS's classes, if `regions` are its three labels or its three nested regions."""
    parts = {
        next((part for part, pattern in _GLIOMA_PARTS.items() if re.search(pattern, name.lower())), name): values
        for name, values in regions.items()
    }
    if parts.keys() == {"WT", "TC", "enhancing"} and parts["enhancing"] < parts["TC"] < parts["WT"]:
        members = [parts["TC"] - parts["enhancing"], parts["WT"] - parts["TC"], parts["enhancing"]]
    elif parts.keys() == set(_GLIOMA.classes[1:]):
        members = [parts[name] for name in _GLIOMA.classes[1:]]
    else:
        return None
    values = (0, *(value for member in members for value in member))
    return values if len(regions) == 3 and len(values) == len(set(values)) == 4 else None
