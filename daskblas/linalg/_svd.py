"""The singular value decomposition, and what follows from it."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from daskblas.algorithms.lstsq.graph import TiledPinv, TiledPinvWithWarning
from daskblas.algorithms.lstsq.tasks import Cutoff
from daskblas.algorithms.spectral.graph import TiledSvd
from daskblas.algorithms.spectral.jacobi import JacobiSvd
from daskblas.algorithms.tsqr.from_r import PseudoInverse, SingularValues, SvdFromR, noise
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.engine.tiles.decomposition import TiledResults
from daskblas.errors import UsageError
from daskblas.linalg._fallback import first_that_fits
from daskblas.linalg._square import given, is_jacobi, square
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
from daskblas.operands.arguments import Argument, argument

Triplets = tuple[da.Array, da.Array, da.Array]


@with_budget_advice
@stacked
def svd(
    a: ArrayLike,
    coerce_signs: bool = True,
    full_matrices: bool = False,
    *,
    compute_uv: bool = True,
    method: str = "auto",
) -> Any:
    """The thin singular value decomposition A = U·diag(s)·Vᴴ of a matrix of any shape, lazily.

    Let k be min(m, n). s and the k × k factor take one pass over `a`, and the long factor a second. If a
    k × k matrix is too large for a task, `a` is reduced in two stages, on tiles in scratch. Take all factors
    from one call, since those of two calls may not match.

    Parameters
    ----------
    a : array_like, shape (..., m, n)
        The matrix or a stack of them, in any chunks.
    coerce_signs : bool, default True
        Give each row of `vh` a positive sum, as Dask does, whatever the chunking. If the sum is lost in
        rounding, the row's first entry of the largest magnitude is made positive instead. For a wide matrix
        that takes one more pass, which `daskblas.explain` cannot foresee.
    full_matrices : bool, default False
        As in Dask, only False is supported.
    compute_uv : bool, default True
        If False, return `s` alone, as `svdvals` does.
    method : {"auto", "jacobi"}, default "auto"
        "jacobi" uses block Jacobi on tiles, whatever the size. It takes many times as long, but gets more
        digits of the small values if the columns differ much in length.

    Returns
    -------
    u : dask.array.Array, shape (..., m, k)
        The left singular vectors, as columns.
    s : dask.array.Array, shape (..., k)
        The singular values, largest first.
    vh : dask.array.Array, shape (..., k, n)
        The right singular vectors, as rows: `a` is ``u * s @ vh``.

    Raises
    ------
    NotImplementedError
        If `full_matrices` and `compute_uv` are both true.
    UsageError
        If `method` is unknown.
    ShapeError, DtypeError, BudgetError
        As in `qr`.
    LinAlgError
        When a result is computed, as in `qr`, or if an iteration does not converge.

    Examples
    --------
    >>> from daskblas import linalg
    >>> u, s, vh = linalg.svd([[3.0, 0.0], [0.0, -4.0]])
    >>> s.compute()
    array([4., 3.])
    """
    if not compute_uv:
        return svdvals(a, method=method)
    if full_matrices:
        raise NotImplementedError("full_matrices=True is not implemented: the SVD is the thin one")
    machine, jacobi = current_machine(), is_jacobi(method)
    return leading_triplets(matrix(a, "a", machine), None, bool(coerce_signs), machine, jacobi)


def leading_triplets(
    x: Argument, keep: int | None, signs: bool, machine: Machine, jacobi: bool = False
) -> Triplets:
    (m, n), dtype, wide = x.array.shape, working_dtype(x), is_wide(x)
    if 0 in (m, n):
        return zeros((m, 0), dtype), zeros((0,), real_dtype(dtype)), zeros((0, n), dtype)
    k = keep or short_side(x)

    def whole() -> Triplets:
        tall = TsqrResults("svd", [x], SvdFromR(wide, signs, keep), machine, transposed=wide, long_columns=k)
        s = tall.small("s", 1, (k,), real_dtype(dtype))
        if wide:
            return tall.small("u", 2, (m, k)), s, tall.long("vh", transposed=True)
        return tall.long("u"), s, tall.small("vh", 2, (k, n))

    def tiled() -> Triplets:
        results = _on_tiles(x, signs, k, machine, jacobi)
        return results.matrix("u", (m, k)), results.vector("s", (k,)), results.matrix("vh", (k, n))

    return tiled() if jacobi else first_that_fits(whole, tiled, x.is_sized)


def _on_tiles(x: Argument, signs: bool, keep: int, machine: Machine, jacobi: bool) -> TiledResults:
    method = (JacobiSvd if jacobi else TiledSvd)(signs, keep)
    return TiledResults("svd", method, [given(x)], working_dtype(x), machine)


def _tiled_inverse(x: Argument, values: SingularValues, inverts: bool, machine: Machine) -> TiledResults:
    dtype = working_dtype(x)
    rtol = noise(dtype, max(x.array.shape), short_side(x)) if values.rtol is None else values.rtol
    warns = isinstance(values, PseudoInverse) and values.is_default
    method = (TiledPinvWithWarning if warns else TiledPinv)(Cutoff(values.atol, rtol), inverts)
    in_double = method if inverts and _needs_double(values, dtype) else None
    return TiledResults("pinv" if inverts else "matrix", method, [given(x)], dtype, machine, in_double)


def _needs_double(values: SingularValues, dtype: np.dtype[Any]) -> bool:
    """Whether the cut-off keeps singular values of which `dtype` would get few digits right."""
    return values.rtol is not None and values.rtol < np.finfo(dtype).eps ** 0.5


@with_budget_advice
@stacked
def svdvals(a: ArrayLike, *, method: str = "auto") -> da.Array:
    """The singular values of a matrix, lazily and in one pass.

    Parameters
    ----------
    a : array_like, shape (..., m, n)
        The matrix or a stack of them, in any chunks.
    method : {"auto", "jacobi"}, default "auto"
        As in `svd`.

    Returns
    -------
    dask.array.Array, shape (..., min(m, n))
        The singular values, largest first.

    Raises
    ------
    UsageError, ShapeError, DtypeError, BudgetError, LinAlgError
        As in `svd`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.svdvals([[0.0, 2.0, 0.0]]).compute()
    array([2.])
    """
    machine, jacobi = current_machine(), is_jacobi(method)
    x = matrix(a, "a", machine)
    dtype = real_dtype(working_dtype(x))
    if 0 in x.array.shape:
        return zeros((0,), dtype)
    k = short_side(x)

    def whole() -> da.Array:
        return TsqrResults("svd", [x], SingularValues(), machine, transposed=is_wide(x)).small(
            "s", 0, (k,), dtype
        )

    def tiled() -> da.Array:
        return _on_tiles(x, True, k, machine, jacobi).vector("s", (k,))

    return tiled() if jacobi else first_that_fits(whole, tiled, x.is_sized)


def from_lower(a: ArrayLike, name: str) -> da.Array:
    """The Hermitian matrix that NumPy's `hermitian=True` sees; or a stack of such."""
    x = argument(a, name, machine := current_machine()).array
    square(da.empty(x.shape[-2:], chunks=-1) if x.ndim > 2 else x, name, machine)
    rows, cols = (da.arange(sum(sizes), chunks=(sizes,)) for sizes in x.chunks[-2:])
    adjoint = x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2).conj()
    return da.where(rows[:, None] > cols, x, da.where(rows[:, None] < cols, adjoint, x.real))


