"""Ridge regression in memory, for each of some penalties, in double precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from daskblas.algorithms.tsqr.from_r import singular_values, thin_svd
from daskblas.algorithms.tsqr.least_squares import LeastSquares
from daskblas.kernels.householder import Matrix

_HARMLESS = 1e4  # a spread of the columns' lengths, or a condition number, that leaves an SVD digits to spare
_WELL_ABOVE = 1e2  # how many times the rounding errors the root of a penalty must be, to hide them


class Path(NamedTuple):
    """The first axis of each array goes through the penalties, and the last through the targets."""

    coef: Matrix
    intercept: Matrix
    gcv: Matrix
    warning: str | None


class _Fit(NamedTuple):
    coef: Matrix
    residuals: Matrix
    unused: float
    """The number of rows less the trace of the hat matrix."""


def ridge_path(
    a: Matrix, b: Matrix, ones: Matrix | None, alphas: Sequence[float], rows: int, noise: Matrix
) -> Path:
    """Minimise ‖a·x + ones·c − b‖² + alpha·‖x‖², where the three are an orthogonal image of `rows` rows.

    `noise` bounds the length of the rounding error in each column of `a`.
    """
    n, has_ones = a.shape[1], ones is not None
    # With the ones first, the rest of R is that of the centred columns, and no mean is ever subtracted.
    r: Any = np.linalg.qr(np.hstack([a, b] if ones is None else [ones, a, b]), "r")
    means, r = (r[0, 1:] / r[0, 0], r[1:, 1:]) if has_ones else (np.zeros(r.shape[1]), r)
    free, outside = rows - has_ones, _squares(r[n:, n:])
    a, b, missed, blurred = _without_noise(r[:n, :n], r[:n, n:], noise, free)
    (u, s, vh), lengths = thin_svd(a), column_lengths(a)[a.any(0)]
    is_even = not lengths.size or lengths.max() <= _HARMLESS * lengths.min()
    seen = u.conj().T @ b

    def fit(root: float) -> _Fit:
        if is_even or np.hypot(s[0], root) <= _HARMLESS * np.hypot(s[-1], root):
            gain, rest = filter_factors(s, root)
            return _Fit(vh.conj().T @ (gain[:, None] * seen), rest[:, None] * seen, rest.sum())
        if root:
            return _by_qr(a, b, root)
        return _Fit(LeastSquares(n, None)(np.hstack([a, b]), rows)[0], np.zeros_like(b), 0)

    coef, residuals, unused = map(np.array, zip(*(fit(alpha**0.5) for alpha in alphas), strict=True))
    coef[:, ~a.any(0)] = 0
    # If the rank is that of the rows, the residual has no other part, and rounding errors must not add one.
    residuals, unused = rescaled(residuals, free - len(a) + unused[:, None, None])
    squares = _squares(residuals.swapaxes(0, 1)) + (outside + missed) * (len(a) < free)
    gcv = gcv_scores(squares, unused[:, 0], rows)
    warning = rank_warning(len(a), min(free, n), min(alphas), blurred)
    return Path(coef, means[n:] - np.einsum("j,ijk->ik", means[:n], coef), gcv, warning)


def filter_factors(s: Matrix, root: Any) -> tuple[Matrix, Matrix]:
    """s / (s² + root²) and root² / (s² + root²), without forming a square. Where both are 0, 0 and 1."""
    both = np.hypot(s, root)
    safe = np.where(both, both, 1)
    return s / safe / safe, np.where(both, (root / safe) ** 2, 1)


def rescaled(residuals: Matrix, unused: Matrix) -> tuple[Matrix, Matrix]:
    """Both over `unused` where it is below 1. The score is the same, and their squares do not underflow."""
    is_left = unused >= np.finfo(float).tiny
    scale = np.where(is_left, np.minimum(unused, 1), 1)
    return residuals / scale, is_left * unused / scale


def gcv_scores(squares: Any, unused: Any, rows: Any) -> Any:
    """Infinite for a fit that has used up all rows, so that it is never the best."""
    return np.where(unused > 0, rows * squares / np.where(unused > 0, unused, 1) ** 2, np.inf)


def rank_warning(rank: int, full: int, alpha: float, noise: float) -> str | None:
    """If directions were dropped at the level `noise`, and the least penalty would not have done that."""
    if rank >= full or alpha**0.5 > _WELL_ABOVE * noise:
        return None
    return (
        f"a has rank {rank}, not {full}, to within rounding, and the penalty {alpha:g} is too small to make "
        "up for it: the coefficients are one of many that fit. Scale the columns, or raise the penalty"
    )


def column_lengths(a: Matrix) -> Matrix:
    return np.hypot.reduce(np.abs(a), axis=0, initial=0)


def _squares(x: Matrix) -> Matrix:
    return np.sum(np.abs(x) ** 2, axis=0)


def _without_noise(a: Matrix, b: Matrix, noise: Matrix, most: int) -> tuple[Matrix, Matrix, Matrix, float]:
    """The problem with as many rows as its rank; the squares of b that are left out; the noise that was.

    A constant column, for one, is not zero once it is centred, and a small penalty would let it be fitted.
    """
    is_noise = column_lengths(a) <= noise
    a, scale = np.where(is_noise, 0, a), np.where(is_noise, 1, noise)
    if (rank := min(most, np.count_nonzero(singular_values(a / scale) > 1))) == len(a):
        return a, b, np.zeros(b.shape[1]), 0
    u, s, vh = thin_svd(a / scale)
    kept = np.where(is_noise, 0, s[:rank, None] * vh[:rank] * scale)
    seen, dropped = u.conj().T @ b, column_lengths((vh[rank:] * noise).T)
    return kept, seen[:rank], _squares(seen[rank:]), dropped.max()


def _by_qr(a: Matrix, b: Matrix, root: float) -> _Fit:
    """From the QR of [a; root·I], which unlike an SVD is as accurate for short columns as for long ones."""
    m, n = a.shape
    q, t = np.linalg.qr(np.vstack([a, root * np.eye(n)]), "complete")
    inside, outside = q[:m, :n], q[:m, n:]  # the hat matrix is inside·insideᴴ = I − outside·outsideᴴ
    coef = scipy.linalg.solve_triangular(t[:n], inside.conj().T @ b)
    return _Fit(coef, outside @ (outside.conj().T @ b), _squares(outside).sum())
