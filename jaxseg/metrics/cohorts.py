"""The lesion-wise settings of each BraTS 2023 cohort."""

import re
from dataclasses import dataclass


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


def cohort_of(case: str) -> str:
    """The cohort in an id like BraTS-MET-00001-000; glioma for any other id."""
    named = re.search(f"BraTS-({'|'.join(COHORTS)})-", case, re.IGNORECASE)
    return named[1].upper() if named else "GLI"
