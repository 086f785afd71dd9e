"""LU factors, and the solutions, inverses and determinants that follow from them."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from daskblas.algorithms.lu import results as of_lu
from daskblas.algorithms.lu.graph import Lu
from daskblas.algorithms.triangular.determinant import Determinant
from daskblas.algorithms.triangular.graph import Solve
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.engine.recipes import lazy_result
from daskblas.engine.tiles.inputs import WHOLE, Triangle
from daskblas.engine.tiles.results import MatrixView, VectorView, stage_result
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.linalg._assumptions import LU_SWEEPS, inverse_of, kind_of
from daskblas.linalg._square import (
    given,
    pair,
    right_hand_side,
    solution,
    square,
    stage_behind,
    transposition,
)
from daskblas.linalg._stacks import stacked
from daskblas.linalg._tall import ArrayLike, real_dtype, working_dtype
from daskblas.operands.arguments import argument

_PACKED, _PIVOTS = MatrixView("lu-packed", WHOLE), VectorView("lu-pivots", of_lu.pivots)


class SlogdetResult(NamedTuple):
    sign: da.Array
    logabsdet: da.Array


@with_budget_advice
@stacked
def lu(a: ArrayLike) -> tuple[da.Array, da.Array, da.Array]:
    """The factors of A = P·L·U for a square matrix, lazily.

    Pivots are chosen from the whole column, not just from one chunk. They can change with the memory budget
    and the workers, so take all three factors from one call. A zero pivot gives no error or warning.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack of them, in any chunks of known size. The factors get the same chunks.

    Returns
    -------
    p : dask.array.Array, shape (..., n, n)
        The permutation matrix. It is real even if `a` is complex.
    l : dask.array.Array, shape (..., n, n)
        Lower triangular, with ones on its diagonal.
    u : dask.array.Array, shape (..., n, n)
        Upper triangular.

    Raises
    ------
    ShapeError
        If `a` is not a square matrix, or has unknown chunk sizes.
    DtypeError
        If `a` is not dense, or has a dtype that LAPACK cannot work in.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.
    LinAlgError
        When a factor is computed, if `a` holds NaN or infinity, the factors overflow, or no stable pivots are
        found. In practice the last means that `a` is singular to working precision.

    Examples
    --------
    >>> from daskblas import linalg
    >>> p, l, u = linalg.lu([[1.0, 1.0], [2.0, 4.0]])
    >>> u.compute()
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
@stacked
def lu_factor(a: ArrayLike) -> tuple[da.Array, da.Array]:
    """The LU factors of a square matrix, in the form that `lu_solve` takes, lazily.

    SciPy's `lu_solve` accepts them too. As for `lu`, take both results from one call.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack of them, in any chunks of known size.

    Returns
    -------
    lu : dask.array.Array, shape (..., n, n)
        U on and above the diagonal, and L below it, with the chunks of `a`. L's diagonal of ones is left out.
    piv : dask.array.Array of int32, shape (..., n)
        The pivots, as in SciPy: row i was exchanged with row ``piv[i]``.

    Raises
    ------
    ShapeError, DtypeError, BudgetError, LinAlgError
        As in `lu`.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        When `piv` is computed, if a pivot is exactly zero.

    Examples
    --------
    >>> from daskblas import linalg
    >>> lu, piv = linalg.lu_factor([[1.0, 1.0], [2.0, 4.0]])
    >>> lu.compute()
    array([[ 2. ,  4. ],
           [ 0.5, -1. ]])
    >>> piv.compute()
    array([1, 1], dtype=int32)
    """
    machine = current_machine()
    x = square(a, "a", machine)
    stage = Lu(given(x), working_dtype(x)).pinned(machine)
    return stage_result(stage, _PACKED, x.chunks, machine), stage_result(
        stage, _PIVOTS, x.chunks[:1], machine, np.int32
    )


