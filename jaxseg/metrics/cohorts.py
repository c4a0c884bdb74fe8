"""The lesion-wise settings of each BraTS 2023 cohort."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from jaxseg.errors import UserError


@dataclass(frozen=True)
class Cohort:
    dilations: int
    """True voxels that touch after this many dilations are one lesion."""
    negligible_mm3: float
    """True lesions up to this volume are not scored."""


COHORTS = {
    "GLI": Cohort(3, 50),
    "SSA": Cohort(3, 50),
    "PED": Cohort(3, 50),
    "MEN": Cohort(1, 50),
    "MET": Cohort(1, 2),
}
# Post-treatment gliomas have time points from 100, and the radiotherapy cohort is new in 2024.
_FROM_2024 = re.compile(r"BraTS-(GLI-\d+-1\d\d|MEN-RT)", re.IGNORECASE)


def cohort_of(case: str) -> str:
    """The cohort in an id like BraTS-MET-00001-000; glioma for any other id."""
    named = re.search(f"BraTS-({'|'.join(COHORTS)})-", case, re.IGNORECASE)
    return named[1].upper() if named else "GLI"


def cohorts_by_id(cases: Collection[str], coding_name: str) -> dict[str, str]:
    """Each case's cohort. Data from 2024 is refused, as its scores would pass for that year's official ones."""
    if coding_name.startswith("brats2024") or any(_FROM_2024.search(case) for case in cases):
        raise UserError(
            "these cases are from BraTS 2024, whose official lesion-wise algorithm differs from 2023's; to score them "
            f"by the 2023 rules all the same, name a cohort: --lesionwise {'|'.join(COHORTS)}"
        )
    return {case: cohort_of(case) for case in cases}
