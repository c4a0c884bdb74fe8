"""All that the tables and the page say about one mask, as JSON can hold it. None of it comes from a file's text."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TypedDict

import numpy as np
from nibabel.affines import apply_affine

from jaxseg.data import codings, nifti, records
from jaxseg.data.prepare import Scan
from jaxseg.data.task import Coding, Task
from jaxseg.inference import doubt, lesions, pictures, remarks
from jaxseg.inference.lesions import Lesion
from jaxseg.inference.pictures import Cut
from jaxseg.inference.segmenter import Segmentation

_MOST_VIEWS = 3
_MOST_NOTED = 500
_NOTHING_FOUND = "nothing was found in it"
"""Counts as a notice: a network is as sure of the background where it has missed a lesion as where there is none."""


class View(TypedDict):
    caption: str
    cut: Cut
    channels: dict[str, str]
    overlay: str


class Findings(TypedDict):
    coding: dict[str, Any] | None
    ml: dict[str, float]
    lesions: list[Lesion]
    removed: list[Lesion]
    doubt: float | None
    notices: list[str]
    corrected: bool
    views: list[View]


def of_prediction(
    scan: Scan, found: Segmentation, classes: np.ndarray, coding: Coding, notices: Sequence[str]
) -> Findings:
    """`classes` is the segmentation on the input's grid. There are no views yet."""
    beliefs, grid = found.beliefs, scan.frame.grid
    assert beliefs is not None
    to_scan = np.linalg.inv(scan.affine) @ grid.affine

    def confidence(region: Sequence[int], voxels: np.ndarray) -> np.ndarray:
        return beliefs.at(region, np.rint(to_scan[:3, :3] @ voxels + to_scan[:3, 3:]).astype(np.intp))

    ml, kept = lesions.measure(classes, coding, grid, confidence)
    notices = list(notices) if kept else [*notices, _NOTHING_FOUND]
    return Findings(
        coding=asdict(codings.as_written(coding)),
        ml=ml,
        lesions=kept,
        removed=remarks.tell_removed(scan, found.removed),
        doubt=doubt.score(found.labels, beliefs, coding, len(notices)),
        notices=notices,
        corrected=False,
        views=[],
    )


def of_mask(labels: nifti.LabelFile, coding: Coding, corrected: bool, views: Sequence[View]) -> Findings:
    """Without the network, and drawn over `views`. What its note says holds only for the mask as it was predicted."""
    classes, note = codings.decode(labels.values, coding, labels.path), {} if corrected else labels.note
    ml, kept = lesions.measure(classes, coding, labels.grid)
    return Findings(
        coding=asdict(coding),
        ml=ml,
        lesions=kept,
        removed=note.get("removed", []),
        doubt=note.get("doubt"),
        notices=note.get("notices", []),
        corrected=corrected,
        views=[
            _view(f"Place {number}", view["cut"], view["channels"], classes, labels.grid.affine, coding)
            for number, view in enumerate(views, 1)
        ],
    )


def of_unreadable() -> Findings:
    notices = ["its mask is damaged, or not in the coding that it was predicted in"]
    return Findings(coding=None, ml={}, lesions=[], removed=[], doubt=None, notices=notices, corrected=False, views=[])


def coding_of(findings: Findings) -> Coding | None:
    return records.restore(Coding, findings["coding"])


def note(findings: Findings) -> dict[str, Any]:
    """What the mask's header keeps, and `of_mask` reads."""
    told = {"ml": findings["ml"], "doubt": findings["doubt"], "notices": findings["notices"]}
    return told | {"removed": findings["removed"][:_MOST_NOTED]}


def places(scan: Scan, found: Segmentation, findings: Findings, coding: Coding) -> list[tuple[str, Cut]]:
    """Where to look, with captions: the largest lesions of the outermost regions, then the largest dropped one."""
    inner = {name for name, own in coding.regions if any(set(own) < set(other) for _, other in coding.regions)}
    kept, removed = (
        sorted((lesion for lesion in listed if lesion["region"] not in inner), key=lambda lesion: -lesion["ml"])
        for listed in (findings["lesions"], findings["removed"])
    )
    chosen = [(lesion, False) for lesion in kept] + [(lesion, True) for lesion in removed[:1]]
    shown = []
    for lesion, dropped in chosen[:_MOST_VIEWS]:
        caption = f"{'Dropped ' * dropped}{lesion['region']}, {lesion['ml']:.3g} ml"
        mm = lesion["mm"] if dropped else _within_mask(lesion["mm"], found.labels, scan.affine)
        shown.append((f"{caption}, confidence {lesion['confidence']:.2f}", pictures.cut_through(scan, mm)))
    return shown or [_likeliest_place(scan, found)]


def views(scan: Scan, found: Segmentation, findings: Findings, classes: np.ndarray, task: Task) -> list[View]:
    """On each of the task's channels that is not blank."""
    coding, present, drawn = coding_of(findings), {channel.name for channel in scan.traits.channels}, []
    assert coding is not None
    for caption, cut in places(scan, found, findings, coding):
        greys = zip(task.channels, pictures.greys(scan, cut), strict=True)
        channels = {name: pictures.as_jpeg(grey) for name, grey in greys if name in present}
        drawn.append(_view(caption, cut, channels, classes, scan.frame.grid.affine, coding))
    return drawn


def _view(
    caption: str, cut: Cut, channels: dict[str, str], classes: np.ndarray, affine: np.ndarray, coding: Coding
) -> View:
    overlay = pictures.as_overlay(pictures.sample(classes, affine, cut), len(coding.classes))
    return View(caption=caption, cut=cut, channels=channels, overlay=overlay)


def _within_mask(mm: list[float], labels: np.ndarray, affine: np.ndarray) -> list[float]:
    """The nearest labelled point, as the centre of a ring or a crescent lies outside it."""
    voxel = np.rint(apply_affine(np.linalg.inv(affine), mm)).astype(int).clip(0, np.subtract(labels.shape, 1))
    if labels[*voxel]:
        return mm
    points = apply_affine(affine, np.argwhere(labels))
    return points[np.square(points - mm).sum(1).argmin()].tolist()


def _likeliest_place(scan: Scan, found: Segmentation) -> tuple[str, Cut]:
    caption, voxel = "The middle of the scan", np.array(scan.brain.shape) // 2
    if found.beliefs and found.beliefs.places.size:
        background = found.beliefs.probabilities[0]
        caption = f"The likeliest place, at {1 - background.min():.2f}"
        voxel = np.array(np.unravel_index(found.beliefs.places[background.argmin()], scan.brain.shape))
    return caption, pictures.cut_through(scan, apply_affine(scan.affine, voxel))
