"""The routines of `daskblas.linalg` on stacks in memory, with the same parameters and conventions.

Their arguments have been checked. As in NumPy, NaN spoils the results of its own matrix, and is an error only
for what takes an SVD.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg

from daskblas.algorithms.stacks.tasks import Kernel, Warn
from daskblas.algorithms.tsqr.from_r import Outputs, noise, peaks, pinv_warning
from daskblas.algorithms.tsqr.least_squares import LeastSquares, ShortestSolution, cutoff
from daskblas.errors import LinAlgError, UsageError
from daskblas.kernels.householder import Matrix, phases
from daskblas.kernels.rotations import double

_LARGEST_BY_LU = 24  # triangle; for larger ones a call for each takes less than the idle work of an LU


def _adjoint(a: Matrix) -> Matrix:
    return a.conj().mT


def _diagonal(a: Matrix) -> Matrix:
    return a.diagonal(0, -2, -1)


def _mirrored(a: Matrix, lower: bool, conjugate: bool = True) -> Matrix:
    """The matrix that one triangle stands for."""
    below = np.tri(a.shape[-1], k=-1, dtype=bool)
    whole = np.where(below if lower else below.T, a, _adjoint(a) if conjugate else a.mT)
    return np.where(below | below.T, whole, a.real) if conjugate and a.dtype.kind == "c" else whole


def _check_finite(a: Matrix, name: str = "a") -> None:
    if not np.isfinite(a).all():
        *_, i, j = place = tuple(np.argwhere(~np.isfinite(a))[0])
        raise LinAlgError(f"{name} has {'NaN' if np.isnan(a[place]) else 'infinity'} at row {i}, column {j}")


def _peaks(columns: Matrix, precision: np.dtype[Any]) -> Matrix:
    """The first entry of the largest magnitude, in each column."""
    first = np.moveaxis(columns, -2, 0)
    return peaks(first.reshape(len(first), -1), precision)[1].reshape(first.shape[1:])


def cholesky(a: Matrix, lower: bool, name: str = "a") -> Outputs:
    try:
        factor = np.linalg.cholesky(a if lower else a.mT)
    except np.linalg.LinAlgError:
        raise LinAlgError(f"{name} is not positive definite") from None
    return (factor if lower else factor.mT,)


def solve_triangular(
    a: Matrix, b: Matrix, lower: bool, trans: Any = 0, unit_diagonal: bool = False
) -> Outputs:
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else _adjoint(a), not lower
    # A lower triangle is an upper one with both axes reversed, and the LU of that exchanges no rows.
    order, n = -1 if lower else 1, a.shape[-1]
    t, b = np.triu(a[..., ::order, ::order]), b[..., ::order, :]
    if unit_diagonal:
        t[..., range(n), range(n)] = 1
    if not _diagonal(t).all():
        raise LinAlgError("the triangle is singular: it has a zero on its diagonal")
    if n <= _LARGEST_BY_LU and np.isfinite(t).all():
        return (np.linalg.solve(t, b)[..., ::order, :],)
    stack = np.broadcast_shapes(t.shape[:-2], b.shape[:-2])
    t, x = np.broadcast_to(t, (*stack, n, n)), np.broadcast_to(b, stack + b.shape[-2:]).copy()
    trsm = scipy.linalg.get_blas_funcs("trsm", (t, x))
    for i in np.ndindex(stack):
        x[i] = trsm(1, t[i].T, x[i].T, side=1, lower=1).T
    return (x[..., ::order, :],)


def cho_solve(c: Matrix, b: Matrix, lower: bool) -> Outputs:
    [y] = solve_triangular(c, b, lower, "N" if lower else "C")
    return solve_triangular(c, y, lower, "C" if lower else "N")


def lu_factor(a: Matrix, warn: Warn) -> Outputs:
    packed, piv = np.empty(a.shape, a.dtype), np.empty(a.shape[:-1], np.int32)
    getrf = scipy.linalg.get_lapack_funcs("getrf", (a,))
    for i in np.ndindex(a.shape[:-2]):
        packed[i], piv[i], _ = getrf(a[i])
    warn(~_diagonal(packed).all(-1), "a pivot is exactly zero: a is singular")
    return packed, piv


def _row_order(piv: Matrix) -> Matrix:
    """The rows of A that are those of L·U."""
    flat, n = piv.reshape(-1, piv.shape[-1]), piv.shape[-1]
    order, each = np.tile(np.arange(n), (len(flat), 1)), np.arange(len(flat))
    for i, other in enumerate(flat.T):
        order[:, i], order[each, other] = order[each, other], order[:, i].copy()
    return order.reshape(piv.shape)


def lu(a: Matrix) -> Outputs:
    (packed, piv), n = lu_factor(a, lambda *_: None), a.shape[-1]
    return (
        np.arange(n)[:, None] == _row_order(piv)[..., None, :],
        np.tril(packed, -1) + np.eye(n),
        np.triu(packed),
    )


def lu_solve(lu: Matrix, piv: Matrix, b: Matrix, trans: Any) -> Outputs:
    if ((piv < 0) | (piv >= (n := lu.shape[-1]))).any():
        raise UsageError(f"piv must hold row numbers from 0 to {n - 1}")
    order = _row_order(piv)[..., None]
    if trans in (0, "N"):
        [y] = solve_triangular(lu, np.take_along_axis(b, order, -2), True, unit_diagonal=True)
        return solve_triangular(lu, y, False)
    [y] = solve_triangular(lu, solve_triangular(lu, b, False, trans)[0], True, trans, unit_diagonal=True)
    return (np.take_along_axis(y, np.argsort(order, -2), -2),)


def _kind(assume_a: str | None) -> str:
    """The first letters tell the kinds apart, in their long and their short names."""
    return (assume_a or "gen")[:3]


def _solved(a: Matrix, b: Matrix | None, kind: str, lower: bool, warn: Warn) -> Matrix:
    """With no `b`, the inverse."""
    if b is None and kind not in ("gen", "sym", "her"):
        b = np.eye(a.shape[-1], dtype=a.dtype)
    if b is not None and kind in ("low", "upp", "cho"):
        return (cho_solve(a, b, lower) if kind == "cho" else solve_triangular(a, b, kind == "low"))[0]
    a = a if kind == "gen" else _mirrored(a, lower, kind != "sym")
    if b is None:
        x = probed = _by_lu(np.linalg.inv, a)
    else:
        # The solution for a random column shows how large the inverse is.
        probe = np.random.default_rng(0).standard_normal((a.shape[-1], 1)).astype(b.dtype)
        b = np.concatenate([b, np.broadcast_to(probe, (*b.shape[:-1], 1))], -1)
        both = cho_solve(cholesky(a, True)[0], b, True)[0] if kind == "pos" else _by_lu(np.linalg.solve, a, b)
        x, probed = both[..., :-1], both[..., -1:]
    # By the largest entries, whose product cannot overflow as that of two norms may.
    estimate = np.abs(a).max((-2, -1)) * np.abs(probed).max((-2, -1)) * a.shape[-1] ** 0.5
    warn(estimate * np.finfo(a.dtype).eps > 1, "a is singular to working precision")
    return x


def _by_lu(function: Any, *arrays: Matrix) -> Any:
    try:
        return function(*arrays)
    except np.linalg.LinAlgError:
        raise LinAlgError("a is singular: a pivot is exactly zero") from None


def solve(a: Matrix, b: Matrix, sym_pos: Any, assume_a: str | None, lower: bool, warn: Warn) -> Outputs:
    return (_solved(a, b, "pos" if sym_pos else _kind(assume_a), lower, warn),)


def inv(a: Matrix, assume_a: str | None, lower: bool, warn: Warn) -> Outputs:
    return (_solved(a, None, _kind(assume_a), lower, warn),)


def inv_diagonal(a: Matrix, assume_a: str | None, lower: bool, warn: Warn) -> Outputs:
    return (_diagonal(_solved(a, None, _kind(assume_a), lower, warn)),)


def slogdet(a: Matrix, assume_a: str | None, lower: bool) -> Outputs:
    if (kind := _kind(assume_a)) in ("gen", "sym", "her"):
        return tuple(np.linalg.slogdet(a if kind == "gen" else _mirrored(a, lower, kind == "her")))
    diagonal = _diagonal(cholesky(a, lower)[0] if kind == "pos" else a)
    sign, log = np.sign(diagonal).prod(-1), np.log(np.abs(double(diagonal))).sum(-1)
    return (sign, log) if kind in ("low", "upp") else (np.abs(sign).round(), 2 * log)


def eigh(
    a: Matrix, lower: bool, eigvals_only: bool, subset_by_index: Any, b: Matrix | None = None
) -> Outputs:
    if b is not None:
        [factor] = cholesky(_mirrored(b, lower), True, "b")
        [half] = solve_triangular(factor, _mirrored(a, lower), True)
        w, *v = eigh(solve_triangular(factor, _adjoint(half), True)[0], True, eigvals_only, subset_by_index)
        return w, *(solve_triangular(factor, x, True, "C")[0] for x in v)
    first, last = subset_by_index or (0, a.shape[-1] - 1)
    a, subset = _mirrored(a, lower), slice(first, last + 1)
    lost = ~np.asarray(np.isfinite(a).all((-2, -1)))[
        ..., None
    ]  # LAPACK gives these NaN, or zeros, or an error
    a[lost[..., 0]] = 0
    if eigvals_only:
        return (np.where(lost, np.nan, np.linalg.eigvalsh(a)[..., subset]),)
    w, v = (x[..., subset] for x in np.linalg.eigh(a))
    return np.where(lost, np.nan, w), v * np.where(lost, np.nan, phases(_peaks(v, a.dtype)).conj())[
        ..., None, :
    ]


def qr(a: Matrix, mode: str) -> Outputs:
    q, r = np.linalg.qr(a) if mode == "reduced" else (None, np.asarray(np.linalg.qr(a, "r")))
    phase, sizes, k = phases(_diagonal(r)), np.abs(_diagonal(r)), r.shape[-2]
    r = np.triu(r * phase.conj()[..., None])
    r[..., range(k), range(k)] = sizes
    return (r,) if q is None else (q * phase[..., None, :], r)


def _svd(a: Matrix) -> Outputs:
    _check_finite(a)
    return tuple(np.linalg.svd(double(a), full_matrices=False))


def svdvals(a: Matrix) -> Outputs:
    _check_finite(a)
    return (np.linalg.svdvals(a),)


def svd(a: Matrix, coerce_signs: bool, full_matrices: bool, compute_uv: bool) -> Outputs:
    """The signs are those of `SvdFromR`."""
    if not compute_uv:
        return svdvals(a)
    u, s, vh = _svd(a)
    if not coerce_signs:
        return u, s, vh
    sums, eps = vh.sum(-1), np.finfo(a.dtype).eps
    unsigned = np.abs(sums) * s <= np.maximum(eps**0.5 * s, 8 * eps * a.shape[-1] ** 0.5 * s[..., :1])
    phase = phases(np.where(unsigned, _peaks(vh.mT, a.dtype), sums) if unsigned.any() else sums)
    return u * phase[..., None, :], s, vh * phase.conj()[..., None]


def _counts(s: Matrix, a: Matrix, atol: Any, rtol: Any) -> Matrix:
    """Which singular values are above the cut-off."""
    rtol = noise(a.dtype, *a.shape[-2:]) if rtol is None else rtol
    return s > np.asarray(rtol * s[..., 0] + (0 if atol is None else atol))[..., None]


def matrix_rank(A: Matrix, tol: Any, hermitian: bool, rtol: Any) -> Outputs:
    _check_finite(a := _mirrored(A, True) if hermitian else A, "A")
    return (_counts(np.linalg.svdvals(double(a)), a, tol, rtol if tol is None else 0).sum(-1),)


def pinv(a: Matrix, atol: Any, rtol: Any, return_rank: bool, warn: Warn) -> Outputs:
    u, s, vh = _svd(a)
    counts = _counts(s, a, atol, rtol)
    inverted, rank = counts / np.where(counts, s, 1), counts.sum(-1)
    if (inverted > np.finfo(a.dtype).max).any():
        raise LinAlgError("the pseudo-inverse overflows: scale a up, or give a larger cut-off")
    if rtol is None and not np.any(atol) and (is_short := rank < s.shape[-1]).any():
        warn(is_short, pinv_warning(rank[is_short][0], s.shape[-1]))
    return (_adjoint(vh) * inverted[..., None, :] @ _adjoint(u), rank)[: 1 + bool(return_rank)]


def polar(a: Matrix, side: str) -> Outputs:
    u, s, vh = _svd(a)
    vectors = u if side == "left" else _adjoint(vh)
    return u @ vh, _mirrored(vectors * s[..., None, :] @ _adjoint(vectors), True)


def lstsq(a: Matrix, b: Matrix, rcond: float | None, warn: Warn) -> Outputs:
    """All are solved as if their rank were full. Those where that is in doubt are done again, one by one."""
    _check_finite(a)
    (m, n), stack = a.shape[-2:], np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    lost = ~np.asarray(np.isfinite(b).all(-2, keepdims=True))
    a, b = (np.broadcast_to(double(x), stack + x.shape[-2:]) for x in (a, np.where(lost, 0, b)))
    q, r = np.linalg.qr(a if m >= n else _adjoint(a))
    s, least = np.linalg.svdvals(r), cutoff(rcond, float, max(m, n), min(m, n))
    is_full = s[..., -1] > 2 * max(least, np.finfo(float).eps) * min(m, n) ** 0.5 * s[..., 0]
    safe = np.where(is_full[..., None, None], r, np.eye(r.shape[-1]))
    if m >= n:
        [x] = solve_triangular(safe, c := _adjoint(q) @ b, False)
        residuals = (np.abs(b - q @ c) ** 2).sum(-2)
    else:
        x, residuals = q @ solve_triangular(safe, b, False, "C")[0], np.zeros((*stack, b.shape[-1]))
    rank = np.full(stack, min(m, n))
    for i in map(tuple, np.argwhere(~is_full)):
        if m >= n:
            x[i], missed, rank[i], _, text = LeastSquares(n, rcond).fit(r[i], c[i], m, n)
        else:
            y, missed, rank[i], _, text = ShortestSolution(rcond).fit(r[i], n, b[i])
            x[i] = q[i] @ y
        residuals[i] += missed
        if text:
            warn(rank < min(m, n), text)
    return np.where(lost, np.nan, x), np.where(lost[..., 0, :], np.nan, residuals), rank, s


_BY_CUBES: dict[float, list[Kernel]] = {
    0: [solve_triangular, cho_solve, lu_solve],
    1 / 6: [cholesky],
    1 / 3: [lu, lu_factor, solve, slogdet],
    1: [inv, inv_diagonal],
    4 / 3: [qr, svdvals, matrix_rank],
    7 / 3: [eigh, lstsq],
    11: [svd, pinv, polar],
}
KERNELS = {kernel.__name__: (kernel, cubes) for cubes, kernels in _BY_CUBES.items() for kernel in kernels}
"""By routine: its kernel, and about how many times m·n·min(m, n) multiply-adds that takes, beside b's."""
