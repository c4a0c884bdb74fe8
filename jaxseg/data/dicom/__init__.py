"""DICOM: series in, and segmentations out. Its libraries are in the extra `clinical`, and imported when used."""
