"""Tiled QR, where R does not fit a task."""
