"""A mask as a DICOM-SEG, which an archive or a viewer lays over the series that it was drawn on."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import jaxseg
from jaxseg.data.colours import class_colour
from jaxseg.data.dicom.series import Series, library
from jaxseg.data.files import atomic
from jaxseg.data.task import Coding
from jaxseg.errors import UserError, extra, require

_MAKER = "jaxseg"

_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
"""The standard wants these to be present, and anonymisers delete them."""


def write(path: Path, classes: np.ndarray, coding: Coding, series: Series) -> None:
    """`classes` are on the grid of the series' header. Each but the background is a segment with that number."""
    require(not path.exists(), f"{path} is not as jaxseg wrote it, so it is not replaced; move it away")
    with extra("clinical", "writing a DICOM-SEG"):
        import highdicom
        from pydicom import dcmread

    with library(f"{path}: cannot be made for {series}"):
        frames = classes.T[series.places(path)]
        paths = dict.fromkeys(one.path for one in series.ordered)
        sources = [dcmread(each, stop_before_pixels=True, force=True) for each in paths]
        if len(sources) == 1:  # The frames follow the file's, some of which may be of another echo.
            own, frames = frames, np.zeros((int(sources[0].NumberOfFrames), *frames.shape[1:]), np.uint8)
            frames[[one.frame for one in series.ordered]] = own
        for source in sources:
            _complete(source, sources[0], series)
        segmentation = highdicom.seg.Segmentation(
            source_images=sources,
            pixel_array=frames,
            segmentation_type="BINARY",
            segment_descriptions=[_segment(highdicom, *each) for each in enumerate(coding.classes[1:], 1)],
            series_instance_uid=highdicom.UID(),
            series_number=9000 + int(float(series.number)) % 1000,
            series_description="jaxseg segmentation, not reviewed",
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer=_MAKER,
            manufacturer_model_name=_MAKER,
            software_versions=jaxseg.__version__,
            device_serial_number="1",
        )
    segmentation.SpecificCharacterSet = "ISO_IR 192"
    with atomic(path) as partial:
        segmentation.save_as(partial)


def discard(path: Path) -> None:
    """Unless another program wrote it. An editor saves a correction under its own name."""
    with suppress(UserError), library(str(path)):
        if path.exists():
            from pydicom import dcmread

            if dcmread(path, specific_tags=["Manufacturer"]).Manufacturer == _MAKER:
                path.unlink()


def _complete(source: Any, first: Any, series: Series) -> None:
    from pydicom.valuerep import DA, TM

    for keyword in _MAY_BE_EMPTY:
        source.setdefault(keyword, None)
    source.decode()
    for keyword, kind in (("PatientBirthDate", DA), ("StudyDate", DA), ("StudyTime", TM)):
        try:
            kind(source[keyword].value)
        except ValueError:  # Anonymisers write 00000000, or a word.
            source[keyword].value = None
    if source.PatientSex not in ("M", "F", "O"):
        source.PatientSex = None
    source.setdefault("FrameOfReferenceUID", first.SeriesInstanceUID)
    if "PerFrameFunctionalGroupsSequence" not in source:
        # highdicom wants slices to agree to the last digit, and a scanner's do not.
        for keyword in ("ImageOrientationPatient", "PixelSpacing", "StudyInstanceUID", "FrameOfReferenceUID"):
            source[keyword] = first[keyword]
        source.SliceThickness = first.get("SliceThickness") or f"{series.thickness:.6g}"


def _segment(highdicom: Any, number: int, name: str) -> Any:
    code = highdicom.sr.CodedConcept
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=name.replace("\\", "/")[:64],
        segmented_property_category=code("49755003", "SCT", "Morphologically abnormal structure"),
        segmented_property_type=code("52988006", "SCT", "Lesion"),
        display_color=highdicom.color.CIELabColor.from_rgb(*bytes.fromhex(class_colour(number)[1:])),
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            _MAKER, code("123110", "DCM", "Artificial Intelligence"), jaxseg.__version__
        ),
    )
