"""Tiled triangular solves."""
