"""The tasks of one pass: each goes over some bands of M, and their sums are joined."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from daskblas.algorithms.pca.bands import Band, Bands
from daskblas.algorithms.pca.centred import Centred, centred
from daskblas.algorithms.pca.moments import Moments, Standard, moments_of
from daskblas.algorithms.pca.problem import Problem
from daskblas.algorithms.pca.state import State
from daskblas.core.meter import holding, phase
from daskblas.errors import LinAlgError
from daskblas.kernels.backend import HOST
from daskblas.kernels.cpu import blas, qr
from daskblas.kernels.cpu.sparse import aligned_zeros
from daskblas.kernels.householder import Matrix, QrNode, StackedQr
from daskblas.operands.source import Inputs

_SUMMED_AT_ONCE = 2**15  # rows whose products are added up before they go into a sum in double precision


class Request(NamedTuple):
    """The little of a state that the tasks of a pass need."""

    standard: Standard | None = None
    block: Any = None
    norm: float = 1.0
    """M is divided by this, so that single precision neither overflows nor underflows."""


@dataclass(frozen=True, repr=False)
class Sums:
    """What a pass has found in some rows of M."""

    moments: Moments | None = None
    """Of the features, unless M is transposed; then there are `totals`."""
    totals: Any = 0
    matrix: Any = None
    """The lower triangle of MᴴM, the R of M, or MᴴM times the block. Only the last includes the factors,
    unless M is transposed."""

    def __sizeof__(self) -> int:
        return getattr(self.matrix, "nbytes", 0)


@dataclass(frozen=True, repr=False)
class Job:
    """The rows of M that one task reads."""

    problem: Problem
    bands: Bands
    rows: range
    inputs: Inputs
    weights: Matrix | None

    def read(self, method: str) -> Iterator[Band]:
        return self.bands.read(self.rows, self.inputs, self.problem.transposed, method)

    def standard_of(self, band: Band, moments: Moments) -> Standard:
        """For a band that has all samples of its features."""
        features = slice(band.first_feature, band.first_feature + band.values.shape[1])
        return moments.standard(self.problem, None if self.weights is None else self.weights[features])


def request_for(method: str, number: int, state: State) -> Request | None:
    """None if round `number` has nothing to do."""
    if state.is_done or state.next_round > number or (method == "krylov" and not state.block.size):
        return None
    return Request(state.standard, state.block, state.totals[0] ** 0.5) if method == "krylov" else Request()


def sweep(method: str, request: Request | None, job: Job) -> Sums | None:
    if request is None:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        return _multiplied(request, job) if method == "krylov" else _scatter(method, job)


def _scatter(method: str, job: Job) -> Sums:
    problem, side, dtype = job.problem, job.problem.side, job.problem.double
    moments, totals = None, np.zeros(4)
    matrix = np.zeros((side * (method == "covariance"), side), dtype)
    with holding(side * side * dtype.itemsize * (method != "moments")):
        for band in job.read(method):
            with phase("kernel"):
                own = moments_of(band)
                if problem.transposed:
                    standard = job.standard_of(band, own)
                    totals += own.totals(standard)
                else:
                    standard = _to_join(own, moments, problem)
                    moments = moments.joined(own) if moments else own
                if method == "covariance":
                    centred(band, standard, dtype, problem.transposed).add_gram(matrix)
                elif method == "tsqr":
                    matrix = _with_rows(matrix, centred(band, standard, dtype, problem.transposed).values)
    return Sums(moments, totals, matrix)


def _to_join(own: Moments, before: Moments | None, problem: Problem) -> Standard:
    """The centre about which a band's scatter is just what it adds to that of the samples before."""
    centre = own.mean if problem.center else np.zeros_like(own.mean)
    if before and problem.center:
        centre = centre - (own.mean - before.mean) * (before.count / (before.count + own.count)) ** 0.5
    return Standard(centre, np.ones(len(centre)), own.squares / own.count, own.missing)


def _with_rows(r: Matrix, rows: Matrix) -> Matrix:
    """The R of `r` above `rows`. It may overwrite `r`."""
    m, n = rows.shape
    with HOST.working(blas.flops_per_term(rows.dtype) * m * n * n):
        if (block := qr.factor_block([rows], np.empty(qr.space_for(m, n, rows.dtype), rows.dtype))) is None:
            raise LinAlgError("a column of a overflows when it is centred: scale a down")
        return StackedQr(QrNode(r), block).r if len(r) else block.r


def _multiplied(request: Request, job: Job) -> Sums:
    block, transposed = request.block, job.problem.transposed
    x, recent = (aligned_zeros(len(block), block.shape[1], block.dtype) for _ in range(2))
    total, waiting = np.zeros(block.shape, job.problem.double), 0
    assert request.standard is not None
    factor = 1 if transposed else request.standard.factor[:, None] / request.norm
    np.multiply(block, factor, out=x, casting="same_kind")
    with holding(3 * x.nbytes + total.nbytes):
        for band in job.read("krylov"):
            with phase("kernel"):
                standard = job.standard_of(band, moments_of(band)) if transposed else request.standard
                if transposed:
                    standard = replace(standard, factor=standard.factor / request.norm)
                part: Centred = centred(band, standard, x.dtype, transposed)
                part.add_adjoint_times(recent, y := part.times(x))
                if (waiting := waiting + len(y)) >= _SUMMED_AT_ONCE:
                    total += recent
                    recent[...], waiting = 0, 0
        total += recent
        total *= factor
    return Sums(matrix=total.astype(x.dtype, copy=False))


def joined(method: str, problem: Problem, *parts: Sums | None) -> Sums | None:
    """The sums of several tasks, in a new matrix."""
    first, *rest = parts
    if first is None or None in rest:
        return None
    moments, totals, matrix = first.moments, first.totals, first.matrix.copy("K")
    with holding((1 + len(parts)) * matrix.nbytes), phase("kernel"), np.errstate(over="ignore"):
        for part in filter(None, rest):
            rows = np.empty((0, problem.side), problem.double)
            if moments and part.moments:
                rows = moments.between(part.moments)[None] if problem.center else rows
                moments = moments.joined(part.moments)
            totals = totals + part.totals
            if method == "tsqr":
                matrix = _with_rows(matrix, np.vstack([part.matrix, rows]))
            else:
                matrix += part.matrix
            if method == "covariance" and len(rows):
                Centred(rows).add_gram(matrix)
    return Sums(moments, totals, matrix)
