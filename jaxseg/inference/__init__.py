"""The one path from a scan to class probabilities, used for error maps, validation and `predict`."""
