"""Matrices that exist only as a formula."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import dask.array as da
from dask.base import tokenize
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
    """A matrix that is never stored: the tasks that need a part of it call `f(rows, columns)` for that.

    `f` takes two slices and returns that block as an array. It must be pure, as it may be called for one
    block many times and on any worker. A block of another shape or dtype raises `ShapeError` or `DtypeError`
    and names the block; a function that is seen to give two values raises `UsageError`.

    `token` is your name for this function and all the data that it uses: a rerun of `to_zarr` with the same
    one resumes. Without it, each run evaluates the matrix once more, and knows it by its values.

    >>> import numpy as np
    >>> x = np.arange(3.0)
    >>> from_function(lambda i, j: abs(x[i, None] - x[j]), (3, 3), float).compute()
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
    block = _unit(lengths, min(_BLOCK, memory // 128 // kind.itemsize))
    # Two functions that claim one token must still not pass for each other within a process.
    name = digest([token, lengths, kind.str, block, tokenize(f)])[:32]
    source = Formula(
        name, f, lengths, kind, block, None if token is None else digest([token, lengths, kind.str])
    )
    return as_dask(source, "from-function", _unit(lengths, min(_CHUNK, memory // 32 // kind.itemsize)))


def _shape(shape: Any) -> Shape:
    try:
        rows, columns = map(operator.index, shape)
    except (TypeError, ValueError):
        rows = columns = -1
    if min(rows, columns) < 0:
        raise ShapeError(f"shape must be two whole numbers that are not negative, not {shape!r}")
    return rows, columns


def _unit(shape: Shape, most: int) -> Shape:
    """About square, in powers of two, so that its edges are those of the usual tiles."""
    sides = [1 << (n - 1).bit_length() for n in shape]
    while min(sides[0], shape[0]) * min(sides[1], shape[1]) > max(most, 1):
        sides[sides[1] > sides[0]] //= 2
    return tuple(map(min, sides, shape))
