"""Linear algebra for `dask.array` on matrices larger than memory.

The names below and those in `daskblas.linalg`, `daskblas.xarray` and `daskblas.errors` are public. Other
modules are private.
"""

from daskblas import dashboard as _dashboard  # noqa: F401  (adds itself to what a cluster is given)
from daskblas import errors, linalg
from daskblas.algorithms.poisson.iteration import PoissonResult
from daskblas.cluster.machine import detach
from daskblas.core.summary import Plan, Report
from daskblas.dropin.switch import accelerate
from daskblas.formulas import from_function
from daskblas.io import explain, from_zarr, to_zarr, to_zarr_many
from daskblas.matrices import open_matrix
from daskblas.products import corrcoef, cov, dot, einsum, gemm, gram, matmul, tensordot, vdot
from daskblas.stencils import jacobi, solve_poisson, stencil

__version__ = "0.1.0"

__all__ = [
    "Plan",
    "PoissonResult",
    "Report",
    "accelerate",
    "corrcoef",
    "cov",
    "detach",
    "dot",
    "einsum",
    "errors",
    "explain",
    "from_function",
    "from_zarr",
    "gemm",
    "gram",
    "jacobi",
    "linalg",
    "matmul",
    "open_matrix",
    "solve_poisson",
    "stencil",
    "tensordot",
    "to_zarr",
    "to_zarr_many",
    "vdot",
]
