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
from daskblas.algorithms.poisson.plan import NARROWING, Chebyshev, PoissonPlan
from daskblas.algorithms.poisson.rounds import fields_of, run_round, stored_copies
from daskblas.algorithms.stencil.steps import StencilSteps
from daskblas.cluster.calls import one_run, report_residuals
from daskblas.cluster.machine import current_machine, scratch_root
from daskblas.core.machine import Machine
from daskblas.engine.identity import Identity, stored_in, watched_in
from daskblas.engine.recipes import Copy
from daskblas.errors import LinAlgError
from daskblas.kernels.stencil import Extrapolation
from daskblas.operands.arguments import stored_as_dask
from daskblas.operands.expression import Operand, substituted
from daskblas.operands.fingerprint import digest_of_values
from daskblas.operands.opened import warn
from daskblas.operands.source import Source
from daskblas.operands.sources.stored import Stored
from daskblas.storage.reader import StoredArray
from daskblas.storage.scratch import Scratch

_RESCALE = 2.0**600  # brings any change whose square is beyond float64 well within it
_SAFE_SQUARES = 1e-200, 1e200
_LARGEST_LOADED = 2**25  # bytes
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


@dataclass(frozen=True, eq=False, repr=False)
class PoissonResult:
    """What `solve_poisson` returns.

    Attributes
    ----------
    x : dask.array.Array, with the shape of `u`
        The last iterate; a solution only if `converged`. Up to 32 MiB it is held in memory. A larger one is
        read from the checkpoint, or from scratch until Python exits, so keep it with `to_zarr`.
    converged : bool
        Whether the residual of `x` is at most `rtol` times that of the first guess.
    steps : int
        The steps that led to `x`, those before a checkpoint included.
    residuals : numpy.ndarray, shape (steps + 1,)
        The 2-norm of source + ∇²x over the cells that may change, at the start and after each step. Their
        last digits depend on the tiling.

    Examples
    --------
    >>> import daskblas
    >>> result = daskblas.solve_poisson([0, 0, 0, 0, 8], rtol=1e-10)
    >>> result.x.compute().round(6)
    array([0., 2., 4., 6., 8.])
    >>> float(result.residuals[0]), len(result.residuals) == result.steps + 1
    (8.0, True)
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


def solve(
    problem: StencilSteps,
    diagonal: float,
    plan: PoissonPlan,
    callback: Callable[[int, float], object] | None,
    kept: Checkpoints | None,
    machine: Machine,
) -> PoissonResult:
    """`problem` describes a plain Jacobi step, whose change times `diagonal` is the residual."""
    inputs = Identity([problem], machine, by_content=kept is not None)
    own = Scratch(scratch_root())
    states = kept or Checkpoints(own.folder.child("states"))
    try:
        with one_run("solve_poisson"), ExitStack() as stack:
            bar = stack.enter_context(tqdm(total=1.0, desc="daskblas", bar_format=_BAR, disable=None))
            if kept is None:
                own.create()
            staging = Scratch(scratch_root())
            if any(x.blocks for x in problem.operands):
                stack.enter_context(staging)
            copies = cache(partial(stored_copies, problem, staging.folder, machine))
            identify = partial(_fingerprint, problem, inputs, copies) if kept else lambda _: None
            stored = [source.array for source in stored_in([problem]) if isinstance(source, Stored)]
            progress = states.begin(Progress(plan.gap), identify, stored)
            if kept is not None and plan.next_steps(
                progress.residuals
            ):  # a finished checkpoint may be read-only
                stack.enter_context(kept.claimed())
            problem = problem.with_operands(substituted(problem.operands, copies().get))
            while count := plan.next_steps(progress.residuals):
                progress = _next_round(problem, diagonal, progress, count, states)
                inputs.check_unchanged()
                progress = _narrowed(progress, plan.narrowest_gap)
                states.commit(progress)
                _show(bar, progress, plan.rtol)
                report_residuals(progress.residuals, plan.rtol * progress.residuals[0])
                if callback is not None:
                    callback(progress.sweeps - 1, progress.residuals[-1])
            x = _last_iterate(states.state(progress), own)
    except BaseException:
        own.remove()
        raise
    result = PoissonResult(
        x, plan.is_met(progress.residuals), progress.sweeps - 1, np.array(progress.residuals)
    )
    if not result.converged:
        warn(_why_not(problem, result, plan), RuntimeWarning)
    return result


def _fingerprint(
    problem: StencilSteps, inputs: Identity, copies: Callable[[], dict[Source, Source]], on_record: str | None
) -> str | None:
    """What Dask computes with functions that may be impure goes by the values of its one stored copy."""
    sources = (
        source for x in problem.operands for source in x.blocks if watched_in(Copy(Operand.of(source)))
    )
    return inputs.of(problem, on_record, {x: digest_of_values(copies()[x], {}) for x in sources})


def _next_round(
    problem: StencilSteps, diagonal: float, progress: Progress, count: int, states: Checkpoints
) -> Progress:
    """Take `count` more sweeps into a new state, and add their residuals to `progress`."""
    # x′ = before + boost·(x + omega·(Jacobi(x) − x) − before), and the residual is diagonal·(Jacobi(x) − x)
    done, recurrence = progress.sweeps, Chebyshev(progress.gap)
    boosts = tuple(recurrence.boost(done - progress.restart + k) for k in range(count))
    steps = replace(
        problem,
        rule=replace(problem.rule, omega=recurrence.omega),
        count=count,
        fields=fields_of(states.state(progress)) if done else problem.fields * 2,
        extrapolation=Extrapolation(boosts, progress.scale),
    )
    # An old checkpoint goes only once the first round is known to fit.
    replace_old = (lambda: None) if done else partial(states.commit, progress)
    squares = run_round(steps, current_machine(), states.place(done + count), replace_old)
    least, most = _SAFE_SQUARES
    if not done and progress.scale == 1 and (squares[0] < least or squares[0] > most):
        rescaled = replace(progress, scale=_RESCALE if squares[0] < least else 1 / _RESCALE)
        return _next_round(problem, diagonal, rescaled, count, states)
    residuals = np.sqrt(squares) / progress.scale * diagonal
    if not np.isfinite(residuals).all():
        step = done + int(np.isfinite(residuals).argmin())
        cause = "the values outgrew" if step else "u or source holds NaN or infinity in"
        raise LinAlgError(f"the residual is not finite at step {step}: {cause} {problem.dtype}")
    return replace(progress, residuals=progress.residuals + tuple(residuals.tolist()))


def _narrowed(progress: Progress, narrowest: float) -> Progress:
    """Begin the recurrence again for a smaller gap, if the residual shows that the estimate was too large."""
    first, steps = progress.residuals[progress.restart], progress.sweeps - 1 - progress.restart
    is_slow = first and Chebyshev(progress.gap).is_too_wide(steps, progress.residuals[-1] / first)
    if is_slow and progress.gap > narrowest:
        return replace(progress, gap=progress.gap / NARROWING, restart=progress.sweeps)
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


def _why_not(problem: StencilSteps, result: PoissonResult, plan: PoissonPlan) -> str:
    ratio = result.residuals[-1] / result.residuals[0]
    advice = "raise maxiter"
    if result.steps > 1.5 * plan.expected_steps:
        advice = f"rounding in {problem.dtype} may allow no less, so raise rtol"
        if "fixed" not in problem.rule.domain.boundary:
            advice = f"with no fixed cell there is a solution only if source sums to zero; or {advice}"
    return (
        f"solve_poisson did not converge: after {result.steps} steps the residual is {ratio:.2g} times "
        f"the first, not {plan.rtol:.2g}: {advice}"
    )
