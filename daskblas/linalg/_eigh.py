"""Eigenvalues and eigenvectors of Hermitian matrices."""

from __future__ import annotations

import operator
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np

from daskblas.algorithms.cholesky.graph import Cholesky
from daskblas.algorithms.spectral.eigh_whole import WholeEigh
from daskblas.algorithms.spectral.graph import TiledEigh
from daskblas.algorithms.spectral.jacobi import JacobiEigh
from daskblas.algorithms.spectral.lanczos import is_narrow
from daskblas.algorithms.spectral.sparse import SparseEigh
from daskblas.algorithms.triangular.graph import Solve
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiers.rewriting import is_sparse
from daskblas.engine.tiles.decomposition import TiledResults
from daskblas.engine.tiles.inputs import Triangle
from daskblas.engine.tiles.results import MatrixView, VectorView, stage_result
from daskblas.errors import BudgetError, ShapeError, UsageError
from daskblas.linalg._cholesky import cholesky_sweeps
from daskblas.linalg._fallback import first_that_fits
from daskblas.linalg._square import given, is_jacobi, is_lower, pair, solution, square
from daskblas.linalg._stacks import stacked
from daskblas.linalg._tall import ArrayLike, real_dtype, working_dtype, zeros
from daskblas.operands.arguments import Chunks, argument

_CHUNKS_IN_A_TASK = 32  # of the matrices on the way to a standard problem
_REDUCED = "a, reduced by the Cholesky factor of b,"


