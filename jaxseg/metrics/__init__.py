"""Scores of a segmentation against the truth. NumPy only."""
