"""The stand-in's cuBLAS, cuSOLVER and cuSPARSE, with the copies that CuPy makes on the way to them."""

import threading
from contextlib import contextmanager

import numpy as np
import scipy.linalg
import scipy.sparse

from tests.standin import device
from tests.standin.arrays import made, ndarray, read, written

_state = threading.local()


def _matrices(*arrays):
    for x in arrays:
        if not isinstance(x, ndarray):
            raise TypeError(f"Unsupported type {type(x)}")
        if x.ndim != 2 or not x.size or x.dtype != arrays[0].dtype or x.dtype.char not in "fdFD":
            raise TypeError("the libraries take matrices that are not empty, all of one of their four dtypes")
    return [device.Allocation(x.nbytes) for x in arrays if not x.flags.forc]


def _turned(x, trans):
    return {"N": read(x), "T": read(x).T}[trans]


def _result(product, out, alpha, beta, where=True):
    product *= np.array(alpha, product.dtype)
    if out is None:
        return made(np.asfortranarray(product))
    if out.shape != product.shape:
        raise ValueError(f"out has shape {out.shape}, not {product.shape}")
    np.copyto(written(out), product + np.array(beta, product.dtype) * read(out), where=where)
    return out


@np.errstate(all="ignore")
def gemm(transa, transb, a, b, out=None, alpha=1.0, beta=0.0):
    copies = _matrices(a, b, *([] if out is None else [out]))
    device.gpu.count(gemm=1, copies=len(copies))
    return _result(_turned(a, transa) @ _turned(b, transb), out, alpha, beta)


@np.errstate(all="ignore")
def syrk(trans, a, out=None, alpha=1.0, beta=0.0, lower=False):
    copies = _matrices(a, out) + ([] if a.flags.c_contiguous else [device.Allocation(a.nbytes)])
    device.gpu.count(syrk=1, copies=len(copies))
    triangle = np.tri(len(out), dtype=bool)
    product = _turned(a, trans) @ _turned(a, trans).T
    return _result(product, out, alpha, beta, triangle if lower else triangle.T)


@contextmanager
def errstate(*, linalg=None):
    before, _state.linalg = getattr(_state, "linalg", None), linalg
    try:
        yield
    finally:
        _state.linalg = before


def _check_errors_are_raised():
    if getattr(_state, "linalg", None) != "raise":
        raise AssertionError("a failure of cuSOLVER would go unnoticed")


def cholesky(a):
    _check_errors_are_raised()
    _working = _matrices(a), device.Allocation(a.nbytes)
    device.gpu.count(cholesky=1)
    return made(np.linalg.cholesky(read(a)))


def solve_triangular(a, b, trans=0, lower=False, unit_diagonal=False, overwrite_b=False):
    _working = _matrices(a, b), device.Allocation(a.nbytes)
    device.gpu.count(trsm=1)
    return made(
        scipy.linalg.solve_triangular(read(a), read(b), trans, lower, unit_diagonal, check_finite=False)
    )


def lu_factor(a, overwrite_a=False, check_finite=True):
    _working = _matrices(a), device.Allocation(a.nbytes)
    device.gpu.count(lu=1)
    packed, swaps = scipy.linalg.lu_factor(read(a), check_finite=check_finite)
    assert packed.diagonal().all(), "CuPy would warn"
    return made(packed), made(swaps)


def qr(a, mode="reduced"):
    """The rows are factored in reverse order, so that the rounding is not that of the host's kernels."""
    _check_errors_are_raised()
    _working = _matrices(a), device.Allocation(a.nbytes)
    device.gpu.count(qr=1)
    q, r = scipy.linalg.qr(read(a)[::-1], mode="economic", check_finite=False)
    return {"r": lambda: made(r), "reduced": lambda: (made(np.asfortranarray(q[::-1])), made(r))}[mode]()


class csr_matrix:
    """Only from three arrays on the device, in the form that cuSPARSE takes as it is."""

    def __init__(self, arg1, shape=None):
        data, indices, indptr = self._arrays = arg1
        self._values = scipy.sparse.csr_array(tuple(map(read, arg1)), shape)
        if data.dtype.char not in "fdFD" or not indices.dtype == indptr.dtype == np.int32:
            raise TypeError("cuSPARSE takes its four dtypes, and 32-bit indices")
        assert self._values.has_canonical_format, "CuPy would sum the duplicates in place"

    @property
    def T(self):
        turned = object.__new__(csr_matrix)
        turned._arrays, turned._values = self._arrays, self._values.T
        return turned

    def toarray(self, order=None):
        return made(self._values.toarray(order))

    def __matmul__(self, other):
        _matrices(other)
        if other.dtype != self._values.dtype:
            raise TypeError("CuPy would cast a copy")
        _copy = None if other.flags.f_contiguous else device.Allocation(other.nbytes)
        device.gpu.count(spmm=1)
        return made(np.asfortranarray(self._values @ read(other)))
