"""Products of one band, its rank-one terms included."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.backend import Backend
from daskblas.kernels.cpu import blas
from daskblas.operands.sparse.csr import with_data
from daskblas.operands.sparse.form import Band

_PACKED_BYTES = 256  # the most of a dense row that `csrmm` copies


def packed_bytes(width: int, item_bytes: int) -> int:
    """What `add_times_dense` copies, for each row of the dense factor and of the result."""
    return item_bytes if width == 1 else min(_PACKED_BYTES, max(64, 2 * width * item_bytes))


def add_times_dense(
    total: NDArray[Any], band: Band, x: NDArray[Any], transposed: bool, backend: Backend
) -> None:
    """total += band·x, or bandᵀ·x."""
    # A sum over many bands would lose digits in single precision, if it took one entry at a time.
    is_apart = transposed and total.dtype.char in "fF" and band.matrix.nnz > len(total)
    flops = blas.flops_per_term(total.dtype) * band.matrix.nnz * x.shape[1]
    with backend.working(flops), np.errstate(all="ignore"):
        sums = np.zeros_like(total) if is_apart else total
        backend.csrmm(sums, band.matrix, x, transposed)
        if is_apart:
            total += sums
        if band.left.size:
            outer, inner = (band.right, band.left) if transposed else (band.left, band.right)
            _add_low_rank(total, outer, x.T @ inner.astype(total.dtype))


def pairs_of(a_entries: float, b_entries: float, depth: int) -> int:
    """The multiply-adds of a product of two sparse factors, if their entries lie evenly along the sum."""
    return round(a_entries * b_entries / max(depth, 1))


def add_times_sparse(total: NDArray[Any], a: Band, b: Band, backend: Backend) -> None:
    """total += aᵀ·b."""
    pairs = pairs_of(a.matrix.nnz, b.matrix.nnz, len(a.rows))
    with backend.working(blas.flops_per_term(total.dtype) * pairs), np.errstate(all="ignore"):
        backend.csrgram(total, a.matrix, b.matrix)
        _add_terms(total, a, b, backend)


def add_gram(total: NDArray[Any], b: Band, hermitian: bool, backend: Backend) -> None:
    """At least the lower triangle of total += bᵀ·b, or of bᴴ·b."""
    pairs = pairs_of(b.matrix.nnz, b.matrix.nnz, len(b.rows)) // 2
    with backend.working(blas.flops_per_term(total.dtype) * pairs), np.errstate(all="ignore"):
        backend.csrgram(total, b.matrix, hermitian=hermitian)
        _add_terms(total, conjugate(b) if hermitian and b.left.size else b, b, backend)


def conjugate(band: Band) -> Band:
    if band.matrix.dtype.kind != "c":
        return band
    return Band(
        band.rows, with_data(band.matrix, band.matrix.data.conj()), band.left.conj(), band.right.conj()
    )


def _add_terms(total: NDArray[Any], a: Band, b: Band, backend: Backend) -> None:
    """For a = A + L·Rᵀ and b = B + M·Sᵀ: total += (AᵀM + R·LᵀM)·Sᵀ + R·(BᵀL)ᵀ."""
    if not (a.left.size or b.left.size):
        return
    left, r, m, s = (x.astype(total.dtype) for x in (a.left, a.right, b.left, b.right))
    first, second = r @ (left.T @ m), np.zeros((len(s), left.shape[1]), total.dtype)
    backend.csrmm(second, b.matrix, left, True)
    if a is b:
        first += second
    else:
        backend.csrmm(first, a.matrix, m, True)
    _add_low_rank(total, np.hstack([first, r]), np.hstack([s, second]))


def _add_low_rank(total: NDArray[Any], u: NDArray[Any], v: NDArray[Any]) -> None:
    """total += u·vᵀ, in place."""
    blas.gemm(total, np.ascontiguousarray(u, total.dtype), np.ascontiguousarray(v, total.dtype))
