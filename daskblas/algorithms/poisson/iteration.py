"""Poisson's equation by Chebyshev-accelerated Jacobi, in rounds that each end in a stored state."""

from __future__ import annotations

import atexit
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

import dask.array as da
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from daskblas.algorithms.poisson.checkpoints import Checkpoints, Progress
from daskblas.algorithms.poisson.plan import Chebyshev, gap_of
from daskblas.algorithms.poisson.rounds import Round, fields_of, stored_copies
from daskblas.algorithms.stencil.graph import Steps
from daskblas.cluster.machine import current_machine, scratch_root
from daskblas.core.machine import Machine
from daskblas.engine.identity import Identity, stored_in, watched_in
from daskblas.engine.recipes import Copy
from daskblas.errors import LinAlgError, ShapeError
from daskblas.kernels.stencil import Acceleration
from daskblas.operands.arguments import stored_as_dask
from daskblas.operands.expression import Operand, substituted
from daskblas.operands.fingerprint import digest_of_values
from daskblas.operands.opened import warn
from daskblas.operands.source import Source
from daskblas.operands.sources.stored import Stored
from daskblas.storage.reader import StoredArray
from daskblas.storage.scratch import Scratch

_FEWEST_IN_A_ROUND, _MOST_IN_A_ROUND = 32, 500
_NARROWING = 4  # of a gap that proved too wide
_MOST_NARROWINGS = 12
_RESCALE = 2.0**600  # brings any change whose square is beyond float64 well within it
_SAFE_SQUARES = 1e-200, 1e200
_LARGEST_LOADED = 2**25  # bytes
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


@dataclass(frozen=True, eq=False, repr=False)
class PoissonResult:
    """What `solve_poisson` returns.

    Attributes
    ----------
    x : the last iterate, as a dask array; a solution only if `converged`
    converged : whether its residual is at most `rtol` times the first
    steps : the steps that led to `x`, those before a checkpoint included
    residuals : the 2-norm of f + ∇²x over the cells that may change, at the start and after each step
    """

    x: da.Array
    converged: bool
    steps: int
    residuals: NDArray[np.float64]

    def __repr__(self) -> str:
        residuals = f"residual {self.residuals[0]:.3g} -> {self.residuals[-1]:.3g}"
        return (
            f"<PoissonResult: {'' if self.converged else 'not '}converged in {self.steps} steps, {residuals}>"
        )


@dataclass(frozen=True)
class Stopping:
    rtol: float
    maxiter: int | None
    check_every: int | None

    def is_met(self, progress: Progress) -> bool:
        return progress.sweeps > 0 and progress.residuals[-1] <= self.rtol * progress.residuals[0]


