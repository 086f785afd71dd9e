"""Jacobi's iteration for a system A·x = b."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray
from tqdm import tqdm

from daskblas.algorithms.matvec.diagonal import DiagonalSolver
from daskblas.algorithms.matvec.graph import Multiplier
from daskblas.cluster.calls import report_residuals
from daskblas.errors import LinAlgError
from daskblas.operands.opened import warn

_DIVERGED = -1
_GROWTH = 1e8  # iterations that converge may grow for a while, but hardly this much
_PATIENCE = 50  # iterations without a new least residual, once the steps are down to rounding
_ROUNDING = 100  # machine epsilons
_BAR = "{desc} {n} iterations [{elapsed}{postfix}]"

Vector = NDArray[Any]


def iterate(
    a: Multiplier,
    diagonal: DiagonalSolver,
    b: Vector,
    x: Vector,
    omega: float,
    target: float,
    maxiter: int,
    callback: Callable[[Vector], object] | None,
) -> tuple[Vector, int]:
    """Improve `x` until ‖b − A·x‖ ≤ `target`. Returns it and `info`, with a warning unless that is 0."""

    def step_from(x: Vector) -> tuple[Vector, float]:
        # r = b − A·x, and the step is ω·D⁻¹·r
        product = _times(a, x) if x.any() else x
        with np.errstate(all="ignore"):
            r = b - product
            return omega * diagonal.solve(r), norm(r) if np.isfinite(r).all() else math.inf

    step, residual = step_from(x)
    first_step, first = norm(step), residual
    least, least_at, steps = residual, 0, 0
    report_residuals(residuals := [residual], target)
    with tqdm(desc="daskblas", bar_format=_BAR, disable=None, delay=1) as bar:
        while not residual <= target:
            state = f"the residual went from {first:.3g} to {residual:.3g}, and {target:.3g} is needed"
            with np.errstate(all="ignore"):
                following = x + step
            # Scaling the rows can swell the residual, and scaling the columns the step, but not both.
            grown = residual > _GROWTH * first and norm(step) > _GROWTH * first_step
            if grown or not np.isfinite(following).all():
                advice = "lower omega, raise block_size, or give aslinearoperator(a) to SciPy's gmres"
                return _failed(x, _DIVERGED, f"diverged after {steps} iterations: {state}; {advice}")
            if steps == maxiter:
                return _failed(x, steps, f"did not converge in {steps} iterations: {state}")
            noise = _ROUNDING * float(np.finfo(x.dtype).eps) * norm(x)
            if steps - least_at >= _PATIENCE and norm(step) <= noise:
                return _failed(x, steps, f"stalled at the rounding error of {x.dtype}: {state}")
            x, steps = following, steps + 1
            step, residual = step_from(x)
            residuals.append(residual)
            report_residuals(residuals, target)
            if residual < least:
                least, least_at = residual, steps
            if callback is not None:
                callback(x.copy())
            bar.set_postfix_str(f"residual {residual:.2e} of {target:.2e}", refresh=False)
            bar.update()
    return x, 0


def norm(x: Vector) -> float:
    """BLAS scales as it sums, so that squares neither overflow nor vanish."""
    return float(scipy.linalg.norm(x.astype(np.result_type(x, float), copy=False), check_finite=False))


def _times(a: Multiplier, x: Vector) -> Vector:
    product = a.times(x.reshape(-1, 1))[:, 0]
    if not np.isfinite(product).all():
        # No finite matrix overflows on so small a vector.
        finite = np.isfinite(a.times(np.full((len(x), 1), 0.25 / len(x), x.dtype)))
        if not finite.all():
            raise LinAlgError(f"a has NaN or infinity in row {finite.argmin()}")
    return product


def _failed(x: Vector, info: int, what: str) -> tuple[Vector, int]:
    warn(f"jacobi_solve {what}", RuntimeWarning)
    return x, info
