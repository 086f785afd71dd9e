"""Factorisations and solvers, with the arguments and results of `dask.array.linalg`.

The names below are public. The modules of this package are private.
"""

from daskblas.errors import LinAlgError
from daskblas.linalg._cholesky import cho_factor, cho_solve, cholesky, solve_triangular
from daskblas.linalg._compression import compression_level, compression_matrix
from daskblas.linalg._eigh import eigh, eigvalsh
from daskblas.linalg._inverse import inv_diagonal
from daskblas.linalg._iterative import jacobi_solve
from daskblas.linalg._lstsq import lstsq
from daskblas.linalg._lu import inv, lu, lu_factor, lu_solve, slogdet, solve
from daskblas.linalg._multi_dot import multi_dot
from daskblas.linalg._norm import norm
from daskblas.linalg._operator import aslinearoperator
from daskblas.linalg._pca import PcaResult, pca
from daskblas.linalg._polar import polar
from daskblas.linalg._qr import qr, sfqr, tsqr
from daskblas.linalg._randomized import svd_compressed
from daskblas.linalg._ridge import ridge
from daskblas.linalg._svd import matrix_rank, pinv, svd, svdvals

__all__ = [
    "LinAlgError",
    "PcaResult",
    "aslinearoperator",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "compression_level",
    "compression_matrix",
    "eigh",
    "eigvalsh",
    "inv",
    "inv_diagonal",
    "jacobi_solve",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_solve",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pca",
    "pinv",
    "polar",
    "qr",
    "ridge",
    "sfqr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svd_compressed",
    "svdvals",
    "tsqr",
]
