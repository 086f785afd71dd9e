"""Tiled Cholesky."""