@with_budget_advice
@stacked
def matrix_rank(
    A: ArrayLike, tol: float | None = None, hermitian: bool = False, *, rtol: float | None = None
) -> da.Array:
    """The number of a matrix's singular values that exceed a cut-off, lazily and in one pass.

    Parameters
    ----------
    A : array_like, shape (..., m, n)
        The matrix or a stack of them, in any chunks. An array of shape (n,) counts as one row.
    tol : float, optional
        The cut-off itself.
    hermitian : bool, default False
        `A` is square and Hermitian. Only its lower triangle is used.
    rtol : float, optional
        The cut-off as a fraction of the largest singular value. With neither tolerance, it is NumPy's
        max(m, n)·ε, but at most √ε, where ε is the dtype's machine epsilon.

    Returns
    -------
    dask.array.Array of int, shape (...)
        The rank.

    Raises
    ------
    UsageError
        If both `tol` and `rtol` are given, or one is negative or not a number.
    ShapeError
        If `A` is not a matrix or a vector; with `hermitian`, if it is not square or has unknown chunk sizes.
    DtypeError, BudgetError, LinAlgError
        As in `svd`.

    Examples
    --------
    >>> import numpy as np
    >>> from daskblas import linalg
    >>> int(linalg.matrix_rank(np.ones((3, 2))))
    1
    """
    tol, rtol = tolerance(tol, "tol"), tolerance(rtol, "rtol")
    if tol is not None and rtol is not None:
        raise UsageError("give tol or rtol, not both")
    machine = current_machine()
    A = from_lower(A, "A") if hermitian else A
    if np.ndim(A) == 1:
        A = A[None] if hasattr(A, "shape") else [A]
    x = matrix(A, "A", machine)
    if 0 in x.array.shape:
        return zeros((), np.intp)
    finish = SingularValues(0.0, rtol) if tol is None else SingularValues(tol, 0.0)
    return first_that_fits(
        lambda: TsqrResults("matrix", [x], finish, machine, transposed=is_wide(x)).small(
            "rank", 1, (), np.intp
        ),
        lambda: _tiled_inverse(x, finish, False, machine).vector("rank", (), np.intp),
        x.is_sized,
    )


