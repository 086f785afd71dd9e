"""QR factorisations."""

from __future__ import annotations

from typing import Any, Literal

import dask.array as da

from daskblas.algorithms.qr.graph import TiledQr
from daskblas.algorithms.tsqr.from_r import QrFromR
from daskblas.algorithms.tsqr.projection import Projection
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.engine.recipes import lazy_result
from daskblas.engine.tiles.decomposition import TiledResults
from daskblas.errors import UsageError
from daskblas.linalg._fallback import first_that_fits
from daskblas.linalg._square import given
from daskblas.linalg._stacks import stacked
from daskblas.linalg._svd import svd
from daskblas.linalg._tall import ArrayLike, TsqrResults, matrix, working_dtype, zeros
from daskblas.operands.arguments import Argument


@with_budget_advice
@stacked
def qr(a: ArrayLike, *, mode: Literal["reduced", "r"] = "reduced") -> Any:
    """The reduced QR factorisation A = Q·R of a matrix of any shape, lazily.

    Let k be min(m, n). If a k × k matrix fits a task several times over, R takes one pass over `a` and Q at
    most a second. For a wide matrix it is Q that comes first, from two passes over the first m columns, and R
    takes one more over all. If it does not fit, the work is done on tiles in scratch.

    Take Q and R from one call, since those of two calls may not match.

    Parameters
    ----------
    a : array_like, shape (..., m, n)
        The matrix or a stack of them, in any chunks.
    mode : {"reduced", "r"}, default "reduced"
        With "r", return `r` alone.

    Returns
    -------
    q : dask.array.Array, shape (..., m, k)
        Its columns are orthonormal.
    r : dask.array.Array, shape (..., k, n)
        Upper triangular, with a diagonal that is real and not negative.

    Raises
    ------
    ShapeError
        If `a` is not a matrix or a stack.
    DtypeError
        If `a` is not dense, or has a dtype that LAPACK cannot work in.
    UsageError
        If `mode` has another value.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.
    LinAlgError
        When a result is computed, if `a` holds NaN or infinity, or a column's norm overflows.

    Examples
    --------
    >>> from daskblas import linalg
    >>> q, r = linalg.qr([[3.0, 0.0], [4.0, 5.0]])
    >>> r.compute().round(12)
    array([[5., 4.],
           [0., 3.]])
    """
    if mode not in ("reduced", "r"):
        raise UsageError(f"mode must be 'reduced' or 'r', not {mode!r}")
    machine = current_machine()
    x = matrix(a, "a", machine)
    (m, n), wants_q = x.array.shape, mode == "reduced"
    if 0 in (m, n):
        q, r = zeros((m, 0), working_dtype(x)), zeros((0, n), working_dtype(x))
    else:
        q, r = first_that_fits(
            lambda: _wide(x, machine) if n > m else _tall(x, wants_q, machine),
            lambda: _tiled(x, wants_q, machine),
            x.is_sized,
        )
    return (q, r) if wants_q else r


def _tall(x: Argument, wants_q: bool, machine: Machine) -> tuple[da.Array | None, da.Array]:
    n = x.array.shape[1]
    tall = TsqrResults("qr", [x], QrFromR(), machine, long_columns=n if wants_q else None)
    return tall.long("q") if wants_q else None, tall.small("r", 1, (n, n))


def _tiled(x: Argument, wants_q: bool, machine: Machine) -> tuple[da.Array | None, da.Array]:
    (m, n), k = x.array.shape, min(x.array.shape)
    results = TiledResults("qr", TiledQr(), [given(x)], working_dtype(x), machine)
    return results.matrix("q", (m, k)) if wants_q else None, results.matrix("r", (k, n))


def _wide(x: Argument, machine: Machine) -> tuple[da.Array, da.Array]:
    """Q is that of the first m columns, and R = Qᴴ·A."""
    m, square = len(x.array), x.array[:, : len(x.array)]
    q = TsqrResults(
        "qr", [Argument(x.name, square, (x.chunks[0], (m,)))], QrFromR(), machine, long_columns=m
    ).long("q")
    recipe = Projection(Argument("q", q, q.chunks).operand(), x.operand())
    return q, lazy_result(recipe, "qr-r", ((m,), x.chunks[1]), machine)


def padded_q(a: da.Array) -> da.Array:
    """The Q of a tall matrix that is made square with columns of zeros."""
    *rows, k = a.shape
    return qr(da.concatenate([a, da.zeros((*rows, rows[-1] - k), dtype=a.dtype)], -1))[0]


def tsqr(data: ArrayLike, compute_svd: bool = False, _max_vchunk_size: int | None = None) -> Any:
    """`qr` or `svd`, under Dask's name for tall and skinny matrices. Any shape and chunks will do.

    The reduction tree is sized from the memory budget, so Dask's `_max_vchunk_size` is ignored.

    Parameters
    ----------
    data : array_like, shape (..., m, n)
        The matrix.
    compute_svd : bool, default False
        Give the SVD instead of the QR factorisation.

    Returns
    -------
    tuple of dask.array.Array
        Q (m, k) and R (k, n), where k is min(m, n). With `compute_svd`, U (m, k), s (k,) and Vᴴ (n, n). As in
        Dask, Vᴴ is square even for a wide matrix: its last n − m rows then lie in the null space, and span it
        if the rank is full.

    Raises
    ------
    ShapeError, DtypeError, BudgetError, LinAlgError
        As in `qr` or `svd`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> q, r = linalg.tsqr([[3.0], [4.0]])
    >>> q.compute().round(12)
    array([[0.6],
           [0.8]])
    """
    if not compute_svd:
        return qr(data)
    u, s, vh = svd(data)
    if (k := vh.shape[-2]) < vh.shape[-1]:
        vh = da.concatenate([vh, padded_q(vh.swapaxes(-1, -2))[..., k:].swapaxes(-1, -2)], -2)
    return u, s, vh


def sfqr(data: ArrayLike, name: str | None = None) -> tuple[da.Array, da.Array]:
    """`qr`, under Dask's name for short and fat matrices. Any shape and chunks will do.

    Parameters
    ----------
    data : array_like, shape (..., m, n)
        The matrix.
    name : str, optional
        Ignored. The results are named by a hash of what they compute.

    Returns
    -------
    q : dask.array.Array, shape (..., m, k)
        Its columns are orthonormal; k is min(m, n).
    r : dask.array.Array, shape (..., k, n)
        Upper triangular, with a diagonal that is real and not negative.

    Raises
    ------
    ShapeError, DtypeError, BudgetError, LinAlgError
        As in `qr`.

    Examples
    --------
    >>> from daskblas import linalg
    >>> q, r = linalg.sfqr([[-3.0, 4.0]])
    >>> r.compute()
    array([[ 3., -4.]])
    """
    return qr(data)
