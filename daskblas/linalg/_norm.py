"""Vector and matrix norms."""

from __future__ import annotations

import math
from functools import partial
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.kernels import norms
from daskblas.linalg._svd import svdvals
from daskblas.linalg._tall import ArrayLike
from daskblas.operands.arguments import argument

_OF_SINGULAR_VALUES = {2: da.max, -2: da.min, "nuc": da.sum}


@with_budget_advice
def norm(x: ArrayLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> da.Array:
    """A vector or matrix norm, as `numpy.linalg.norm` gives it, lazily and in one pass.

    Nothing overflows or underflows unless the result does.

    Parameters
    ----------
    x : array_like
        An array of numbers in any chunks. Without `axis` it must have one or two dimensions, unless `ord` is
        None too.
    ord : float, "fro" or "nuc", optional
        For vectors, any number. For matrices, "fro", "nuc", ±1, ±2 or ±inf. By default, the root of the sum
        of squares. The matrix norms ±2 and "nuc" come from `svdvals`.
    axis : int or pair of int, optional
        The axis of the vectors, or the two axes of the matrices. By default, all axes.
    keepdims : bool, default False
        Keep those axes, with length 1.

    Returns
    -------
    dask.array.Array, with the shape of `x` less `axis`
        The norms: real numbers in the precision of `x`, or float64 for integers.

    Raises
    ------
    ShapeError
        If `axis` does not name one or two distinct axes of `x`.
    DtypeError
        If `x` does not hold numbers.
    UsageError
        If `ord` is not a norm of vectors, or of matrices, as `axis` requires.

    Examples
    --------
    >>> from daskblas import linalg
    >>> float(linalg.norm([[3, 0], [0, -4]], "nuc"))
    7.0
    >>> linalg.norm([[3, 4], [5, 12]], axis=1).compute()
    array([ 5., 13.])
    """
    array = argument(x, "x", current_machine()).array
    if array.dtype.kind not in "biufc":
        raise DtypeError(f"x has dtype {array.dtype}, but a norm needs numbers")
    array = array if array.dtype.kind in "fc" else array.astype(float)
    try:
        axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
    except (ValueError, TypeError):
        raise ShapeError(f"axis must name distinct axes of shape {array.shape}, not {axis!r}") from None
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ShapeError(f"a norm is taken over one axis or two, not {len(axes)}")
    if ord is None or (ord in ("fro", "f") and len(axes) == 2):
        result = _of_vectors(array, 2, axes)
    elif len(axes) == 1:
        if not isinstance(ord, Real):
            raise UsageError(f"ord must be a number for vectors, not {ord!r}")
        result = _of_vectors(array, float(ord), axes)
    else:
        result = _of_matrices(array, ord, axes)
    result = result.astype(np.finfo(array.dtype).dtype)
    return result if keepdims else result.squeeze(axes)


def _of_vectors(array: da.Array, ord: float, axes: tuple[int, ...]) -> da.Array:
    """Sums are in double precision: single would overflow, or stop growing, on arrays this long."""
    sizes = abs(array).astype(np.result_type(np.finfo(array.dtype).dtype, np.float64))
    is_defined = ord == np.inf or 0 not in [array.shape[axis] for axis in axes]
    if 0 in array.shape and is_defined:  # Dask's max and min go wrong on empty arrays
        ord = 1
    if ord in (np.inf, -np.inf):
        return (da.max if ord > 0 else da.min)(sizes, axes, keepdims=True)
    if ord in (0, 1):
        return (sizes if ord else sizes != 0).sum(axes, keepdims=True)
    if ord == 2 and np.finfo(array.dtype).bits < 64:
        return (sizes**ord).sum(axes, keepdims=True) ** (1 / ord)
    chunk, combine = partial(norms.power_sums, ord=ord), partial(norms.joined, ord=ord)
    aggregate, meta = partial(norms.root, ord=ord), sizes._meta
    return da.reduction(
        sizes,
        chunk,
        aggregate,
        axes,
        True,
        sizes.dtype,
        combine=combine,
        name="norm",
        concatenate=False,
        meta=meta,
    )


def _of_matrices(array: da.Array, ord: Any, axes: tuple[int, ...]) -> da.Array:
    if ord in (1, -1, np.inf, -np.inf):
        summed, across = axes if abs(ord) == 1 else axes[::-1]
        return _of_vectors(_of_vectors(array, 1, (summed,)), np.sign(ord) * np.inf, (across,))
    if ord not in _OF_SINGULAR_VALUES:
        raise UsageError(f"ord must be None, 'fro', 'nuc', ±1, ±2 or ±inf for matrices, not {ord!r}")
    if array.ndim == 2:
        values = svdvals(array)
        return (_OF_SINGULAR_VALUES[ord] if array.size else da.sum)(values)[None, None]
    if math.isnan(array.size):  # only Dask can join blocks of unknown size into matrices
        whole = array.rechunk(dict.fromkeys(axes, -1))
        chunks = tuple((1,) if axis in axes else sizes for axis, sizes in enumerate(whole.chunks))
        return whole.map_blocks(np.linalg.norm, ord, axes, True, chunks=chunks, meta=array._meta.real)
    values = svdvals(da.moveaxis(array, axes, (-2, -1)))
    return da.expand_dims((_OF_SINGULAR_VALUES[ord] if values.size else da.sum)(values, -1), axes)
