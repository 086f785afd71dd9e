"""Tiled LU with pivoting."""
