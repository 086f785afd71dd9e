"""Stencils on grids of one to three dimensions: Jacobi relaxation, any weights, and Poisson's equation."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, get_args

import dask.array as da
import numpy as np
from numpy.typing import ArrayLike

from daskblas.algorithms.poisson.checkpoints import Checkpoints
from daskblas.algorithms.poisson.iteration import PoissonResult, Stopping, solve
from daskblas.algorithms.stencil.graph import Steps
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine, refuse_asynchronous
from daskblas.core.machine import Machine
from daskblas.engine.recipes import lazy_result
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.kernels.stencil import Rule
from daskblas.kernels.window import Boundary, Domain
from daskblas.operands.arguments import Argument, argument
from daskblas.operands.expression import Operand
from daskblas.storage.locate import locate

Boundaries = str | Sequence[str] | Mapping[int, str]


@with_budget_advice
def jacobi(
    u: Any,
    steps: int,
    *,
    source: Any = None,
    spacing: float | Sequence[float] = 1.0,
    boundary: Boundaries = "fixed",
    omega: float = 1.0,
    fixed: Any = None,
) -> da.Array:
    """Replace each cell of `u` with the mean of its 2·ndim neighbours, `steps` times.

    Parameters
    ----------
    u : a real grid of 1, 2 or 3 dimensions. float32 and float64 are kept; integers become float64.
    source : f, to relax −∇²u = f: a number, or an array that broadcasts to `u`.
    spacing : the distance between cells, for all axes or for each.
    boundary : for all axes, for each, or by axis in a dict: "fixed" (the outermost cells keep their value),
        "periodic", or "reflect" (zero flux: the edge cell repeats).
    omega : each step goes this part of the way to the mean. Above 1 the steps can diverge.
    fixed : booleans that broadcast to `u`; the cells that are true keep their value.

    The result is lazy, has the chunks of `u`, and is that of single steps whatever the chunks and the budget.

    >>> jacobi(np.array([0, 0, 0, 0, 8]), 2).compute()
    array([0., 0., 2., 4., 8.])
    """
    machine = current_machine()
    grid = _grid(u, machine)
    count, omega = _count(steps, "steps"), _positive(omega, "omega")
    recipe = _relaxation(grid, count, source, spacing, boundary, omega, fixed, machine)
    return lazy_result(recipe, "jacobi", grid.chunks, machine)


@with_budget_advice
def stencil(u: Any, weights: ArrayLike, steps: int, *, boundary: Boundaries = "fixed") -> da.Array:
    """Correlate `u` with constant `weights`, as `scipy.ndimage.correlate` does, `steps` times.

    `weights` has as many dimensions as `u`; along an axis of length n its centre and its radius are n // 2.
    A "fixed" boundary keeps the cells within one radius of the ends. The rest is as in `jacobi`.

    >>> stencil(np.array([1, 0, 0, 0]), [1, 0, 0], 2, boundary="periodic").compute()
    array([0., 0., 1., 0.])
    """
    machine = current_machine()
    grid = _grid(u, machine)
    operand, table = grid.operand(), _weights(weights, grid.array.ndim)
    radius = tuple(n // 2 for n in table.shape)
    taps = [tuple(index) for index in np.argwhere(table).tolist()] or [radius]
    rule = Rule(
        Domain(operand.shape, _boundaries(boundary, table.ndim), radius),
        _working_dtype(operand.dtype),
        offsets=tuple(tuple(i - r for i, r in zip(tap, radius, strict=True)) for tap in taps),
        weights=tuple(float(table[tap]) for tap in taps),
    )
    return lazy_result(Steps(rule, _count(steps, "steps"), (operand,)), "stencil", grid.chunks, machine)


def solve_poisson(
    u: Any,
    source: Any = None,
    *,
    rtol: float = 1e-5,
    maxiter: int | None = None,
    spacing: float | Sequence[float] = 1.0,
    boundary: Boundaries = "fixed",
    fixed: Any = None,
    check_every: int | None = None,
    callback: Callable[[int, float], object] | None = None,
    checkpoint: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> PoissonResult:
    """Solve −∇²x = `source` now, by Jacobi steps with Chebyshev acceleration.

    `u` is the first guess and holds the values of the fixed cells; `spacing`, `boundary` and `fixed` are as
    in `jacobi`.

    Parameters
    ----------
    rtol : stop once the 2-norm of the residual is at most this times that of `u`.
    maxiter : the most steps. By default, several times what the grid and `rtol` should need.
    check_every : the steps between two tests of convergence; by default from 32 to 500, by the grid's size.
    callback : called with the steps so far and the residual's norm at each test.
    checkpoint : a folder or URL, opened with `storage_options`, that receives the state at each test. The
        same call goes on from there, also with another `rtol` or `maxiter`. That of another problem raises
        `OutputExistsError`, unless `overwrite=True`, which always starts anew.

    Returns a `PoissonResult`. If the steps run out, its `converged` is false and there is a `RuntimeWarning`.
    Raises `LinAlgError` if the residual is not finite.

    >>> result = solve_poisson(np.zeros(5), 2.0, rtol=1e-10)
    >>> result.converged, result.x.compute().round(6)
    (True, array([0., 3., 4., 3., 0.]))
    """
    machine = current_machine()
    grid = _grid(u, machine)
    problem = _relaxation(grid, 0, source, spacing, boundary, 1.0, fixed, machine)
    stopping = Stopping(
        _positive(rtol, "rtol"),
        None if maxiter is None else _count(maxiter, "maxiter"),
        None if check_every is None else _count(check_every, "check_every", least=1),
    )
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function of the steps and the residual, not {callback!r}")
    refuse_asynchronous("solve_poisson")
    kept = None if checkpoint is None else Checkpoints(locate(checkpoint, None, storage_options), overwrite)
    diagonal = 2 * sum(h**-2 for h in _spacings(spacing, grid.array.ndim))
    return solve(problem, diagonal, stopping, callback, kept, machine)


def _relaxation(
    grid: Argument,
    count: int,
    source: Any,
    spacing: Any,
    boundary: Any,
    omega: float,
    fixed: Any,
    machine: Machine,
) -> Steps:
    """x ← (Σ neighbours / h² + f) / Σ 2/h²."""
    u, ndim = grid.operand(), grid.array.ndim
    spacings, dtype = _spacings(spacing, ndim), _working_dtype(u.dtype)
    finest = min(spacings)
    shares = [(finest / h) ** 2 for h in spacings]
    diagonal = 2 * sum(shares)
    factor, limits = finest**2 / diagonal, np.finfo(dtype)
    if source is not None and not float(limits.tiny) <= factor <= float(limits.max):
        raise UsageError(f"the square of spacing {finest} is beyond {dtype}: use other units, or float64")
    rule = Rule(
        Domain(u.shape, _boundaries(boundary, ndim), (1,) * ndim),
        dtype,
        offsets=tuple(tuple(s * (i == axis) for i in range(ndim)) for axis in range(ndim) for s in (-1, 1)),
        weights=tuple(share / diagonal for share in shares for _ in range(2)),
        is_mean=len(set(spacings)) == 1,
        source_factor=None if source is None else factor,
        omega=omega,
    )
    f = _alongside(source, "source", u, "biuf", "real numbers", machine)
    mask = _alongside(fixed, "fixed", u, "b", "booleans, such as fixed != 0", machine)
    return Steps(rule, count, (u,), f, mask)


def _grid(u: Any, machine: Machine) -> Argument:
    grid = argument(u, "u", machine)
    if grid.array.dtype.kind not in "biuf" or grid.array.dtype.itemsize > 8:
        raise DtypeError(f"u has dtype {grid.array.dtype}, but stencils need float32, float64 or integers")
    if not 1 <= grid.array.ndim <= 3:
        raise ShapeError(f"u has {grid.array.ndim} dimensions, but stencils need 1, 2 or 3")
    return grid


def _working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype("f4" if dtype.kind == "f" and dtype.itemsize <= 4 else "f8")


def _alongside(
    value: Any, name: str, u: Operand, kinds: str, needed: str, machine: Machine
) -> Operand | None:
    if value is None:
        return None
    x = argument(value, name, machine).operand()
    if x.dtype.kind not in kinds:
        raise DtypeError(f"{name} has dtype {x.dtype}, but must hold {needed}")
    pairs = zip(x.shape[::-1], u.shape[::-1], strict=False)
    if len(x.shape) > len(u.shape) or any(m not in (1, n) for m, n in pairs):
        raise ShapeError(f"{name} has shape {x.shape}, which does not broadcast to u's {u.shape}")
    return x.broadcast_to(u.shape)


def _count(value: Any, name: str, least: int = 0) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{name} must be an integer, {least} or more, not {value!r}")


def _positive(value: Any, name: str) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name} must be a positive, finite number, not {value!r}")
    return float(value)


def _by_axis(value: Any, name: str, ndim: int) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return [value] * ndim
    if len(value) != ndim:
        raise ShapeError(f"{name} has {len(value)} entries but u has {ndim} dimensions")
    return list(value)


def _spacings(spacing: Any, ndim: int) -> list[float]:
    spacings = [_positive(h, "spacing") for h in _by_axis(spacing, "spacing", ndim)]
    if not all(1e-150 < h < 1e150 for h in spacings):
        raise UsageError(f"the square of spacing {spacing!r} is too near or beyond the limits of float64")
    return spacings


def _boundaries(boundary: Any, ndim: int) -> tuple[Boundary, ...]:
    if isinstance(boundary, Mapping):
        given = {axis % ndim: kind for axis, kind in boundary.items() if axis in range(-ndim, ndim)}
        if len(given) < len(boundary):
            raise ShapeError(f"boundary names the axes {list(boundary)}, but u has the axes 0 to {ndim - 1}")
        boundary = [given.get(axis, "fixed") for axis in range(ndim)]
    kinds = _by_axis(boundary, "boundary", ndim)
    for kind in kinds:
        if not isinstance(kind, str) or kind not in get_args(Boundary):
            raise UsageError(f"boundary must be 'fixed', 'periodic' or 'reflect', not {kind!r}")
    return tuple(kinds)


def _weights(weights: Any, ndim: int) -> np.ndarray[Any, Any]:
    try:
        table = np.asarray(weights)
    except ValueError:
        raise ShapeError("weights must be an array, but its rows differ in length") from None
    if table.dtype.kind not in "biuf":
        raise DtypeError(f"weights has dtype {table.dtype}, but must hold real numbers")
    if table.ndim != ndim or not table.size:
        raise ShapeError(f"weights has shape {table.shape}, but needs {ndim} dimensions as u has, none empty")
    if not np.isfinite(table).all():
        raise UsageError("weights must be finite, but holds NaN or infinity")
    return table
