"""Least squares, the rank and the pseudo-inverse on tiles, where the small factor does not fit a task."""
