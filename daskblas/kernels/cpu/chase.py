"""Bulge chasing: a Hermitian band becomes tridiagonal, and an upper band bidiagonal, both with real entries.

Sweep s clears column s, or row s, and chases the bulge that this makes down the band. Its k-th reflector acts
on the b rows from s + 1 + k·b. SciPy's LAPACK lacks the routines for this, `hb2st` and its like, and those
that it has work by rotations, which cannot be applied to vectors as products.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Matrix = NDArray[Any]


def band_shape(n: int, b: int, hermitian: bool) -> tuple[int, int]:
    """A row for each column of the matrix, with room for the bulges."""
    return n, (2 if hermitian else 3) * b + 1


def as_matrix(band: Matrix, n: int, b: int, hermitian: bool) -> Matrix:
    """A square view. Only the entries of the band and its bulges are their own; the others overlap them."""
    item = band.itemsize
    return as_strided(_flat(band, b, hermitian), (n, n), (item, (band.shape[1] - 1) * item))


def _flat(band: Matrix, b: int, hermitian: bool) -> Matrix:
    """From the first entry of the diagonal on."""
    return band.reshape(-1)[0 if hermitian else 2 * b :]


def chase(band: Matrix, n: int, b: int, hermitian: bool, sweeps: range) -> list[Matrix]:
    """Take these sweeps in place. Returns their reflectors from the left and, unless `hermitian`, the right.

    A sweep's are one row, side by side, each with τ in the place of its leading 1. The first column stands
    for row `sweeps.start + 1` of the matrix. `band` is in double precision.
    """
    from daskblas.kernels.cpu import chase_loops  # Numba is slow to import, and few programs need it

    shape = len(sweeps), n - 1 - sweeps.start
    left, right = np.zeros(shape, band.dtype), np.zeros((0, 0) if hermitian else shape, band.dtype)
    work, flat = np.zeros((3, b), band.dtype), _flat(band, b, hermitian)
    chase_loops.sweeps(flat, band.shape[1] - 1, n, b, sweeps.start, left, right, work)
    return [left] if hermitian else [left, right]
