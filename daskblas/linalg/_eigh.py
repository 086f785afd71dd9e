"""Eigenvalues and eigenvectors of Hermitian matrices."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any

import dask.array as da

from daskblas.algorithms.spectral.eigh_whole import WholeEigh
from daskblas.algorithms.spectral.graph import TiledEigh
from daskblas.algorithms.spectral.lanczos import is_narrow
from daskblas.algorithms.spectral.sparse import SparseEigh
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiers.rewriting import is_sparse
from daskblas.engine.tiles.decomposition import TiledResults
from daskblas.engine.tiles.inputs import Triangle
from daskblas.engine.tiles.results import MatrixView, VectorView, stage_result
from daskblas.errors import BudgetError, UsageError
from daskblas.linalg._fallback import first_that_fits
from daskblas.linalg._square import given, is_lower, pair, square
from daskblas.linalg._stacks import stacked
from daskblas.linalg._tall import ArrayLike, real_dtype, working_dtype, zeros
from daskblas.operands.arguments import Chunks


@with_budget_advice
@stacked
def eigh(a: ArrayLike, *, lower: bool = True, eigvals_only: bool = False, subset_by_index: Any = None) -> Any:
    """The eigenvalues and eigenvectors of a Hermitian or real symmetric matrix, lazily.

    `a` is read once. If the problem fits a task, LAPACK solves it. Otherwise block Jacobi works on tiles in
    scratch, or block Lanczos for a few pairs at either end, which are then found without the rest. For
    those, a sparse matrix stays sparse, and is read again in each pass unless a task can hold it.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack, in any chunks of known size. Only the triangle that `lower` names is read.
    lower : bool, default True
        Read the lower triangle, or else the upper.
    eigvals_only : bool, default False
        Return `w` alone.
    subset_by_index : pair of int, optional
        ``[lo, hi]`` gives the k = hi − lo + 1 pairs from lo to hi, both included, where 0 is that of the
        lowest eigenvalue. By default all are given, and k = n.

    Returns
    -------
    w : dask.array.Array, shape (..., k)
        The eigenvalues, real and ascending.
    v : dask.array.Array, shape (..., n, k)
        The orthonormal eigenvectors, as columns: A·V = V·diag(w). In each, the first entry of the largest
        magnitude is real and positive.

    Raises
    ------
    ShapeError
        If `a` is not a square matrix, or has unknown chunk sizes.
    DtypeError
        If `a` has a dtype that LAPACK cannot work in.
    UsageError
        If `subset_by_index` is not two integers with 0 ≤ lo ≤ hi < n, or `lower` is a string.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.
    LinAlgError
        When a result is computed, if the triangle holds NaN or infinity, the norm of `a` overflows, or the
        iteration on tiles does not converge.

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
    machine = current_machine()
    x = square(a, "a", machine)
    n, dtype = len(x.array), working_dtype(x)
    subset = _subset(subset_by_index, n)
    source = given(x, Triangle(is_lower(lower), Mirror.CONJUGATE))
    if not n:
        w = zeros((0,), real_dtype(dtype))
        return w if eigvals_only else (w, zeros((0, 0), dtype))
    stage = WholeEigh(source, dtype, subset, not eigvals_only)
    return first_that_fits(lambda: _whole(stage, x.chunks, machine), lambda: _tiled(stage, machine))


def _whole(stage: WholeEigh, chunks: Chunks, machine: Machine) -> Any:
    k = len(stage.subset)
    w = stage_result(stage, VectorView("eigh-w"), ((k,),), machine, real_dtype(stage.dtype))
    chunks = chunks if k == sum(chunks[0]) else (chunks[0], (k,))
    return (w, stage_result(stage, MatrixView("eigh-v"), chunks, machine)) if stage.vectors else w


def _sparse(whole: WholeEigh, machine: Machine) -> Any:
    stage, n, k = SparseEigh(whole.a, whole.dtype, whole.subset), whole.a.operand.shape[0], len(whole.subset)
    w = stage_result(stage, VectorView("eigh-w"), ((k,),), machine, real_dtype(stage.dtype))
    return (w, stage_result(stage, MatrixView("eigh-v"), ((n,), (k,)), machine)) if whole.vectors else w


def _tiled(stage: WholeEigh, machine: Machine) -> Any:
    """The same problem as `stage`, on tiles."""
    n, subset = stage.a.operand.shape[0], stage.subset
    if is_narrow(subset, n) and is_sparse(stage.a.operand, with_terms=False):
        with suppress(BudgetError):
            return _sparse(stage, machine)
    results = TiledResults("eigh", TiledEigh(subset.start, subset.stop), [stage.a], stage.dtype, machine)
    w = results.vector("w", (len(subset),))
    return (w, results.matrix("v", (n, len(subset)))) if stage.vectors else w


@with_budget_advice
def eigvalsh(a: ArrayLike, *, lower: bool = True, subset_by_index: Any = None) -> da.Array:
    """The eigenvalues of a Hermitian or real symmetric matrix, lazily: `eigh` with `eigvals_only`.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack, in any chunks of known size. Only the triangle that `lower` names is read.
    lower : bool, default True
        Read the lower triangle, or else the upper.
    subset_by_index : pair of int, optional
        ``[lo, hi]`` gives the eigenvalues from lo to hi, both included, where 0 is the lowest.

    Returns
    -------
    dask.array.Array, shape (..., n) or (..., hi − lo + 1)
        The eigenvalues, real and ascending.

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
    return eigh(a, lower=lower, eigvals_only=True, subset_by_index=subset_by_index)


def _subset(value: Any, n: int) -> range:
    if value is None:
        return range(n)
    ends = pair(value.tolist() if hasattr(value, "tolist") else value, "subset_by_index")
    if not all(hasattr(end, "__index__") for end in ends) or not 0 <= ends[0] <= ends[1] < n:
        raise UsageError(f"subset_by_index must be whole numbers with 0 <= lo <= hi < {n}, not {value!r}")
    return range(operator.index(ends[0]), operator.index(ends[1]) + 1)
