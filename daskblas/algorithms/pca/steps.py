"""The task that ends a pass: from its sums to eigenpairs, their accuracy, and what to do next."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from daskblas.algorithms.pca.moments import LEAST_SQUARES
from daskblas.algorithms.pca.passes import Sums, joined
from daskblas.algorithms.pca.problem import Problem
from daskblas.algorithms.pca.state import Checkpoints, State
from daskblas.algorithms.tsqr.from_r import thin_svd
from daskblas.cluster.calls import report_residual_of_task
from daskblas.cluster.notices import warn_user
from daskblas.core.meter import holding, phase
from daskblas.errors import LinAlgError, ShapeError
from daskblas.kernels import rotations
from daskblas.kernels.cpu import qr
from daskblas.kernels.householder import Matrix

_EPS = float(np.finfo(float).eps)
_ROUNDING = 4  # times ε and the norm: the error of a method that is stable
_ZERO = 256 * _EPS  # of the largest singular value for TSQR, and of its square for the others
_NONE = np.empty(0)


@dataclass(frozen=True)
class Round:
    problem: Problem
    method: str
    number: int
    is_last: bool
    has_fallback: bool
    """Whether another method follows, which can tell smaller variances from zero."""
    may_double: bool
    """Whether block Krylov has room to go on in double precision."""
    checkpoints: Checkpoints | None


def advance(now: Round, before: State, rests_on: str, weights: Matrix | None, *parts: Sums | None) -> State:
    if before.is_done or before.next_round > now.number:
        return before
    state, problem = before, now.problem
    if (sums := joined(now.method, problem, *parts)) is not None:
        state = replace(state, passes=state.passes + 1, next_round=now.number + 1)
        with holding(before.nbytes + sums.matrix.nbytes), phase("kernel"):
            if now.method != "krylov":
                state = _with_moments(problem, state, sums, weights)
            state = _STEPS[now.method](now, state, sums.matrix)
        del sums
        if np.isfinite(state.accuracy):
            report_residual_of_task(state.accuracy, problem.tolerance)
    if now.is_last or state.accuracy <= problem.tolerance:
        state = replace(state, is_done=True, block=_NONE, basis=_NONE, image=_NONE)
    if now.checkpoints and state is not before:
        now.checkpoints.save(state, before, rests_on)
    return state


def _with_moments(problem: Problem, state: State, sums: Sums, weights: Matrix | None) -> State:
    state = replace(state, totals=sums.totals, block=_NONE, basis=_NONE, image=_NONE)
    if sums.moments:
        standard = sums.moments.standard(problem, weights)
        with np.errstate(over="ignore"):
            state = replace(state, totals=sums.moments.totals(standard), **vars(standard))
    if not np.isfinite(state.totals[0]):
        raise LinAlgError("the total variance of a overflows: scale a down")
    if 0 < state.totals[0] < LEAST_SQUARES:
        raise LinAlgError("the total variance of a underflows: scale a up")
    if (kept := int(state.totals[2])) < problem.k:
        raise ShapeError(f"k is {problem.k}, but only {kept} columns of a are not all NaN")
    return state


def _found(now: Round, state: State, values: Matrix, vectors: Matrix, errors: Matrix, zero: float) -> State:
    """A value counts as zero if the rank says so, or if it is lost in rounding: below `zero` of the first."""
    problem = now.problem
    is_zero = np.arange(problem.k) >= min(state.totals[1], problem.samples - problem.center)
    if not now.has_fallback:
        is_zero |= values + errors <= zero * values[0]
    values = np.where(is_zero, 0, np.maximum(values, 0))
    errors = np.maximum(errors, _errors_of_centring(problem, state, values, vectors))
    with np.errstate(divide="ignore", invalid="ignore"):
        accuracy = float(np.where(is_zero, 0, errors / values).max())
    return replace(state, values=values, vectors=rotations.double(vectors), accuracy=accuracy)


def _errors_of_centring(problem: Problem, state: State, values: Matrix, vectors: Matrix) -> Matrix:
    """A rounded mean adds its error's square. Where bands of samples are joined, their errors differ too."""
    if problem.transposed:
        return np.full(problem.k, state.totals[3:].sum())
    moved = problem.samples * np.einsum("i,ij->j", state.standard.rounding**2, np.abs(vectors) ** 2)
    return moved + np.sqrt(moved) * np.sqrt(values)


