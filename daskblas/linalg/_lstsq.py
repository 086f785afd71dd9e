"""Least squares."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from daskblas.algorithms.lstsq.columns import RANK, RESIDUALS, SINGULAR_VALUES, ColumnFit, X
from daskblas.algorithms.lstsq.graph import TiledLstsq
from daskblas.algorithms.lstsq.tasks import Cutoff
from daskblas.algorithms.tsqr.least_squares import LeastSquares, ShortestSolution, cutoff
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.engine.recipes import lazy_result
from daskblas.engine.tiles.decomposition import TiledResults
from daskblas.errors import ShapeError
from daskblas.linalg._fallback import first_that_fits
from daskblas.linalg._square import given
from daskblas.linalg._stacks import stacked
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
from daskblas.operands.arguments import Argument, Chunks, argument
from daskblas.operands.results import recipe_in
from daskblas.operands.tracing.surface import trace

Results = tuple[da.Array, da.Array, da.Array, da.Array]
_FEW_COLUMNS = 64  # of b, which are factored beside a. That work grows as the square of their number.


@with_budget_advice
@stacked
def lstsq(a: ArrayLike, b: ArrayLike, *, rcond: float | None = None) -> Results:
    """The least-squares solution: the shortest x that minimises ‖a·x − b‖, lazily.

    A tall problem takes one pass over `a` and `b`; a wide one takes a second for x. As in NumPy, the work is
    done in double precision whatever the dtype. If the small factor R of `a` is too large for a task, the
    work is done on tiles in scratch. `s` then takes as long again: leave it uncomputed unless you need it.

    If `b` has more than 64 columns and more than min(m, n), it is read in strips of columns, once and with
    no scratch. x and the residuals then have its column chunks.

    Parameters
    ----------
    a : array_like, shape (..., m, n)
        The matrix or a stack of them, in any chunks. Its rank need not be full.
    b : array_like, shape (m,) or (..., m, k)
        One right-hand side, or one in each column. A column with NaN or infinity gets NaN for its solution
        and its residual, as in NumPy, and the others are solved.
    rcond : float, optional
        Singular values up to `rcond` times the largest count as zero, and their directions are dropped. A
        negative value means float64's machine precision. A value of 1 or more drops everything, so x is 0.
        (`numpy.linalg.lstsq` under `daskblas.accelerate()` follows LAPACK instead, which takes 0, and 1 or
        more, for the machine precision.)

        By default the cut-off is at the level of float64's rounding, and the rank of a tall matrix is judged
        with its columns scaled to equal length, so that their units do not matter. To drop columns that are
        dependent only within float32's rounding, pass 1e-6.

    Returns
    -------
    x : dask.array.Array, shape (..., n) or (..., n, k)
        The solution.
    residuals : dask.array.Array, shape (..., 1) or (..., k)
        The sum of squared residuals for each right-hand side. Unlike NumPy's, it is given for every shape and
        rank.
    rank : dask.array.Array of int, shape (...)
        The number of directions that were kept.
    s : dask.array.Array, shape (..., min(m, n))
        The singular values of `a`, unscaled and largest first.

    Raises
    ------
    ShapeError
        If `a` is not a matrix or a stack, `b` lacks m rows, or stacks do not broadcast. Also if a tall
        problem has an unknown number of columns.
    UsageError
        If `rcond` is not a number.
    DtypeError, BudgetError
        As in `qr`.
    LinAlgError
        When a result is computed, if `a` or a vector `b` holds NaN or infinity, or a column's norm
        overflows. On tiles, also if an iteration does not converge, x overflows, or the rank is not full and
        the shortest solution cannot be found accurately.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        When x is computed, if the rank is not full. It names the dependent columns, or a wide matrix's rows.

    Notes
    -----
    Where rounding hides which columns depend on each other, x still minimises the residual but may not be the
    very shortest solution. An example is columns for start, end and duration in Unix time. If R fits a task,
    the warning then says "maybe not the shortest"; on tiles it does not.

    Examples
    --------
    >>> from daskblas import linalg
    >>> x, residuals, rank, s = linalg.lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 3.0, 5.0])
    >>> x.compute().round(12), int(rank)
    (array([1., 2.]), 2)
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
    is_sized = x.is_sized and y.is_sized and k > 0

    def together() -> Results:
        return first_that_fits(
            lambda: _by_tsqr(x, y, shape, rcond, machine),
            lambda: _tiled(x, y, shape, rcond, machine),
            is_sized,
        )

    if is_sized and k > max(_FEW_COLUMNS, min(m, n)):
        return first_that_fits(lambda: _by_columns(x, y, rcond, machine, together), together)
    return together()


def _by_columns(
    x: Argument, y: Argument, rcond: float | None, machine: Machine, formerly: Callable[[], Results]
) -> Results:
    (m, n), dtype = x.array.shape, working_dtype(x, y)
    finish = ShortestSolution(rcond) if m < n else LeastSquares(n, rcond)
    alone = TsqrResults("lstsq", [x], finish, machine, transposed=m < n, in_double=True)
    rank, s = alone.small("rank", 2, (), np.intp), alone.small("s", 3, (min(m, n),), real_dtype(dtype))

    def result(output: int, name: str, chunks: Chunks, kind: Any, of_a: da.Array = rank) -> da.Array:
        def former() -> Any:
            array = formerly()[output]
            return recipe_in(array.dask, array.name)

        recipe = ColumnFit(x.operand(), y.operand(), trace(of_a), rcond, output, np.dtype(kind), former)
        return lazy_result(recipe, f"lstsq-{name}", chunks, machine)

    return (
        result(X, "x", ((n,), y.chunks[1]), dtype),
        result(RESIDUALS, "residuals", y.chunks[1:], s.dtype),
        result(RANK, "rank", (), np.intp),
        result(SINGULAR_VALUES, "s", s.chunks, s.dtype, s),
    )


def _tiled(
    x: Argument, y: Argument, shape: tuple[Any, ...], rcond: float | None, machine: Machine
) -> Results:
    dtype = working_dtype(x, y)
    method, in_double = (
        TiledLstsq(Cutoff(0.0, rtol, scaled=rcond is None and not is_wide(x)))
        for rtol in (cutoff(rcond, kind, max(x.array.shape), short_side(x)) for kind in (dtype, float))
    )
    inputs = [given(x), replace(given(y), passes_nan=len(shape) == 2)]
    results = TiledResults("lstsq", method, inputs, dtype, machine, in_double)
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
    passing_nan = None if vector else y.name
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
            passing_nan=passing_nan,
        )
        solution = tall.long("x", vector=vector)
    else:
        if math.isnan(n + k):
            raise ShapeError(
                "a or b has an unknown number of columns: call compute_chunk_sizes() on it first"
            )
        tall = TsqrResults(
            "lstsq", [x, y], LeastSquares(n, rcond), machine, in_double=True, passing_nan=passing_nan
        )
        solution = tall.small("x", 0, shape)
    return (
        solution,
        tall.small("residuals", 1, (k,), real),
        tall.small("rank", 2, (), np.intp),
        tall.small("s", 3, (short_side(x),), real),
    )
