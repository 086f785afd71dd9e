"""LAPACK on a real tridiagonal or upper bidiagonal matrix, with the diagonal `d` and `e` beside it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.errors import LinAlgError
from daskblas.kernels.cpu.blas import call

Vector = NDArray[Any]
Matrix = NDArray[Any]


def converged(routine: str, *args: Any) -> None:
    """Call a routine whose last argument is `info`."""
    call(routine, *args, info := np.zeros((), np.int64))
    if info:
        raise LinAlgError(f"LAPACK's {routine} did not converge (info {info}): try method='jacobi'")


def _copies(d: Vector, e: Vector) -> tuple[Vector, Vector]:
    return np.array(d, float), np.append(e[: len(d) - 1], 0.0)


def sterf(d: Vector, e: Vector) -> Vector:
    """The eigenvalues, ascending."""
    d, e = _copies(d, e)
    converged("dsterf", len(d), d, e)
    return d


def lasq1(d: Vector, e: Vector) -> Vector:
    """The singular values, descending, by way of `bdsqr`, which goes on where dqds gives up."""
    (d, e), none = _copies(d, e), np.zeros(1)
    converged("dbdsqr", b"U", len(d), 0, 0, 0, d, e, none, 1, none, 1, none, 1, np.empty(4 * len(d)))
    return np.abs(d)


def stedc(d: Vector, e: Vector) -> tuple[Vector, Matrix]:
    """The eigenvalues, and the eigenvectors as columns."""
    (d, e), n = _copies(d, e), len(d)
    z, work, integers = np.empty((n, n), order="F"), np.empty(n * (n + 4) + 1), np.empty(5 * n + 3, np.int64)
    converged("dstedc", b"I", n, d, e, z, n, work, len(work), integers, len(integers))
    return d, z


def bdsdc(d: Vector, e: Vector) -> tuple[Vector, Matrix, Matrix]:
    """s, U and V. If `e` is as long as `d`, there is one more column, and V ends in the null vector."""
    n, is_wide = len(d), len(e) == len(d)
    extra = float(e[-1]) if is_wide else 0.0
    (d, e), rotations = _copies(d, e), []
    # Rotations of the extra column against the others chase its one entry up and out.
    for j in reversed(range(n)) if extra else ():
        length = np.hypot(d[j], extra)
        c, s = (d[j] / length, extra / length) if length else (1.0, 0.0)
        d[j], extra, e[j - 1] = length, -s * e[j - 1], c * e[j - 1]
        rotations.append((j, c, s))
    u, vt, none = np.empty((n, n), order="F"), np.empty((n, n), order="F"), np.zeros(1)
    work, integers = np.empty(n * (3 * n + 4)), np.empty(8 * n, np.int64)
    converged("dbdsdc", b"U", b"I", n, d, e, u, n, vt, n, none, none, work, integers)
    del work
    v = np.eye(n + is_wide)
    v[:n, :n] = vt.T
    for j, c, s in reversed(rotations):
        v[j], v[n] = c * v[j] - s * v[n], s * v[j] + c * v[n]
    return np.abs(d), u * np.where(d < 0, -1, 1), v
