"""Layouts that a dataset.json describes: the Medical Segmentation Decathlon's and nnU-Net's."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxseg.data import codings
from jaxseg.data.cases import Case, Dataset, channel_name, in_model_order, scan_stem
from jaxseg.data.layouts import manifest
from jaxseg.data.layouts.listing import LABEL, Roles, gather, niftis_in
from jaxseg.errors import UserError

_PARTS = ("images", "labels")
_NORMALISATIONS = {"ct": "ct", "nonorm": "none"}


def root_of(path: Path) -> Path | None:
    """The folder with the dataset.json, if `path` is that file or folder, one of its parts or one scan in a part."""
    folder = path.parent if scan_stem(path.name) or path.name == "dataset.json" else path
    if folder.name.startswith(_PARTS) and (folder.parent / "dataset.json").is_file():
        return folder.parent
    if scan_stem(path.name) or not (folder / "dataset.json").is_file():
        return None
    return folder if any(part.name.startswith(_PARTS) for part in folder.iterdir()) or _listed(folder) else None


def read(root: Path, path: Path, *, labelled: bool) -> Dataset:
    description = root / "dataset.json"
    names, normalisations = channels(description)
    if path in (root, description):
        cases = _listed_cases(root, listed, names) if (listed := _listed(root)) else list(_cases(root, "Tr", names))
        ids = {case.id for case in cases if listed}
        cases += [] if labelled else [case for case in _cases(root, "Ts", names) if case.id not in ids]
    else:
        cases = list(_cases(root, path.relative_to(root).parts[0][len("images") :], names))
        cases = [case for case in cases if path in case.files or not path.is_file()]
    return Dataset(
        "Decathlon" if any(case.stacked for case in cases) else "nnU-Net",
        tuple(cases),
        in_model_order(names if any(case.channels for case in cases) else ()),
        codings.from_dataset_json(description),
        normalisations=normalisations,
        numbered=names,
    )


def channels(description: Path) -> tuple[tuple[str, ...], dict[str, str]]:
    """The channels in the order of their numbers, and the normalisations that their names choose."""
    content = codings.read_json(description)
    try:
        numbered = {int(key): name for key, name in (content.get("channel_names") or content["modality"]).items()}
        names = [channel_name(numbered[index]) for index in range(len(numbered))]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f'{description}: needs "channel_names", as in {{"0": "FLAIR", "1": "T1"}}') from error
    if not scan_stem(f"scan{content.get('file_ending', '.nii')}"):
        raise UserError(f"{description}: its scans are {content['file_ending']} files, not NIfTI, NRRD or MHA")
    # Since the names choose a normalisation, several channels may be called "zscore".
    unique = {f"{name}{i}" if names.count(name) > 1 or name == LABEL else name: name for i, name in enumerate(names)}
    return tuple(unique), {own: _NORMALISATIONS[name] for own, name in unique.items() if name in _NORMALISATIONS}


def _listed(root: Path) -> dict[str, Any]:
    """nnU-Net's `dataset`, which stands in for imagesTr and labelsTr. Others use that key for a title."""
    content = codings.read_json(root / "dataset.json")
    return listed if isinstance(content, dict) and isinstance(listed := content.get("dataset"), dict) else {}


def _listed_cases(root: Path, listed: dict[str, Any], names: Sequence[str]) -> list[Case]:
    description, cases = root / "dataset.json", []
    for case_id, entry in listed.items():
        try:
            roles = [
                *zip(names, entry["images"], strict=True),
                *([(LABEL, entry["label"])] if entry.get("label") else []),
            ]
            case = gather(case_id, [(role, root / os.path.expandvars(file)) for role, file in roles])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f'{description}: {case_id} in "dataset" needs a "label", and a list of "images" for {", ".join(names)}'
            ) from error
        cases.append(replace(case, faults=manifest.id_faults(case_id, description)))
    return cases


def _cases(root: Path, part: str, names: Sequence[str]) -> Iterator[Case]:
    images, labels = (niftis_in(root / f"{kind}{part}") for kind in _PARTS)
    numbered = {path: re.fullmatch(r"(.+)_(\d{4})", stem) for path, stem in images.items()}
    # Decathlon ids may end in four digits too, but then the labels' do, or no scan is channel 0000.
    # nnU-Net's own dataset.json tells those from cases that all lack that channel.
    own = "channel_names" in codings.read_json(root / "dataset.json")
    firsts = range(len(names) if own else 1)
    stacked = not any(match and int(match[2]) in firsts for match in numbered.values()) or bool(
        set(images.values()) & set(labels.values())
    )
    groups: dict[str, Roles] = defaultdict(list)
    faults: dict[str, tuple[str, ...]] = {}
    for path, stem in images.items():
        match = numbered[path]
        if stacked:
            groups[stem] += [(name, path) for name in names]
        elif match and int(match[2]) < len(names):
            groups[match[1]].append((names[int(match[2])], path))
        elif match:
            faults[match[1]] = (f"{path.name} is not among the {len(names)} channels of dataset.json",)
    for path, stem in labels.items():
        groups[stem].append((LABEL, path))
    for case_id, roles in groups.items():
        case = gather(case_id, roles)
        yield replace(case, stacked=stacked, faults=case.faults + faults.get(case_id, ()))
