"""Many columns against a few orthonormal ones. Such work is bound by memory, so it goes by slabs in cache."""

from __future__ import annotations

import math

import numpy as np

from daskblas.core import grid as g
from daskblas.kernels.householder import Matrix

_SLAB = 2**16  # elements
_WIDEST = 2**13


def slab_shape(shape: g.Shape, n: int, by_rows: bool = True) -> g.Shape:
    """For a matrix that is stored `by_rows`, or else by columns, and `n` orthonormal columns."""
    (rows, columns), depth = shape[:: 1 if by_rows else -1], min(4 * n, 512)
    columns = max(1, min(columns, _WIDEST, max(depth, _SLAB // depth)))
    return (max(1, min(rows, max(depth, _SLAB // columns))), columns)[:: 1 if by_rows else -1]


def _slabs(b: Matrix, n: int) -> tuple[g.Shape, list[tuple[slice, ...]]]:
    shape, whole = slab_shape(b.shape, n, abs(b.strides[0]) >= abs(b.strides[1])), g.whole(b.shape)
    return shape, [g.within(box, whole) for box in g.boxes(g.regular_grid(b.shape, shape))]


def coefficients(q: Matrix, b: Matrix) -> Matrix:
    """Qᴴ·b, in the dtype of Q."""
    adjoint, c = q.conj().T, np.zeros((q.shape[1], b.shape[1]), q.dtype)
    for rows, columns in _slabs(b, q.shape[1])[1]:
        c[:, columns] += adjoint[:, rows] @ b[rows, columns].astype(q.dtype, copy=False)
    return c


def squares(x: Matrix) -> Matrix:
    """Their sum, for each column."""
    sums = np.einsum("ij,ij->j", x.real, x.real)
    return sums + np.einsum("ij,ij->j", x.imag, x.imag) if x.dtype.kind == "c" else sums


def residual_squares(q: Matrix, c: Matrix, b: Matrix) -> Matrix:
    """`squares` of b − Q·C. Subtracting the squares of C from those of b would lose a small residual."""
    (shape, slabs), sums = _slabs(b, q.shape[1]), np.zeros(b.shape[1])
    space = np.empty(math.prod(shape), q.dtype)
    for rows, columns in slabs:
        slab = b[rows, columns]
        rest = space[: slab.size].reshape(slab.shape, order="C" if b.strides[0] >= b.strides[1] else "F")
        np.matmul(q[rows], c[:, columns], out=rest)
        sums[columns] += squares(np.subtract(rest, slab, out=rest))
    return sums
