"""Matrices that exist only as a formula."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import dask.array as da
from dask.tokenize import tokenize
from numpy.typing import DTypeLike

from daskblas.cluster.machine import current_machine
from daskblas.core.grid import Shape
from daskblas.errors import ShapeError, UsageError
from daskblas.operands.arguments import numeric_dtype, refuse_query_planning
from daskblas.operands.sliceable import as_dask
from daskblas.operands.source import digest
from daskblas.operands.sources.formula import Formula

_BLOCK = 2**16  # elements; the function's temporaries stay in cache
_CHUNK = 2**24


def from_function(
    f: Callable[[slice, slice], Any], shape: tuple[int, int], dtype: DTypeLike, *, token: str | None = None
) -> da.Array:
    """Make a lazy matrix from a function that computes any block of it.

    The matrix is never stored: each task calls `f` for the parts that it needs.

    Parameters
    ----------
    f : callable
        `f(rows, columns)` takes two slices and returns that block as an array. Blocks have at most 65,536
        elements and always lie on the same grid. It must be pure, because it is often called more than once
        for a block, and on any worker.
    shape : (int, int)
        The numbers of rows and columns.
    dtype : dtype
        The numeric dtype of the blocks that `f` returns.
    token : str, optional
        Your name for the function and all the data that it uses. A rerun of `to_zarr` with the same token
        resumes, so **change it when they change**, or the old result is taken for the new. Without it, each
        `to_zarr` evaluates the matrix once more, to recognise it by its values.

    Returns
    -------
    dask.array.Array
        The lazy matrix.

    Raises
    ------
    UsageError
        If `f` is not callable or `token` is not a string; when computed, if `f` is seen to give two
        different values for a block.
    ShapeError
        If `shape` is not two whole numbers; when computed, if a block has another shape.
    DtypeError
        If `dtype` is not numeric; when computed, if a block has another dtype.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> x = np.arange(3.0)
    >>> distances = daskblas.from_function(lambda i, j: abs(x[i, None] - x[j]), (3, 3), float)
    >>> distances.compute()
    array([[0., 1., 2.],
           [1., 0., 1.],
           [2., 1., 0.]])
    """
    refuse_query_planning()
    if not callable(f):
        raise UsageError(f"f must be a function of two slices, not a {type(f).__name__}")
    if not isinstance(token, str | None):
        raise UsageError(f"token must be a string or None, not a {type(token).__name__}")
    lengths, kind, memory = _shape(shape), numeric_dtype(dtype), current_machine().memory
    if 0 in lengths:
        return da.zeros(lengths, dtype=kind)
    block = _block_shape(lengths, min(_BLOCK, memory // 128 // kind.itemsize))
    # The name covers f itself, so that Dask does not confuse two functions that were given the same token.
    name = digest([token, lengths, kind.str, block, tokenize(f)])[:32]
    fingerprint = None if token is None else digest([token, lengths, kind.str])
    source = Formula(name, f, lengths, kind, block, fingerprint)
    return as_dask(source, "from-function", _block_shape(lengths, min(_CHUNK, memory // 32 // kind.itemsize)))


def _shape(shape: Any) -> Shape:
    try:
        rows, columns = map(operator.index, shape)
    except (TypeError, ValueError):
        rows = columns = -1
    if min(rows, columns) < 0:
        raise ShapeError(f"shape must be two whole numbers that are not negative, not {shape!r}")
    return rows, columns


def _block_shape(shape: Shape, most: int) -> Shape:
    """A nearly square block of at most `most` elements. Powers of two line up with the usual tiles."""
    sides = [1 << (n - 1).bit_length() for n in shape]
    while min(sides[0], shape[0]) * min(sides[1], shape[1]) > max(most, 1):
        sides[sides[1] > sides[0]] //= 2
    return tuple(map(min, sides, shape))
