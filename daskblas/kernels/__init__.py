"""Kernels: tile in, tile out."""
