"""Label codings: the known ones, those that a dataset.json defines, and conversion between values and classes."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.data.task import IGNORED, Coding
from jaxseg.errors import UserError

ROUNDING = 0.05
"""How far header scaling may move a label from a whole number."""

_GLIOMA = Coding(
    "brats2017",
    ("background", "necrosis", "oedema", "enhancing"),
    (0, 1, 2, 4),
    (("WT", (1, 2, 3)), ("TC", (1, 3)), ("ET", (3,))),
)
_BINARY = Coding("binary", ("background", "lesion"), (0, 1), (("lesion", (1,)),))

CODINGS: dict[str, Coding] = {
    coding.name: coding
    for coding in (
        _GLIOMA,
        replace(_GLIOMA, name="brats2023", values=(0, 1, 2, 3)),
        replace(_GLIOMA, name="decathlon", values=(0, 2, 1, 3)),
        Coding(
            "brats2024gli",
            (*_GLIOMA.classes, "cavity"),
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


def named(name: str) -> Coding:
    """The coding that a `--labels` flag asks for."""
    if name in CODINGS:
        return CODINGS[name]
    if name.endswith(".json"):
        return from_dataset_json(Path(name))
    raise UserError(f"unknown label coding {name!r}; choose from {CHOICES}")


def describe(coding: Coding) -> str:
    parts = [f"{value} {name}" for value, name in sorted(zip(coding.values, coding.classes, strict=True))]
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
    table = {value: index for index, value in enumerate(coding.values)}
    if coding.ignore is not None:
        table[coding.ignore] = IGNORED
    classes, matched = _translate(values, table)
    if matched < values.size:
        unknown = [str(value) for value in np.unique(values) if value not in table]
        listed = ", ".join(unknown[:8]) + (", ..." if len(unknown) > 8 else "")
        raise UserError(
            f"{source}: holds the value {listed}, which is not in the label coding {describe(coding)}; "
            "mend the file, or name the right coding with --labels"
        )
    return classes


def encode(classes: np.ndarray, coding: Coding) -> np.ndarray:
    """The uint8 file value of each class. IGNORED becomes background in a coding that has no value for it."""
    values, matched = _translate(classes, {**dict(enumerate(coding.values)), IGNORED: coding.ignore or 0})
    if matched < classes.size:
        raise ValueError(f"classes {np.unique(classes)} do not fit {describe(coding)}")
    return values


def _translate(array: np.ndarray, table: dict[int, int]) -> tuple[np.ndarray, int]:
    # A pass for each label beats indexing a table, which makes a 64-bit copy of the volume.
    result, matched = np.zeros_like(array, np.uint8), 0
    for old, new in table.items():
        hit = array == old
        matched += int(np.count_nonzero(hit))
        if new:
            np.copyto(result, np.uint8(new), where=hit)
    return result, matched


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be read as JSON: {error}") from error


def from_dataset_json(path: Path) -> Coding:
    """The coding in `labels`: number to name (Decathlon), or name to number or list of numbers (nnU-Net)."""
    try:
        labels = read_json(path)["labels"]
        pairs = [(name, key) for key, name in labels.items()] if all(map(str.isdigit, labels)) else labels.items()
        regions = {str(name): {int(value) for value in np.atleast_1d(values)} for name, values in pairs}
        (ignore,) = regions.pop("ignore", {None})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f'{path}: needs "labels", as in {{"labels": {{"background": 0, "lesion": 1}}}}') from error
    if any(name.lower() == "background" and values != {0} for name, values in regions.items()):
        raise UserError(f"{path}: the background label must be 0")
    regions = {name: values - {0} for name, values in regions.items() if values - {0}}
    values = (0, *sorted(set().union(*regions.values())))
    if not 1 < len(values) < IGNORED or not all(0 <= value <= 255 for value in values) or ignore in values:
        raise UserError(f'{path}: "labels" needs 1 to 253 lesion labels between 1 and 255, apart from "ignore"')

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
    coding = replace(coding, name="dataset.json", ignore=ignore)
    return next((known for known in CODINGS.values() if replace(known, name=coding.name) == coding), coding)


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
