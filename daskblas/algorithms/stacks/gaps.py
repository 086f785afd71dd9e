"""Least squares for many series with gaps: each leaves out the rows of A at which it is NaN."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from daskblas.algorithms.tsqr.from_r import Outputs
from daskblas.kernels.backend import HOST
from daskblas.kernels.householder import Matrix
from daskblas.kernels.projections import coefficients, residual_squares

_LEAST_DETERMINANT = 1e-2  # of a matrix whose eigenvalues are at most 1, and so a bound on the smallest


def fit_with_gaps(a: Matrix, b: Matrix, fit: Callable[..., Matrix], rcond: float | None) -> Outputs:
    """For each row of `b`, the coefficients on the one matrix in `a`, and then the sum of squared residuals.

    With A = Q·R, a series needs only G = Qᵀ·Q over the rows that it has. That is the identity if it has all,
    and well conditioned unless it lacks much. The rest go to fit(series, A, rcond=rcond), one by one.
    """
    [a], (m, n) = a, a.shape[1:]
    results, (q, r) = np.full((len(b), n + 1), np.nan), np.linalg.qr(a)
    s = np.linalg.svdvals(r) if m > n and np.isfinite(r).all() else np.zeros(1)
    least = max(rcond or 0, m * np.finfo(float).eps) / _LEAST_DETERMINANT
    if s[-1] > least * s[0]:
        c = coefficients(q, b.T).T
        results[:, n] = residual_squares(q, c.T, b.T)
        places = np.flatnonzero(~np.isfinite(results[:, n]))
        step = len(b) // 8 + 1  # so that all temporaries together are no larger than the series
        for some in (places[start : start + step] for start in range(0, len(places), step)):
            c[some], results[some, n] = _with_gaps(b[some].astype(float, copy=False), q)
        results[:, :n] = np.linalg.solve(r, c.T).T
    left = np.flatnonzero(~np.isfinite(results[:, n]))
    for i in left[~np.all(np.isnan(b), axis=1)[left]] if len(left) else ():
        results[i] = fit(b[i], a, rcond=rcond)
    return (results,)


def _with_gaps(b: Matrix, q: Matrix) -> tuple[Matrix, Matrix]:
    """The coefficients on Q and the residuals; NaN for a series that lacks too much."""
    (m, n), gaps = q.shape, np.isnan(b)
    c, squares = np.full((len(b), n), np.nan), np.full(len(b), np.nan)
    places = np.flatnonzero(m - gaps.sum(1) > n)
    if not len(places):
        return c, squares
    b, gaps = b[places], gaps[places]
    b[gaps], weights = 0, (~gaps).astype(float)
    gram = np.stack([weights @ (q * column[:, None]) for column in q.T], 1)
    is_safe = np.linalg.det(gram) > _LEAST_DETERMINANT
    gram[~is_safe] = np.eye(n)
    found = np.where(is_safe[:, None], np.linalg.solve(gram, (b @ q)[..., None])[..., 0], np.nan)
    HOST.gemm(b, found, q, -1)
    c[places], squares[places] = found, np.einsum("ij,ij,ij->i", b, b, weights)
    return c, squares
