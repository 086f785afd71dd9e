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


class WrongResultError(DaskblasError):
    pass


def _below(most: float, *errors: Any) -> float:
    if not (error := float(np.max(errors))) < most:
        raise WrongResultError(f"the result is wrong by {error:.1e}")
    return error


def _distance(got: Any, wanted: Any) -> Any:
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def _probe(a: da.Array) -> Any:
    return np.random.default_rng(0).standard_normal(a.shape[1]).astype(a.dtype)


def product(a: da.Array, b: da.Array) -> Check:
    """C·x against A·(B·x)."""
    x = _probe(b)
    wanted = (a @ (b @ x).compute()).compute()
    return lambda c: _below(100 * np.finfo(x.dtype).eps, _distance((c @ x).compute(), wanted))


def qr(a: da.Array) -> Check:
    """Q·R·x against A·x for the upper triangle of R, and Qᵀ·Q·x against x."""
    x = _probe(a)
    wanted = (a @ x).compute()

    def check(q: da.Array, r: da.Array) -> float:
        qrx, qqx = dask.compute(q @ (np.triu(r.compute()) @ x), (q @ x) @ q)
        return _below(1e-13, _distance(qrx, wanted), _distance(qqx, x))

    return check


def lstsq(a: da.Array, b: da.Array) -> Check:
    """The normal equations, with columns scaled to one length."""
    gram, wanted = dask.compute(a.T @ a, b @ a)
    lengths = np.sqrt(np.diag(gram))
    return lambda x, *_: _below(1e-11, _distance(gram @ x.compute() / lengths, wanted / lengths))


def cholesky(a: da.Array) -> Check:
    """Uᵀ·U·x against A·x."""
    x = _probe(a)
    wanted = (a @ x).compute()
    return lambda u: _below(100 * np.finfo(x.dtype).eps, _distance(((u @ x) @ u).compute(), wanted))


def solve(a: da.Array, b: da.Array, most: float = 1e-14) -> Check:
    """The backward error."""

    def check(solution: da.Array) -> float:
        x = solution.compute()
        residual, norm = dask.compute(abs(a @ x - b).max(), abs(a).sum(1).max())
        return _below(most, residual / (norm * np.abs(x).max()))

    return check


def jacobi(u: da.Array, steps: int) -> Check:
    """Every bit of a band along each axis, which crosses all seams between tiles, against the plain loop."""
    bands, wider = ([np.s_[:n], np.s_[:, :n]] for n in (_BAND, _BAND + 1 + steps))
    wanted = [block_steps(u[wide].compute(), steps)[band] for band, wide in zip(bands, wider, strict=True)]

    def check(x: da.Array) -> float:
        errors = [np.abs(x[band].compute() - y).max() for band, y in zip(bands, wanted, strict=True)]
        return _below(float(np.finfo(float).smallest_subnormal), *errors)

    return check
