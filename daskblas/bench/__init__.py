"""Measuring a machine, and daskblas on it."""
