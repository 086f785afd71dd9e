"""Cholesky, LU and triangular solves on a GPU. Each takes the `Cuda` back end first."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.cpu import lapack
from daskblas.kernels.householder import Matrix


def _there(gpu: Any, x: Any) -> Any:
    return gpu.put(x) if isinstance(x, np.ndarray) else x


def _assign(gpu: Any, out: Any, values: Any) -> None:
    out[...] = gpu.get(values) if isinstance(out, np.ndarray) else values


def potrf(gpu: Any, a: Matrix) -> int:
    try:
        with gpu.errstate(linalg="raise"):  # otherwise a failure of cuSOLVER is ignored
            _assign(gpu, a, gpu.cupy.linalg.cholesky(_there(gpu, a)))
    except np.linalg.LinAlgError:
        # CuPy does not say at which minor, but LAPACK does.
        if isinstance(a, np.ndarray):
            return NotImplemented
        if minor := lapack.potrf(values := np.array(gpu.get(a))):
            return minor
        a[...] = gpu.put(np.tril(values))
    if isinstance(a, np.ndarray):
        return 0
    diagonal = (a if a.flags.c_contiguous else a.T).reshape(-1)[:: len(a) + 1]
    finite = np.isfinite(gpu.get(diagonal))  # NaN may pass for positive
    return 0 if finite.all() else int(finite.argmin()) + 1


def trsm(gpu: Any, x: Matrix, t: Matrix, left: bool, lower: bool, unit: bool) -> None:
    x, t, lower = (x, t, lower) if left else (x.T, t.T, not lower)
    solve = importlib.import_module("cupyx.scipy.linalg").solve_triangular
    _assign(gpu, x, solve(_there(gpu, t), _there(gpu, x), lower=lower, unit_diagonal=unit, overwrite_b=True))


def getrf(gpu: Any, a: Matrix, padding: float | None) -> tuple[Matrix, NDArray[Any]]:
    """For a matrix of full column rank."""
    if padding is not None:
        return NotImplemented
    # With spare rows no pivot is zero, and if none of them is picked they change nothing.
    work = gpu.put(lapack.by_columns(a, float(np.finfo(a.dtype).tiny)))
    factor = importlib.import_module("cupyx.scipy.linalg").lu_factor
    packed, swaps = map(gpu.get, factor(work, overwrite_a=True, check_finite=False))
    if swaps.max() >= len(a) or not np.isfinite(packed.diagonal()).all():
        return NotImplemented
    return packed[: len(a)], swaps
