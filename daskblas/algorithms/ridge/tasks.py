"""Ridge regression from the R of TSQR. Each gives (coef or its C, intercept, gcv, a warning)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import LinAlgWarning

from daskblas.algorithms.ridge.path import (
    Path,
    column_lengths,
    filter_factors,
    rank_warning,
    rescaled,
    ridge_path,
)
from daskblas.algorithms.tsqr.from_r import FromR, Outputs
from daskblas.algorithms.tsqr.least_squares import cutoff
from daskblas.cluster.notices import warn_user
from daskblas.errors import UsageError
from daskblas.kernels.householder import Matrix

_COPIES_OF_R = 16
_COPIES_OF_COEF = 3


def rows_that_count(positive: Any, wrong: Any) -> int:
    """From the numbers of weights that are positive, and that are not allowed."""
    if wrong:
        raise UsageError(f"weights must be finite and not negative, but {int(wrong)} of them are not")
    if not positive:
        raise UsageError("weights are all zero")
    return int(positive)


@dataclass(frozen=True)
class _Ridge(FromR):
    alphas: tuple[float, ...]
    intercept: bool
    side: int
    """The columns of A if it is tall, and else its rows."""
    shape: tuple[int, ...]
    """Of the intercepts: the penalties, and the targets. An axis is left out if there is no list of them."""
    targets: int
    cubes = 14

    @property
    def factors(self) -> int:  # type: ignore[override]
        return _COPIES_OF_R + math.ceil(_COPIES_OF_COEF * len(self.alphas) * self.targets / self.side)

    def warning(self, outputs: Outputs) -> str | None:
        return outputs[3]

    def _outputs(self, coef: Matrix, path: Path) -> Outputs:
        return coef, path.intercept.reshape(self.shape), path.gcv.reshape(self.shape), path.warning


@dataclass(frozen=True)
class TallRidge(_Ridge):
    """For M = √w·[A b], with a last column √w for an intercept. If there are weights, `small` counts them."""

    label = "TallRidge"
    coef_shape: tuple[int, ...]

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        n, stop = self.side, self.side + self.targets
        noise = cutoff(None, float, rows, r.shape[1]) * column_lengths(r[:, :n])
        rows = rows_that_count(*small[0].ravel()) if small else rows
        path = ridge_path(
            r[:, :n], r[:, n:stop], r[:, stop:] if self.intercept else None, self.alphas, rows, noise
        )
        return self._outputs(path.coef.reshape(self.coef_shape), path)


@dataclass(frozen=True)
class WideRidge(_Ridge):
    """For M = Aᴴ, where `small` are b, and √w and the count of weights if there are any.

    A = Rᴴ·Qᴴ, so Rᴴ has the same fits, and Q times its coefficients are those of A. C has them side by side.
    """

    label = "WideRidge"

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        b, *weights = small
        roots, count = (
            (weights[0], rows_that_count(*weights[1].ravel())) if weights else (np.ones((len(b), 1)), len(b))
        )
        a = roots * r.conj().T
        noise = np.full(a.shape[1], cutoff(None, float, rows, len(b)) * column_lengths(a).max())
        path = ridge_path(a, roots * b, roots if self.intercept else None, self.alphas, count, noise)
        return self._outputs(np.hstack(list(path.coef)), path)


def shrinkage(
    s: Matrix, counts: Matrix, alphas: tuple[float, ...], intercept: bool, longer: int, shorter: int
) -> Matrix:
    """For the singular values in the row `s`: both `filter_factors` of each penalty, one above the other.

    One more column has, beside the second factors, the number of rows less the trace of the hat matrix.
    """
    free, noise = rows_that_count(*counts.ravel()) - intercept, cutoff(None, float, longer, shorter) * s.max()
    rank = min(free, int(np.count_nonzero(s > noise)))
    if warning := rank_warning(rank, min(free, shorter), min(alphas), noise):
        warn_user(warning, LinAlgWarning)
    gain, rest = filter_factors(np.where(np.arange(shorter) < rank, s, 0), np.sqrt(alphas)[:, None])
    unused = free - rank + rest[:, :rank].sum(1, keepdims=True)
    rest[:, rank:] = rank < free  # otherwise b has no part there but its rounding errors
    rest, unused = rescaled(rest, unused)
    return np.block([[gain, unused], [rest, unused]])
