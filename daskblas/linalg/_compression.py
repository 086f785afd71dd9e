"""The parts of Dask's randomized SVD that it offers on their own."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from daskblas.cluster.budgets import with_budget_advice
from daskblas.linalg._randomized import svd_compressed
from daskblas.linalg._tall import ArrayLike


def compression_level(n: int, q: int, n_oversamples: int = 10, min_subspace_size: int = 20) -> int:
    """How many of `n` dimensions to keep for `q` singular triplets, as in Dask.

    >>> compression_level(100, 15)
    25
    """
    return da.linalg.compression_level(n, q, n_oversamples, min_subspace_size)


@with_budget_advice
def compression_matrix(
    data: ArrayLike,
    q: int,
    iterator: str = "power",
    n_power_iter: int | None = None,
    n_oversamples: int = 10,
    seed: Any = None,
    compute: bool = False,
) -> da.Array:
    """C with `compression_level` orthonormal rows, so that Cᴴ·C·data is near `data`, by `svd_compressed`."""
    rows = compression_level(min(np.shape(data)), q, n_oversamples)
    return svd_compressed(data, rows, iterator, n_power_iter, 0, seed, compute)[0].conj().T
