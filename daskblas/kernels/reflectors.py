"""Householder QR of a column of tiles, one tile at a time.

A tile's reflectors V and their block factors T are packed as [Vᵀ | Tᵀ]. The first tile of a column is its
head; each further tile is folded into the head's triangle.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from daskblas.core.meter import current_meter, phase
from daskblas.kernels.backend import Array, Backend
from daskblas.kernels.cpu.blas import PREFIXES, call
from daskblas.kernels.cpu.qr import gather
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import Matrix
from daskblas.kernels.triangles import flops

_TPQRT_WIDTH = 32  # `tpqrt` finds the reflectors of one T without GEMM


def block_width(count: int) -> int:
    """How many reflectors share a T."""
    return min(count, 128 if count > 384 else 32 if count > 48 else 8)


def packed_shape(rows: int, count: int) -> tuple[int, int]:
    return count, rows + block_width(count)


def terms(rows: int, count: int, cols: int, head: bool) -> float:
    """The multiply-adds of applying a tile's reflectors to `cols` columns. Finding them takes half."""
    return 2 * count * cols * (rows - head * count / 2)


def factor_head(a: Matrix) -> tuple[Matrix, Matrix]:
    """R, with contiguous columns, and the packed reflectors."""
    (m, n), k, a = a.shape, min(a.shape), np.array(a, order="F")
    width = block_width(k)
    t, work = np.zeros((width, k), a.dtype, "F"), np.empty(width * n, a.dtype)
    with phase("kernel"):
        call(PREFIXES[a.dtype] + "geqrt", m, n, width, a, m, t, width, work, 0)
        r, packed = np.asfortranarray(np.triu(a[:k])), np.hstack([np.triu(a[:, :k].T), t.T])
        np.fill_diagonal(packed, 1)
    current_meter().add(flops=flops(a.dtype, terms(m, k, n, True) / 2))
    return r, packed


def factor_below(r: Matrix, a: Matrix) -> Matrix:
    """Make `r` the R of [r; a], and return the packed reflectors."""
    (m, n), width = a.shape, block_width(a.shape[1])
    packed = np.zeros(packed_shape(m, n), a.dtype)
    v, t = packed.T[:m], packed.T[m:]
    with phase("kernel"):
        gather([a], slice(None), v)
        if width <= _TPQRT_WIDTH:
            _tpqrt(r, v, t)
        else:
            name, stride, work = PREFIXES[a.dtype] + "tpmqrt", m + width, np.empty(width * n, a.dtype)
            for start in range(0, n, width):
                stop = min(start + width, n)
                block, count = slice(start, stop), stop - start
                _tpqrt(r[block, block], v[:, block], t[:count, block])
                if stop < n:
                    found = v[:, block], stride, t[:, block], stride
                    rest = r[block, stop:], n, v[:, stop:], stride
                    adjoint = b"C" if a.dtype.kind == "c" else b"T"
                    call(name, b"L", adjoint, m, n - stop, count, 0, count, *found, *rest, work, 0)
    current_meter().add(flops=flops(a.dtype, terms(m, n, n, False) / 2))
    return packed


def _tpqrt(r: Matrix, v: Matrix, t: Matrix) -> None:
    """LAPACK's, with as many reflectors to a T as `t` has rows. All three have contiguous columns."""
    (m, n), width = v.shape, min(len(t), _TPQRT_WIDTH)
    ldr, ldv = (x.strides[1] // x.itemsize if n > 1 else len(x) for x in (r, v))
    narrow, work = np.zeros((width, n), v.dtype, "F"), np.empty(width * n, v.dtype)
    call(PREFIXES[v.dtype] + "tpqrt", m, n, 0, width, r, ldr, v, ldv, narrow, width, work, 0)
    if width == len(t):
        t[...] = narrow
        return
    for start in range(0, n, width):
        # T = [T₁ −T₁·V₁ᴴ·V₂·T₂; 0 T₂]
        block = slice(start, start + width)
        t[block, block] = corner = narrow[: n - start, block]
        t[:start, block] = -t[:start, :start] @ (v[:, block].conj().T @ v[:, :start]).conj().T @ corner


def _blocks(packed: Array, adjoint: bool) -> Iterator[tuple[slice, Array, Array]]:
    """For each block, in the order in which they act: its reflectors' numbers, Vᵀ, and T or Tᴴ."""
    count, width = len(packed), block_width(len(packed))
    for start in range(0, count, width)[:: 1 if adjoint else -1]:
        block = slice(start, min(start + width, count))
        t = packed[block, -width:][:, : block.stop - start]
        yield block, packed[block, :-width], t.conj() if adjoint else t.T


def reflect(backend: Backend, packed: Matrix, top: Array, below: Array | None, adjoint: bool) -> None:
    """Multiply [top; below] by Q or Qᴴ in place. With no `below`, the reflectors are a head's."""
    count, rows = len(packed), packed.shape[1] - block_width(len(packed))
    there = backend.put(packed)
    with backend.working(flops(packed.dtype, terms(rows, count, top.shape[1], below is None))):
        for block, v, t in _blocks(there, adjoint):
            v, c = (v[:, block.start :], top[block.start : rows]) if below is None else (v, below[:rows])
            seen = v.conj() @ c
            if below is not None:
                seen += top[block]
            w = t @ seen
            if below is not None:
                top[block] -= w
            backend.gemm(c, v.T, w.T, -1)


def add_product(c: Matrix, a: Matrix, b: Matrix, alpha: float = 1) -> None:
    """c += alpha · a·b, on the task's back end."""
    backend = current_backend()
    left, right = backend.put(a), backend.put(b)
    with backend.resident(c) as there, backend.working(flops(c.dtype, c.size * len(b))):
        backend.gemm(there, left, right.T, alpha)
