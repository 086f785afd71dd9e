"""The functions of `numpy.linalg` on dask arrays, with NumPy's arguments, defaults and results."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from daskblas import linalg, products
from daskblas.errors import UsageError
from daskblas.linalg._completion import completed, fits_whole
from daskblas.linalg._svd import from_lower

BY_NUMPY_FUNCTION: dict[Any, Callable[..., Any]] = {
    np.linalg.norm: linalg.norm,
    np.linalg.matmul: products.matmul,
    np.linalg.tensordot: products.tensordot,
}


class QRResult(NamedTuple):
    Q: da.Array
    R: da.Array


class SVDResult(NamedTuple):
    U: da.Array
    S: da.Array
    Vh: da.Array


class EighResult(NamedTuple):
    eigenvalues: da.Array
    eigenvectors: da.Array


def _for_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register `function` for the NumPy function of its name."""
    BY_NUMPY_FUNCTION[getattr(np.linalg, function.__name__)] = function
    return function


for _same in (linalg.solve, linalg.inv, linalg.slogdet, linalg.svdvals):
    _for_numpy(_same)


@_for_numpy
def cholesky(a: Any, /, *, upper: bool = False) -> da.Array:
    return linalg.cholesky(a, lower=not upper)


@_for_numpy
def det(a: Any) -> da.Array:
    sign, log = linalg.slogdet(a)
    return sign * da.exp(log)


@_for_numpy
def qr(a: Any, mode: Any = "reduced") -> Any:
    if mode != "complete":
        return QRResult(*linalg.qr(a)) if mode == "reduced" else linalg.qr(a, mode=mode)
    q, r = linalg.qr(a)
    (*stack, k, n), m = r.shape, q.shape[-2]
    if r.size and fits_whole(q):
        r = da.pad(r, [(0, 0)] * len(stack) + [(0, m - k), (0, 0)])
    elif k < m:  # `pad` would make a chunk of every k rows
        chunks = (*r.chunks[:-2], "auto", r.chunks[-1]) if r.size else -1
        r = da.concatenate([r, da.zeros((*stack, m - k, n), dtype=r.dtype, chunks=chunks)], -2)
    return QRResult(completed(q), r)


def _turned(x: da.Array) -> da.Array:
    return x.swapaxes(-1, -2)


@_for_numpy
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a = from_lower(a, "a") if hermitian else a
    if not compute_uv:
        return linalg.svdvals(a)
    u, s, vh = linalg.svd(a)
    if full_matrices:
        u, vh = completed(u), vh if vh.shape[-2] == vh.shape[-1] else _turned(completed(_turned(vh)))
    return SVDResult(u, s, vh)


@_for_numpy
def lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    if isinstance(rcond, Real) and not 0 < float(rcond) < 1:  # LAPACK then takes the machine's precision
        rcond = -1
    return linalg.lstsq(a, b, rcond=_cutoff(a, float) if rcond is None else rcond)


@_for_numpy
def pinv(a: Any, rcond: float | None = None, hermitian: bool = False, *, rtol: float | None = 1e-15) -> Any:
    if rcond is None:
        rcond = _cutoff(a, a.dtype) if rtol is None else rtol
    return linalg.pinv(from_lower(a, "a") if hermitian else a, rtol=rcond)


@_for_numpy
def matrix_rank(
    A: Any, tol: float | None = None, hermitian: bool = False, *, rtol: float | None = None
) -> Any:
    if tol is None and rtol is None and A.ndim >= 2:
        rtol = _cutoff(A, A.dtype)
    return linalg.matrix_rank(A, tol, hermitian, rtol=rtol)


def _cutoff(a: Any, dtype: Any) -> float | None:
    """NumPy's max(m, n)·ε, if the shape is known."""
    eps = float(np.finfo(dtype if np.dtype(dtype).kind in "fc" else float).eps)
    return eps * max(np.shape(a)[-2:]) if np.ndim(a) and np.isfinite(np.shape(a)).all() else None


def _is_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise UsageError(f"UPLO must be 'L' or 'U', not {uplo!r}")
    return uplo.upper() == "L"


@_for_numpy
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    return EighResult(*linalg.eigh(a, lower=_is_lower(UPLO)))


@_for_numpy
def eigvalsh(a: Any, UPLO: str = "L") -> da.Array:
    return linalg.eigvalsh(a, lower=_is_lower(UPLO))
