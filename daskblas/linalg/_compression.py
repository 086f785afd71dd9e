"""The parts of Dask's randomized SVD that it offers on their own."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from daskblas.cluster.budgets import with_budget_advice
from daskblas.linalg._randomized import svd_compressed
from daskblas.linalg._tall import ArrayLike


def compression_level(n: int, q: int, n_oversamples: int = 10, min_subspace_size: int = 20) -> int:
    """How many dimensions a randomized SVD samples for `q` singular values, as in Dask.

    Parameters
    ----------
    n : int
        The length of the matrix's shorter side.
    q : int
        How many singular values are wanted.
    n_oversamples : int, default 10
        The dimensions that are sampled beyond `q`.
    min_subspace_size : int, default 20
        The fewest that are sampled.

    Returns
    -------
    int
        ``min(max(min_subspace_size, q + n_oversamples), n)``.

    Examples
    --------
    >>> from daskblas import linalg
    >>> linalg.compression_level(100, 15)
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
    """A matrix C with orthonormal rows, such that Cᴴ·C·data is near `data`.

    Its rows are the conjugates of the left singular vectors that `svd_compressed` finds.

    Parameters
    ----------
    data : array_like, shape (m, n)
        The matrix, in any chunks of known size.
    q : int
        How many of its leading singular directions must be kept.
    iterator : {"power", "QR"}, default "power"
        Dask's option. Both do the same, since the basis is made orthonormal after every pass.
    n_power_iter : int, optional
        The number of power iterations. The default of 5 suits singular values that fall slowly.
    n_oversamples : int, default 10
        The dimensions that are sampled beyond those wanted. At least 20 are sampled in all.
    seed : int, or a random generator of NumPy or Dask, optional
        The result follows from it, whatever the chunking. A run resumes only if it has a seed.
    compute : bool, default False
        Compute now, and keep the result in the workers' memory.

    Returns
    -------
    dask.array.Array, shape (r, m)
        C, where r is ``compression_level(min(m, n), q, n_oversamples)``.

    Raises
    ------
    ShapeError, DtypeError, UsageError, BudgetError, LinAlgError
        As in `svd_compressed`.

    Examples
    --------
    >>> import numpy as np
    >>> from daskblas import linalg
    >>> data = np.outer(np.arange(50.0), np.ones(4))
    >>> c = linalg.compression_matrix(data, 1, seed=0).compute()
    >>> c.shape, np.allclose(c.T @ c @ data, data)
    ((4, 50), True)
    """
    rows = compression_level(min(np.shape(data)), q, n_oversamples)
    return svd_compressed(data, rows, iterator, n_power_iter, 0, seed, compute)[0].conj().T