@with_budget_advice
@stacked
def lu_solve(lu_and_piv: tuple[ArrayLike, ArrayLike], b: ArrayLike, trans: Any = 0) -> da.Array:
    """Solve A·x = b from the LU factors of A, lazily.

    Parameters
    ----------
    lu_and_piv : pair of array_like, shapes (..., n, n) and (..., n)
        The factors and the pivots, from `lu_factor` or from SciPy's `lu_factor`.
    b : array_like, shape (n,) or (..., n, k)
        One right-hand side, or one in each column.
    trans : {0, 1, 2, "N", "T", "C"}, default 0
        Solve with A for 0 or "N", with Aᵀ for 1 or "T", and with Aᴴ for 2 or "C".

    Returns
    -------
    dask.array.Array, shape (..., n) or (..., n, k)
        x, with the chunks of `b`.

    Raises
    ------
    ShapeError
        If an array has another shape than the above, or unknown chunk sizes.
    DtypeError
        If the pivots are not integers, or an array is not dense or has a dtype that LAPACK cannot work in.
    UsageError
        If `lu_and_piv` is not a pair or `trans` has another value. When x is computed, if an entry of the
        pivots is not between 0 and n − 1.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.
    LinAlgError
        When x is computed, if U has a zero on its diagonal, the factors hold NaN or infinity, or x overflows.
        NaN or infinity in a column of `b` passes to that column of x.

    Examples
    --------
    >>> from daskblas import linalg
    >>> factors = linalg.lu_factor([[0.0, 1.0], [2.0, 0.0]])
    >>> linalg.lu_solve(factors, [3.0, 4.0]).compute()
    array([2., 3.])
    """
    machine, (packed, piv) = current_machine(), pair(lu_and_piv, "lu_and_piv")
    x, pivots = square(packed, "lu", machine), argument(piv, "piv", machine)
    if pivots.operand().shape != (len(x.array),):
        raise ShapeError(f"piv must have shape ({len(x.array)},), but has shape {pivots.array.shape}")
    if pivots.array.dtype.kind not in "iu":
        raise DtypeError(f"piv must hold integers, but has dtype {pivots.array.dtype}")
    y, (transposed, conjugated) = right_hand_side(b, x, machine), transposition(trans)
    sweeps = tuple(
        sweep._replace(transposed=transposed, conjugated=conjugated)
        for sweep in LU_SWEEPS[:: -1 if transposed else 1]
    )
    stage = stage_behind(x, _PACKED)
    fused = stage is not None and stage == stage_behind(pivots, _PIVOTS)
    inverse = Solve(
        stage if stage and fused else given(x),
        sweeps,
        None,
        len(x.array),
        working_dtype(x, y),
        exchange="after" if transposed else "before",
        pivots=None if fused else pivots.operand(),
    )
    return solution(inverse, x, y, machine)


@with_budget_advice
@stacked
def solve(
    a: ArrayLike,
    b: ArrayLike,
    sym_pos: bool | None = None,
    assume_a: str | None = "gen",
    *,
    lower: bool = False,
    precision: str = "full",
) -> da.Array:
    """Solve A·x = b for a square matrix, lazily.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack of them, in any chunks of known size.
    b : array_like, shape (n,) or (..., n, k)
        One right-hand side, or one in each column.
    sym_pos : bool, optional
        Deprecated. True means ``assume_a="pos"``.
    assume_a : str, default "gen"
        The kind of matrix, which is taken on trust:

        - "gen", "general" or None: any matrix. It is solved by LU.
        - "pos" or "positive definite": it is solved by Cholesky.
        - "sym" or "symmetric", "her" or "hermitian": one triangle is mirrored, and the whole solved by LU.
        - "lower triangular" or "upper triangular": that triangle is solved by `solve_triangular`.
        - "cholesky": `a` is not A but its Cholesky factor, such as one that was stored. See `cho_solve`.
    lower : bool, default False
        For "pos", "sym", "her" and "cholesky", read only the lower triangle of `a` instead of the upper.
    precision : {"full", "mixed"}, default "full"
        "mixed" factors in single precision, and refines x against `a` until its backward error is that of
        double precision. Where that fails, as from a condition number of about 10⁶ on, it factors again in
        double, and the report of `to_zarr` says so. It changes nothing where it cannot gain: for single
        precision, a triangle, a stack of small matrices, or a `b` with more than n / 16 columns.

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
        If `assume_a` or `precision` has another value, or `lower` is a string.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.
    LinAlgError
        When x is computed, if a pivot is zero, `a` holds NaN or infinity, x overflows, or the factorisation
        fails as in `lu` or `cholesky`. As in NumPy, NaN or infinity in a column of `b` passes to
        that column of x.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        When x is computed, if `a` is singular to working precision: an estimate of ‖A‖·‖A⁻¹‖ in the Frobenius
        norm exceeds 1/ε, where ε is the dtype's machine epsilon. Also if a pivot exceeds ‖A‖/√ε; use `lstsq`
        then. Neither is checked for a matrix that is declared triangular or a Cholesky factor.
    FutureWarning
        If `sym_pos` is given.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.solve([[0.0, 1.0], [2.0, 0.0]], [3.0, 4.0]).compute()
    array([2., 3.])
    """
    if sym_pos is not None:
        warnings.warn("The sym_pos keyword is deprecated: use assume_a='pos'", FutureWarning, stacklevel=2)
    if not isinstance(precision, str) or precision not in ("full", "mixed"):
        raise UsageError(f"precision must be 'full' or 'mixed', not {precision!r}")
    machine, kind = current_machine(), "pos" if sym_pos else kind_of(assume_a)
    x = square(a, "a", machine)
    y = right_hand_side(b, x, machine)
    return solution(
        inverse_of(x, kind, lower, working_dtype(x, y)), x, y, machine, mixed=precision == "mixed"
    )


