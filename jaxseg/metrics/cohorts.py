"""What counts as a lesion: by the rules of each BraTS 2023 cohort, or plain connected components."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxseg.errors import UserError

if TYPE_CHECKING:
    from jaxseg.data.task import Coding


@dataclass(frozen=True)
class Cohort:
    dilations: int
    """True voxels that touch after this many dilations are one lesion."""
    negligible_mm3: float
    """True lesions up to this volume are not scored."""


PLAIN = Cohort(0, 0)
_BRATS = {
    "GLI": Cohort(3, 50),
    "SSA": Cohort(3, 50),
    "PED": Cohort(3, 50),
    "MEN": Cohort(1, 50),
    "MET": Cohort(1, 2),
}
COHORTS = {"components": PLAIN, **_BRATS}

_BRATS_ID = re.compile(r"(?<![a-z])brats(?![a-z])", re.IGNORECASE)
# Post-treatment gliomas have time points from 100, and the radiotherapy cohort is new in 2024.
_FROM_2024 = re.compile(r"BraTS-(GLI-\d+-1\d\d|MEN-RT)|^brats202[4-9]", re.IGNORECASE)


def cohort_of(case: str) -> str:
    """The cohort in an id like BraTS-MET-00001-000; glioma for any other id."""
    named = re.search(f"BraTS-({'|'.join(_BRATS)})-", case, re.IGNORECASE)
    return named[1].upper() if named else "GLI"


def choose_cohorts(cases: Collection[str], coding: "Coding", *, refuse: bool = True) -> dict[str, str]:
    """Each case's cohort. Data is BraTS if it has BraTS's regions, or only BraTS's ids.

    Data from 2024 on is refused, or else counted by components, as its scores would pass for that year's official ones.
    """
    if not ({"WT", "TC", "ET"} <= dict(coding.regions).keys() or all(map(_BRATS_ID.search, cases))):
        return dict.fromkeys(cases, "components")
    if any(map(_FROM_2024.search, (coding.name, *cases))):
        if not refuse:
            return dict.fromkeys(cases, "components")
        raise UserError(
            "these cases are from BraTS 2024 or later, whose official lesion-wise algorithm differs from 2023's; to "
            f"score them by other rules all the same, name those: --lesionwise {'|'.join(COHORTS)}"
        )
    return {case: cohort_of(case) for case in cases}
