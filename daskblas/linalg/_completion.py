"""The square factors of NumPy's full SVD and complete QR, which cost nothing until they are used."""

from __future__ import annotations

import math
from typing import Any

import dask.array as da
import numpy as np

from daskblas.cluster.machine import current_machine
from daskblas.errors import ShapeError
from daskblas.linalg._lu import inv
from daskblas.linalg._polar import polar
from daskblas.linalg._qr import padded_q
from daskblas.products import matmul

_MOST_CHUNKS = 20_000  # Dask lists them all, even if none is used


def fits_whole(q: da.Array) -> bool:
    """Whether the square factors of one box of the stack fit a task."""
    return bool(math.prod(q.chunksize[:-2]) * q.shape[-2] ** 2 * q.itemsize <= current_machine().memory)


def completed(q: da.Array) -> da.Array:
    """A unitary matrix that begins with the orthonormal columns `q`; or a stack of such."""
    *stack, m, k = q.shape
    if m == k:
        return q
    if math.isnan(q.size):
        raise ShapeError(
            "a full factor needs known chunk sizes: call compute_chunk_sizes(), or take the thin one"
        )
    if not q.size:
        return da.broadcast_to(da.eye(m, dtype=q.dtype), (*stack, m, m))
    return da.concatenate([q, padded_q(q)[..., k:] if fits_whole(q) else _reflected(q)], -1)


def _reflected(q: da.Array) -> da.Array:
    """The other columns, with no work on an m × m matrix: each block is one thin product.

    Let P·S be the polar decomposition of the first k rows, and Y = Q + [P; 0]. Then I − Y·(I + S)⁻¹·Yᴴ is a
    reflection that maps [P; 0] to −Q, so its other columns complete Q. I + S has a condition number of at
    most 2.
    """
    m, k = q.shape[-2:]
    p, s = polar(q[..., :k, :])
    lower = q[..., k:, :]
    left = matmul(da.concatenate([q[..., :k, :] + p, lower], -2), inv(s + da.eye(k, dtype=q.dtype)))
    room = current_machine().memory // 8 // q.itemsize // math.prod(q.chunksize[:-2])
    width = max(1, room // max(q.chunksize[-2], k), (m - k) * math.prod(q.numblocks[:-1]) // _MOST_CHUNKS)
    left = left.rechunk((*q.chunks[:-1], -1))
    lower = lower.rechunk((*q.chunks[:-2], width, -1))
    rows, columns = da.arange(m, chunks=left.chunks[-2:-1]), da.arange(k, m, chunks=lower.chunks[-2:-1])
    *lead, i, j, inner = range(q.ndim + 1)
    factors = left, (*lead, i, inner), lower, (*lead, j, inner), rows, (i,), columns, (j,)
    return da.blockwise(
        _reflection,
        (*lead, i, j),
        *factors,
        concatenate=True,
        align_arrays=False,
        meta=q._meta,
        token="completion",
    )


def _reflection(left: Any, right: Any, rows: Any, columns: Any) -> Any:
    block = left @ -right.conj().swapaxes(-1, -2)
    ones = np.intersect1d(rows, columns, return_indices=True)[1:]
    block[..., *ones] += 1
    return block