@with_budget_advice
@stacked
def inv(a: ArrayLike, *, assume_a: str | None = "gen", lower: bool = False) -> da.Array:
    """The inverse of a square matrix, lazily. If you only need A⁻¹·b, `solve` is quicker.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack of them, in any chunks of known size.
    assume_a : str, default "gen"
        The kind of matrix, as in `solve`: "pos" if it is positive definite, and "cholesky" if `a` is the
        Cholesky factor of the matrix that is meant.
    lower : bool, default False
        Which triangle of `a` is read, as in `solve`.

    Returns
    -------
    dask.array.Array, shape (..., n, n)
        A⁻¹, with the chunks of `a`.

    Raises
    ------
    ShapeError, DtypeError, UsageError, BudgetError, LinAlgError
        As in `solve`.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        As in `solve`, if `a` is singular to working precision or its pivots grow too large.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.inv([[0.0, 1.0], [2.0, 0.0]]).compute()
    array([[0. , 0.5],
           [1. , 0. ]])
    """
    machine = current_machine()
    x = square(a, "a", machine)
    return solution(inverse_of(x, assume_a, lower, working_dtype(x)), x, None, machine)


@with_budget_advice
@stacked
def slogdet(a: ArrayLike, *, assume_a: str | None = "gen", lower: bool = False) -> SlogdetResult:
    """The sign of a matrix's determinant and the logarithm of its magnitude, lazily.

    As in NumPy, the results are a named tuple, and the determinant is ``sign * exp(logabsdet)``.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack of them, in any chunks of known size.
    assume_a : str, default "gen"
        The kind of matrix, as in `solve`: "pos" if it is positive definite, which takes half the arithmetic,
        and "cholesky" if `a` is the Cholesky factor of the matrix that is meant. Of such a factor, or of a
        triangular matrix, only the chunks on the diagonal are read.
    lower : bool, default False
        Which triangle of `a` is read, as in `solve`.

    Returns
    -------
    sign : dask.array.Array, shape (...)
        1 or −1, or a complex number of magnitude 1 if `a` is complex. It is 0 if a pivot is zero.
    logabsdet : dask.array.Array, shape (...)
        The natural logarithm of the determinant's magnitude. It is −inf if a pivot is zero.

    Raises
    ------
    UsageError
        If `assume_a` has another value, or `lower` is a string.
    ShapeError, DtypeError, BudgetError, LinAlgError
        As in `lu`, or for "pos" as in `cholesky`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> sign, logabsdet = linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])
    >>> float(sign), float(logabsdet)
    (-1.0, 0.0)
    """
    machine = current_machine()
    x = square(a, "a", machine)
    inverse = inverse_of(x, assume_a, lower, dtype := working_dtype(x))
    stage, real = inverse.factor, real_dtype(dtype)
    if not len(x.array):
        return SlogdetResult(da.ones((), dtype=dtype), da.zeros((), dtype=real))
    if not isinstance(stage, Lu):
        sign, log = (Determinant(stage, inverse.is_cholesky, dtype, logarithm) for logarithm in (False, True))
        return SlogdetResult(
            lazy_result(sign, "slogdet-sign", (), machine), lazy_result(log, "slogdet-log", (), machine)
        )
    return SlogdetResult(
        stage_result(stage, VectorView("slogdet-sign", of_lu.determinant_sign), (), machine),
        stage_result(stage, VectorView("slogdet-log", of_lu.log_determinant), (), machine, real),
    )
