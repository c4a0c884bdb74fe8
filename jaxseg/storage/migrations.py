"""Reading a run's config.json, whichever release wrote it."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxseg.cleanup import Rule
from jaxseg.data import records
from jaxseg.data.cases import patient_of
from jaxseg.data.preprocessing import BEFORE_FORMAT_3
from jaxseg.data.task import Task
from jaxseg.errors import UserError, require
from jaxseg.planning.sides import names_tell_sides

FORMAT = 3
_SETTINGS_BEFORE_2 = {
    "augmentation": None,
    "outputs": "classes",
    "averaging": None,
    "window_overlap": None,
    "cleanup": None,
    "fit_sizes": False,
}


def read(folder: Path) -> dict[str, Any]:
    """The description in today's format. The file is left as it is."""
    path = folder / "config.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] == 1:
            patients = {case: patient_of(case) for cases in stored["split"].values() for case in cases}
            return stored | {
                "config": _from_1(stored["config"]),
                "origin": None,
                "size_limits": None,
                "patients": patients,
            }
        if stored["format"] in (2, FORMAT):
            return stored
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged or was not written by jaxseg: {type(error).__name__}: {error}") from error
    raise UserError(f"{path} has format {stored['format']}, and this version of jaxseg reads up to {FORMAT}")


def _from_1(config: dict[str, Any]) -> dict[str, Any]:
    config = config | {name: value for name, value in _SETTINGS_BEFORE_2.items() if name not in config}
    if locator := config.get("locator"):
        config["locator"] = locator | {"config": _from_1(locator["config"])}
    return config


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged or was not written by jaxseg: {type(error).__name__}: {error}") from error


def model(stored: dict[str, Any]) -> dict[str, Any]:
    """A model.json in today's format."""
    number = stored.pop("format")
    require(number in (1, 2, FORMAT), f"it has format {number}; this jaxseg reads up to {FORMAT}")
    if number == FORMAT:
        return stored
    task = records.restore(Task, stored["task"] | {"preprocessing": records.describe(BEFORE_FORMAT_3)})
    old, stages = stored.get("cleanup"), [each for each in (stored.get("locator"), stored) if each]
    return {
        "task": records.describe(task),
        "stages": [_stage(each) for each in stages],
        "cleanup": old and records.describe(Rule.from_format_2(old["component_share"], old["enhancing_ml"], task)),
        "spare_channels": min(each.get("spare_channels", 0) for each in stages),
        "sided": names_tell_sides(task.coding),
    }


def _stage(stored: dict[str, Any]) -> dict[str, Any]:
    kept = {name: stored[name] for name in ("network", "precision", "outputs", "sliding") if name in stored}
    crop = {name: stored[name] for name in ("min_voxels", "margin") if name in stored}
    return kept | {
        "variables": None,
        "coding": stored["task"]["coding"],
        "crop": crop or None,
        "least_window": stored["window"],
    }
