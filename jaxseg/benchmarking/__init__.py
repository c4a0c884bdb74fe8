"""Timing the real training and inference code on generated scans."""