def solve(
    problem: Steps,
    diagonal: float,
    stopping: Stopping,
    callback: Callable[[int, float], object] | None,
    kept: Checkpoints | None,
    machine: Machine,
) -> PoissonResult:
    """`problem` describes a plain Jacobi step, whose change times `diagonal` is the residual."""
    if 0 in problem.shape:
        raise ShapeError(f"u has shape {problem.shape}, so there is nothing to solve")
    shares = [2 * weight for weight in problem.rule.weights[::2]]
    gap, is_certain = gap_of(problem.rule.domain, shares, pinned=problem.fixed is not None)
    expected = Chebyshev(gap).steps_for(min(stopping.rtol, 1))
    maxiter = (2 if is_certain else 50) * expected + 100 if stopping.maxiter is None else stopping.maxiter
    length = stopping.check_every or min(max(expected // 8, _FEWEST_IN_A_ROUND), _MOST_IN_A_ROUND)
    narrowest = gap if is_certain else gap / _NARROWING**_MOST_NARROWINGS

    def goes_on(progress: Progress) -> bool:
        return not stopping.is_met(progress) and progress.sweeps <= maxiter

    inputs = Identity([problem], machine, by_content=kept is not None)
    own = Scratch(scratch_root())
    states = kept or Checkpoints(own.folder.child("states"))
    try:
        with (
            tqdm(total=1.0, desc="daskblas", bar_format=_BAR, disable=None) as bar,
            ExitStack() as stack,
        ):
            if kept is None:
                own.create()
            staging = Scratch(scratch_root())
            if any(x.blocks for x in problem.operands):
                stack.enter_context(staging)
            copies = cache(partial(stored_copies, problem, staging.folder, machine))
            identify = partial(_fingerprint, problem, inputs, copies) if kept else lambda _: None
            stored = [source.array for source in stored_in([problem]) if isinstance(source, Stored)]
            progress = states.begin(Progress(gap), identify, stored)
            if kept is not None and goes_on(progress):  # a finished checkpoint may be read-only
                stack.enter_context(kept.claimed())
            problem = problem.with_operands(substituted(problem.operands, copies().get))
            while goes_on(progress):
                count = min(length + (progress.sweeps == 0), maxiter + 1 - progress.sweeps)
                progress = _next_round(problem, diagonal, progress, count, states)
                inputs.check_unchanged()
                progress = _narrowed(progress, narrowest)
                states.commit(progress)
                _show(bar, progress, stopping.rtol)
                if callback is not None:
                    callback(progress.sweeps - 1, progress.residuals[-1])
            x = _last_iterate(states.state(progress), own)
    except BaseException:
        own.remove()
        raise
    result = PoissonResult(x, stopping.is_met(progress), progress.sweeps - 1, np.array(progress.residuals))
    if not result.converged:
        warn(_why_not(problem, result, stopping.rtol, expected), RuntimeWarning)
    return result


def _fingerprint(
    problem: Steps, inputs: Identity, copies: Callable[[], dict[Source, Source]], on_record: str | None
) -> str | None:
    """What Dask computes with functions that may be impure goes by the values of its one stored copy."""
    sources = (
        source for x in problem.operands for source in x.blocks if watched_in(Copy(Operand.of(source)))
    )
    return inputs.of(problem, on_record, {x: digest_of_values(copies()[x], {}) for x in sources})


def _next_round(
    problem: Steps, diagonal: float, progress: Progress, count: int, states: Checkpoints
) -> Progress:
    done, recurrence = progress.sweeps, Chebyshev(progress.gap)
    boosts = tuple(recurrence.boost(done - progress.restart + k) for k in range(count))
    steps = replace(
        problem,
        rule=replace(problem.rule, omega=recurrence.omega),
        count=count,
        fields=fields_of(states.state(progress)) if done else problem.fields * 2,
        acceleration=Acceleration(boosts, progress.scale),
    )
    planned = Round(steps, current_machine(), states.place(done + count))
    if not done:  # only now that the work is known to fit does an old checkpoint go
        states.commit(progress)
    squares = planned.run()
    least, most = _SAFE_SQUARES
    if not done and progress.scale == 1 and (squares[0] < least or squares[0] > most):
        rescaled = replace(progress, scale=_RESCALE if squares[0] < least else 1 / _RESCALE)
        return _next_round(problem, diagonal, rescaled, count, states)
    residuals = np.sqrt(squares) / progress.scale * diagonal
    if not np.isfinite(residuals).all():
        step = done + int(np.isfinite(residuals).argmin())
        cause = (
            f"the values outgrew {problem.dtype}"
            if step
            else f"u or source holds NaN or infinity in {problem.dtype}"
        )
        raise LinAlgError(f"the residual is not finite at step {step}: {cause}")
    return replace(progress, residuals=progress.residuals + tuple(residuals.tolist()))


def _narrowed(progress: Progress, narrowest: float) -> Progress:
    """Begin the recurrence again for a smaller gap, if the residual shows that the estimate was too large."""
    first, steps = progress.residuals[progress.restart], progress.sweeps - 1 - progress.restart
    if (
        progress.gap > narrowest
        and first
        and Chebyshev(progress.gap).is_too_wide(steps, progress.residuals[-1] / first)
    ):
        return replace(progress, gap=progress.gap / _NARROWING, restart=progress.sweeps)
    return progress


def _show(bar: tqdm, progress: Progress, rtol: float) -> None:
    """The bar counts the digits gained, of those asked for."""
    ratio = progress.residuals[-1] / (progress.residuals[0] or 1)
    bar.set_postfix_str(f"step {progress.sweeps - 1}, residual {ratio:.1e} of the first", refresh=False)
    gained = 1.0 if ratio <= rtol else 0.0 if ratio >= 1 else math.log(ratio) / math.log(rtol)
    bar.update(max(0.0, gained - bar.n))


def _last_iterate(state: StoredArray, own: Scratch) -> da.Array:
    """The second field, whose residual the last sweep found. A small one needs no store from now on."""
    if math.prod(state.shape[1:]) * state.dtype.itemsize > min(_LARGEST_LOADED, current_machine().memory):
        atexit.register(own.remove)
        return stored_as_dask(state)[1]
    values = state[1]
    own.remove()
    return da.from_array(values)


def _why_not(problem: Steps, result: PoissonResult, rtol: float, expected: int) -> str:
    ratio = result.residuals[-1] / result.residuals[0]
    advice = "raise maxiter"
    if result.steps > 1.5 * expected:
        advice = f"rounding in {problem.dtype} may allow no less, so raise rtol"
        if "fixed" not in problem.rule.domain.boundary:
            advice = f"with no fixed cell there is a solution only if source sums to zero; or {advice}"
    return (
        f"solve_poisson did not converge: after {result.steps} steps the residual is {ratio:.2g} times "
        f"the first, not {rtol:.2g}: {advice}"
    )
