"""Checks of results that use nothing of daskblas.

Each takes the inputs as dask arrays and reads them once. It gives a function from results to their error,
which raises `WrongResultError` if that is too large.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np

from daskblas.bench.loops import block_steps
from daskblas.errors import DaskblasError

Check = Callable[..., float]
_BAND = 16
_WAVES = 4


class WrongResultError(DaskblasError):
    pass


def below(most: float, *errors: Any) -> float:
    if not (error := float(np.max(errors))) < most:
        raise WrongResultError(f"the result is wrong by {error:.1e}")
    return error


def _exactly_zero(*errors: Any) -> None:
    below(float(np.finfo(float).smallest_subnormal), *(np.abs(x).max() for x in errors))


def distance(got: Any, wanted: Any) -> Any:
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def probe(a: da.Array) -> Any:
    return np.random.default_rng(0).standard_normal(a.shape[1]).astype(a.dtype)


def product(a: da.Array, b: da.Array) -> Check:
    """C·x against A·(B·x)."""
    x = probe(b)
    wanted = (a @ (b @ x).compute()).compute()
    return lambda c: below(100 * np.finfo(x.dtype).eps, distance((c @ x).compute(), wanted))


def qr(a: da.Array) -> Check:
    """Q·R·x against A·x, Qᵀ·Q·x against x, and that R is triangular."""
    x = probe(a)
    wanted = (a @ x).compute()

    def check(q: da.Array, r: da.Array) -> float:
        triangle = r.compute()
        _exactly_zero(np.tril(triangle, -1))
        qrx, qqx = dask.compute(q @ (triangle @ x), (q @ x) @ q)
        return below(1e-13, distance(qrx, wanted), distance(qqx, x))

    return check


def lstsq(a: da.Array, b: da.Array) -> Check:
    """The normal equations, with columns scaled to one length."""
    gram, wanted = dask.compute(a.T @ a, b @ a)
    lengths = np.sqrt(np.diag(gram))
    return lambda x, *_: below(1e-11, distance(gram @ x.compute() / lengths, wanted / lengths))


def _largest_stray(block: Any, block_info: Any) -> Any:
    """Of the entries below the matrix's diagonal, and the negative ones on it."""
    (top, _), (left, _) = block_info[0]["array-location"]
    lower, negative = np.tril(block, top - left - 1), np.minimum(block.diagonal(top - left), 0)
    return np.full((1, 1), np.abs(lower).max() - negative.min(initial=0))


def cholesky(a: da.Array) -> Check:
    """Uᵀ·U·x against A·x, and that U is triangular with no negative number on its diagonal."""
    x = probe(a)
    wanted = (a @ x).compute()

    def check(u: da.Array) -> float:
        strays = u.map_blocks(_largest_stray, chunks=(1, 1), meta=np.empty((0, 0)))
        ux, strays = dask.compute(u @ x, strays)
        _exactly_zero(strays)
        return below(100 * np.finfo(x.dtype).eps, distance((ux @ u).compute(), wanted))

    return check


def solve(a: da.Array, b: da.Array, most: float = 1e-14) -> Check:
    """The backward error."""

    def check(solution: da.Array) -> float:
        x = solution.compute()
        residual, norm = dask.compute(abs(a @ x - b).max(), abs(a).sum(1).max())
        return below(most, residual / (norm * np.abs(x).max()))

    return check


def _sines(n: int) -> tuple[Any, Any]:
    """A few random columns that are 0 at both ends, and how averaging the neighbours scales each."""
    waves, step = np.random.default_rng(n).integers(1, n - 1, _WAVES), np.pi / (n - 1)
    columns = np.sin(np.outer(np.arange(n), waves) % (2 * n - 2) * step)
    columns[-1] = 0
    return columns, np.cos(waves * step)


def jacobi(u: da.Array, steps: int) -> Check:
    """Every bit of a band along each edge against the plain loop, and the whole grid by a few sine modes.

    A step multiplies the amplitude of a mode by a constant, and adds what the fixed edges give it.
    """
    bands, wider = ([np.s_[:n], np.s_[-n:], np.s_[:, :n], np.s_[:, -n:]] for n in (_BAND, _BAND + 1 + steps))
    wanted = [block_steps(u[wide].compute(), steps)[band] for band, wide in zip(bands, wider, strict=True)]
    (down, row_factors), (across, column_factors) = map(_sines, u.shape)
    top, bottom, left, right = wanted[0][0], wanted[1][-1], wanted[2][:, 0], wanted[3][:, -1]
    inflow = np.outer(down[1], top @ across) + np.outer(down[-2], bottom @ across)
    inflow += np.outer(left @ down, across[1]) + np.outer(right @ down, across[-2])
    amplitudes, length = dask.compute(down.T @ (u @ across), da.linalg.norm(u))
    for _ in range(steps):
        amplitudes = np.add.outer(row_factors, column_factors) / 2 * amplitudes + inflow / 4

    def check(x: da.Array) -> float:
        _exactly_zero(*(x[band].compute() - y for band, y in zip(bands, wanted, strict=True)))
        return below(1e-13, np.abs(down.T @ (x @ across).compute() - amplitudes) / length)

    return check