@with_budget_advice
@stacked
def eigh(
    a: ArrayLike,
    b: ArrayLike = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    method: str = "auto",
) -> Any:
    """The eigenvalues and eigenvectors of a Hermitian or real symmetric matrix, lazily.

    `a` is read once. If the problem fits a task, LAPACK solves it. Otherwise it is reduced in two stages, on
    tiles in scratch, and only the vectors that are asked for are made. For a few pairs at either end, block
    Lanczos is tried first. For those, a sparse matrix stays sparse, and is read again in each pass unless a
    task can hold it.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack, in any chunks of known size. Only the triangle that `lower` names is read.
    b : array_like, shape (..., n, n), optional
        A positive definite matrix, for the generalised problem A·v = w·B·v. The same triangle is read.
    lower : bool, default True
        Read the lower triangle, or else the upper.
    eigvals_only : bool, default False
        Return `w` alone.
    subset_by_index : pair of int, optional
        ``[lo, hi]`` gives the k = hi − lo + 1 pairs from lo to hi, both included, where 0 is that of the
        lowest eigenvalue. By default all are given, and k = n.
    subset_by_value : pair of float, optional
        ``(lo, hi)`` gives the pairs with lo < w ≤ hi; either may be infinite. The shapes depend on the
        eigenvalues, so **the call computes those at once**, and turns the interval into indices. It takes
        no stack.
    method : {"auto", "jacobi"}, default "auto"
        "jacobi" uses block Jacobi on tiles, whatever the size. It takes many times as long, but gets more
        digits of the small eigenvalues of a badly scaled positive definite matrix.

    Returns
    -------
    w : dask.array.Array, shape (..., k)
        The eigenvalues, real and ascending.
    v : dask.array.Array, shape (..., n, k)
        The orthonormal eigenvectors, as columns: A·V = V·diag(w). In each, the first entry of the largest
        magnitude is real and positive. With `b` = L·Lᴴ that holds for Lᴴ·V: so Vᴴ·B·V = I, and
        A·V = B·V·diag(w).

    Raises
    ------
    ShapeError
        If `a` is not a square matrix, has unknown chunk sizes, or differs from `b` in size.
    DtypeError
        If `a` has a dtype that LAPACK cannot work in.
    UsageError
        If `subset_by_index` is not two integers with 0 ≤ lo ≤ hi < n, `subset_by_value` is not two numbers
        with lo < hi, both are given, `method` is unknown, or `lower` is a string.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.
    LinAlgError
        When a result is computed, if the triangle holds NaN or infinity, the norm of `a` overflows, `b` is
        not positive definite, or an iteration does not converge.

    Examples
    --------
    >>> from daskblas import linalg
    >>> w, v = linalg.eigh([[2.0, 1.0], [1.0, 2.0]])
    >>> w.compute()
    array([1., 3.])
    >>> v.compute().round(3)
    array([[ 0.707,  0.707],
           [-0.707,  0.707]])
    """
    machine, jacobi, triangle = (
        current_machine(),
        is_jacobi(method),
        Triangle(is_lower(lower), Mirror.CONJUGATE),
    )
    x, y = square(a, "a", machine), None if b is None else square(b, "b", machine)
    if y is not None and y.array.shape != x.array.shape:
        raise ShapeError(f"b has shape {y.array.shape} but a has {x.array.shape}")
    n, dtype = len(x.array), working_dtype(x, y or x)
    subset = _subset(subset_by_index, n)
    interval = None if subset_by_value is None else _interval(subset_by_value, subset_by_index)
    if y is not None and n:
        # With B = L·Lᴴ, the eigenvectors of L⁻¹·A·L⁻ᴴ are Lᴴ·V.
        factor = Cholesky(given(y, Triangle(triangle.lower)), dtype)
        forward, back = (Solve(factor, (sweep,), None, n, dtype) for sweep in cholesky_sweeps(bool(lower)))
        sides = g.halve((n, n), machine.memory // _CHUNKS_IN_A_TASK // dtype.itemsize)
        cut = replace(x, chunks=tuple(tuple(map(len, g.spans(e))) for e in g.regular_grid((n, n), sides)))
        half = argument(solution(forward, y, cut, machine, triangle).conj().T, _REDUCED, machine)
        x = replace(argument(solution(forward, y, half, machine), _REDUCED, machine), chunks=x.chunks)

    def pairs(subset: range, vectors: bool) -> Any:
        if not subset:
            w = zeros((0,), real_dtype(dtype))
            return (w, zeros((n, 0), dtype)) if vectors else w
        stage = WholeEigh(given(x, triangle), dtype, subset, vectors)
        if jacobi:
            return _tiled(stage, machine, jacobi)
        return first_that_fits(lambda: _whole(stage, x.chunks, machine), lambda: _tiled(stage, machine))

    if interval is not None:
        values = pairs(subset, vectors=False).compute()
        with np.errstate(over="ignore"):
            subset = range(*np.searchsorted(values, np.array(interval, values.dtype), side="right"))
        if eigvals_only:
            return da.from_array(values[subset.start : subset.stop], chunks=-1)
    if eigvals_only:
        return pairs(subset, vectors=False)
    w, v = pairs(subset, vectors=True)
    return w, v if y is None or not subset else solution(back, y, argument(v, "v", machine), machine)


def _whole(stage: WholeEigh, chunks: Chunks, machine: Machine) -> Any:
    k = len(stage.subset)
    w = stage_result(stage, VectorView("eigh-w"), ((k,),), machine, real_dtype(stage.dtype))
    chunks = chunks if k == sum(chunks[0]) else (chunks[0], (k,))
    return (w, stage_result(stage, MatrixView("eigh-v"), chunks, machine)) if stage.vectors else w


def _sparse(whole: WholeEigh, machine: Machine) -> Any:
    stage, n, k = SparseEigh(whole.a, whole.dtype, whole.subset), whole.a.operand.shape[0], len(whole.subset)
    w = stage_result(stage, VectorView("eigh-w"), ((k,),), machine, real_dtype(stage.dtype))
    return (w, stage_result(stage, MatrixView("eigh-v"), ((n,), (k,)), machine)) if whole.vectors else w


def _tiled(stage: WholeEigh, machine: Machine, jacobi: bool = False) -> Any:
    """The same problem as `stage`, on tiles."""
    n, subset = stage.a.operand.shape[0], stage.subset
    if not jacobi and is_narrow(subset, n) and is_sparse(stage.a.operand, with_terms=False):
        with suppress(BudgetError):
            return _sparse(stage, machine)
    method = (JacobiEigh if jacobi else TiledEigh)(subset.start, subset.stop)
    results = TiledResults("eigh", method, [stage.a], stage.dtype, machine)
    w = results.vector("w", (len(subset),))
    return (w, results.matrix("v", (n, len(subset)))) if stage.vectors else w


@with_budget_advice
def eigvalsh(
    a: ArrayLike,
    b: ArrayLike = None,
    *,
    lower: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    method: str = "auto",
) -> da.Array:
    """The eigenvalues of a Hermitian or real symmetric matrix, lazily: `eigh` with `eigvals_only`.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack, in any chunks of known size. Only the triangle that `lower` names is read.
    b : array_like, shape (..., n, n), optional
        A positive definite matrix, for the generalised problem.
    lower : bool, default True
        Read the lower triangle, or else the upper.
    subset_by_index : pair of int, optional
        ``[lo, hi]`` gives the eigenvalues from lo to hi, both included, where 0 is the lowest.
    subset_by_value : pair of float, optional
        ``(lo, hi)`` gives those with lo < w ≤ hi. The call computes them at once, to know how many there are.
    method : {"auto", "jacobi"}, default "auto"
        As in `eigh`.

    Returns
    -------
    dask.array.Array, shape (..., k)
        The eigenvalues, real and ascending. Without a subset, k = n.

    Raises
    ------
    ShapeError, DtypeError, UsageError, BudgetError, LinAlgError
        As in `eigh`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]], subset_by_index=[1, 1]).compute()
    array([3.])
    """
    subsets = {"subset_by_index": subset_by_index, "subset_by_value": subset_by_value}
    return eigh(a, b, lower=lower, eigvals_only=True, method=method, **subsets)


def _interval(value: Any, by_index: Any) -> tuple[float, float]:
    if by_index is not None:
        raise UsageError("give subset_by_index or subset_by_value, not both")
    ends = pair(value.tolist() if hasattr(value, "tolist") else value, "subset_by_value")
    if not (all(isinstance(end, Real) for end in ends) and ends[0] < ends[1]):
        raise UsageError(f"subset_by_value must be two real numbers with lo < hi, not {value!r}")
    return float(ends[0]), float(ends[1])


def _subset(value: Any, n: int) -> range:
    if value is None:
        return range(n)
    ends = pair(value.tolist() if hasattr(value, "tolist") else value, "subset_by_index")
    if not all(hasattr(end, "__index__") for end in ends) or not 0 <= ends[0] <= ends[1] < n:
        raise UsageError(f"subset_by_index must be whole numbers with 0 <= lo <= hi < {n}, not {value!r}")
    return range(operator.index(ends[0]), operator.index(ends[1]) + 1)
