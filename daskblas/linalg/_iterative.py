"""`jacobi_solve`, and the checks of its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from daskblas.algorithms.matvec.diagonal import DiagonalSolver
from daskblas.algorithms.matvec.graph import Multiplier
from daskblas.algorithms.matvec.jacobi import Vector, iterate, norm
from daskblas.cluster.calls import one_run
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.core.summary import format_bytes
from daskblas.errors import BudgetError, DtypeError, LinAlgError, ShapeError, UsageError
from daskblas.linalg._operator import MatrixOperator
from daskblas.linalg._tall import ArrayLike, matrix, working_dtype
from daskblas.operands.arguments import Argument, argument


def jacobi_solve(
    a: ArrayLike,
    b: ArrayLike,
    x0: ArrayLike | None = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    callback: Callable[[Vector], object] | None = None,
    block_size: int = 1,
    omega: float = 1.0,
) -> tuple[Vector, int]:
    """Solve ``a @ x = b`` at once, by point or block Jacobi iteration. It is called as SciPy's `cg` is.

    Each step is x += omega · D⁻¹(b − a·x), where D holds the diagonal blocks of `a`. It reads `a` once, or
    not at all if that fits in the workers' memory. The method converges if `a` is strictly diagonally
    dominant; for other matrices, SciPy's `cg` or `gmres` on `aslinearoperator` is usually better.

    Parameters
    ----------
    a : array_like, shape (n, n)
        The matrix, dense or sparse, or its `aslinearoperator`, which keeps it in memory between solves.
    b : array_like, shape (n,) or (n, 1)
        The right-hand side.
    x0 : array_like, shape (n,) or (n, 1), optional
        The first guess; by default zero.
    rtol, atol : float, default 1e-5 and 0
        The iteration stops when ‖b − a·x‖ ≤ max(rtol·‖b‖, atol).
    maxiter : int, optional
        The most steps; by default max(10·n, 1000).
    callback : callable, optional
        It is called with a copy of x after each step.
    block_size : int, default 1
        The rows of a diagonal block. All blocks, n × `block_size` entries, are inverted on the client.
    omega : float, default 1
        The damping, between 0 and 2.

    Returns
    -------
    x : numpy.ndarray, shape (n,)
        The last finite iterate.
    info : int
        0 if `x` meets the tolerance, and -1 if the iteration diverged. Otherwise the number of steps, which
        ran out, or shrank to rounding error and brought no more progress.

    Raises
    ------
    LinAlgError
        For a zero on the diagonal, a singular diagonal block, or NaN or infinity in `a`, `b` or `x0`.
    ShapeError
        If `a` is not square, or a vector does not fit it.
    DtypeError
        If an array has a dtype that BLAS cannot work in, or `a` is some other operator.
    UsageError
        If an option is out of its range.
    BudgetError
        If the diagonal blocks, or the smallest task, do not fit `daskblas.memory`.

    Warns
    -----
    RuntimeWarning
        With the residual, whenever `info` is not 0.

    Examples
    --------
    >>> import numpy as np
    >>> from daskblas.linalg import jacobi_solve
    >>> x, info = jacobi_solve(np.array([[4, 1], [1, 3]]), [6, 7], rtol=1e-10)
    >>> x.round(6), info
    (array([1., 2.]), 0)
    """
    _check_options(rtol, atol, maxiter, callback, block_size, omega)
    machine = current_machine()
    given = {"b": b} if x0 is None else {"b": b, "x0": x0}
    vectors = [argument(value, name, machine) for name, value in given.items()]
    with one_run("jacobi_solve"), ExitStack() as stack:
        multiplier, dtype = _system(a, vectors, machine, stack)
        if multiplier is None:
            return np.zeros(0, dtype), 0
        n = multiplier.shape[0]
        size = min(int(block_size), n)
        _check_blocks_fit(n, size, dtype, multiplier.machine)
        values = _values(given, vectors, dtype, multiplier)
        diagonal = DiagonalSolver(multiplier.diagonal_blocks(size).astype(dtype, copy=False))
        if not values["b"].any():
            return np.zeros(n, dtype), 0
        x, target = values.get("x0", np.zeros(n, dtype)), max(float(rtol) * norm(values["b"]), float(atol))
        most = int(maxiter or max(10 * n, 1000))
        return iterate(multiplier, diagonal, values["b"], x, float(omega), target, most, callback)


def _check_options(rtol: Any, atol: Any, maxiter: Any, callback: Any, block_size: Any, omega: Any) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise UsageError(f"{name} must be a finite number that is not negative, not {value!r}")
    for name, value in (("maxiter", 1 if maxiter is None else maxiter), ("block_size", block_size)):
        if isinstance(value, bool) or not (isinstance(value, Integral) and int(value) > 0):
            raise UsageError(f"{name} must be a positive whole number, not {value!r}")
    if not (isinstance(omega, Real) and 0 < float(omega) < 2):
        raise UsageError(f"omega must lie between 0 and 2, where the iteration can converge, not {omega!r}")
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be None or a function, not a {type(callback).__name__}")


def _system(
    a: ArrayLike, vectors: list[Argument], machine: Machine, stack: ExitStack
) -> tuple[Multiplier | None, np.dtype[Any]]:
    """The matrix, or None if it is empty, and the dtype of the solution."""
    if isinstance(a, MatrixOperator):
        _check_shapes(a.shape, vectors)
        return a._multiplier, np.result_type(a.dtype, working_dtype(*vectors))
    if isinstance(a, LinearOperator):
        raise DtypeError("a is a LinearOperator whose diagonal cannot be read: pass the matrix itself")
    x = matrix(a, "a", machine)
    dtype, operand = working_dtype(x, *vectors), x.operand()
    _check_shapes(operand.shape, vectors)
    if not operand.size:
        return None, dtype
    multiplier = Multiplier(operand, dtype if x.array.dtype.kind == "c" else np.finfo(dtype).dtype, machine)
    stack.callback(multiplier.close)
    return multiplier, dtype


def _check_shapes(shape: tuple[int, ...], vectors: list[Argument]) -> None:
    m, n = shape
    if m != n:
        raise ShapeError(f"a must be square, but has shape {shape}: use lstsq")
    for x in vectors:
        if (found := x.operand().shape) not in ((n,), (n, 1)):
            raise ShapeError(f"{x.name} has shape {found}, but a has {n} rows: it must be ({n},) or ({n}, 1)")


def _check_blocks_fit(n: int, size: int, dtype: np.dtype[Any], machine: Machine) -> None:
    if size > 1 and (needed := n * size * dtype.itemsize) > machine.memory:
        raise BudgetError(
            f"the diagonal blocks need {format_bytes(needed, up=True)}, but a task may use "
            f"{format_bytes(machine.memory)}: lower block_size, or raise daskblas.memory",
            needed,
        )


def _values(
    given: dict[str, Any], vectors: list[Argument], dtype: np.dtype[Any], multiplier: Multiplier
) -> dict[str, Vector]:
    """Copies of the vectors. Those at hand are checked before any work on the matrix."""

    def checked(name: str, value: Any) -> Vector:
        x = np.array(value, dtype).ravel()
        if not (finite := np.isfinite(x)).all():
            raise LinAlgError(f"{name} has NaN or infinity in row {finite.argmin()}")
        if not math.isfinite(norm(x)):
            raise LinAlgError(f"the norm of {name} overflows: scale the system")
        return x

    found = {name: checked(name, x) for name, x in given.items() if isinstance(x, np.ndarray | list | tuple)}
    lazy = {x.name: x.operand() for x in vectors if x.name not in found}
    computed = multiplier.start(list(lazy.values()))
    return found | {name: checked(name, x) for name, x in zip(lazy, computed, strict=True)}
