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
from daskblas.algorithms.poisson.iteration import PoissonResult, solve
from daskblas.algorithms.poisson.plan import plan_poisson
from daskblas.algorithms.stencil.graph import StencilResult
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
    """Replace each cell of a grid with the mean of its 2·ndim neighbours, `steps` times.

    With one spacing h, a step is u ← u + omega · ((Σ neighbours + h²·source) / (2·ndim) − u). Many steps are
    taken for each read of the grid.

    Parameters
    ----------
    u : array_like, shape (n,), (n, m) or (n, m, k)
        A real grid. float32 and float64 are kept, float16 becomes float32, and integers and booleans become
        float64.
    steps : int
        The number of steps, 0 or more.
    source : float or array_like, optional
        f, to relax −∇²u = f: a number, or a real array that broadcasts to `u`.
    spacing : float or sequence of float, default 1.0
        The distance h between cells: one number, or one for each axis.
    boundary : str, sequence of str, or dict, default "fixed"
        What lies beyond the ends: one kind, one for each axis, or a dict such as ``{0: "periodic"}``, whose
        other axes are fixed. With "fixed", the cells within one radius of the ends keep their value. With
        "periodic", the first cell follows the last. With "reflect", nothing flows out: the edge cell repeats.
    omega : float, default 1.0
        The damping: each step goes this part of the way to the mean. Above 1 the steps can diverge.
    fixed : array_like of bool, optional
        A mask that broadcasts to `u`. The cells that are true keep their value.

    Returns
    -------
    dask.array.Array, with the shape and the chunks of `u`
        The grid after the steps, lazily. Its values are those of single steps, bit for bit, for every
        chunking, budget and cluster.

    Raises
    ------
    ShapeError
        If `u` does not have 1, 2 or 3 dimensions of known length, or another argument does not fit its shape.
    DtypeError
        If `u` or `source` is not real, or `fixed` is not boolean.
    UsageError
        If `steps`, `spacing`, `boundary` or `omega` has a value that is not allowed.
    BudgetError
        If no tile fits the memory of a task.

    Examples
    --------
    >>> import daskblas
    >>> daskblas.jacobi([0, 0, 0, 0, 8], 2).compute()
    array([0., 0., 2., 4., 8.])
    """
    machine = current_machine()
    grid = _grid(u, machine)
    count, omega = _count(steps, "steps"), _positive(omega, "omega")
    recipe = _relaxation(grid, count, source, spacing, boundary, omega, fixed, machine)
    return lazy_result(recipe, "jacobi", grid.chunks, machine)


