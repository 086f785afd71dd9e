"""Cholesky, LU and triangular solves on one tile, on the task's back end and with their flops counted."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.meter import holding
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.kernels.dispatch import current_backend

Matrix = NDArray[Any]


def flops(dtype: np.dtype[Any], multiply_adds: float) -> int:
    return round(flops_per_term(dtype) * multiply_adds)


def lu_terms(rows: float, cols: int) -> float:
    """The multiply-adds of an LU with at least as many rows as columns."""
    return cols**2 * (rows - cols / 3) / 2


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


def potrf(a: Matrix) -> int:
    """Overwrite the lower triangle of `a`, whose rows or columns are contiguous, with L, and clear the rest.

    Returns 0, or the order of the first leading minor that is not positive definite. Here and in `trsm`, the
    arrays may be on the back end already.
    """
    with (backend := current_backend()).working(flops(a.dtype, len(a) ** 3 / 6)):
        info = backend.potrf(a)
        if not isinstance(a, np.ndarray):
            return info
        clear_upper(a)
    finite = np.isfinite(a.diagonal())  # OpenBLAS takes NaN for positive
    return info or (0 if finite.all() else int(finite.argmin()) + 1)


def clear_upper(a: Matrix) -> None:
    """Zero everything above the diagonal, along whichever axis is contiguous."""
    by_rows = a.strides[0] >= a.strides[1]
    for i in range(len(a)):
        a[np.s_[i, i + 1 :] if by_rows else np.s_[:i, i]] = 0


def trsm(x: Matrix, t: Matrix, *, left: bool, lower: bool, unit: bool = False) -> None:
    """Overwrite `x`, whose rows are contiguous, with T⁻¹·x if `left`, else x·T⁻¹; T is a triangle of `t`."""
    if not x.size:
        return
    t = t if t.dtype == x.dtype and t.flags.forc else t.astype(x.dtype)
    with (backend := current_backend()).working(flops(x.dtype, x.size * len(t) / 2)):
        backend.trsm(x, t, left, lower, unit)


def getrf(a: Matrix, padding: float | None = None) -> tuple[Matrix, NDArray[np.intp]]:
    """L and U of a[order], packed into a new matrix, and that order: partial pivoting.

    With `padding`, that multiple of the identity is put below `a` first.
    """
    (m, n), backend = a.shape, current_backend()
    rows = m if padding is None else m + n
    with holding(rows * n * a.itemsize), backend.working(flops(a.dtype, lu_terms(rows, n))):
        packed, swaps = backend.getrf(a, padding)
    return packed, order_of(swaps, rows)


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
