"""The one path from a scan to its classes, used for error maps, validation and `predict`."""