@with_budget_advice
@stacked
def pinv(
    a: ArrayLike, *, atol: float | None = None, rtol: float | None = None, return_rank: bool = False
) -> Any:
    """The Moore-Penrose pseudo-inverse of a matrix, lazily and in two passes.

    Singular values up to `atol` + `rtol` times the largest count as zero, and their directions are dropped.

    Parameters
    ----------
    a : array_like, shape (..., m, n)
        The matrix or a stack of them, in any chunks.
    atol : float, optional
        The absolute part of the cut-off; by default 0.
    rtol : float, optional
        The relative part. By default it is SciPy's max(m, n)·ε, but at most √ε, where ε is the dtype's
        machine epsilon; `numpy.linalg.pinv` has 1e-15 instead. If you give one below √ε, the work is done in
        double precision.
    return_rank : bool, default False
        Return the rank too.

    Returns
    -------
    x : dask.array.Array, shape (..., n, m)
        The pseudo-inverse.
    rank : dask.array.Array of int, shape (...)
        The number of singular values that were kept. It is returned only with `return_rank`.

    Raises
    ------
    UsageError
        If `atol` or `rtol` is negative or not a number.
    ShapeError, DtypeError, BudgetError
        As in `svd`.
    LinAlgError
        When a result is computed, as in `svd`, or if the pseudo-inverse overflows. On tiles, also if the rank
        is not full and the result cannot be found accurately.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        When a result is computed, if the default cut-off drops a direction and you gave neither `rtol` nor an
        `atol` above 0. Columns in small units can cause that: scale them, or use `lstsq`. If the drop is
        meant, give `rtol`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.pinv([[3.0, 4.0]]).compute().round(12)
    array([[0.12],
           [0.16]])
    """
    finish = PseudoInverse(tolerance(atol, "atol") or 0.0, tolerance(rtol, "rtol"))
    machine = current_machine()
    x = matrix(a, "a", machine)
    if 0 in x.array.shape:
        inverse, rank = zeros(x.array.shape[::-1], working_dtype(x)), zeros((), np.intp)
        return (inverse, rank) if return_rank else inverse
    return _pseudo_inverse(x, finish, return_rank, machine)


def _pseudo_inverse(x: Argument, finish: PseudoInverse, return_rank: bool, machine: Machine) -> Any:
    def whole() -> Any:
        # Q·C is pinv(M)ᴴ. That is pinv(A) for M = Aᴴ, and its transpose for M = conj(A).
        tall = TsqrResults(
            "pinv",
            [x.conjugate()],
            finish,
            machine,
            transposed=is_wide(x),
            long_columns=short_side(x),
            in_double=_needs_double(finish, working_dtype(x)),
        )
        inverse = tall.long("x", transposed=not is_wide(x))
        return (inverse, tall.small("rank", 1, (), np.intp)) if return_rank else inverse

    def tiled() -> Any:
        results = _tiled_inverse(x, finish, True, machine)
        inverse = results.matrix("x", x.array.shape[::-1])
        return (inverse, results.vector("rank", (), np.intp)) if return_rank else inverse

    return first_that_fits(whole, tiled, x.is_sized)
