"""Factorisations and triangular solves on the host, in place where LAPACK allows. See `blas` for calls."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.cpu.blas import PREFIXES, call, gemm

_SMALL = 32  # OpenBLAS solves at half the rate at which it multiplies, so larger triangles are halved


def _leading(x: NDArray[Any]) -> int:
    """The leading dimension of a matrix with contiguous rows."""
    return max(x.strides[0] // x.itemsize if len(x) > 1 else 0, x.shape[1], 1)


def potrf(a: NDArray[Any]) -> int:
    """Overwrite the lower triangle of `a`, whose rows or columns are contiguous, with L. Returns `info`."""
    info = np.zeros((), np.int64)
    triangle, stored = (b"U", a) if a.strides[0] >= a.strides[1] else (b"L", a.T)
    call(PREFIXES[a.dtype] + "potrf", triangle, len(a), stored, _leading(stored), info)
    return int(info)


def trsm(x: NDArray[Any], t: NDArray[Any], left: bool, lower: bool, unit: bool) -> None:
    """Overwrite `x`, whose rows are contiguous, with T⁻¹·x if `left`, else x·T⁻¹; T is a triangle of `t`."""
    if len(t) > _SMALL and min(x.shape) > 8:
        half = (len(t) + 31) // 32 * 16  # a multiple of the vector width, near the middle
        first, second = (slice(half), slice(half, None))[:: 1 if left == lower else -1]
        done, rest = (x[first], x[second]) if left else (x[:, first], x[:, second])
        trsm(done, t[first, first], left, lower, unit)
        gemm(rest, *((t[second, first], done.T) if left else (done, t[first, second].T)), alpha=-1)
        trsm(rest, t[second, second], left, lower, unit)
        return
    transposed = t.strides[0] < t.strides[1]
    t = t.T if transposed else t
    # Fortran sees both transposed, which swaps the side and the triangle.
    options = b"R" if left else b"L", b"L" if lower == transposed else b"U", b"T" if transposed else b"N"
    operands = np.ones((), x.dtype), t, _leading(t), x, _leading(x)
    call(PREFIXES[x.dtype] + "trsm", *options, b"U" if unit else b"N", *x.shape[::-1], *operands)


def getrf(a: NDArray[Any], padding: float | None) -> tuple[NDArray[Any], NDArray[Any]]:
    """As SciPy's `lu_factor`, of what `by_columns` gives: L and U packed, and the exchanges of rows."""
    work, swaps, info = by_columns(a, padding), np.zeros(2 * a.shape[1], np.int32), np.zeros((), np.int64)
    call(PREFIXES[a.dtype] + "getrf", *work.shape, work, _leading(work.T), swaps, info)
    return work, swaps[swaps > 0] - 1  # LAPACK counts from 1, in integers of 32 or 64 bits


def geqrt(a: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """R, V and T, where a = (I − V·T·Vᴴ)·[R; 0]. V has its ones and zeros."""
    (m, n), k, work = a.shape, min(a.shape), by_columns(a, None)
    t, space = np.zeros((k, k), a.dtype, "F"), np.empty(k * n, a.dtype)
    call(PREFIXES[a.dtype] + "geqrt", m, n, k, work, _leading(work.T), t, k, space, 0)
    r, v = np.triu(work[:k]), work[:, :k]
    v[:k] = np.tril(v[:k], -1)
    np.fill_diagonal(v, 1)
    return r, v, np.triu(t)


def by_columns(a: NDArray[Any], padding: float | None) -> NDArray[Any]:
    """A copy of `a` with contiguous columns. With `padding`, that multiple of the identity is put below."""
    m, n = a.shape
    rows = m if padding is None else m + n
    work = np.zeros((n, rows + 8), a.dtype)[:, :rows]  # the gap keeps columns off one cache set
    for start in range(0, m, 128):  # a transpose in strips stays in cache
        work[:, start : min(start + 128, m)] = a[start : start + 128].T
    if padding is not None:
        np.fill_diagonal(work[:, m:], padding)
    return work.T
