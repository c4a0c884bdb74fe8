"""3D brain-lesion segmentation in JAX and Flax."""

__version__ = "0.3.0"
