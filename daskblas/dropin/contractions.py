"""Products and covariances with the arguments, dtypes and chunks that they have in Dask."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import dask.array as da
import numpy as np

from daskblas import linalg, products
from daskblas.dropin.nesting import handled_by
from daskblas.dropin.operands import arrays_in, trusted
from daskblas.errors import DtypeError, ShapeError
from daskblas.products._einsum import einsum_in_chunks
from daskblas.products._subscripts import labelled, separated

_LARGEST_WEIGHTS = 2**28  # bytes that are brought to the client
_is_step_of_einsum = ContextVar("daskblas_is_step_of_einsum", default=False)


def contract(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`opt_einsum.contract`, by which xarray's `dot` and `weighted` turn an einsum into `tensordot`s."""
    context = copy_context()
    context.run(_is_step_of_einsum.set, True)
    return context.run(theirs, *args, **kwargs)


def tensordot(lhs: Any, rhs: Any, axes: Any = 2, *, dtype: Any = None) -> da.Array:
    """It has NumPy's dtype, unless it is a step of an einsum."""
    if _is_step_of_einsum.get():
        dtype = _dtype_of_sum(np.result_type(lhs.dtype, rhs.dtype))
    return products.tensordot(lhs, rhs, axes, dtype=dtype)


def _dtype_of_sum(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Dask widens integers, and so we sum in the wider type."""
    if dtype.kind == "b":
        raise DtypeError("Dask's sum of booleans counts chunks, where NumPy's is a boolean")
    return np.zeros(0, dtype).sum(keepdims=True).dtype


def einsum(
    *operands: Any,
    dtype: Any = None,
    optimize: Any = False,
    split_every: Any = None,
    casting: str = "safe",
    order: Any = "K",
) -> da.Array:
    values, subscripts, wanted = separated(operands)
    arrays = [x if hasattr(x, "dtype") else np.asarray(x) for x in values]
    inputs, out = labelled(subscripts, wanted, [x.shape for x in arrays])
    chunks, dtype = None, np.result_type(*(x.dtype for x in arrays) if dtype is None else [dtype])
    if {label for term in inputs for label in term} != set(out):
        dtype = _dtype_of_sum(dtype)
    if not any(math.isnan(x.size) for x in arrays):
        chunks = _chunks_of_einsum(arrays, inputs, out)
    # The methods that NumPy and opt_einsum both name differ, so only a path is passed on.
    is_path = isinstance(optimize, list | tuple) and optimize[0] == "einsum_path"
    casting = "safe" if casting in ("no", "equiv") else casting
    return einsum_in_chunks(operands, dtype, optimize if is_path else True, casting, chunks)


def _chunks_of_einsum(arrays: list[Any], inputs: list[list[Any]], out: list[Any]) -> Any:
    """Dask is asked about arrays whose summed axes have only their longest chunk, which is far quicker."""
    chunks = [(x if isinstance(x, da.Array) else _like(x)).chunks for x in arrays]
    longest: dict[Any, int] = {}
    for term, own in zip(inputs, chunks, strict=True):
        for label, sizes in zip(term, own, strict=True):
            longest[label] = max(longest.get(label, 0), *sizes)
    numbers, operands = {label: i for i, label in enumerate(longest)}, []
    for term, own in zip(inputs, chunks, strict=True):
        axes = list(zip(term, own, strict=True))
        shape = [sum(sizes) if label in out else min(sum(sizes), longest[label]) for label, sizes in axes]
        short = tuple(sizes if label in out else max(1, *sizes) for label, sizes in axes)
        operands += [da.empty(shape, chunks=short), [numbers[label] for label in term]]
    with handled_by("dask"), warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
        return da.einsum(*operands, [numbers[label] for label in out]).chunks


def _like(x: Any) -> da.Array:
    chunks = getattr(x, "chunks", None) or ("auto" if x.size else -1)
    return da.empty(x.shape, dtype=x.dtype, chunks=chunks)


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> da.Array:
    """Dask ignores `dtype`. It computes lazy weights at once, and takes some that NumPy refuses."""
    weights = [
        w.compute() if isinstance(w, da.Array) and w.nbytes <= _LARGEST_WEIGHTS else w
        for w in (fweights, aweights)
    ]
    try:
        return products.cov(m, y, rowvar, bias, ddof, *weights)
    except ShapeError as error:
        if fweights is None and aweights is None:
            raise
        raise RuntimeError(error) from None  # as Dask and NumPy do


def multi_dot(arrays: Any) -> da.Array:
    dtype = np.result_type(bool, *(x.dtype for x in arrays_in([arrays])))
    return linalg.multi_dot([trusted(x, dtype) for x in arrays])
