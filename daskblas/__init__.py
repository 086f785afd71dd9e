"""Dense linear algebra for `dask.array` on matrices larger than memory.

The names below and those in `daskblas.linalg` and `daskblas.errors` are public. Every other module is private.
"""

from daskblas import errors, linalg
from daskblas.io import explain, from_zarr, to_zarr, to_zarr_many
from daskblas.plan.summary import Plan, Report
from daskblas.products import dot, gemm, gram, matmul, tensordot, vdot

__version__ = "0.1.0"

__all__ = [
    "Plan",
    "Report",
    "dot",
    "errors",
    "explain",
    "from_zarr",
    "gemm",
    "gram",
    "linalg",
    "matmul",
    "tensordot",
    "to_zarr",
    "to_zarr_many",
    "vdot",
]
