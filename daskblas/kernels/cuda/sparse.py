"""Products of a CSR matrix on a GPU, by `cupyx.scipy.sparse`. The arguments are `cpu.sparse`'s."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.cpu.blas import PREFIXES
from daskblas.kernels.cpu.sparse import Csr, canonical

if TYPE_CHECKING:
    from daskblas.kernels.cuda.backend import Cuda

_NARROWEST = 8  # with fewer columns, sending the entries takes as long as multiplying them on the host
_STRIP = 2**22  # elements of a factor that are dense at once


def _suits(out: NDArray[Any], *operands: Csr) -> bool:
    """CuPy has the four dtypes of BLAS, and 32-bit indices."""
    fits = all(0 < a.nnz < 2**31 and max(a.shape) < 2**31 for a in operands)
    return fits and out.dtype in PREFIXES and out.shape[1] >= _NARROWEST


def _put(gpu: Cuda, a: Csr, dtype: np.dtype[Any]) -> Any:
    a = canonical(a, dtype)
    arrays = np.asarray(a.data, dtype), np.asarray(a.indices, np.int32), np.asarray(a.indptr, np.int32)
    return importlib.import_module("cupyx.scipy.sparse").csr_matrix(
        tuple(map(gpu.put, arrays)), shape=a.shape
    )


def csrmm(gpu: Cuda, out: NDArray[Any], a: Csr, dense: NDArray[Any], transpose: bool = False) -> Any:
    if not _suits(out, a):
        return NotImplemented
    matrix = _put(gpu, a, out.dtype)
    out += gpu.get((matrix.T if transpose else matrix) @ gpu.put(np.asfortranarray(dense, out.dtype)))
    return None


def csrgram(gpu: Cuda, out: NDArray[Any], a: Csr, b: Csr | None = None, hermitian: bool = False) -> Any:
    """Strips of `b` are made dense there: the memory of a product of two sparse matrices has no bound."""
    b = a if b is None else b
    # NaN and infinity in `a` would meet the zeros of those strips.
    if not (_suits(out, a, b) and np.isfinite(a.data.sum())):
        return NotImplemented
    a, step = a.conj() if hermitian else a, max(1, min(_STRIP, max(out.size, b.nnz) // 2) // b.shape[1])
    total = gpu.cupy.zeros(out.shape, out.dtype)
    for start in range(0, a.shape[0], step):
        left, right = (x[start : start + step] for x in (a, b))
        if left.nnz and right.nnz:
            total += _put(gpu, left, out.dtype).T @ _put(gpu, right, out.dtype).toarray(order="F")
    out += gpu.get(total)
    return None
