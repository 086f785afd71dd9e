"""LU factors, and the solutions, inverses and determinants that follow from them."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from daskblas.algorithms.cholesky.graph import Cholesky
from daskblas.algorithms.lu import results as of_lu
from daskblas.algorithms.lu.graph import Lu
from daskblas.algorithms.triangular.tasks import Sweep
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiles.inputs import WHOLE, Triangle
from daskblas.engine.tiles.results import MatrixView, VectorView, stage_result
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.linalg._cholesky import cholesky_sweeps, solve_triangular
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
from daskblas.linalg._tall import ArrayLike, real_dtype, working_dtype
from daskblas.operands.arguments import argument

_PACKED, _PIVOTS = MatrixView("lu-packed", WHOLE), VectorView("lu-pivots", of_lu.pivots)
_SWEEPS = [Sweep(lower=True, unit=True), Sweep(lower=False)]
_MIRRORS = {"gen": Mirror.NONE, "sym": Mirror.TRANSPOSE, "her": Mirror.CONJUGATE}
_LONG_NAMES = {"general": "gen", "symmetric": "sym", "hermitian": "her", "positive definite": "pos"}
_TRIANGLES = {"lower triangular": True, "upper triangular": False}


class SlogdetResult(NamedTuple):
    sign: da.Array
    logabsdet: da.Array


@with_budget_advice
def lu(a: ArrayLike) -> tuple[da.Array, da.Array, da.Array]:
    """P, L and U with A = P·L·U for a square `a`, lazily. Pivots are chosen from the whole column.

    >>> lu([[1.0, 1.0], [2.0, 4.0]])[2].compute()
    array([[ 2.,  4.],
           [ 0., -1.]])
    """
    machine = current_machine()
    x = square(a, "a", machine)
    stage = Lu(given(x), working_dtype(x)).pinned(machine)
    return (
        stage_result(
            stage, VectorView("lu-p", of_lu.permutation), x.chunks, machine, real_dtype(stage.dtype)
        ),
        stage_result(stage, MatrixView("lu-l", Triangle(lower=True, unit=True)), x.chunks, machine),
        stage_result(stage, MatrixView("lu-u", Triangle(lower=False)), x.chunks, machine),
    )


@with_budget_advice
def lu_factor(a: ArrayLike) -> tuple[da.Array, da.Array]:
    """L and U in one matrix, and the pivots as in SciPy: row i was exchanged with row `piv[i]`."""
    machine = current_machine()
    x = square(a, "a", machine)
    stage = Lu(given(x), working_dtype(x)).pinned(machine)
    return stage_result(stage, _PACKED, x.chunks, machine), stage_result(
        stage, _PIVOTS, x.chunks[:1], machine, np.int32
    )


@with_budget_advice
def lu_solve(lu_and_piv: tuple[ArrayLike, ArrayLike], b: ArrayLike, trans: Any = 0) -> da.Array:
    """x with A·x = b, lazily, from what `lu_factor` gave here or in SciPy. `trans` is 1 for Aᵀ, 2 for Aᴴ.

    >>> lu_solve(lu_factor([[0.0, 1.0], [2.0, 0.0]]), [3.0, 4.0]).compute()
    array([2., 3.])
    """
    machine, (packed, piv) = current_machine(), pair(lu_and_piv, "lu_and_piv")
    x, pivots = square(packed, "lu", machine), argument(piv, "piv", machine)
    if pivots.operand().shape != (len(x.array),):
        raise ShapeError(f"piv must have shape ({len(x.array)},), but has shape {pivots.array.shape}")
    if pivots.array.dtype.kind not in "iu":
        raise DtypeError(f"piv must hold integers, but has dtype {pivots.array.dtype}")
    y, (transposed, conjugated) = right_hand_side(b, x, machine), transposition(trans)
    sweeps = [
        sweep._replace(transposed=transposed, conjugated=conjugated)
        for sweep in _SWEEPS[:: -1 if transposed else 1]
    ]
    stage = stage_behind(x, _PACKED)
    fused = stage is not None and stage == stage_behind(pivots, _PIVOTS)
    return solution(
        stage if stage and fused else given(x),
        sweeps,
        x,
        y,
        working_dtype(x, y),
        machine,
        exchange="after" if transposed else "before",
        pivots=None if fused else pivots.operand(),
    )


@with_budget_advice
def solve(
    a: ArrayLike,
    b: ArrayLike,
    sym_pos: bool | None = None,
    assume_a: str | None = "gen",
    *,
    lower: bool = False,
) -> da.Array:
    """x with A·x = b for a square `a` and `b` (n,) or (n, k), lazily.

    `assume_a` is "gen", "pos" (by Cholesky), "sym" or "her", or SciPy's longer name for one of these or for a
    triangle. All but "gen" read only the upper triangle of `a`, or the `lower` one.

    When x is computed, a zero pivot, NaN or overflow raises `LinAlgError`, and a matrix that is singular to
    working precision gives SciPy's `LinAlgWarning`.

    >>> solve([[0.0, 1.0], [2.0, 0.0]], [3.0, 4.0]).compute()
    array([2., 3.])
    """
    if sym_pos is not None:
        warnings.warn("The sym_pos keyword is deprecated: use assume_a='pos'", FutureWarning, stacklevel=2)
    kind = "pos" if sym_pos else "gen" if assume_a is None else _LONG_NAMES.get(str(assume_a), str(assume_a))
    if kind in _TRIANGLES:
        return solve_triangular(a, b, _TRIANGLES[kind])
    if kind != "pos" and kind not in _MIRRORS:
        raise UsageError(f"assume_a must be 'gen', 'pos', 'sym', 'her' or a triangle, not {assume_a!r}")
    machine = current_machine()
    x = square(a, "a", machine)
    y = right_hand_side(b, x, machine)
    dtype, lower = working_dtype(x, y), is_lower(lower)
    if kind == "pos":
        factor = Cholesky(given(x, Triangle(lower)), dtype)
        return solution(factor, cholesky_sweeps(lower), x, y, dtype, machine, probed=True)
    stage = Lu(given(x, Triangle(None if kind == "gen" else lower, _MIRRORS[kind])), dtype)
    return solution(stage, _SWEEPS, x, y, dtype, machine, exchange="before", probed=True)


@with_budget_advice
def inv(a: ArrayLike) -> da.Array:
    """The inverse of `a`, lazily. Errors and warnings are those of `solve`, which is quicker if it will do.

    >>> inv([[0.0, 1.0], [2.0, 0.0]]).compute()
    array([[0. , 0.5],
           [1. , 0. ]])
    """
    machine = current_machine()
    x = square(a, "a", machine)
    dtype = working_dtype(x)
    return solution(Lu(given(x), dtype), _SWEEPS, x, None, dtype, machine, exchange="before", probed=True)


@with_budget_advice
def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its magnitude, lazily; 0 and −inf at a zero pivot.

    >>> [float(x) for x in slogdet([[0.0, 1.0], [1.0, 0.0]])]
    [-1.0, 0.0]
    """
    machine = current_machine()
    x = square(a, "a", machine)
    stage, real = Lu(given(x), working_dtype(x)), real_dtype(working_dtype(x))
    if not len(x.array):
        return SlogdetResult(da.ones((), dtype=stage.dtype), da.zeros((), dtype=real))
    return SlogdetResult(
        stage_result(stage, VectorView("slogdet-sign", of_lu.determinant_sign), (), machine),
        stage_result(stage, VectorView("slogdet-log", of_lu.log_determinant), (), machine, real),
    )
