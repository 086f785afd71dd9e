"""For each function of Dask and of `numpy.linalg`, what is called in its place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import numpy as np

from daskblas import linalg, products
from daskblas.algorithms.tsqr.unsized import checks_shapes
from daskblas.dropin import chunks, contractions, polyfit, xarray_moments
from daskblas.dropin.conventions import BY_NUMPY_FUNCTION
from daskblas.dropin.operands import arrays_in, check_supported, trusted
from daskblas.errors import UsageError

_PRODUCTS: dict[str, Callable[..., Any]] = {
    "matmul": products.matmul,
    "dot": products.dot,
    "tensordot": contractions.tensordot,
    "vdot": products.vdot,
    "einsum": contractions.einsum,
    "cov": contractions.cov,
    "corrcoef": products.corrcoef,
}
_FACTORISATIONS = (
    *("qr", "tsqr", "sfqr", "svd", "svd_compressed", "compression_matrix", "lstsq", "norm"),
    *("cholesky", "lu", "solve", "solve_triangular", "inv"),
)
_KEEP_INTEGERS = {"matmul", "dot", "tensordot", "vdot", "einsum", "multi_dot"}
_ANY_UNKNOWN_SHAPE = {"qr", "tsqr", "svd", "norm"}
"""Dask's give right values, in blocks of undeclared shapes, if an unknown axis is the shorter one."""
_CHUNKS: dict[str, Callable[..., Any]] = {
    "qr": chunks.of_qr,
    "tsqr": chunks.of_tsqr,
    "sfqr": chunks.of_sfqr,
    "svd": chunks.of_svd,
    "svd_compressed": chunks.of_svd_compressed,
    "compression_matrix": chunks.of_compression_matrix,
    "lstsq": chunks.of_lstsq,
    "solve": chunks.of_solve,
}


@dataclass(frozen=True)
class Route:
    """`name` is as users write it. `ours` is None if daskblas has no such function."""

    name: str
    ours: Callable[..., Any] | None
    applies: Callable[..., bool] = field(default=lambda *_, **__: True)
    """Whether a call with these arguments is linear algebra at all. Others pass, and are not counted."""
    takes_labels: bool = False
    """Whether `ours` needs DataArrays as they are."""

    def take(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """daskblas's result, in Dask's chunks, or an error that says why there is none."""
        if self.ours is None:
            raise UsageError(f"daskblas has no {self.name}")
        check_supported(values := (*args, *kwargs.values()))
        if self.takes_labels:
            return self.ours(*args, **kwargs)
        function, dtype = self.name.rpartition(".")[2], np.dtype(float)
        if function in _KEEP_INTEGERS:
            dtype = np.result_type(bool, *(x.dtype for x in arrays_in(values)))
        context = copy_context()
        context.run(checks_shapes.set, function not in _ANY_UNKNOWN_SHAPE)
        keywords = {key: trusted(x, dtype) for key, x in kwargs.items()}
        result = context.run(self.ours, *(trusted(x, dtype) for x in args), **keywords)
        return _CHUNKS[function](result, *args, **kwargs) if function in _CHUNKS else result

    def would_load_in_vain(self, values: Sequence[Any]) -> bool:
        """Whether Dask would compute whole matrices of the wrong shape, only for NumPy to refuse them too."""
        module, _, function = self.name.rpartition(".")
        are_matrices = all(x.ndim == 2 and not math.isnan(x.size) for x in arrays_in(values))
        return module == "np.linalg" and not hasattr(da.linalg, function) and are_matrices


def dask_routes() -> Iterator[tuple[Any, Route]]:
    """Dask's functions and xarray's, each with its route."""
    for name, ours in _PRODUCTS.items():
        yield getattr(da, name), Route(f"da.{name}", ours)
    for name in _FACTORISATIONS:
        if hasattr(da.linalg, name):  # Dask does not document them all, and what it drops needs no route
            yield getattr(da.linalg, name), Route(f"da.linalg.{name}", getattr(linalg, name))
    yield da.apply_along_axis, Route("da.apply_along_axis", polyfit.along_axis, polyfit.is_polyfit)
    with suppress(ImportError):
        import xarray as xr

        yield xr.cov, Route("xr.cov", xarray_moments.cov, xarray_moments.cov_applies, takes_labels=True)
        yield xr.corr, Route("xr.corr", xarray_moments.corr, xarray_moments.corr_applies, takes_labels=True)


def numpy_route(function: Any) -> Route | None:
    """None outside `numpy.linalg`. Dask passes those calls on to its own functions, which have routes."""
    if getattr(function, "__module__", None) != "numpy.linalg":
        return None
    ours = contractions.multi_dot if function is np.linalg.multi_dot else BY_NUMPY_FUNCTION.get(function)
    return Route(f"np.linalg.{function.__name__}", ours)
