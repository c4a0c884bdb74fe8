"""Which channel a series is, by its description, and by its tags where that says nothing."""

import re

from jaxseg.data.dicom.series import Series

UNKNOWN, OTHER = "unknown", "other"
"""A volume that could be any channel, and what is none of the known ones."""

_FEWEST_SLICES = 6


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{'|'.join(patterns)})(?![a-z])")


_OTHER = _words(
    r"loc\w*|\w*scout|survey|cal|calib\w*|screen ?save|\w*spine|neck|mip|minip",
    r"sub|subtr\w*|d ?t1|delta|ratio|\w*mask|seg|segmentation|roi|label|phase|pha|t[12] ?map\w*|fa",
    r"exp|eadc|exponential",
    r"perf\w*|pwi|dsc|dce|dyn\w*|\w*cb[fv]|mtt|ttp|tmax|k ?trans|\w*asl|bold|fmri|tof|mr[av]|angio\w*",
    r"swi\w*|swan|ven ?bold|t2 ?(?:\*|star)\w*|ha?emo\w*|stir|dir|psir|ciss|fiesta|drive|inv ?[12]",
)
_ADC = _words(r"d?adc|apparent")
_DWI = _words(r"[sd]?dwi?|dti|diff\w*|trace\w?|b ?1000")
_FLAIR = re.compile(r"flair|dark ?fluid|da ?fl(?![a-z])|tirm")
_T1 = re.compile(r"(?<!\d)t1(?!\d)|mp ?2?rage|spgr|bravo")
_T2 = re.compile(r"(?<!\d)t2(?!\d)")
_GRADIENT_ECHO = _words(r"gre|ffe|fl2d|mpgr|merge|medic")
_PROTON_DENSITY = _words(r"pdw?")
_NOT_OF_CONTRAST = r"(?! ?(?:op|surg|treat|proc|rt|scan))"
_AGENT = r"(?:c|con|contrast|gd|gad|gado\w*|km)"
_PLAIN = re.compile(
    rf"(?:(?<![a-z])|(?<=t1w))pre{_NOT_OF_CONTRAST}(?:{_AGENT})?(?![a-z])|(?<![a-z])(?:nativ|t1n(?![a-z]))"
    rf"|(?<![a-z])(?:(?:non?|without|w/?o|sans|ohne|sin) ?{_AGENT}|w/?o|c-|unenhanced)(?![a-z])| -c(?![a-z])"
)
_ENHANCED = re.compile(
    rf"post{_NOT_OF_CONTRAST}(?!er)|\+ ?{_AGENT}(?![a-z])|\+ *$|t1w?(?:ce?|gd)(?![a-z])"
    rf"|(?<![a-z])(?:{_AGENT}|ce|pg|enhanced|gadavist|gadovist|dotarem|magnevist|multihance|prohance)(?![a-z])"
)


def spelled(description: str) -> str:
    """In lower case, with spaces between words. A hyphen stays where it means "without", as in "T1 -C" and "C-"."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", description).lower()
    return re.sub(r"[_.,()\[\]^:]|(?<=\w)-(?=\w)", " ", text)


def is_volume(series: Series) -> bool:
    enough = len(series.slices) >= _FEWEST_SLICES and series.volumes == 1
    return enough and not series.acquisition.kinds & {"LOCALIZER", "MOSAIC", "MIP"}


def stated_contrast(series: Series) -> bool | None:
    """What the description says, if anything. Tags are often copied from another series, or set for a whole study."""
    text = spelled(series.description)
    return False if _PLAIN.search(text) else True if _ENHANCED.search(text) else None


def sequence(series: Series) -> str:
    """A channel's name, OTHER or UNKNOWN."""
    text, kinds = spelled(series.description), series.acquisition.kinds
    if not is_volume(series):
        return OTHER
    if series.modality == "CT":
        return "cta" if re.search("cta|angio", text) else "ct"
    if series.modality not in ("MR", "OT", "") or _OTHER.search(text):
        return OTHER
    if "ADC" in kinds or _ADC.search(text):
        return "adc"
    if "DIFFUSION" in kinds or _DWI.search(text) or series.acquisition.b_value > 50:
        return "dwi"
    if kinds - {"DERIVED"} or "EP" in series.technique:
        return OTHER
    found = _described(series, text) or _timed(series)
    stated = stated_contrast(series)
    return "t1ce" if found == "t1" and (series.contrast if stated is None else stated) else found


def _described(series: Series, text: str) -> str | None:
    # A registered series may have the tags of the one that it was registered to.
    timed = UNKNOWN if "DERIVED" in series.acquisition.kinds or "reg" in text else _timed(series)
    if _T1.search(text):  # GE's "T1 FLAIR" is a T1.
        return UNKNOWN if _T2.search(text) else "t1"
    if _FLAIR.search(text):
        return OTHER if 0 < series.inversion < 400 else UNKNOWN if timed == "t1" and series.inversion else "flair"
    if _PROTON_DENSITY.search(text):
        return "t2" if timed == "t2" else OTHER
    if _T2.search(text):
        first_echo = series.repetition > 1500 and 0 < series.acquisition.echo < 40 and timed == OTHER
        return OTHER if first_echo or _GRADIENT_ECHO.search(text) else "flair" if timed == "flair" else "t2"
    return None


def _timed(series: Series) -> str:
    echo, repetition, inversion = series.acquisition.echo, series.repetition, series.inversion
    if not (echo and repetition):
        return UNKNOWN
    if echo >= 60 and repetition >= 1500:
        return "flair" if inversion >= 1500 else UNKNOWN if inversion or "IR" in series.technique else "t2"
    if echo <= 30 and (400 <= inversion <= 1400 or (repetition <= 900 and "SE" in series.technique)):
        return "t1"
    return OTHER if repetition > 1500 and 8 < echo < 40 and not inversion else UNKNOWN
