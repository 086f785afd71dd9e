"""The functions of `numpy.linalg` on dask arrays, with NumPy's arguments, defaults and results."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from daskblas import linalg, products
from daskblas.cluster.machine import current_machine
from daskblas.errors import UsageError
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


def _of_one_matrix(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register `function` for the NumPy function of its name. Stacks of matrices are left to Dask."""

    @wraps(function)
    def route(*args: Any, **kwargs: Any) -> Any:
        stacked = any(getattr(x, "ndim", 0) > 2 for x in (*args, *kwargs.values()))
        return NotImplemented if stacked else function(*args, **kwargs)

    BY_NUMPY_FUNCTION[getattr(np.linalg, function.__name__)] = route
    return function


for _same in (linalg.solve, linalg.inv, linalg.slogdet, linalg.svdvals):
    _of_one_matrix(_same)


@_of_one_matrix
def cholesky(a: Any, /, *, upper: bool = False) -> da.Array:
    return linalg.cholesky(a, lower=not upper)


@_of_one_matrix
def det(a: Any) -> da.Array:
    sign, log = linalg.slogdet(a)
    return sign * da.exp(log)


def _completed(q: da.Array, instead: str) -> da.Array:
    """Extend the orthonormal columns `q` to a square matrix. `instead` is the argument that avoids this."""
    rows, cols = q.shape
    if rows == cols:
        return q
    if not rows**2 * q.itemsize <= current_machine().memory:
        raise UsageError(f"NumPy's convention asks for a {rows} x {rows} factor here: pass {instead}")
    rest = linalg.qr(da.hstack([q, da.zeros((rows, rows - cols), dtype=q.dtype)]))[0][:, cols:]
    return da.hstack([q, rest])


@_of_one_matrix
def qr(a: Any, mode: Any = "reduced") -> Any:
    if mode != "complete":
        return QRResult(*linalg.qr(a)) if mode == "reduced" else linalg.qr(a, mode=mode)
    q, r = linalg.qr(a)
    return QRResult(_completed(q, "mode='reduced'"), da.pad(r, ((0, len(q) - len(r)), (0, 0))))


@_of_one_matrix
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a = from_lower(a, "a") if hermitian else a
    if not compute_uv:
        return linalg.svdvals(a)
    u, s, vh = linalg.svd(a)
    if full_matrices:
        u, vh = _completed(u, "full_matrices=False"), _completed(vh.T, "full_matrices=False").T
    return SVDResult(u, s, vh)


@_of_one_matrix
def lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    if isinstance(rcond, Real) and not 0 < float(rcond) < 1:  # LAPACK then takes the machine's precision
        rcond = -1
    return linalg.lstsq(a, b, rcond=_cutoff(a, float) if rcond is None else rcond)


@_of_one_matrix
def pinv(a: Any, rcond: float | None = None, hermitian: bool = False, *, rtol: float | None = 1e-15) -> Any:
    if rcond is None:
        rcond = _cutoff(a, a.dtype) if rtol is None else rtol
    return linalg.pinv(from_lower(a, "a") if hermitian else a, rtol=rcond)


@_of_one_matrix
def matrix_rank(
    A: Any, tol: float | None = None, hermitian: bool = False, *, rtol: float | None = None
) -> Any:
    if tol is None and rtol is None and A.ndim == 2:
        rtol = _cutoff(A, A.dtype)
    return linalg.matrix_rank(A, tol, hermitian, rtol=rtol)


def _cutoff(a: Any, dtype: Any) -> float | None:
    """NumPy's max(m, n)·ε, if the shape is known."""
    eps = float(np.finfo(dtype if np.dtype(dtype).kind in "fc" else float).eps)
    return eps * max(np.shape(a)) if np.ndim(a) and np.isfinite(np.shape(a)).all() else None


def _is_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise UsageError(f"UPLO must be 'L' or 'U', not {uplo!r}")
    return uplo.upper() == "L"


@_of_one_matrix
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    return EighResult(*linalg.eigh(a, lower=_is_lower(UPLO)))


@_of_one_matrix
def eigvalsh(a: Any, UPLO: str = "L") -> da.Array:
    return linalg.eigvalsh(a, lower=_is_lower(UPLO))
