"""Cholesky, LU and triangular solves on a GPU. Each takes the `Cuda` back end first."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.cpu.lapack import by_columns
from daskblas.kernels.householder import Matrix


def potrf(gpu: Any, a: Matrix) -> int:
    try:
        with gpu.errstate(linalg="raise"):  # otherwise a failure of cuSOLVER is ignored
            a[...] = gpu.get(gpu.cupy.linalg.cholesky(gpu.put(a)))
    except np.linalg.LinAlgError:
        return NotImplemented  # CuPy does not say at which minor, but LAPACK does
    return 0


def trsm(gpu: Any, x: Matrix, t: Matrix, left: bool, lower: bool, unit: bool) -> None:
    x, t, lower = (x, t, lower) if left else (x.T, t.T, not lower)
    solve = importlib.import_module("cupyx.scipy.linalg").solve_triangular
    x[...] = gpu.get(solve(gpu.put(t), gpu.put(x), lower=lower, unit_diagonal=unit, overwrite_b=True))


def getrf(gpu: Any, a: Matrix, padding: float | None) -> tuple[Matrix, NDArray[Any]]:
    """For a matrix of full column rank."""
    if padding is not None:
        return NotImplemented
    # With spare rows no pivot is zero, and if none of them is picked they change nothing.
    work = gpu.put(by_columns(a, float(np.finfo(a.dtype).tiny)))
    factor = importlib.import_module("cupyx.scipy.linalg").lu_factor
    packed, swaps = map(gpu.get, factor(work, overwrite_a=True, check_finite=False))
    if swaps.max() >= len(a) or not np.isfinite(packed.diagonal()).all():
        return NotImplemented
    return packed[: len(a)], swaps
