"""Matrix and tensor products."""

from daskblas.products._covariance import corrcoef, cov
from daskblas.products._einsum import einsum
from daskblas.products._matmul import dot, gemm, gram, matmul, tensordot, vdot

__all__ = ["corrcoef", "cov", "dot", "einsum", "gemm", "gram", "matmul", "tensordot", "vdot"]
