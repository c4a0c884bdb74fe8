"""A folder of predictions. Its maps and its table follow its masks, and nobody's work in it is lost.

All that is known about it is in the files' headers, so it may be copied, pruned, or filled by several calls at once.
"""

import fcntl
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.data import codings, nifti
from jaxseg.data.cases import nifti_stem
from jaxseg.data.files import atomic
from jaxseg.data.task import Coding
from jaxseg.errors import UserError, require
from jaxseg.inference import stamps, volume_table
from jaxseg.inference.stamps import File, State
from jaxseg.inference.volume_table import Volumes

MAPS = ("probabilities", "uncertainty")

_log = logging.getLogger("jaxseg")


class Corrected(Exception):
    """The case has a mask that is not for us to replace."""

    def __init__(self, mask: File) -> None:
        self.mask = mask


@dataclass(frozen=True)
class Folder:
    root: Path

    @property
    def table(self) -> Path:
        return self.root / "volumes.csv"

    def path(self, case_id: str, kind: str = "") -> Path:
        return self.root / kind / f"{case_id}.nii.gz"

    def masks(self, case_id: str) -> list[File]:
        """The one that counts comes first. An editor may have saved it without compression."""
        paths = self.path(case_id), self.path(case_id).with_suffix("")
        return sorted((stamps.examine(path) for path in paths if os.path.lexists(path)), key=lambda mask: mask.is_ours)

    def holds_predictions(self) -> bool:
        return any(mask.state != State.UNMARKED for case_id in self._cases() for mask in self.masks(case_id))

    def put_mask(
        self, case_id: str, values: np.ndarray, like: nifti.Header, coding: Coding, note: dict[str, Any]
    ) -> str:
        """Returns its checksum. The steps are in an order that leaves nothing stale wherever they stop."""
        with ExitStack() as lock:
            with atomic(self.path(case_id)) as partial:
                checksum = stamps.write(partial, values, like, coding, note)
                lock.enter_context(self._locked())  # Only now, so that writers compress side by side.
                self._forget(case_id)
                # Last, since a correction may be saved at any time.
                masks = self.masks(case_id)
                if masks and not masks[0].is_ours:
                    raise Corrected(masks[0])
                for mask in masks:
                    if mask.path != self.path(case_id) or (mask.state == State.UNVERIFIED and not _same(mask, partial)):
                        _discard(mask)
            if (rows := volume_table.read(self.table)) is not None:
                volume_table.write(self.table, rows | {case_id: note["ml"]})
        return checksum

    def put_map(self, case_id: str, kind: str, values: np.ndarray, like: nifti.Header, mask_checksum: str) -> None:
        path = self.path(case_id, kind)
        with atomic(path) as partial:
            stamps.write(partial, values, like, None, {"mask": mask_checksum})
            require(
                not os.path.lexists(path) or stamps.examine(path, is_mask=False).state == State.UNTOUCHED,
                f"{path} is not as jaxseg wrote it, so it is not replaced; move it, or choose another --out",
            )

    def withdraw(self, case_id: str) -> None:
        """After a failure, so that an earlier model's answer does not pass for this one's."""
        with self._locked():
            self._forget(case_id)
            for mask in self.masks(case_id):
                if mask.is_ours:
                    _set_aside(mask.path)

    def settle(self, asked: Mapping[str, Coding], start_table: bool) -> None:
        """Make the maps and the table agree with the masks, whatever has become of those. `asked` are this call's."""
        with self._locked():
            rows = volume_table.read(self.table) if os.path.lexists(self.table) else {} if start_table else None
            maps = [(case_id, kind) for kind in MAPS for case_id in self._cases(kind)]
            cases = {case_id for case_id, _ in maps} if rows is None else self._cases()
            masks = {case_id: found[0] for case_id in cases if (found := self.masks(case_id))}
            for case_id, kind in maps:
                if not _belongs(self.path(case_id, kind), masks.get(case_id)):
                    _discard(stamps.examine(self.path(case_id, kind), is_mask=False))
            if rows is not None:
                self._tabulate(masks, rows, asked)

    def _tabulate(self, masks: dict[str, File], before: dict[str, Volumes], asked: Mapping[str, Coding]) -> None:
        in_use = {*asked.values(), *(mask.coding for mask in masks.values() if mask.coding)}
        rows = {
            case_id: mask.note["ml"] if mask.state == State.UNTOUCHED else _measure(mask, in_use)
            for case_id, mask in masks.items()
            if mask.state != State.UNMARKED or case_id in before or case_id in asked
        }
        if any(masks[case].state == State.UNTOUCHED and before[case] != rows[case] for case in before.keys() & rows):
            _log.warning(
                f"{self.table}: has figures that are not its masks', so it is kept as {_set_aside(self.table)}"
            )
        if rows != before or not self.table.exists():
            volume_table.write(self.table, rows, dict(next(iter(asked.values())).regions) if asked else ())

    def _forget(self, case_id: str) -> None:
        """Remove what describes the case's present mask."""
        for path in (self.path(case_id, kind) for kind in MAPS):
            if path.exists():
                _discard(stamps.examine(path, is_mask=False))
        if (rows := volume_table.read(self.table)) and rows.pop(case_id, None) is not None:
            volume_table.write(self.table, rows)

    def _cases(self, kind: str = "") -> set[str]:
        return {stem for path in (self.root / kind).glob("*.nii*") if (stem := nifti_stem(path.name))}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The folder itself is locked, as a lock file would end up in a challenge's submission."""
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _belongs(map_path: Path, mask: File | None) -> bool:
    with suppress(UserError):
        described = nifti.recorded_note(nifti.read_header(map_path, volumes=None)).get("mask")
        return mask is not None and mask.is_ours and described == mask.note.get("checksum")
    return False


def _same(mask: File, other: Path) -> bool:
    with suppress(UserError):
        old, new = nifti.read_labels(mask.path), nifti.read_labels(other)
        return old.grid.matches(new.grid) and np.array_equal(old.values, new.values)
    return False


def _measure(mask: File, in_use: set[Coding]) -> Volumes:
    """A mask that has lost its coding is read in those of its neighbours, if all that fit it agree."""
    answers = []
    with suppress(UserError):
        labels = nifti.read_labels(mask.path)
        for coding in [mask.coding] if mask.coding else in_use:
            with suppress(UserError):
                classes = codings.decode(labels.values, coding, mask.path)
                answers.append(volume_table.measure(classes, coding, labels.grid.voxel_ml))
    if answers and all(answer == answers[0] for answer in answers):
        return answers[0]
    _log.warning(f"{mask.path}: cannot be read in one of the folder's label codings, so its volumes are left empty")
    return {}


def _discard(file: File) -> None:
    """Only what can be made again is deleted."""
    if file.state == State.UNTOUCHED:
        file.path.unlink(missing_ok=True)
    elif file.state == State.UNVERIFIED:
        _log.warning(
            f"{file.path}: has no checksum to show that it is unchanged, so it is kept as {_set_aside(file.path)}"
        )


def _set_aside(path: Path) -> str:
    """Returns its new name."""
    names = (f"{path.name}.old{f'.{number}' if number > 1 else ''}" for number in itertools.count(1))
    return path.rename(next(new for new in map(path.with_name, names) if not os.path.lexists(new))).name
