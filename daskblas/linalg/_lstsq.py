"""Least squares."""

from __future__ import annotations

import math

import dask.array as da
import numpy as np

from daskblas.cluster.machine import current_machine
from daskblas.errors import ShapeError
from daskblas.kernels.finishes import LeastSquares, ShortestSolution
from daskblas.linalg._tall import (
    ArrayLike,
    Tall,
    is_wide,
    matrix,
    real_dtype,
    short_side,
    tolerance,
    working_dtype,
    zeros,
)
from daskblas.operands.arguments import Argument, argument


def lstsq(
    a: ArrayLike, b: ArrayLike, *, rcond: float | None = None
) -> tuple[da.Array, da.Array, da.Array, da.Array]:
    """The shortest x that minimises ‖a·x − b‖, for `a` (m, n) and `b` (m,) or (m, k), lazily.

    Returns x, the sums of squared residuals (1,) or (k,), the rank, and the singular values of `a`. A tall
    problem takes one pass over `a` and `b`; a wide one takes a second for x.

    With `rcond`, singular values up to `rcond` times the largest count as zero. Without it, the rank of a
    tall matrix is judged with its columns scaled to one length, so that their units do not matter, and a
    column shorter than 100 unit roundoffs of the longest gets the coefficient 0. Errors are those of `qr`.

    >>> lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 3.0, 5.0])[0].compute().round(12)
    array([1., 2.])
    """
    rcond, machine = tolerance(rcond, "rcond", least=-math.inf), current_machine()
    x, y = matrix(a, "a", machine), argument(b, "b", machine.memory)
    (m, n), vector = x.array.shape, y.array.ndim == 1
    if y.array.ndim not in (1, 2):
        raise ShapeError(f"b must be a vector or a matrix, but has shape {y.array.shape}")
    if y.array.shape[0] != m and not math.isnan(y.array.shape[0] + m):
        raise ShapeError(f"b has {y.array.shape[0]} rows but a has {m}")
    y = Argument("b", y.array[:, None], (*y.chunks, (1,))) if vector else y
    k, dtype = y.array.shape[1], working_dtype(x, y)
    real, shape = real_dtype(dtype), (n,) if vector else (n, k)
    if 0 in (m, n):
        squares = (abs(y.array.astype(dtype)) ** 2).sum(0)
        return zeros(shape, dtype), squares, zeros((), np.intp), zeros((0,), real)

    if is_wide(x):
        finish = ShortestSolution(rcond)
        tall = Tall("lstsq", [x.conjugate()], finish, machine, turned=True, small=[y], long_columns=k)
        solution = tall.long("x", vector=vector)
    else:
        if math.isnan(n + k):
            raise ShapeError(
                "a or b has an unknown number of columns: call compute_chunk_sizes() on it first"
            )
        tall = Tall("lstsq", [x, y], LeastSquares(n, rcond), machine)
        solution = tall.small("x", 0, shape)
    return (
        solution,
        tall.small("residuals", 1, (k,), real),
        tall.small("rank", 2, (), np.intp),
        tall.small("s", 3, (short_side(x),), real),
    )
