"""The mean and the spread of each feature, and the checks for NaN and infinity."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from daskblas.algorithms.pca.bands import Band
from daskblas.algorithms.pca.problem import Problem
from daskblas.errors import LinAlgError
from daskblas.kernels.cpu.sparse import column_moments
from daskblas.kernels.householder import Matrix

_EPS, _TINY = float(np.finfo(float).eps), float(np.finfo(float).tiny)
LEAST_SQUARES = _TINY / _EPS
"""A smaller sum of squares may have lost digits to underflow."""


@dataclass(frozen=True)
class Standard:
    """For each feature: Z = (a − centre)·factor. A feature that is `missing`, or all NaN, counts as zero."""

    centre: Matrix
    factor: Matrix
    variance: Matrix
    missing: Matrix

    @property
    def rounding(self) -> Matrix:
        """How far each feature of Z may be off, since its centre has only so many digits."""
        return _EPS * np.abs(self.centre) * self.factor


@dataclass(frozen=True)
class Moments:
    """Of some features over `count` samples, the first of which is `first`."""

    first: int
    count: int
    mean: Matrix
    squares: Matrix
    """The sums of squared deviations from the mean. Only that of a constant feature is zero."""
    missing: Matrix

    def joined(self, other: Moments) -> Moments:
        """By the update of Chan, Golub and LeVeque."""
        if len(differing := np.flatnonzero(self.missing != other.missing)):
            raise _not_finite(np.nan, (self if self.missing[differing[0]] else other).first, differing[0])
        count, step = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + np.abs(self.between(other)) ** 2
        squares = np.maximum(squares, _TINY * (step != 0))
        return replace(self, count=count, mean=self.mean + step * (other.count / count), squares=squares)

    def between(self, other: Moments) -> Matrix:
        """The row to add to two groups of samples, each centred by itself, for the scatter of both."""
        return (other.mean - self.mean) * (self.count * other.count / (self.count + other.count)) ** 0.5

    def standard(self, problem: Problem, weights: Matrix | None) -> Standard:
        variance = self.squares / self.count
        if not np.isfinite(variance).all():
            raise LinAlgError("the variance of a column of a overflows: scale a down")
        if problem.scale and ((variance > 0) & (variance < LEAST_SQUARES)).any():
            raise LinAlgError("the variance of a column of a underflows: scale that column up")
        is_used = variance > 0 if problem.center or problem.scale else ~self.missing
        factor = is_used / np.sqrt(np.where(is_used & problem.scale, variance, 1))
        centre = self.mean if problem.center else np.zeros_like(self.mean)
        return Standard(centre, factor if weights is None else factor * weights, variance, self.missing)

    def totals(self, standard: Standard) -> Matrix:
        """The sum of the squares of Z, how many of its features are not zero, and how many not missing; and
        the sum of the squares by which the rounding of the centres may move Z."""
        squares = (self.squares + self.count * np.abs(self.mean - standard.centre) ** 2) * standard.factor**2
        moved = self.count * np.sum(standard.rounding**2)
        return np.array([squares.sum(), np.count_nonzero(squares), np.sum(~self.missing), moved])


def moments_of(band: Band) -> Moments:
    """In double precision. The mean of a constant feature is exact, so its spread is zero."""
    x = band.values
    with np.errstate(invalid="ignore", over="ignore"):
        if scipy.sparse.issparse(x):
            mean, squares, nans = column_moments(x)
            missing = nans == x.shape[0]
        else:
            offsets = np.subtract(x, x[0], dtype=np.result_type(x, np.float64))
            offset = offsets.mean(0)
            squares = np.einsum("ij,ij->j", offsets.conj(), offsets).real - len(x) * np.abs(offset) ** 2
            mean, missing = x[0] + offset, np.isnan(x[0])
            missing[missing] = np.isnan(x[:, missing]).all(0)
    if not (np.isfinite(squares) | missing).all():
        check_finite(band, missing)
    if x.dtype.char in "dD":  # the squares of anything else cannot underflow
        is_faint = (squares < _TINY) & (np.abs(mean) < LEAST_SQUARES**0.5 / _EPS)
        if len(faint := np.flatnonzero(is_faint & (mean != 0) if scipy.sparse.issparse(x) else is_faint)):
            part = x[:, faint]
            squares[faint] = _TINY * ((part[1:] != part[:-1]).sum(0) > 0)
    mean, squares = np.where(missing, 0, mean + band.offset), np.where(missing, 0, np.maximum(squares, 0))
    return Moments(band.first_sample, x.shape[0], mean, squares, missing)


def check_finite(band: Band, missing: Matrix) -> None:
    """Raise for the first NaN or infinity outside the `missing` features."""
    if scipy.sparse.issparse(band.values):
        entries = band.values.tocoo()
        is_bad = ~(np.isfinite(entries.data) | missing[entries.col])
        rows, columns = entries.row[is_bad], entries.col[is_bad]
    else:
        rows, columns = np.nonzero(~(np.isfinite(band.values) | missing))
    if len(rows):
        row, column = int(rows[0]), int(columns[0])
        raise _not_finite(band.values[row, column], band.first_sample + row, band.first_feature + column)


def _not_finite(value: Any, row: int, column: int) -> LinAlgError:
    return LinAlgError(
        f"a holds {'NaN' if np.isnan(value) else 'infinity'} at row {row}, column {column}: pca leaves out "
        "only columns that are all NaN, so fill it in, or drop its row or column"
    )
