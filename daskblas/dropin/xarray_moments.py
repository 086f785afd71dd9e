"""`xarray.cov` and `xarray.corr` as one product, where xarray would broadcast every pair of series."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Any

import dask.array as da
import numpy as np

from daskblas.algorithms.gemm.contraction import Contraction
from daskblas.cluster.budgets import with_budget_advice
from daskblas.core import grid as g
from daskblas.dropin.nesting import handled_by
from daskblas.dropin.operands import is_labelled, trusted
from daskblas.errors import DtypeError, ShapeError
from daskblas.kernels.pairwise import PairwiseKernel
from daskblas.products._pairs import contracted, numeric_arguments

_SHARE_OF_A_TASK = 4  # that the states of one chunk may take


def cov_applies(da_a: Any, da_b: Any, dim: Any = None, ddof: Any = 1, weights: Any = None) -> bool:
    return corr_applies(da_a, da_b, dim, weights)


def corr_applies(da_a: Any, da_b: Any, dim: Any = None, weights: Any = None) -> bool:
    """Whether it is a product of lazy arrays, not a single sum. With weights, xarray itself calls `dot`."""
    if weights is not None or not (is_labelled(da_a) and is_labelled(da_b)):
        return False
    is_lazy = any(x.chunks is not None and isinstance(x.data, da.Array) for x in (da_a, da_b))
    dims = _summed(da_a, da_b, dim)
    is_shared = bool(dims) and all(x in da_a.dims and x in da_b.dims for x in dims)
    return is_lazy and is_shared and any(x not in dims for x in (*da_a.dims, *da_b.dims))


def cov(da_a: Any, da_b: Any, dim: Any = None, ddof: Any = 1, weights: None = None) -> Any:
    return _pairwise("cov", da_a, da_b, dim, ddof=ddof)


def corr(da_a: Any, da_b: Any, dim: Any = None, weights: None = None) -> Any:
    return _pairwise("corr", da_a, da_b, dim)


def _summed(a: Any, b: Any, dim: Any) -> list[Hashable]:
    if dim is None or dim is ...:
        return [*a.dims, *b.dims]
    return list(dim) if isinstance(dim, list | tuple | set) else [dim]


@with_budget_advice
def _pairwise(name: str, a: Any, b: Any, dim: Any, **options: Any) -> Any:
    import xarray as xr

    if "c" in (a.dtype.kind, b.dtype.kind):
        raise DtypeError(f"daskblas's xr.{name} takes only real numbers")
    a, b = xr.align(a, b, join="inner", copy=False)
    if not (a.size > 0 and b.size > 0):
        raise ShapeError("the aligned arrays are empty, or have unknown chunk sizes")
    # What xarray makes of one observation has the labels, dtype and chunks of its result.
    first = dict.fromkeys(_summed(a, b, dim), slice(1))
    with handled_by("dask"), warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
        model = getattr(xr, name)(a.isel(first), b.isel(first), dim, **options)
    machine, (x, y) = numeric_arguments(da_a=trusted(a, np.dtype(float)), da_b=trusted(b, np.dtype(float)))
    kernel = PairwiseKernel(model.dtype, ddof=float(options["ddof"]) if options else None)
    labels = Contraction(a.dims, b.dims, model.dims)
    # A task that wrote a large chunk would need all its pairs' states at once, so that is joined from parts.
    parts = g.refine(g.grid_of(model.data.chunks), machine.memory // _SHARE_OF_A_TASK // kernel.planes // 8)
    chunks = tuple(tuple(map(len, g.spans(edges))) for edges in parts)
    result = contracted(name, x, y, labels, kernel, chunks, machine)
    return model.copy(deep=False, data=result.rechunk(model.data.chunks))
