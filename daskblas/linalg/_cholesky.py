"""Cholesky factors, and solving with them and with other triangles."""

from __future__ import annotations

from typing import Any

import dask.array as da

from daskblas.algorithms.cholesky.graph import Cholesky
from daskblas.algorithms.triangular.graph import Solve
from daskblas.algorithms.triangular.tasks import Sweep
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.engine.tiles.inputs import InputMatrix, Triangle
from daskblas.engine.tiles.results import MatrixView, stage_result
from daskblas.engine.tiles.square_stage import SquareStage
from daskblas.linalg._square import (
    given,
    is_lower,
    pair,
    right_hand_side,
    solution,
    square,
    stage_behind,
    transposition,
)
from daskblas.linalg._stacks import stacked
from daskblas.linalg._tall import ArrayLike, working_dtype
from daskblas.operands.arguments import Argument


@with_budget_advice
@stacked
def cholesky(a: ArrayLike, lower: bool = False) -> da.Array:
    """The Cholesky factor of a Hermitian positive definite matrix, lazily.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack, in any chunks of known size. Only the triangle that `lower` names is read.
    lower : bool, default False
        Read the lower triangle and give L with A = L·Lᴴ. Otherwise read the upper and give U with A = Uᴴ·U.

    Returns
    -------
    dask.array.Array, shape (..., n, n)
        U or L, with zeros in the other triangle and the chunks of `a`.

    Raises
    ------
    ShapeError
        If `a` is not a square matrix, or has unknown chunk sizes.
    DtypeError
        If `a` is not dense, or has a dtype that LAPACK cannot work in.
    UsageError
        If `lower` is a string, such as "U".
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.
    LinAlgError
        When the factor is computed, if `a` is not positive definite or its triangle holds NaN or infinity.
        The message gives the order of the leading minor, or the row and column.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).compute()
    array([[2., 1.],
           [0., 3.]])
    """
    machine = current_machine()
    x = square(a, "a", machine)
    stage = Cholesky(given(x, Triangle(is_lower(lower))), working_dtype(x))
    return stage_result(stage, _factor_view(lower), x.chunks, machine)


def cho_factor(a: ArrayLike, lower: bool = False) -> tuple[da.Array, bool]:
    """The Cholesky factor of a matrix, lazily, in the form that `cho_solve` takes here and in SciPy.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        A Hermitian positive definite matrix. Only the triangle that `lower` names is read.
    lower : bool, default False
        Use the lower triangle instead of the upper.

    Returns
    -------
    c : dask.array.Array, shape (..., n, n)
        ``cholesky(a, lower)``.
    lower : bool
        Whether `c` is lower triangular.

    Raises
    ------
    ShapeError, DtypeError, UsageError, BudgetError, LinAlgError
        As in `cholesky`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> c, lower = linalg.cho_factor([[4.0, 2.0], [2.0, 10.0]], lower=True)
    >>> c.compute()
    array([[2., 0.],
           [1., 3.]])
    """
    return cholesky(a, lower), is_lower(lower)


@with_budget_advice
@stacked
def cho_solve(c_and_lower: tuple[ArrayLike, bool], b: ArrayLike) -> da.Array:
    """Solve A·x = b from the Cholesky factor of A, lazily. It is called as SciPy's is.

    Parameters
    ----------
    c_and_lower : pair of array_like with shape (..., n, n), and bool
        The factor, and whether it is lower triangular: what `cho_factor` gave, or a stored factor. Only that
        triangle is read.
    b : array_like, shape (n,) or (..., n, k)
        One right-hand side, or one in each column.

    Returns
    -------
    dask.array.Array, shape (..., n) or (..., n, k)
        x, with the chunks of `b`.

    Raises
    ------
    UsageError
        If `c_and_lower` is not a pair, or its second entry is a string.
    ShapeError, DtypeError, BudgetError, LinAlgError
        As in `solve_triangular`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> factor = linalg.cho_factor([[4.0, 2.0], [2.0, 10.0]])
    >>> linalg.cho_solve(factor, [6.0, 12.0]).compute()
    array([1., 1.])
    """
    machine, (c, lower) = current_machine(), pair(c_and_lower, "c_and_lower")
    x = square(c, "c", machine)
    y = right_hand_side(b, x, machine)
    sweeps = cholesky_sweeps(is_lower(lower))
    return solution(
        Solve(triangle_of(x, lower), sweeps, None, len(x.array), working_dtype(x, y)), x, y, machine
    )


@with_budget_advice
@stacked
def solve_triangular(
    a: ArrayLike, b: ArrayLike, lower: bool = False, *, trans: Any = 0, unit_diagonal: bool = False
) -> da.Array:
    """Solve T·x = b, where T is the upper or lower triangle of a matrix, lazily.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack of them, in any chunks of known size. Its other triangle is ignored.
    b : array_like, shape (n,) or (..., n, k)
        One right-hand side, or one in each column.
    lower : bool, default False
        T is the lower triangle of `a` instead of the upper.
    trans : {0, 1, 2, "N", "T", "C"}, default 0
        Solve with T for 0 or "N", with Tᵀ for 1 or "T", and with Tᴴ for 2 or "C".
    unit_diagonal : bool, default False
        Take every diagonal entry to be 1, whatever `a` holds there.

    Returns
    -------
    dask.array.Array, shape (..., n) or (..., n, k)
        x, with the chunks of `b`.

    Raises
    ------
    ShapeError
        If `a` is not a square matrix, `b` is not a vector or matrix with n rows, or chunk sizes are unknown.
    DtypeError
        If an array is not dense, or has a dtype that LAPACK cannot work in.
    UsageError
        If `trans` has another value, or `lower` is a string.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.
    LinAlgError
        When x is computed, if T has a zero on its diagonal or holds NaN or infinity, or x overflows. NaN or
        infinity in a column of `b` passes to that column of x.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.solve_triangular([[2.0, 1.0], [0.0, 4.0]], [3.0, 4.0]).compute()
    array([1., 1.])
    """
    machine, sweep = current_machine(), Sweep(is_lower(lower), *transposition(trans), bool(unit_diagonal))
    x = square(a, "a", machine)
    y = right_hand_side(b, x, machine)
    return solution(
        Solve(triangle_of(x, lower), (sweep,), None, len(x.array), working_dtype(x, y)), x, y, machine
    )


def cholesky_sweeps(lower: bool) -> tuple[Sweep, ...]:
    return tuple(Sweep(lower, transposed, transposed) for transposed in (not lower, lower))


def _factor_view(lower: Any) -> MatrixView:
    return MatrixView("cholesky", Triangle(is_lower(lower)))


def triangle_of(x: Argument, lower: Any) -> SquareStage | InputMatrix:
    return stage_behind(x, _factor_view(lower)) or given(x, Triangle(is_lower(lower)))
