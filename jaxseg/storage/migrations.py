"""What earlier releases stored, in today's format."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from jaxseg.cleanup import Cleanup, Rule
from jaxseg.data import records
from jaxseg.data.cases import patient_of
from jaxseg.data.identity import Roster
from jaxseg.data.preprocessing import BEFORE_FORMAT_3
from jaxseg.data.task import Task
from jaxseg.errors import UserError, require
from jaxseg.planning.sides import names_tell_sides

FORMAT = 3
_SETTINGS_BEFORE_2: dict[str, Any] = dict.fromkeys(("augmentation", "averaging", "window_overlap", "cleanup")) | {
    "outputs": "classes",
    "fit_sizes": False,
}
_DAMAGE = ValueError, LookupError, TypeError, AttributeError, EOFError, FileNotFoundError, BadZipFile, zlib.error
_PATIENT_IN_1 = re.compile(r"(brats-[a-z-]+-\d+)-\d+|(brats1[789]_.+_.+)_\d+|(sub-[a-z0-9]+)_.+|(.*)", re.IGNORECASE)


@contextmanager
def reading(path: Path, advice: str = "") -> Iterator[Path]:
    try:
        yield path
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except _DAMAGE as error:
        raise UserError(
            f"{path} is damaged or was not written by jaxseg: {type(error).__name__}: {error}{advice}"
        ) from error


def _is_current(stored: dict[str, Any]) -> bool:
    number = stored.pop("format")
    require(number in range(1, FORMAT + 1), f"it has format {number}; this jaxseg reads up to {FORMAT}")
    return number == FORMAT


def _task(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"preprocessing": records.describe(BEFORE_FORMAT_3)}


def plan(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's config.json."""
    if _is_current(stored):
        return stored
    config, cases = _config(stored["config"]), sorted(case for side in stored["split"].values() for case in side)
    machine = {name: config.pop(name, None) for name in ("form", "pool_gb", "checkpoint_seconds")}
    asked: dict[str, Any] = {key: stored[key] for key in ("name", "seed", "steps", "minutes")} | {
        "config": config | {"sampler": config["sampler"] | (stored.get("size_limits") or {})},
        "config_code": None,
        "config_file": stored["config_code"],
        "release": None,
        "origin": (stored.get("origin") or {}).get("weights"),
    }
    return stored | {
        "asked": asked | {"settings": _chosen(asked["config"], None if stored["config_code"] else stored["name"])},
        "config": config,
        "machine": machine,
        "task": _task(stored["task"]),
        "patients": stored.get("patients") or {case: _patient(case) for case in cases},
        "dataset": f"{zlib.crc32(repr(sorted(stored.get('patients') or cases)).encode()):08x}",
        "folds": [],
        "fitted": None,
        "reasons": [],
    }


def _chosen(config: dict[str, Any], name: str | None) -> list[str]:
    """The keys of the values that a user must have set, since the shipped config `name`, or any other, lacked them."""
    released = json.loads(Path(__file__).with_name("shipped_in_format_2.json").read_bytes())
    if base := released.get(str(name).removesuffix("-tuned")):
        return records.differences(_config(base), config)
    shipped = [records.flatten(_config(each)) for each in released.values()]
    return [key for key, value in records.flatten(config).items() if all(each.get(key) != value for each in shipped)]


def _patient(case: str) -> str:
    return next(filter(None, _PATIENT_IN_1.fullmatch(case).groups()))  # type: ignore[union-attr]


def _config(stored: dict[str, Any]) -> dict[str, Any]:
    config = _SETTINGS_BEFORE_2 | stored
    if cleanup := config["cleanup"]:
        config["cleanup"] = records.describe(Cleanup(enhancing_ml=cleanup["enhancing_ml"]))
    if locator := config.get("locator"):
        config["locator"] = locator | {"config": _config(locator["config"])}
    return config


def roster(stored: dict[str, Any]) -> Roster:
    """Whom a run was trained on, from what `plan` gives. Before format 3 the model itself did not know."""
    cases, earlier = stored["split"]["train"], (stored.get("origin") or {}).get("patients", [])
    return Roster.of([*earlier, *(name for case in cases for name in (stored["patients"][case], patient_of(case)))])


def model(stored: dict[str, Any]) -> dict[str, Any]:
    """A model.json."""
    if _is_current(stored):
        return stored
    task = records.restore(Task, _task(stored["task"]))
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
