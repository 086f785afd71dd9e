"""Least squares."""

from __future__ import annotations

import math
from typing import Any

import dask.array as da
import numpy as np

from daskblas.algorithms.lstsq.graph import TiledLstsq
from daskblas.algorithms.lstsq.tasks import Cutoff
from daskblas.algorithms.tsqr.least_squares import LeastSquares, ShortestSolution, cutoff
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.engine.tiles.decomposition import TiledResults
from daskblas.errors import ShapeError
from daskblas.linalg._fallback import first_that_fits
from daskblas.linalg._square import given
from daskblas.linalg._tall import (
    ArrayLike,
    TsqrResults,
    is_wide,
    matrix,
    real_dtype,
    short_side,
    tolerance,
    working_dtype,
    zeros,
)
from daskblas.operands.arguments import Argument, argument

Results = tuple[da.Array, da.Array, da.Array, da.Array]


@with_budget_advice
def lstsq(a: ArrayLike, b: ArrayLike, *, rcond: float | None = None) -> Results:
    """The shortest x that minimises ‖a·x − b‖, for `a` (m, n) and `b` (m,) or (m, k), lazily.

    Returns x, the sums of squared residuals (1,) or (k,), the rank, and the singular values of `a`. A tall
    problem takes one pass over `a` and `b`; a wide one takes a second for x. Where the small factor is too
    large for a task, the singular values take block Jacobi: leave them uncomputed unless you need them.

    With `rcond`, singular values up to `rcond` times the largest count as zero. Without it, the rank of a
    tall matrix is judged with its columns scaled to one length, so that their units do not matter. If the
    rank is not full, a `LinAlgWarning` names the dependent columns. As in NumPy, the work is done in double
    precision whatever the dtype. Errors are those of `qr`.

    >>> lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 3.0, 5.0])[0].compute().round(12)
    array([1., 2.])
    """
    rcond, machine = tolerance(rcond, "rcond", least=-math.inf), current_machine()
    x, y = matrix(a, "a", machine), argument(b, "b", machine)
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
    return first_that_fits(
        lambda: _by_tsqr(x, y, shape, rcond, machine),
        lambda: _tiled(x, y, shape, rcond, machine),
        x.is_sized and y.is_sized and k > 0,
    )


def _tiled(
    x: Argument, y: Argument, shape: tuple[Any, ...], rcond: float | None, machine: Machine
) -> Results:
    dtype = working_dtype(x, y)
    method, in_double = (
        TiledLstsq(Cutoff(0.0, rtol, scaled=rcond is None and not is_wide(x)))
        for rtol in (cutoff(rcond, kind, max(x.array.shape), short_side(x)) for kind in (dtype, float))
    )
    results = TiledResults("lstsq", method, [given(x), given(y)], dtype, machine, in_double)
    return (
        results.matrix("x", shape),
        results.vector("residuals", y.array.shape[1:]),
        results.vector("rank", (), np.intp),
        results.vector("s", (short_side(x),)),
    )


def _by_tsqr(
    x: Argument, y: Argument, shape: tuple[Any, ...], rcond: float | None, machine: Machine
) -> Results:
    n, k, real, vector = x.array.shape[1], y.array.shape[1], real_dtype(working_dtype(x, y)), len(shape) == 1
    if is_wide(x):
        finish = ShortestSolution(rcond)
        tall = TsqrResults(
            "lstsq",
            [x.conjugate()],
            finish,
            machine,
            transposed=True,
            small=[y],
            long_columns=k,
            in_double=True,
        )
        solution = tall.long("x", vector=vector)
    else:
        if math.isnan(n + k):
            raise ShapeError(
                "a or b has an unknown number of columns: call compute_chunk_sizes() on it first"
            )
        tall = TsqrResults("lstsq", [x, y], LeastSquares(n, rcond), machine, in_double=True)
        solution = tall.small("x", 0, shape)
    return (
        solution,
        tall.small("residuals", 1, (k,), real),
        tall.small("rank", 2, (), np.intp),
        tall.small("s", 3, (short_side(x),), real),
    )
