"""Cholesky factors, and solving with them and with other triangles."""

from __future__ import annotations

from typing import Any

import dask.array as da

from daskblas.algorithms.cholesky.graph import Cholesky
from daskblas.algorithms.triangular.tasks import Sweep
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.engine.tiles.dag import Stage
from daskblas.engine.tiles.inputs import InputMatrix, Triangle
from daskblas.engine.tiles.results import MatrixView, stage_result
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
from daskblas.linalg._tall import ArrayLike, working_dtype
from daskblas.operands.arguments import Argument


@with_budget_advice
def cholesky(a: ArrayLike, lower: bool = False) -> da.Array:
    """U with A = Uᴴ·U, or with `lower` L with A = L·Lᴴ, lazily. Only that triangle of `a` is read.

    When it is computed, `LinAlgError` names a leading minor that is not positive definite, or a NaN.

    >>> cholesky([[4.0, 2.0], [0.0, 10.0]]).compute()
    array([[2., 1.],
           [0., 3.]])
    """
    machine = current_machine()
    x = square(a, "a", machine)
    stage = Cholesky(given(x, Triangle(is_lower(lower))), working_dtype(x))
    return stage_result(stage, _factor_view(lower), x.chunks, machine)


def cho_factor(a: ArrayLike, lower: bool = False) -> tuple[da.Array, bool]:
    """`(cholesky(a, lower), lower)`, for `cho_solve`."""
    return cholesky(a, lower), is_lower(lower)


@with_budget_advice
def cho_solve(c_and_lower: tuple[ArrayLike, bool], b: ArrayLike) -> da.Array:
    """x with A·x = b, lazily, from the factor that `cho_factor` gave or that was stored.

    >>> cho_solve(cho_factor([[4.0, 2.0], [2.0, 10.0]]), [6.0, 12.0]).compute()
    array([1., 1.])
    """
    machine, (c, lower) = current_machine(), pair(c_and_lower, "c_and_lower")
    x = square(c, "c", machine)
    y = right_hand_side(b, x, machine)
    return solution(_triangle(x, lower), cholesky_sweeps(is_lower(lower)), x, y, working_dtype(x, y), machine)


@with_budget_advice
def solve_triangular(
    a: ArrayLike, b: ArrayLike, lower: bool = False, *, trans: Any = 0, unit_diagonal: bool = False
) -> da.Array:
    """x with T·x = b for `b` (n,) or (n, k), lazily, where T is the upper or `lower` triangle of `a`.

    `trans` is 1 or "T" for Tᵀ, and 2 or "C" for Tᴴ. `unit_diagonal` takes the diagonal for ones. A zero on
    it, NaN or overflow raises `LinAlgError` when x is computed.

    >>> solve_triangular([[2.0, 1.0], [9.0, 4.0]], [3.0, 4.0]).compute()
    array([1., 1.])
    """
    machine, sweep = current_machine(), Sweep(is_lower(lower), *transposition(trans), bool(unit_diagonal))
    x = square(a, "a", machine)
    y = right_hand_side(b, x, machine)
    return solution(_triangle(x, lower), [sweep], x, y, working_dtype(x, y), machine)


def cholesky_sweeps(lower: bool) -> list[Sweep]:
    return [Sweep(lower, transposed, transposed) for transposed in (not lower, lower)]


def _factor_view(lower: Any) -> MatrixView:
    return MatrixView("cholesky", Triangle(is_lower(lower)))


def _triangle(x: Argument, lower: Any) -> Stage | InputMatrix:
    return stage_behind(x, _factor_view(lower)) or given(x, Triangle(is_lower(lower)))
