"""3D brain-lesion segmentation in JAX and Flax."""
