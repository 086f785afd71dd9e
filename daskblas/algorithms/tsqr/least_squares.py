"""Least squares from the R of a tall matrix, always in double precision. See `from_r`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
from scipy.sparse.csgraph import connected_components

from daskblas.algorithms.tsqr.from_r import FromR, Outputs, singular_values, thin_svd
from daskblas.kernels.householder import Matrix
from daskblas.kernels.projections import squares

_EPS = float(np.finfo(float).eps)
_MOST_NAMED = 12
INVOLVED = 1e-10
"""The squared share that a column of length 1 has in the dropped directions, from which on it is named."""


def cutoff(rcond: float | None, dtype: Any, rows: int, columns: int) -> float:
    """Rounding errors can add up along a block, as on constant columns, but hardly along the tree."""
    eps = float(np.finfo(dtype).eps)
    if rcond is None:
        return eps * max(columns, min(rows, 100), min(rows / 16, 1000))
    return eps / 2 if rcond < 0 else rcond


def rank_warning(rank: Any, shares: Matrix, what: str = "column", is_shortest: bool = True) -> str:
    """`shares` are the squared outputs of each column, or row, in the directions that were dropped."""
    which = (
        "the shortest of many solutions" if is_shortest else "one of many solutions, maybe not the shortest"
    )
    return (
        f"a has rank {rank}, not {len(shares)}, so x is {which}: "
        f"{_named(shares, what)} zero or dependent to within the cut-off"
    )


def _named(shares: Matrix, what: str) -> str:
    places = np.flatnonzero(shares > INVOLVED)
    more = f" and {len(places) - _MOST_NAMED} more" * (len(places) > _MOST_NAMED)
    listed = ", ".join(map(str, places[:_MOST_NAMED])) + more
    return f"{what} {listed} is" if len(places) == 1 else f"{what}s {listed} are"


@dataclass(frozen=True)
class _Fit(FromR):
    """Its fifth output is a warning, or None."""

    def warning(self, outputs: Outputs) -> str | None:
        return outputs[4]


@dataclass(frozen=True)
class LeastSquares(_Fit):
    """(x, residuals, rank, s, a warning) for M = [A b], where A has `columns` columns."""

    label = "LeastSquares"
    columns: int
    rcond: float | None
    factors, cubes = 12, 4 / 3

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        lost = np.any(np.isnan(r), axis=0)
        r, n = np.where(lost, 0, r) if lost.any() else r, self.columns
        x, missed, *rest = self.fit(r[:n, :n], r[:n, n:], rows, r.shape[1])
        return _with_nan((x, squares(r[n:, n:]) + missed, *rest), lost[n:])

    def fit(self, a: Matrix, b: Matrix, rows: int, columns: int) -> Outputs:
        """The outputs for the triangle `a` alone, which has come from a matrix of this size."""
        n, s, least = self.columns, singular_values(a), cutoff(self.rcond, float, rows, columns)
        # Size alone cannot tell noise from a feature in other units, so it must not decide the rank.
        scale = _lengths(a) if self.rcond is None else np.ones(n)
        # Scaling worsens the condition by no more than the scales differ, so the rank is often plain.
        if len(s) == n and s[-1] * (scale.min() / scale.max()) > 2 * max(least, _EPS) * s[0]:
            return of_rank(a, b, n, self.rcond, least)[0], 0, np.intp(n), s, None
        u, scaled, vh = thin_svd(a / scale)
        rank = np.count_nonzero(scaled > least * scaled.max(initial=0))
        if self.rcond is None:
            rank = max(rank, np.count_nonzero(s > _EPS * max(rows, n) * s.max(initial=0)))  # NumPy's
        rank = min(rank, np.count_nonzero(a.any(0)))
        x, missed, warning = of_rank(a, b, rank, self.rcond, least, (u, scaled, vh))
        return x, missed, rank, s, warning


def of_rank(
    a: Matrix, b: Matrix, rank: Any, rcond: float | None, least: float, svd: Outputs | None = None
) -> tuple[Matrix, Any, str | None]:
    """(x, residuals, a warning) for a triangle of known rank. `svd` is that of `a` with scaled columns."""
    if rank == (n := a.shape[1]):
        return scipy.linalg.solve_triangular(a, b) if b.size else b, 0, None
    scale = _lengths(a) if rcond is None else np.ones(n)
    u, scaled, vh = svd or thin_svd(a / scale)
    rank = min(rank, np.count_nonzero(scaled))
    wanted, kept = u[:, :rank].conj().T @ b, vh[:rank]
    y = kept.conj().T @ (wanted / scaled[:rank, None]) * np.asarray(a.any(0))[:, None]
    dropped = np.eye(n) - kept.conj().T @ kept
    is_shortest = True
    if rcond is None and rank:
        is_shortest = _shorten(y, a / scale, scale, dropped, least * scaled[0], scaled[rank - 1])
    warning = rank_warning(rank, dropped.diagonal().real, is_shortest=is_shortest)
    return y / scale[:, None], squares(b - u[:, :rank] @ wanted), warning


@dataclass(frozen=True)
class ShortestSolution(_Fit):
    """(C, residuals, rank, s, a warning) for M = Aᴴ and a small b, where Q·C is the shortest best x."""

    label = "ShortestSolution"
    rcond: float | None

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        b = small[0] if small else np.empty((r.shape[1], 0), r.dtype)
        lost = ~np.all(np.isfinite(b), axis=0)
        return _with_nan(self.fit(r, rows, np.where(lost, 0, b)), lost)

    def fit(self, r: Matrix, rows: int, b: Matrix, known_rank: int | None = None) -> Outputs:
        (u, s, vh), least = thin_svd(r), cutoff(self.rcond, float, rows, r.shape[1])
        rank = np.count_nonzero(s > least * s[0])
        if rank < len(b) == len(r) and self.rcond is None and known_rank in (None, len(b)):
            scaled = singular_values(r / _lengths(r))  # the rows of A may only differ in their units
            if scaled[-1] > least * scaled[0]:
                c = scipy.linalg.solve_triangular(r, b, trans="C") if b.size else b
                return c, np.zeros(b.shape[1]), np.intp(len(b)), s, None
        rank = rank if known_rank is None else np.count_nonzero(s[:known_rank])
        c = u[:, :rank] @ (vh[:rank] @ b / s[:rank, None])
        warning = rank_warning(rank, squares(vh[rank:]), "row") if rank < len(s) else None
        return c, squares(vh[rank:] @ b), rank, s, warning


def shortest_fit(a: Matrix, b: Matrix, rcond: float | None, rank: int) -> tuple[Matrix, Matrix]:
    """(x, residuals) for a wide matrix of known rank, all in memory."""
    q, r = np.linalg.qr(a.conj().T)
    c, residuals, *_ = ShortestSolution(rcond).fit(r, len(q), b, rank)
    return q @ c, residuals


def _with_nan(outputs: Outputs, lost: Matrix) -> Outputs:
    """With NaN in x and in the residuals for the `lost` columns of b."""
    return *(np.where(lost, np.nan, x) for x in outputs[:2]), *outputs[2:]


def _lengths(a: Matrix) -> Matrix:
    """Of the columns; 1 for a zero one."""
    lengths = np.hypot.reduce(np.abs(a), axis=0)
    return np.where(lengths, lengths, 1)


def _shorten(y: Matrix, a: Matrix, scale: Matrix, dropped: Matrix, noise: float, gap: float) -> bool:
    """Move y, which fits by `a`, in the directions that `dropped` projects on, to the shortest y / scale.

    Each group of dependent columns moves on its own. Otherwise long columns would stand in for a very short
    one by way of their rounding errors. A move that changes the fit by more than `noise` allows is left out.
    Returns whether all moves were made, and no group lacks a column whose share in it is lost in rounding.
    """
    all_made = True
    count, groups = connected_components(np.abs(dropped) > min(noise / gap, 1e-3), directed=False)
    for group in (np.flatnonzero(groups == number) for number in range(count)):
        rank = np.count_nonzero(np.linalg.eigvalsh(dropped[np.ix_(group, group)]) < 0.5)
        if 0 < rank < len(group):
            # `dropped` is blurred by other columns that are nearly dependent. The group's own are not.
            _, s, vh = thin_svd(a[:, group])
            kept, is_whole = vh[:rank], s[rank:].max(initial=0) <= 100 * noise
            moved = _shortest(kept * scale[group], kept @ y[group]) * scale[group, None]
            change = np.linalg.norm(a[:, group] @ (moved - y[group]), axis=0)
            is_harmless = change <= 100 * noise * np.linalg.norm(y, axis=0)
            y[group] = np.where(is_harmless, moved, y[group])
            all_made &= bool(is_whole and is_harmless.all())
    return all_made


def _shortest(a: Matrix, b: Matrix) -> Matrix:
    """The shortest x with a·x = b. Sorting and pivoting keep it accurate however the columns are scaled."""
    order = np.argsort(-np.abs(a).max(0), kind="stable")
    q, t, pivots = scipy.linalg.qr(a.conj().T[order], mode="economic", pivoting=True)
    return (q @ scipy.linalg.solve_triangular(t, b[pivots], trans="C"))[np.argsort(order)]
