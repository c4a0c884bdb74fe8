import pytest

from jaxseg.data.cases import Case, patient_key, patient_of
from jaxseg.data.identity import Roster
from jaxseg.planning import patients

PEOPLE = [
    "P01 P01_tp1 P01_tp2 p01-TP3 P01tp4 tp5_P01 P01_timepoint_2 P01_ses-pre P01_visit2 P01_V3 P01_t0 P01_2 P01_2021",
    "P02_baseline P02_followup P02_follow-up2 P02_FU1 P02_pre P02_post-op P02_6mo P02_M12 P02_20200131 P02_2021-03-04",
    "P011_tp1 P011_run2",
    "smith_visit1 Smith_visit2",
    "Patient-001_week-000-1 Patient-001_week-044",
    "Brats17_TCIA_201_1 Brats18_TCIA01_201_1 BraTS19_TCIA01_201_1",
    "Brats17_2013_2_1 BraTS19_2013_2_1",
    "Brats18_2013_20_1",
    "BraTS-GLI-00005-000 BraTS-GLI-00005-001",
    "UPENN-GBM-00001_11 UPENN-GBM-00001_21",
    "UCSF-PDGM-0429 UCSF-PDGM-0429_FU003d",
    "OAS2_0001_MR1 OAS2_0001_MR2",
    "sub-a_ses-1 sub-a_ses-2_run-1",
]
STRANGERS = """
case_001 case_002 case_2021 case_2022 brain_scan_01 brain_scan_02 site1_scan_01 site1_scan_02 site1_01 site1_02
BraTS2021_00001 BraTS2021_00002 BraTS20_Training_001 BraTS20_Training_002 MS_M01 MS_M02 t1 t2 tp1 tp2 1-11 11-1
pre_01 pre_02 2019_01 2019_02 Utrecht_0 Utrecht_1 GE3T_1 GE3T_2 nurses_1 nurses_2 MS2020_d001 MS2020_d002
lesion_baseline_01 lesion_baseline_02 ms_session_001 ms_session_002 stroke_followup_01 stroke_followup_02
"""


@pytest.mark.parametrize("names", PEOPLE)
def test_time_points_are_of_one_patient(names):
    assert len({patient_key(patient_of(name)) for name in names.split()}) == 1


def test_different_people_stay_apart():
    names = [*(names.split()[0] for names in PEOPLE), *STRANGERS.split()]
    keys = [patient_key(patient_of(name)) for name in names]
    assert [name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1] == []


def test_spellings_are_one_patient_between_data_sets():
    cases = [Case(name, patient_of(name), {}) for name in ("Brats17_TCIA_201_1", "Brats18_TCIA01_201_1")]
    assert len({case.patient for case in patients.join(cases, {})[0]}) == 1
    assert Roster.of([cases[0].patient]).knows(cases[1].patient, None)
