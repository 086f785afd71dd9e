"""What `accelerate` needs of xarray's internals. It works without importing xarray."""

from __future__ import annotations

from typing import Any


def is_masked_fit(function: Any) -> bool:
    """Whether it is what `polyfit` applies to each series to skip NaN. If it is renamed, Dask keeps that."""
    name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return name == ("xarray.core.nputils", "_nanpolyfit_1d")
