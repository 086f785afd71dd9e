"""Cholesky, LU and triangular solves on one tile of the host: by LAPACK, or on the task's GPU.

Whatever fails on a GPU is done again by LAPACK, which can say why.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.meter import holding
from daskblas.kernels.cpu import blas
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.kernels.cuda.backend import Cuda
from daskblas.kernels.dispatch import current_backend

Matrix = NDArray[Any]

_SMALL = 32  # OpenBLAS solves at half the rate at which it multiplies, so larger triangles are halved


def flops(dtype: np.dtype[Any], multiply_adds: float) -> int:
    return round(flops_per_term(dtype) * multiply_adds)


def lu_terms(rows: float, cols: int) -> float:
    """The multiply-adds of an LU with at least as many rows as columns."""
    return cols**2 * (rows - cols / 3) / 2


def _leading(x: Matrix) -> int:
    """The leading dimension of a matrix with contiguous rows."""
    return max(x.strides[0] // x.itemsize if len(x) > 1 else 0, x.shape[1], 1)


def frobenius(x: Matrix) -> float:
    """The norm, without overflow in the squares. It is NaN if an entry is NaN or infinite."""
    parts, limits = (x.real, x.imag) if x.dtype.kind == "c" else (x,), np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        squares = sum(float(np.einsum("ij,ij->", part, part)) for part in parts)
        if float(limits.tiny) ** 0.5 < squares < math.inf:
            return math.sqrt(squares)
        ends = [float(end) for part in parts for end in (part.max(initial=0), -part.min(initial=0))]
        if not all(map(math.isfinite, ends)):
            return math.nan
        if not (scale := max(ends)):
            return 0.0
        return scale * math.sqrt(sum(float(np.square(row / scale).sum()) for part in parts for row in part))


def _half(n: int) -> int:
    """A multiple of the vector width, near the middle."""
    return (n + 31) // 32 * 16


def potrf(a: Matrix) -> int:
    """Overwrite the lower triangle of `a`, whose rows or columns are contiguous, with L, and clear the rest.

    Returns 0, or the order of the first leading minor that is not positive definite.
    """
    info, backend = np.zeros((), np.int64), current_backend()
    with backend.working(flops(a.dtype, len(a) ** 3 / 6)):
        if isinstance(backend, Cuda) and (factor := backend.cholesky(a)) is not None:
            a[...] = factor
        else:
            triangle, stored = (b"U", a) if a.strides[0] >= a.strides[1] else (b"L", a.T)
            blas.call(blas.PREFIXES[a.dtype] + "potrf", triangle, len(a), stored, _leading(stored), info)
            clear_upper(a)
    finite = np.isfinite(a.diagonal())  # OpenBLAS takes NaN for positive
    return int(info) or (0 if finite.all() else int(finite.argmin()) + 1)


def clear_upper(a: Matrix) -> None:
    """Zero everything above the diagonal, along whichever axis is contiguous."""
    by_rows = a.strides[0] >= a.strides[1]
    for i in range(len(a)):
        a[np.s_[i, i + 1 :] if by_rows else np.s_[:i, i]] = 0


def trsm(x: Matrix, t: Matrix, *, left: bool, lower: bool, unit: bool = False) -> None:
    """Overwrite `x`, whose rows are contiguous, with T⁻¹·x if `left`, else x·T⁻¹; T is a triangle of `t`."""
    if not x.size:
        return
    t = t.astype(x.dtype, copy=not t.flags.forc)
    with (backend := current_backend()).working(flops(x.dtype, x.size * len(t) / 2)):
        if not isinstance(backend, Cuda):
            _trsm(x, t, left, lower, unit)
        elif left:
            x[...] = backend.solve_triangular(t, x, lower, unit)
        else:
            x[...] = backend.solve_triangular(t.T, x.T, not lower, unit).T


def _trsm(x: Matrix, t: Matrix, left: bool, lower: bool, unit: bool) -> None:
    if len(t) > _SMALL and min(x.shape) > 8:
        first, second = (slice(_half(len(t))), slice(_half(len(t)), None))[:: 1 if left == lower else -1]
        done, rest = (x[first], x[second]) if left else (x[:, first], x[:, second])
        _trsm(done, t[first, first], left, lower, unit)
        blas.gemm(rest, *((t[second, first], done.T) if left else (done, t[first, second].T)), alpha=-1)
        _trsm(rest, t[second, second], left, lower, unit)
        return
    transposed = t.strides[0] < t.strides[1]
    t = t.T if transposed else t
    # Fortran sees both transposed, which swaps the side and the triangle.
    options = b"R" if left else b"L", b"L" if lower == transposed else b"U", b"T" if transposed else b"N"
    operands = np.ones((), x.dtype), t, _leading(t), x, _leading(x)
    blas.call(blas.PREFIXES[x.dtype] + "trsm", *options, b"U" if unit else b"N", *x.shape[::-1], *operands)


def subtract(c: Matrix, a: Matrix, b: Matrix) -> None:
    """c −= a·b, where the rows of `c` are contiguous."""
    backend = current_backend()
    with backend.resident(c) as total:
        sides = backend.put(a), backend.put(b).T
        with backend.working(flops(c.dtype, c.size * len(b))):
            backend.gemm(total, *sides, alpha=-1)


def getrf(a: Matrix, padding: float | None = None) -> tuple[Matrix, NDArray[np.intp]]:
    """L and U of a[order], packed into a new matrix, and that order: partial pivoting.

    With `padding`, that multiple of the identity is put below `a` first.
    """
    (m, n), backend = a.shape, current_backend()
    rows = m if padding is None else m + n
    with holding(rows * n * a.itemsize), backend.working(flops(a.dtype, lu_terms(rows, n))):
        if isinstance(backend, Cuda) and padding is None:
            # With spare rows no pivot is zero, and if none of them is picked they change nothing.
            packed, swaps = backend.lu(_by_columns(a, float(np.finfo(a.dtype).tiny)).T)
            if swaps.max() < m and np.isfinite(packed.diagonal()).all():
                return packed[:m], order_of(swaps, m)
            del packed
        work, swaps, info = _by_columns(a, padding), np.zeros(2 * n, np.int32), np.zeros((), np.int64)
        blas.call(blas.PREFIXES[a.dtype] + "getrf", rows, n, work, _leading(work), swaps, info)
    # LAPACK counts from 1, in integers of 32 or 64 bits.
    return work.T, order_of(swaps[swaps > 0] - 1, rows)


def _by_columns(a: Matrix, padding: float | None) -> Matrix:
    m, n = a.shape
    rows = m if padding is None else m + n
    work = np.zeros((n, rows + 8), a.dtype)[:, :rows]  # the gap keeps columns off one cache set
    for start in range(0, m, 128):  # a transpose in strips stays in cache
        work[:, start : min(start + 128, m)] = a[start : start + 128].T
    if padding is not None:
        np.fill_diagonal(work[:, m:], padding)
    return work


def order_of(swaps: NDArray[Any], count: int) -> NDArray[np.intp]:
    """The rows in the order in which exchanging row i with row swaps[i], in turn, leaves them.

    >>> order_of(np.array([2, 2]), 3)
    array([2, 0, 1])
    """
    order = np.arange(count)
    for i, j in enumerate(swaps):
        order[i], order[j] = order[j], order[i]
    return order


def swaps_of(order: NDArray[Any]) -> NDArray[np.int32]:
    """The inverse of `order_of`."""
    row_at, place_of = np.arange(len(order)), np.arange(len(order))
    swaps = np.empty(len(order), np.int32)
    for i, row in enumerate(order):
        swaps[i] = place = place_of[row]
        row_at[place] = row_at[i]
        place_of[row_at[i]] = place
    return swaps
