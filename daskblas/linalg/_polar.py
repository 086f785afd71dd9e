"""The polar decomposition."""

from __future__ import annotations

import dask.array as da

from daskblas.algorithms.polar.graph import TiledPolar
from daskblas.algorithms.polar.tasks import PolarFromR
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.engine.tiles.decomposition import TiledResults
from daskblas.errors import ShapeError, UsageError
from daskblas.linalg._fallback import first_that_fits
from daskblas.linalg._square import given
from daskblas.linalg._stacks import stacked
from daskblas.linalg._tall import ArrayLike, TsqrResults, matrix, working_dtype, zeros
from daskblas.operands.arguments import Argument
from daskblas.products import gram, matmul

Pair = tuple[da.Array, da.Array]


@with_budget_advice
@stacked
def polar(a: ArrayLike, side: str = "right") -> Pair:
    """Factor a matrix into an orthonormal and a positive semidefinite one, lazily, as SciPy's `polar` does.

    It follows from the SVD, and costs about as much, with at most two passes over `a`. The factors fit each
    other to rounding even if they come from different calls or runs.

    Parameters
    ----------
    a : array_like, shape (..., m, n)
        The matrix or a stack of them, in any chunks of known size.
    side : {"right", "left"}, default "right"
        Where `p` stands: `a` is ``u @ p`` for "right", and ``p @ u`` for "left".

    Returns
    -------
    u : dask.array.Array, shape (..., m, n)
        Its columns are orthonormal, or its rows if m < n. No such matrix is nearer to `a`. It is unique only
        if `a` has full rank.
    p : dask.array.Array, shape (..., n, n) for "right" and (..., m, m) for "left"
        It is Hermitian and positive semidefinite to rounding.

    Raises
    ------
    ShapeError
        If `a` is not a matrix or a stack, or has unknown chunk sizes.
    DtypeError
        If LAPACK cannot work in the dtype of `a`.
    UsageError
        If `side` is neither "right" nor "left".
    BudgetError
        If the work does not fit the memory of a task.
    LinAlgError
        When it is computed, if `a` holds NaN or infinity, or the SVD does not converge.

    Examples
    --------
    >>> from daskblas import linalg
    >>> u, p = linalg.polar([[0.0, -3.0], [2.0, 0.0]])
    >>> u.compute().round(12) + 0
    array([[ 0., -1.],
           [ 1.,  0.]])
    >>> p.compute().round(12) + 0
    array([[2., 0.],
           [0., 3.]])
    """
    if not isinstance(side, str) or side not in ("right", "left"):
        raise UsageError(f"side must be 'right' or 'left', not {side!r}")
    machine = current_machine()
    x = matrix(a, "a", machine)
    if not x.is_sized:
        raise ShapeError("a has unknown chunk sizes: call compute_chunk_sizes() on it first")
    (m, n), is_left = x.array.shape, side == "left"
    transposed = is_left if m == n else m < n
    u, root = _u_and_root(x, transposed, machine)
    if is_left != transposed:  # the larger P is U·P·Uᴴ for a tall matrix, and Uᴴ·P·U for a wide one
        root = matmul(root, u if transposed else u.conj().T)
    return u, gram(root)


def _u_and_root(x: Argument, transposed: bool, machine: Machine) -> Pair:
    """U, and the square root of the smaller P: the left one if `transposed`, else the right."""
    shape, dtype = x.array.shape, working_dtype(x)
    k = min(shape)
    if not k:
        return zeros(shape, dtype), zeros((0, 0), dtype)

    def whole() -> Pair:
        tall = TsqrResults(
            "polar", [x], PolarFromR(transposed), machine, transposed=transposed, long_columns=k
        )
        return tall.long("u", transposed=transposed), tall.small("root", 1, (k, k))

    def tiled() -> Pair:
        results = TiledResults("polar", TiledPolar(transposed), [given(x)], dtype, machine)
        return results.matrix("u", shape), results.matrix("root", (k, k))

    return first_that_fits(whole, tiled)
