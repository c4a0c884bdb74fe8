"""Which channel a series is, by its description, and by its tags where that says nothing."""

import re

from jaxseg.data.dicom.series import Series

UNKNOWN, OTHER = "unknown", "other"
"""A volume that could be any channel, and what is none of the known ones."""

_FEWEST_SLICES = 6


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{'|'.join(patterns)})(?![a-z])")


_OTHER = _words(
    r"loc\w*|\w*scout|survey|cal|calib\w*|screen ?save|mip|minip",
    r"\w*spine|neck|cervical\w*|thoracic|lumbar|[hbl]ws",
    r"sub|subtr\w*|minus|(?<!\d)d ?t1|t1 ?rho|delta|ratio|phase|pha|t[12] ?map\w*|fa",
    r"exp|eadc|exponential|\w*mask|seg|segmentation|roi|label",
    r"perf\w*|pwi|dsc|dce|dyn\w*|\w*cb[fv]|mtt|ttp|tmax|k ?trans|\w*asl|bold|fmri|tof|mr[av]|angio\w*",
    r"swi\w*|swan|ven ?bold|t2 ?(?:\*|star)\w*|ha?emo\w*|stir|dir|psir|ciss|fiesta|drive|inv ?[12]",
)
_PART_OF_THE_HEAD = _words(r"orbit\w*|ia[cm]s?|sella|pit|pituitary|hypophys\w*")
_ADC = _words(r"d?adc|apparent")
_DWI = _words(r"[sd]?dwi?|dti|diff\w*|trace\w?|b ?1000")
_FLAIR = re.compile(r"flair|dark ?fluid|fluid att|tirm|(?:flr|da ?fl|t2f)(?![a-z])")
_NOT_A_COUNT = r"(?<!\d)(?<!pa)(?<!pos)(?<!pea)"
"""As in iPAT2, post1 and repeat2."""
_T1 = re.compile(rf"{_NOT_A_COUNT}t1(?:3d|(?!\d))|mp ?2?rage|spgr|bravo")
_T2 = re.compile(rf"{_NOT_A_COUNT}t2(?!\d)")
_GRADIENT_ECHO = _words(r"gre|grad\w*|ffe|fl2d|me2d|ci3d|mpgr|merge|medic")
_PROTON_DENSITY = _words(r"pdw?")
_NOT_OF_CONTRAST = re.compile(
    r"(?:pre|post) ?(?:op|surg|biop|treat|proc|rt|srs|scan|fossa|erior)\w*|w/?o ?(?:fs|fat)"
    r"|w(?:ith)?[/ &]+(?:and )?w(?:/?o|ithout)(?: contrast)?"
)
_AGENT = (
    r"(?:c|ce|con|[ck]ontrast\w*|enhanced|gd|gad\w*|pg|km|mdc|inj(?:ect\w*)?"
    r"|dotarem|clariscan|magnevist|(?:multi|pro)hance)"
)
_WITHOUT = r"(?:pra?e|before|vor|avant|non?|without|w/?o|sans|ohne|zonder|sin|sem|senza|un)[ -]*(?:iv )?"
_PLAIN = re.compile(
    rf"(?:(?<![a-z])|(?<=t1w))(?:{_WITHOUT}{_AGENT}|pre(?:reg)?|w/?o|c-|nativ\w*|t1n|(?<= )- ?(?:c|gd|km))(?![a-z])"
)
_ENHANCED = re.compile(rf"post|\+ *(?:k\b|cm\b|$)|(?:(?<![a-z])|(?<=t1w)|(?<=rage)){_AGENT}(?:t1|(?![a-z]))")


def spelled(description: str) -> str:
    """In lower case, with spaces between words. A hyphen stays where it means "without", as in "T1 -C" and "C-"."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", description).lower()
    return re.sub(r"[_.,()\[\]^:]|(?<=\w)-(?=\w)", " ", text)


def is_volume(series: Series) -> bool:
    enough = len(series.slices) >= _FEWEST_SLICES and series.volumes == 1
    return enough and not series.acquisition.kinds & {"LOCALIZER", "MOSAIC", "MIP"}


def stated_contrast(series: Series) -> bool | None:
    """What the description says, if anything. Tags are often copied from another series, or set for a whole study."""
    plain, enhanced = _says(series)
    return None if plain == enhanced else enhanced


def _says(series: Series) -> tuple[bool, bool]:
    """Whether the description has words for without contrast, and for with it."""
    rest, plain = _PLAIN.subn(" ", _NOT_OF_CONTRAST.sub(" ", spelled(series.description)))
    return bool(plain), bool(_ENHANCED.search(rest))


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
    if found != OTHER and (_PART_OF_THE_HEAD.search(text) or (found == "t1" and all(_says(series)))):
        return UNKNOWN
    stated = stated_contrast(series)
    return "t1ce" if found == "t1" and (series.contrast if stated is None else stated) else found


def _described(series: Series, text: str) -> str | None:
    # A registered series may have the tags of the one that it was registered to.
    own_tags = "DERIVED" not in series.acquisition.kinds and "reg" not in text
    timed = _timed(series) if own_tags else UNKNOWN
    if _T1.search(text):  # GE's "T1 FLAIR" is a T1.
        return UNKNOWN if _T2.search(text) else "t1"
    if _FLAIR.search(text):
        return OTHER if 0 < series.inversion < 400 else UNKNOWN if timed == "t1" and series.inversion else "flair"
    if _PROTON_DENSITY.search(text):
        return "t2" if timed == "t2" else OTHER
    if _T2.search(text):
        first_echo = series.repetition > 1500 and 0 < series.acquisition.echo < 40 and timed == OTHER
        gradient_echo = _GRADIENT_ECHO.search(text) or (series.technique == "GR" and own_tags)
        return OTHER if first_echo or gradient_echo else "flair" if timed == "flair" else "t2"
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
