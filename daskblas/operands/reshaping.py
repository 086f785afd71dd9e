"""Folding several axes into one, and back."""

from __future__ import annotations

from collections.abc import Sequence

import dask.array as da


def reshaped(values: da.Array, shape: Sequence[int]) -> da.Array:
    """As `reshape`, which Dask cannot do for every empty array."""
    return values.reshape(shape) if values.size else da.zeros(shape, dtype=values.dtype, chunks=-1)