def _from_covariance(now: Round, state: State, gram: Matrix) -> State:
    k, n = now.problem.k, len(gram)
    if not now.problem.transposed:
        gram *= state.factor
        gram *= state.factor[:, None]
    # LAPACK works in place on the transpose, whose vectors are the conjugates.
    options = {"lower": False, "overwrite_a": True, "check_finite": False}
    values, vectors = scipy.linalg.eigh(gram.T, subset_by_index=(n - k, n - 1), **options)
    errors = np.full(k, _ROUNDING * _EPS * values[-1])
    return _found(now, state, values[::-1], vectors[:, ::-1].conj(), errors, _ZERO)


def _from_r(now: Round, state: State, r: Matrix) -> State:
    k = now.problem.k
    _, s, vh = thin_svd(r if now.problem.transposed else r * state.factor)
    errors = 2 * _ROUNDING * _EPS * s[0] * s[:k]
    return _found(now, state, s[:k] ** 2, vh[:k].conj().T.copy(), errors, _ZERO**2)


def _q_of(x: Matrix) -> Matrix:
    """By the kernel of TSQR, which on a tall block is several times quicker than NumPy's."""
    block = qr.factor_block([x], np.empty(qr.space_for(len(x), x.shape[1], x.dtype), x.dtype))
    assert block is not None
    block.times(np.eye(x.shape[1], dtype=x.dtype), q := np.empty(x.shape, x.dtype))
    return q


def _start(now: Round, state: State, _: Matrix) -> State:
    problem = now.problem
    random = np.random.default_rng(0).standard_normal((problem.side, problem.width), np.float32)
    block = _q_of(random.astype(problem.dtype, copy=False))
    if not state.totals[0]:
        return _found(now, state, np.zeros(problem.k), block[:, : problem.k], np.zeros(problem.k), 0)
    return replace(state, block=block)


def _improve(now: Round, state: State, product: Matrix) -> State:
    """As LOBPCG: the Ritz vectors in the span of the last ones, their last change and their residuals."""
    problem, basis, image = now.problem, state.block, product
    k, width, total = problem.k, problem.width, state.totals[0]
    if not np.isfinite(product).all():
        raise LinAlgError("a product with a is not finite: did a change, or is it too large for its dtype?")
    if state.basis.size:
        basis, image = np.hstack([state.basis, basis]), np.hstack([state.image, image])
    values, coefficients = rotations.ritz_restart(basis, image, width)
    basis = basis @ coefficients
    image = image @ coefficients
    # The part of a residual that lies in the basis is due to rounding, and no further pass removes it.
    inside = basis.conj().T @ image[:, :width]
    residuals = image[:, :width] - basis @ inside
    rounding = np.linalg.norm(inside[:, :k] - np.eye(len(inside), k) * values[:k], axis=0)
    rounding += np.finfo(basis.dtype).eps * values[0]
    lengths = np.linalg.norm(rotations.double(residuals[:, :k]), axis=0)
    errors, is_double = np.hypot(lengths, rounding), basis.dtype == problem.double
    state = _found(now, state, values[:k] * total, basis[:, :k], errors * total, _ZERO * is_double)
    if state.accuracy <= problem.tolerance:
        return state
    if ((lengths > rounding) & (errors > problem.tolerance * values[:k])).any():
        return replace(state, block=rotations.extension(basis, residuals, _q_of), basis=basis, image=image)
    can_go_on = now.may_double and not is_double
    block = _q_of(rotations.double(basis[:, :width])) if can_go_on else _NONE
    return replace(state, block=block, basis=_NONE, image=_NONE)


_STEPS = {"moments": _start, "krylov": _improve, "covariance": _from_covariance, "tsqr": _from_r}


def finished(problem: Problem, state: State) -> State:
    if not state.accuracy <= problem.tolerance:
        advice = "raise maxiter" if state.passes > problem.most_iterations else "rounding allows no better"
        warn_user(
            f"pca reached an accuracy of {state.accuracy:.1e} in {state.passes} passes, not "
            f"{problem.tolerance:.1e}: {advice}; or raise tol, or ask for fewer components",
            RuntimeWarning,
        )
    return state
