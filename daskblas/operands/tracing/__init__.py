"""From a dask array to an operand, by reading its layers.

These are Dask's internals. Whatever is not recognised with certainty stays `Blocks`, which is always right.
"""
