"""A folder of predictions. Its maps, tables and page follow its masks, and nobody's work in it is lost.

Whose a mask is can be told from its header, so the folder may be copied, pruned, or filled by several calls at once.
A hidden folder keeps each case's findings, for the pictures and confidences that cannot be had from its mask.
"""

import fcntl
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from jaxseg.data import codings, nifti
from jaxseg.data.cases import nifti_stem
from jaxseg.data.dicom import seg
from jaxseg.data.files import atomic
from jaxseg.data.task import Coding
from jaxseg.errors import UserError, require
from jaxseg.inference import findings, stamps, summaries
from jaxseg.inference.findings import Findings
from jaxseg.inference.stamps import File, State

MAPS = ("probabilities", "uncertainty")
_DIGEST = ".crc"

_log = logging.getLogger("jaxseg")


class Corrected(Exception):
    """The case has a mask that is not for us to replace."""

    def __init__(self, mask: File) -> None:
        self.mask = mask


class _Record(TypedDict):
    digest: str
    """Of the file that the findings describe."""
    checksum: str | None
    """Of the prediction that the pictures were made for."""
    findings: Findings


@dataclass(frozen=True)
class Folder:
    root: Path

    @property
    def summary_paths(self) -> list[Path]:
        return [self.root / name for name in summaries.WRITERS]

    def is_theirs(self, summary: Path) -> bool:
        """Whether it is there, and not as we last wrote it."""
        with suppress(OSError):
            return stamps.digest(summary).encode() != self._hidden(summary.name + _DIGEST).read_bytes()
        return os.path.lexists(summary)

    def path(self, case_id: str, kind: str = "") -> Path:
        return self.root / kind / f"{case_id}.nii.gz"

    def seg_path(self, case_id: str) -> Path:
        return self.root / f"{case_id}.seg.dcm"

    def masks(self, case_id: str) -> list[File]:
        """The one that counts comes first. An editor may have saved it without compression."""
        paths = self.path(case_id), self.path(case_id).with_suffix("")
        return sorted((stamps.examine(path) for path in paths if os.path.lexists(path)), key=lambda mask: mask.is_ours)

    def holds_predictions(self) -> bool:
        return any(mask.state != State.UNMARKED for case_id in self._cases() for mask in self.masks(case_id))

    def put_mask(
        self,
        case_id: str,
        values: np.ndarray,
        like: nifti.Header,
        coding: Coding,
        note: dict[str, Any],
        found: Findings,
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
                self._record_path(case_id).unlink(missing_ok=True)
                digest = stamps.digest(partial)
            self._remember(case_id, _Record(digest=digest, checksum=checksum, findings=found))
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

    def settle(self, kept: Mapping[str, Coding]) -> None:
        """Make all else agree with the masks, whatever has become of those. `kept` are this call's corrected cases."""
        with self._locked():
            maps = [(case_id, kind) for kind in MAPS for case_id in self._cases(kind)]
            for case_id, kind in maps:
                if not _belongs(self.path(case_id, kind), next(iter(self.masks(case_id)), None)):
                    _discard(stamps.examine(self.path(case_id, kind), is_mask=False))
            cases = self._cases()
            for path in self._hidden("").glob("[!.]*.json"):
                if path.stem not in cases:
                    path.unlink()
            found = {case_id: one for case_id in sorted(cases) if (one := self._findings(case_id, kept.get(case_id)))}
            if not found:
                self._withdraw_summaries()
            for path in self.summary_paths if found else ():
                self._publish(path, found)

    def _findings(self, case_id: str, asked: Coding | None) -> Findings | None:
        """None for a file that has nothing to do with us."""
        record = self._recall(case_id)
        with suppress(OSError):
            only = not os.path.lexists(self.path(case_id).with_suffix(""))
            if record and only and record["digest"] == stamps.digest(self.path(case_id)):
                return record["findings"]
        mask = next(iter(self.masks(case_id)), None)
        if mask and record and mask.is_ours and mask.note.get("checksum") != record["checksum"]:
            record = None  # Another prediction was put in its place, perhaps of another scan.
        if not mask or not (coding := mask.coding or (record and findings.coding_of(record["findings"])) or asked):
            return None
        try:
            digest = stamps.digest(mask.path)
            if record and (record["digest"] == digest or (mask.is_ours and not record["findings"]["corrected"])):
                return record["findings"]
            views = record["findings"]["views"] if record else []
            found = findings.of_mask(nifti.read_labels(mask.path), codings.as_written(coding), not mask.is_ours, views)
        except (UserError, OSError):
            _log.warning(f"{mask.path}: cannot be read as {codings.describe(coding)}, so its volumes are left empty")
            return findings.of_unreadable()
        checksum = record["checksum"] if record else mask.note.get("checksum")
        self._remember(case_id, _Record(digest=digest, checksum=checksum, findings=found))
        return found

    def _publish(self, path: Path, cases: summaries.Cases) -> None:
        with atomic(path) as partial:
            summaries.WRITERS[path.name](partial, cases)
            self._withdraw_summary(path)
            with atomic(self._hidden(path.name + _DIGEST)) as stamp:
                stamp.write_text(stamps.digest(partial))

    def _withdraw_summaries(self) -> None:
        for path in self.summary_paths:
            self._withdraw_summary(path)

    def _withdraw_summary(self, path: Path) -> None:
        if self.is_theirs(path):
            _log.warning(f"{path}: is not as jaxseg last wrote it, so it is kept as {_set_aside(path)}")
        path.unlink(missing_ok=True)

    def _forget(self, case_id: str) -> None:
        """Remove what describes the case's present mask."""
        for path in (self.path(case_id, kind) for kind in MAPS):
            if path.exists():
                _discard(stamps.examine(path, is_mask=False))
        seg.discard(self.seg_path(case_id))
        if self._record_path(case_id).exists() or self.path(case_id).exists():
            self._withdraw_summaries()

    def _hidden(self, name: str) -> Path:
        return self.root / ".review" / name

    def _record_path(self, case_id: str) -> Path:
        return self._hidden(f"{case_id}.json")

    def _recall(self, case_id: str) -> _Record | None:
        with suppress(OSError, ValueError):
            return json.loads(self._record_path(case_id).read_bytes())
        return None

    def _remember(self, case_id: str, record: _Record) -> None:
        with atomic(self._record_path(case_id)) as partial:
            partial.write_text(json.dumps(record))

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
