"""BLAS on NumPy matrices: in place, without copies, with the GIL released.

`scipy.linalg.blas` holds the GIL, which stalls prefetching and heartbeats, and `numpy.matmul` cannot
accumulate. So the routines that SciPy exports for Cython are called through ctypes.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cython_blas, cython_lapack

PREFIXES = {np.dtype(code): prefix for code, prefix in zip("fdFD", "sdcz", strict=True)}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def flops_per_term(dtype: np.dtype[Any]) -> int:
    """The real operations in one multiply-add."""
    return 8 if dtype.kind == "c" else 2


@cache
def _routine(name: str) -> tuple[Callable[..., None], type[np.signedinteger[Any]]]:
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__[name]
    signature = _capsule_name(capsule)
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (signature.count(b",") + 1))
    return prototype(_capsule_pointer(capsule, signature)), np.int64 if b"int64" in signature else np.int32


def call(name: str, *args: bytes | int | NDArray[Any]) -> None:
    """Call a routine of BLAS or LAPACK: every argument goes by reference."""
    routine, integer = _routine(name)
    alive = [np.array(x, integer) if isinstance(x, int) else x for x in args]
    routine(*[x if isinstance(x, bytes) else x.ctypes.data for x in alive])


def _row_stride(x: NDArray[Any]) -> int | None:
    """The leading dimension of `x` if its rows are contiguous, else None."""
    (rows, cols), (down, across) = x.shape, x.strides
    if x.size and (not x.flags.aligned or (cols > 1 and across != x.itemsize)):
        return None
    if rows <= 1 or cols == 0:
        return max(cols, 1)
    return down // x.itemsize if down % x.itemsize == 0 and down >= cols * x.itemsize else None


def _stored(x: NDArray[Any]) -> tuple[NDArray[Any], bool, int]:
    """`x` (copied only if BLAS cannot address it), whether it is row-major, and its leading dimension."""
    if stride := _row_stride(x):
        return x, True, stride
    if stride := _row_stride(x.T):
        return x, False, stride
    return np.array(x, order="C"), True, x.shape[1]


def _checked_stride(c: NDArray[Any], shape: tuple[int, int], *operands: NDArray[Any]) -> int:
    stride = _row_stride(c)
    if stride is None or not c.flags.writeable or c.shape != shape:
        raise ValueError(f"the accumulator must be a writeable row-major matrix of shape {shape}")
    if any(x.dtype != c.dtype or x.shape[1] != operands[0].shape[1] for x in operands):
        raise ValueError("the panels must have the accumulator's dtype and the same depth")
    return stride


def gemm(c: NDArray[Any], a: NDArray[Any], b: NDArray[Any], alpha: complex = 1) -> None:
    """c += alpha · a·bᵀ."""
    (m, k), n = a.shape, b.shape[0]
    ldc = _checked_stride(c, (m, n), a, b)
    if m * n * k == 0:
        return
    # Fortran sees cᵀ, so it is asked for b·aᵀ.
    (a, a_by_rows, lda), (b, b_by_rows, ldb) = _stored(a), _stored(b)
    trans_b, trans_a = b"T" if b_by_rows else b"N", b"N" if a_by_rows else b"T"
    factor, one = np.array(alpha, c.dtype), np.ones((), c.dtype)
    call(PREFIXES[c.dtype] + "gemm", trans_b, trans_a, n, m, k, factor, b, ldb, a, lda, one, c, ldc)


def syrk(c: NDArray[Any], a: NDArray[Any], alpha: complex = 1, hermitian: bool = False) -> None:
    """The lower triangle of c += alpha · a·aᵀ, or of a·aᴴ with a real alpha."""
    n, k = a.shape
    ldc = _checked_stride(c, (n, n), a)
    if n * k == 0:
        return
    a, by_rows, lda = _stored(a)
    name, trans, scalar = "syrk", b"T" if by_rows else b"N", c.dtype
    if hermitian:
        if not by_rows:  # herk would give the conjugate
            a, lda = np.array(a, order="C"), k
        name, trans, scalar, alpha = "herk", b"C", c.real.dtype, alpha.real
    factor, one = np.array(alpha, scalar), np.ones((), scalar)
    call(PREFIXES[c.dtype] + name, b"U", trans, n, k, factor, a, lda, one, c, ldc)
