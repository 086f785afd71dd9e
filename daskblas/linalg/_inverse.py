"""The diagonal of an inverse."""

from __future__ import annotations

import dask.array as da

from daskblas.algorithms.triangular.band_graph import InverseDiagonal
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.engine.recipes import lazy_result
from daskblas.linalg._assumptions import inverse_of
from daskblas.linalg._square import square
from daskblas.linalg._stacks import stacked
from daskblas.linalg._tall import ArrayLike, working_dtype


@with_budget_advice
@stacked
def inv_diagonal(a: ArrayLike, *, assume_a: str | None = "gen", lower: bool = False) -> da.Array:
    """The diagonal of the inverse of a square matrix, lazily. The rest of the inverse is never stored.

    For a positive definite matrix it takes as much arithmetic again as the Cholesky factor. It gives the
    leave-one-out variances of a Gaussian process, or the variances of estimates from their precision matrix.

    Parameters
    ----------
    a : array_like, shape (..., n, n)
        The matrix or a stack of them, in any chunks of known size.
    assume_a : str, default "gen"
        The kind of matrix, as in `solve`: "pos" if it is positive definite, and "cholesky" if `a` is the
        Cholesky factor of the matrix that is meant.
    lower : bool, default False
        Which triangle of `a` is read, as in `solve`.

    Returns
    -------
    dask.array.Array, shape (..., n)
        The diagonal of A⁻¹, chunked as the rows of `a`.

    Raises
    ------
    ShapeError, DtypeError, UsageError, BudgetError, LinAlgError
        As in `solve`.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        As in `solve`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.inv_diagonal([[4.0, 2.0], [2.0, 2.0]], assume_a="pos").compute()
    array([0.5, 1. ])
    """
    machine = current_machine()
    x = square(a, "a", machine)
    recipe = InverseDiagonal(inverse_of(x, assume_a, lower, working_dtype(x)))
    return lazy_result(recipe, "inv_diagonal", x.chunks[:1], machine)
