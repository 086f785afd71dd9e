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
from daskblas.linalg._svd import svd
from daskblas.linalg._tall import ArrayLike, TsqrResults, matrix, working_dtype, zeros
from daskblas.operands.arguments import Argument


@with_budget_advice
def qr(a: ArrayLike, *, mode: Literal["reduced", "r"] = "reduced") -> Any:
    """A = Q·R for `a` (m, n) of any chunking, lazily: Q (m, k) and R (k, n) with k = min(m, n).

    `mode="r"` gives R alone. The diagonal of R is not negative. If a k × k matrix fits a task several times
    over, R takes one pass over `a` and Q a second; otherwise the work is done on tiles in scratch. NaN or
    infinity raises `LinAlgError` when it is met.

    >>> q, r = qr([[3.0, 0.0], [4.0, 5.0]])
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


def tsqr(data: ArrayLike, compute_svd: bool = False, _max_vchunk_size: int | None = None) -> Any:
    """`qr(data)`, or `svd(data)` with `compute_svd`, under Dask's name. The tree is sized from memory.

    As in Dask, the SVD of a wide matrix comes with a square Vᴴ, whose last rows span the null space.
    """
    if not compute_svd:
        return qr(data)
    u, s, vh = svd(data)
    if vh.shape[0] < vh.shape[1]:
        rest = qr(da.hstack([vh.T, da.zeros((vh.shape[1], vh.shape[1] - vh.shape[0]), dtype=vh.dtype)]))[0]
        vh = da.vstack([vh, rest[:, vh.shape[0] :].T])
    return u, s, vh


def sfqr(data: ArrayLike, name: str | None = None) -> tuple[da.Array, da.Array]:
    """`qr(data)` under Dask's name for short and fat matrices. `name` is ignored: names hash the recipe."""
    return qr(data)
