"""The kernels of the two-stage reductions that run on the task's back end, with their flops counted."""

from __future__ import annotations

import numpy as np

from daskblas.kernels.backend import HOST, Array, Backend
from daskblas.kernels.cpu.secular import Merge, bands
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import Matrix
from daskblas.kernels.triangles import flops


def panel_terms(rows: int, cols: int) -> float:
    return rows * cols * min(rows, cols)


def factor_panel(panel: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """R, V and T, where panel = (I − V·T·Vᴴ)·[R; 0]. The diagonal of R is real."""
    with HOST.working(flops(panel.dtype, panel_terms(*panel.shape))):
        return current_backend().geqrt(panel)


def reflect(backend: Backend, x: Array, v: Matrix, t: Matrix) -> None:
    """x ← (I − V·T·Vᴴ)·x, for `x` on the back end."""
    v, t = backend.put(v), backend.put(t)
    with backend.working(flops(x.dtype, (2 * v.size + t.size) * x.shape[1])):
        backend.gemm(x, v, (t @ (v.conj().T @ x)).T, -1)


def sweep_terms(count: int, length: int, b: int) -> int:
    """The multiply-adds of `apply_sweeps` for one column, with `count` sweeps on `length` rows."""
    whole = max(0, (length - count + 1) // b)
    ends = (length - start for start in range(whole * b, length, b))
    return 2 * (whole * count * (b + count - 1) + sum(min(count, rows) * rows for rows in ends))


def apply_sweeps(backend: Backend, x: Array, sweeps: Matrix, b: int) -> None:
    """x ← Q·x, where Q has the reflectors of some sweeps as `chase` gives them, and `x` is on the back end.

    The k-th reflectors of all sweeps form one block, a parallelogram, and the blocks act from the top down.
    """
    count, length = sweeps.shape
    shape = count, b + count - 1
    inside = np.tri(*shape, b - 1, dtype=bool) & ~np.tri(*shape, -1, dtype=bool)
    space = backend.put(np.empty((count, x.shape[1]), x.dtype))  # fresh memory for each block would be slow
    for start in range(0, length, b):
        rows = min(shape[1], length - start)
        with HOST.working(0):
            vh, vt = _block(sweeps[: min(count, rows), start : start + rows] * inside[:rows, :rows])
        vh, vt, part = backend.put(vh), backend.put(vt), x[start : start + rows]
        with backend.working(flops(x.dtype, 2 * vh.size * x.shape[1])):
            seen = space[: len(vh)]
            seen[...] = 0
            backend.gemm(seen, vh, part.T)
            backend.gemm(part, vt, seen.T, -1)


def _block(rows: Matrix) -> tuple[Matrix, Matrix]:
    """Vᴴ and V·T, from the rows of Vᵀ with τ in the place of their leading 1. T⁻¹ is a triangle of Vᴴ·V."""
    tau = rows.diagonal().copy()
    np.fill_diagonal(rows, tau != 0)
    tau[tau == 0] = 1
    vh, vt = rows.conj(), np.array(rows.T, order="C")
    inverse = vh @ vt
    # The real part of 1/τ comes from v itself, so that a reflector stays unitary after its rounding.
    np.fill_diagonal(inverse, np.maximum(inverse.diagonal().real, 1) / 2 + (1 / tau - (1 / tau).real))
    HOST.trsm(vt, inverse, left=False, lower=False, unit=False)
    return vh, vt


def apply_merge(merge: Merge, x: Matrix, left: bool, height: int, units: Matrix | None = None) -> None:
    """x ← U·x, for the real vectors U of a merge, which are made `height` rows at a time.

    If the columns of `x` are those of the identity with the numbers `units`, no product is needed.
    """
    kept, real = merge.kept, x.view(x.real.dtype)
    if units is None:
        before = current_backend().put(real[kept])
        for rows in bands(len(kept), height):
            with HOST.working(0):
                block = merge.vectors(rows, slice(None), left).astype(real.dtype, copy=False)
            real[kept[rows]] = _product(block, before)
        del before
    else:
        roots = np.full(len(x), -1)
        roots[kept] = range(len(kept))
        [columns] = np.nonzero(roots[units] >= 0)
        with HOST.working(0):
            for rows in bands(len(kept), height):
                x[np.ix_(kept[rows], columns)] = merge.vectors(rows, roots[units[columns]], left)
    with HOST.working(0):
        for i, j, c, s in reversed(merge.rotations):
            if i < len(x):  # the left vectors have no coordinate for the null vector
                real[i], real[j] = c * real[i] + s * real[j], c * real[j] - s * real[i]


def apply_leaf(vectors: Matrix, x: Matrix) -> None:
    """x ← vectors·x, for real vectors."""
    real = x.view(x.real.dtype)
    real[...] = _product(vectors, current_backend().put(real))


def _product(a: Matrix, b: Array) -> Matrix:
    backend = current_backend()
    there = backend.put(a)
    with backend.working(flops(a.dtype, a.size * b.shape[1])):
        product = there @ b
    return backend.get(product)
