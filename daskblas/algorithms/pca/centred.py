"""A band of M less its means, and its products. A sparse band stays sparse."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from daskblas.algorithms.pca.bands import Band
from daskblas.algorithms.pca.moments import Standard
from daskblas.kernels.backend import HOST
from daskblas.kernels.cpu import blas, sparse
from daskblas.kernels.householder import Matrix

_LARGE_MEAN = 4  # times the spread; taking a larger one out after a product would cancel digits


@dataclass(frozen=True)
class Centred:
    """values − left·rightᵀ, where only CSR `values` have the two columns."""

    values: Any
    left: Any = None
    right: Any = None

    def times(self, x: Matrix) -> Matrix:
        out = sparse.aligned_zeros(self.values.shape[0], x.shape[1], x.dtype)
        with HOST.working(self._flops(x.shape[1])):
            if self.left is None:
                blas.gemm(out, self.values, x.T)
            else:
                sparse.csrmm(out, self.values, x)
                blas.gemm(out, self.left, x.T @ self.right, alpha=-1)
        return out

    def add_adjoint_times(self, out: Matrix, y: Matrix) -> None:
        with HOST.working(self._flops(y.shape[1])):
            if self.left is None:
                blas.gemm(out, self.values.conj().T, y.T)
            else:
                sparse.csrmm(out, self.values.conj(copy=False), y, transpose=True)
                blas.gemm(out, self.right.conj(), y.T @ self.left.conj(), alpha=-1)

    def add_gram(self, out: Matrix) -> None:
        """To the lower triangle of `out`."""
        m = self.values.shape[0]
        with HOST.working(self._flops(self.values.size // m) // 2):
            if self.left is None:
                blas.syrk(out, self.values.conj().T, hermitian=out.dtype.kind == "c")
                return
            # (V − l·rᵀ)ᴴ(V − l·rᵀ) = VᴴV − w·rᵀ − r̄·wᴴ, with w = Vᴴl − ‖l‖²·r̄/2
            sparse.csrgram(out, self.values, hermitian=True)
            w = self.right.conj() * (-np.vdot(self.left, self.left) / 2)
            sparse.csrmm(w, self.values.conj(copy=False), self.left, transpose=True)
            blas.gemm(out, np.c_[w, self.right.conj()], np.c_[self.right, w.conj()], alpha=-1)

    def _flops(self, width: int) -> int:
        return blas.flops_per_term(self.values.dtype) * self.values.size * width


def centred(band: Band, standard: Standard, dtype: np.dtype[Any], transposed: bool = False) -> Centred:
    """The band less the centres, in `dtype`. If `transposed`, the transpose of that times the factors.

    Otherwise the factors are left to the caller, who can apply them once, to the other operand.
    """
    x, centre = band.values, standard.centre - band.offset
    if scipy.sparse.issparse(x):
        return _sparse(x, centre, standard, dtype, transposed)
    with np.errstate(invalid="ignore"):
        out = np.subtract(x, rounded := centre.astype(dtype), dtype=dtype)
        if dtype != centre.dtype:
            out -= (centre - rounded).astype(dtype)
    out[:, standard.missing] = 0
    if transposed:
        out *= standard.factor.astype(dtype)
    return Centred(out.T if transposed else out)


def _sparse(x: Any, centre: Matrix, standard: Standard, dtype: np.dtype[Any], transposed: bool) -> Centred:
    m, n = x.shape
    x = x.astype(dtype, copy=False)
    if standard.missing.any():
        x = _with_data(x, np.where(standard.missing[_features(x)], 0, x.data))
    is_large = (np.abs(centre) ** 2 > _LARGE_MEAN**2 * standard.variance) & (standard.factor != 0)
    if is_large.any():
        # Such a feature has few zeros, so subtracting its mean at once adds few entries.
        shift = np.where(is_large & (2 * np.bincount(_features(x), minlength=n) > m), centre, 0).astype(dtype)
        everywhere = scipy.sparse.csr_array(np.ones((m, 1), dtype)) @ scipy.sparse.csr_array(shift[None])
        x, centre = x - everywhere.asformat(x.format), centre - shift
    ones, centre = np.ones((m, 1), dtype), np.where(standard.factor == 0, 0, centre)
    if not transposed:
        return Centred(x, ones, centre.astype(dtype)[:, None])
    x = _with_data(x, x.data * standard.factor.astype(dtype)[_features(x)])
    return Centred(x.T, (centre * standard.factor).astype(dtype)[:, None], ones)


def _features(x: Any) -> Matrix:
    """The column of each entry."""
    return x.indices if x.format == "csr" else np.repeat(np.arange(x.shape[1]), np.diff(x.indptr))


def _with_data(x: Any, data: Matrix) -> Any:
    return type(x)((data, x.indices, x.indptr), x.shape)
