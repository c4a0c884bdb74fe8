"""A CSV file that lists each case's files, for data in no known layout."""

import csv
import io
import logging
import os
import re
from pathlib import Path

from jaxseg.data.cases import CHANNELS, Case, Dataset, channel_name, in_model_order, normalisations_by_name, patient_of
from jaxseg.errors import UserError

_RESERVED = ("case", "label", "patient")
_SCAN = re.compile(r".+\.(nii|nii\.gz|hdr|img|nrrd|mha)", re.IGNORECASE)
_FILE_NAME = re.compile(r'(?!\.)[^\x00-\x1f/\\:*?"<>|]+')


def read(path: Path) -> Dataset:
    header, rows = table(path, "channel")
    names = [channel_name(name) for name in header]
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise UserError(f"{path}: more than one column is called {' or '.join(repeated)}")
    records = {}
    for line, row in rows:
        cells = list(zip([*names, *[""] * len(row)], row, strict=False))
        if stray := [cell for name, cell in cells if not name and _SCAN.fullmatch(cell)]:
            raise UserError(f"{path}, line {line}: {stray[0]} is in a column that has no name")
        records[line] = {name: cell for name, cell in cells if name and cell}
    others = [name for name in names if name and name not in _RESERVED]
    channels = in_model_order(
        name
        for name in others
        if name in CHANNELS or any(_SCAN.fullmatch(record.get(name, "")) for record in records.values())
    )
    if unused := [name for name in others if name not in channels]:
        logging.getLogger("jaxseg").warning(f"{path}: ignoring columns that name no scans: {', '.join(unused)}")
    if not records:
        raise UserError(f"{path}: lists no cases")
    cases = tuple(_case(record, channels, path, line) for line, record in records.items())
    return Dataset("manifest", cases, channels, normalisations=normalisations_by_name(channels))


def id_faults(case_id: str, path: Path) -> tuple[str, ...]:
    """Ids name output files."""
    if _FILE_NAME.fullmatch(case_id) and len(case_id.encode(errors="replace")) <= 200:
        return ()
    return (
        f"the id {case_id!r} in {path} cannot name a file; use 1 to 200 characters, "
        'with no leading dot and none of / \\ : * ? " < > |',
    )


def table(path: Path, column: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, which is the first row with a `case` cell, and the rows of data below it with their line numbers."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = ([cell.strip() for cell in row] for row in reader)
            header = next((row for row in rows if "case" in map(str.lower, row) and sum(map(bool, row)) > 1), None)
            if header:
                return header, [(reader.line_num, row) for row in rows if any(row) and row != header]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f'{path}: cannot be read ({error}); save it as "CSV UTF-8"') from error
    raise UserError(f"{path}: needs a header row with a column called case and one for each {column}")


def _case(record: dict[str, str], channels: tuple[str, ...], path: Path, line: int) -> Case:
    case_id = record.get("case", "")
    if faults := list(id_faults(case_id, path)):
        case_id = f"on line {line}"
    files = {
        name: path.parent / os.path.expanduser(record[name].replace("\\", "/"))
        for name in (*channels, "label")
        if name in record
    }
    if len(set(files.values())) < len(files):
        faults.append(f"line {line} of {path} names one file in two columns")
    label = files.pop("label", None)
    return Case(case_id, record.get("patient") or patient_of(case_id), files, label, faults=tuple(faults))
