"""Measuring a machine, and daskblas beside its peers on it."""
