"""DICOM series as scanners write them, made with pydicom alone."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

NAME, BORN = "Müller^Zoë", "19570304"
STUDY = uid.generate_uid(entropy_srcs=["study"])
DESCRIPTIONS = {"flair": "FLAIR_reg", "t1": "T1pre_reg", "t1ce": "T1post", "t2": "T2_reg"}


def dataset(**tags):
    made = Dataset()
    made.update(tags)
    return made


def _decimals(values):
    return [f"{value:.9g}" for value in np.round(values, 6)]


def slices(array, affine, description, number, slope=1.0, intercept=0.0, **tags):
    """`array` is indexed by column, row and slice, and `affine` is NIfTI's."""
    lps = affine[:3] * [[-1], [-1], [1]]
    spacing = np.linalg.norm(lps[:, :3], axis=0)
    shared = {
        **{"SpecificCharacterSet": "ISO_IR 100", "PatientName": NAME, "PatientBirthDate": BORN, "PatientID": "P1"},
        **{"StudyInstanceUID": STUDY, "FrameOfReferenceUID": STUDY + ".1"[: 64 - len(STUDY)], "StudyDate": "20240102"},
        **{"SOPClassUID": uid.MRImageStorage, "SeriesInstanceUID": uid.generate_uid(), "Modality": "MR"},
        **{"SeriesDescription": description, "SeriesNumber": number, "ImageType": ["ORIGINAL", "PRIMARY", "M"]},
        **{"Columns": array.shape[0], "Rows": array.shape[1], "PixelSpacing": _decimals(spacing[1::-1])},
        **{"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "PixelRepresentation": 1},
        **{"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "SliceThickness": _decimals(spacing[2:])},
        "ImageOrientationPatient": _decimals((lps[:, :2] / spacing[:2]).T.ravel()),
    } | tags
    made = []
    for index in range(array.shape[2]):
        own = slope ** (index % 2)  # Some scanners scale each slice by itself.
        one = dataset(
            **shared,
            SOPInstanceUID=uid.generate_uid(),
            InstanceNumber=index + 1,
            ImagePositionPatient=_decimals(lps @ (0, 0, index, 1)),
            RescaleSlope=own,
            RescaleIntercept=intercept,
            PixelData=np.rint((array[..., index].T - intercept) / own).astype("<i2").tobytes(),
        )
        one.file_meta = FileMetaDataset()
        one.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        made.append(one)
    return made


def enhanced(frames):
    """The same slices as one multi-frame file."""

    def group(frame, **macros):
        return dataset(**{name: [dataset(**{tag: frame[tag].value for tag in tags})] for name, tags in macros.items()})

    file = dataset(**{each.keyword: each.value for each in frames[0]})
    file.file_meta = frames[0].file_meta
    shared = {
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
    }
    own = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    file.SharedFunctionalGroupsSequence = [group(frames[0], **shared)]
    file.PerFrameFunctionalGroupsSequence = [group(frame, **own) for frame in frames]
    for tags in (shared | own).values():
        for tag in tags:
            del file[tag]
    file.SOPClassUID, file.NumberOfFrames = uid.EnhancedMRImageStorage, len(frames)
    file.PixelData = b"".join(frame.PixelData for frame in frames)
    return [file]


def save(folder, files):
    """Under names that say nothing of their order."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / uid.generate_uid(entropy_srcs=[str(folder), file.SOPInstanceUID])[-12:] for file in files]
    for file, path in zip(files, paths, strict=True):
        file.save_as(path, enforce_file_format=True)
    return paths


def study(folder, images, nested=False, **tags):
    """From a nibabel image for each channel."""
    for number, (name, image) in enumerate(images.items(), 2):
        files = slices(np.asanyarray(image.dataobj), image.affine, DESCRIPTIONS[name], number, **tags)
        save(folder / f"SE{number}" if nested else folder, files)
    return folder