@with_budget_advice
def stencil(u: Any, weights: ArrayLike, steps: int, *, boundary: Boundaries = "fixed") -> da.Array:
    """Correlate a grid with constant weights, as `scipy.ndimage.correlate` does, `steps` times.

    Many steps are taken for each read of the grid.

    Parameters
    ----------
    u : array_like, shape (n,), (n, m) or (n, m, k)
        A real grid. float32 and float64 are kept, float16 becomes float32, and integers and booleans become
        float64.
    weights : array_like
        Finite real numbers, with as many dimensions as `u`. Along an axis of length w, the centre and the
        radius are w // 2.
    steps : int
        The number of steps, 0 or more.
    boundary : str, sequence of str, or dict, default "fixed"
        What lies beyond the ends: one kind, one for each axis, or a dict such as ``{0: "periodic"}``, whose
        other axes are fixed. With "fixed", the cells within one radius of the ends keep their value. With
        "periodic", the first cell follows the last. With "reflect", nothing flows out: the edge cell repeats.

    Returns
    -------
    dask.array.Array, with the shape and the chunks of `u`
        The grid after the steps, lazily. Its values are those of single steps, bit for bit, for every
        chunking, budget and cluster.

    Raises
    ------
    ShapeError
        If `u` does not have 1, 2 or 3 dimensions of known length, or `weights` or `boundary` has others.
    DtypeError
        If `u` or `weights` is not real.
    UsageError
        If `weights` is not finite, or `steps` or `boundary` has a value that is not allowed.
    BudgetError
        If no tile fits the memory of a task.

    Examples
    --------
    >>> import daskblas
    >>> daskblas.stencil([1, 0, 0, 0], [1, 0, 0], 2, boundary="periodic").compute()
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
    return lazy_result(
        StencilResult(rule, _count(steps, "steps"), (operand,)), "stencil", grid.chunks, machine
    )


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

    A grid of side n takes about n · ln(2 / rtol) / π steps. They are taken in rounds, each of which ends in a
    stored state, so a cluster needs a ``daskblas.scratch`` that the client and all workers see.

    Parameters
    ----------
    u : array_like, shape (n,), (n, m) or (n, m, k)
        The first guess, which also holds the values of the fixed cells. Its dtype is treated as in `jacobi`.
    source : float or array_like, optional
        A number, or a real array that broadcasts to `u`; by default 0. With no fixed cell, there is a
        solution only if it sums to zero, and that solution has the mean of `u`.
    rtol : float, default 1e-5
        Stop once the 2-norm of the residual is at most this times that of the first guess.
    maxiter : int, optional
        The most steps. By default, several times what the grid and `rtol` should need.
    spacing : float or sequence of float, default 1.0
        The distance h between cells: one number, or one for each axis.
    boundary : str, sequence of str, or dict, default "fixed"
        "fixed", "periodic" or "reflect", as in `jacobi`.
    fixed : array_like of bool, optional
        A mask that broadcasts to `u`. The cells that are true keep their value.
    check_every : int, optional
        The steps of a round, after which convergence is tested. By default 32 to 500, by the grid's size.
    callback : callable, optional
        Called as ``callback(steps, residual)`` after each round.
    checkpoint : str or path, optional
        A folder or URL that receives the state of each round. The same call then goes on from there, on any
        cluster, and also with another `rtol` or `maxiter`.
    storage_options : dict, optional
        Passed to fsspec to open `checkpoint`.
    overwrite : bool, default False
        Start anew, whatever checkpoint is there.

    Returns
    -------
    PoissonResult
        The last iterate `x`, with the shape of `u`, and how it was reached.

    Raises
    ------
    LinAlgError
        If the residual is not finite: an input holds NaN or infinity, or the values overflow.
    OutputExistsError
        If `checkpoint` holds another problem or other files, or another run is writing it.
    ShapeError, DtypeError, UsageError, BudgetError
        As in `jacobi`, and if `u` is empty.

    Warns
    -----
    RuntimeWarning
        If the steps run out. The message names the likely cause, such as rounding in float32.

    Examples
    --------
    >>> import daskblas
    >>> result = daskblas.solve_poisson([0, 0, 0, 0, 0], 2.0, rtol=1e-10)
    >>> result.converged, result.x.compute().round(6)
    (True, array([0., 3., 4., 3., 0.]))
    """
    machine = current_machine()
    grid = _grid(u, machine)
    problem = _relaxation(grid, 0, source, spacing, boundary, 1.0, fixed, machine)
    rtol, maxiter = _positive(rtol, "rtol"), None if maxiter is None else _count(maxiter, "maxiter")
    check_every = None if check_every is None else _count(check_every, "check_every", least=1)
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function of the steps and the residual, not {callback!r}")
    refuse_asynchronous("solve_poisson")
    kept = None if checkpoint is None else Checkpoints(locate(checkpoint, None, storage_options), overwrite)
    diagonal = 2 * sum(h**-2 for h in _spacings(spacing, grid.array.ndim))
    if 0 in problem.shape:
        raise ShapeError(f"u has shape {problem.shape}, so there is nothing to solve")
    plan = plan_poisson(problem.rule, fixed is not None, rtol, maxiter, check_every)
    return solve(problem, diagonal, plan, callback, kept, machine)


def _relaxation(
    grid: Argument,
    count: int,
    source: Any,
    spacing: Any,
    boundary: Any,
    omega: float,
    fixed: Any,
    machine: Machine,
) -> StencilResult:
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
    return StencilResult(rule, count, (u,), f, mask)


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
