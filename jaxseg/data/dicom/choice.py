"""The series that a model's channels are read from. Where there is doubt, the user decides."""

import re
from collections.abc import Mapping, Sequence

from jaxseg.data.cases import CHANNELS, CT_CHANNELS, UNSPECIFIC_CHANNELS
from jaxseg.data.dicom import sequences
from jaxseg.data.dicom.sequences import OTHER, UNKNOWN
from jaxseg.data.dicom.series import Series
from jaxseg.errors import UserError

ABSENT = "none"
"""What the user gives for a channel that the study lacks."""

_MOST_LISTED = 60
_THIN_MM = 2.0
_SLAB = 0.6
"""A series with less than this share of the others' depth shows only a part of the brain."""


def choose(study: Sequence[Series], channels: Sequence[str], asked: Mapping[str, str]) -> dict[str, Series]:
    """One channel is left out if nothing could be it. The error for a doubtful one lists the series."""
    try:
        return _choose(study, channels, asked)
    except UserError as error:
        raise UserError(f"{error}. {listing(study)}") from None


def listing(study: Sequence[Series]) -> str:
    shown = study if len(study) <= _MOST_LISTED else sorted(study, key=lambda one: -len(one.slices))[:_MOST_LISTED]
    lines = (f"\n  {series}: {sequences.sequence(series)}" for series in shown)
    return f"The study has {len(study)} series:{''.join(lines)}"


def _choose(study: Sequence[Series], channels: Sequence[str], asked: Mapping[str, str]) -> dict[str, Series]:
    chosen = {name: _named(study, name, text) for name, text in asked.items() if text.lower() != ABSENT}
    if len({series.number for series in chosen.values()}) < len(chosen):
        raise UserError("--channel gives one series for two channels")
    free = [series for series in study if series not in chosen.values()]
    ranked = {name: _best(_candidates(free, name), name) for name in channels if name not in asked}
    chosen |= {name: best[0] for name, best in ranked.items() if best}
    doubts = {}
    for name, best in ranked.items():
        if len(best) > 1:
            doubts[name] = f"series {' and '.join(series.number for series in best)} could each be {name}"
        elif best and (doubt := _doubt(best[0], name, study, chosen)):
            doubts[name] = f"series {best[0].number} could be {name}, but {doubt}"
        elif not best:
            like = (UNKNOWN, "t1", "t1ce") if name in ("t1", "t1ce") else (UNKNOWN,)
            spare = any(sequences.sequence(one) in like and one not in chosen.values() for one in free)
            if spare or not chosen or sum(not others for others in ranked.values()) > 1:
                doubts[name] = f"no series is plainly {name}"
    if doubts:
        flags = " ".join(f"--channel {name}=SERIES" for name in doubts)
        raise UserError(f"{'; '.join(doubts.values())}. Say which with {flags}: a number, a description or {ABSENT}")
    return {name: chosen[name] for name in channels if name in chosen}


def _named(study: Sequence[Series], name: str, text: str) -> Series:
    wanted = sequences.spelled(text).split()
    for found in (
        [series for series in study if text in (series.number, series.number.partition(".")[0])],
        [series for series in study if sequences.spelled(series.description).split() == wanted],
        [series for series in study if text.lower() in series.description.lower() and not text.isdigit()],
    ):
        if len(found := list(filter(sequences.is_volume, found)) or found) == 1:
            return found[0]
        if found:
            raise UserError(f"--channel {name}={text} fits series {' and '.join(series.number for series in found)}")
    raise UserError(f"--channel {name}={text} fits no series")


def _candidates(study: Sequence[Series], name: str) -> list[Series]:
    if name in UNSPECIFIC_CHANNELS:
        return [series for series in study if sequences.sequence(series) != OTHER]
    if name in CHANNELS or name in CT_CHANNELS:
        return [series for series in study if sequences.sequence(series) == name.replace("ncct", "ct")]
    words = re.compile(rf"\b{re.escape(sequences.spelled(name))}\b")
    return [one for one in study if sequences.is_volume(one) and words.search(sequences.spelled(one.description))]


def _best(candidates: list[Series], name: str) -> list[Series]:
    """Several, if nothing tells them apart."""

    def merit(series: Series) -> tuple[float, ...]:
        stated = sequences.stated_contrast(series)
        return (
            series.depth >= _SLAB * max(one.depth for one in candidates),
            series.acquisition.b_value * (name == "dwi"),
            {"t1": stated is False, "t1ce": stated is True}.get(name, not stated),
            "DERIVED" not in series.acquisition.kinds,
            series.thickness <= _THIN_MM,
            series.plane == "axial",
        )

    if name in UNSPECIFIC_CHANNELS:
        return candidates
    return [series for series in candidates if merit(series) == max(map(merit, candidates))]


def _doubt(series: Series, name: str, study: Sequence[Series], chosen: Mapping[str, Series]) -> str | None:
    if any(series is other for own, other in chosen.items() if own != name):
        return "it fits another channel too"
    if series.depth < 0.5 * min((one.depth for one in chosen.values() if one is not series), default=0):
        return f"it covers only {series.depth:.0f} mm"
    unstated = sequences.stated_contrast(series) is None
    if name == "t1ce" and unstated and any(one.contrast and sequences.stated_contrast(one) is False for one in study):
        return "only its tags say so, as do those of a series without contrast"
    if name == "t1" and unstated and series.seconds:
        enhanced = (one.seconds for one in study if sequences.sequence(one) == "t1ce" and one.seconds)
        if 60 < series.seconds - min(enhanced, default=series.seconds) < 3 * 3600:
            return "it was acquired after contrast was given"
    return None
