"""From a finished fit to the rows of its table, with scikit-learn's signs."""

from __future__ import annotations

import numpy as np

from daskblas.algorithms.pca.centred import centred
from daskblas.algorithms.pca.moments import Standard, moments_of
from daskblas.algorithms.pca.passes import Job
from daskblas.algorithms.pca.problem import (
    EXPLAINED,
    FACTOR,
    MEAN,
    PROGRESS,
    RATIO,
    SCALE,
    SINGULAR_VALUES,
    VARIANCE,
    Problem,
)
from daskblas.algorithms.pca.state import State
from daskblas.algorithms.tsqr.from_r import peaks
from daskblas.core.meter import holding, phase
from daskblas.kernels.householder import Matrix, phases

Signs = tuple[Matrix, Matrix, Matrix]
"""The phase of each component; and some features, with their loadings in the components of no variance."""


def _feature_rows(problem: Problem, loadings: Matrix, standard: Standard) -> Matrix:
    rows = np.empty((len(loadings), problem.k + 4), problem.double)
    rows[:, : problem.k], rows[:, MEAN] = loadings, standard.centre
    rows[:, SCALE] = np.sqrt(np.where(problem.scale & (standard.variance > 0), standard.variance, 1))
    rows[:, FACTOR], rows[:, VARIANCE] = standard.factor, standard.variance
    rows[standard.missing] = np.nan
    return rows


def standard_in(rows: Matrix) -> Standard:
    centre, factor, variance = (np.nan_to_num(rows[:, i]) for i in (MEAN, FACTOR, VARIANCE))
    return Standard(centre, factor.real, variance.real, np.isnan(rows[:, MEAN]))


def _signed(columns: Matrix) -> Matrix:
    """With the largest entry of each positive."""
    return columns * phases(peaks(columns, columns.dtype)[1]).conj()


def features(problem: Problem, state: State) -> Matrix:
    """The rows of all features, if M is not transposed."""
    loadings, rank = state.vectors.conj().copy(), np.count_nonzero(state.values)
    loadings[state.factor == 0, :rank] = 0
    if rank < problem.k:  # the others are arbitrary, but must be orthonormal without the missing features
        loadings[~state.missing, rank:] = np.linalg.qr(loadings[~state.missing])[0][:, rank:]
        loadings[state.missing] = 0
    return _feature_rows(problem, _signed(loadings), state.standard)


def unsigned_features(state: State, job: Job) -> Matrix:
    """The rows of the job's features, if M is transposed. The loadings are M·X / s."""
    problem, lengths = job.problem, np.sqrt(state.values)
    x = state.vectors * np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
    rows = np.empty((len(job.rows), problem.k + 4), problem.double)
    with holding(rows.nbytes + x.nbytes):
        for band in job.read("product"):
            with phase("kernel"):
                standard = job.standard_of(band, moments_of(band))
                loadings = centred(band, standard, problem.double, transposed=True).times(x)
                start = band.first_feature - job.rows.start
                rows[start : start + len(loadings)] = _feature_rows(problem, loadings, standard)
    return rows


def sample_of(k: int, first: int, rows: Matrix) -> Matrix:
    """What `signs` needs: the loadings of the first k features that are not missing, each followed by the
    feature's number; and a last row with the largest loadings."""
    kept = np.flatnonzero(~np.isnan(rows[:, MEAN]))
    largest = peaks(np.nan_to_num(rows[:, :k]), rows.dtype)[1]
    return np.vstack([np.c_[rows[kept[:k], :k], first + kept[:k]], np.r_[largest, 0]])


def signs(k: int, state: State, *samples: Matrix) -> Signs:
    largest = np.array([x[-1, :k] for x in samples])
    head, rank = np.vstack([x[:-1] for x in samples])[:k], np.count_nonzero(state.values)
    # A vector on these k features is orthogonal to a component if it is so there.
    others = np.linalg.qr(head[:, :k])[0][:, rank:] if rank < k else head[:, :0]
    return phases(peaks(largest, largest.dtype)[1]), head[:, k].real.astype(int), _signed(others)


def signed_features(found: Signs, first: int, unsigned: Matrix) -> Matrix:
    (phase_of, places, others), rows = found, unsigned.copy()
    k, is_here = len(phase_of), (first <= places) & (places < first + len(rows))
    rows[:, :k] *= phase_of.conj()
    rows[places[is_here] - first, k - others.shape[1] : k] = others[is_here]
    return rows


def scores(state: State, found: Signs) -> Matrix:
    """The rows of the samples, if M is transposed."""
    return np.pad(state.vectors.conj() * (np.sqrt(state.values) * found[0]), ((0, 0), (0, 4)))


def summary(problem: Problem, state: State) -> Matrix:
    rows, k = np.zeros((4, problem.k + 4), problem.double), problem.k
    rows[SINGULAR_VALUES, :k] = np.sqrt(state.values)
    rows[EXPLAINED, :k] = state.values / (problem.samples - 1)
    rows[RATIO, :k] = state.values / (state.totals[0] or 1)
    rows[PROGRESS, :2] = state.accuracy, state.passes
    return rows
