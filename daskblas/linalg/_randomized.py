"""The randomized SVD of Halko, Martinsson and Tropp."""

from __future__ import annotations

import operator
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.tokenize import tokenize

from daskblas.algorithms.randomized.gaussian import Gaussian
from daskblas.algorithms.tsqr.from_r import QrFromR
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import current_machine, trial_memory
from daskblas.core.grid import regular_grid, spans
from daskblas.core.machine import Machine
from daskblas.engine.recipes import lazy_result
from daskblas.errors import ShapeError, UsageError
from daskblas.linalg._stacks import stacked
from daskblas.linalg._svd import Triplets, leading_triplets
from daskblas.linalg._tall import ArrayLike, TsqrResults, matrix, real_dtype, working_dtype
from daskblas.operands.arguments import Argument
from daskblas.products import matmul

_POWER_ITERATIONS = 5
_SMALLEST_SUBSPACE = 20


@with_budget_advice
@stacked
def svd_compressed(
    a: ArrayLike,
    k: int,
    iterator: str = "power",
    n_power_iter: int | None = None,
    n_oversamples: int = 10,
    seed: Any = None,
    compute: bool = False,
    coerce_signs: bool = True,
) -> Triplets:
    """Approximate the `k` leading singular values and vectors of a matrix, by a randomized SVD.

    It reads `a` 2 + 2·`n_power_iter` times. If the sample would be as wide as the matrix, the exact SVD is
    taken instead.

    Parameters
    ----------
    a : array_like, shape (m, n)
        The matrix, in any chunks of known size.
    k : int
        How many singular values are wanted, 1 or more. At most min(m, n) are returned.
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
    coerce_signs : bool, default True
        Give each row of `vh` a positive sum, as `svd` does.

    Returns
    -------
    u : dask.array.Array, shape (m, k)
        The left singular vectors, as columns.
    s : dask.array.Array, shape (k,)
        The singular values, largest first.
    vh : dask.array.Array, shape (k, n)
        The right singular vectors, as rows: `a` is near ``u * s @ vh``.

    Raises
    ------
    ShapeError
        If `a` is not a matrix, or has unknown chunk sizes.
    DtypeError
        If LAPACK cannot work in the dtype of `a`.
    UsageError
        If `k` or an option has a value that is not allowed.
    BudgetError
        If the work does not fit the memory of a task.
    LinAlgError
        When it is computed, if `a` holds NaN or infinity.

    Examples
    --------
    >>> import numpy as np
    >>> from daskblas import linalg
    >>> u, s, vh = linalg.svd_compressed(np.diag([1.0, 5.0, 3.0]), 2, seed=0)
    >>> s.compute().round(12)
    array([5., 3.])
    """
    if iterator not in ("power", "QR"):
        raise UsageError(f"iterator must be 'power' or 'QR', not {iterator!r}")
    k, extra = _count(k, "k", 1), _count(n_oversamples, "n_oversamples", 0)
    iterations = _POWER_ITERATIONS if n_power_iter is None else _count(n_power_iter, "n_power_iter", 0)
    machine = current_machine()
    x = matrix(a, "a", machine)
    if not x.is_sized:
        raise ShapeError("a has unknown chunk sizes: call compute_chunk_sizes() on it first")
    k, width = (min(count, *x.array.shape) for count in (k, max(_SMALLEST_SUBSPACE, k + extra)))
    entropy, signs = _entropy(seed), bool(coerce_signs)
    if width == min(x.array.shape):  # the sample would span everything
        triplets = leading_triplets(x, k, signs, machine)
    else:
        q = _range(x, width, iterations, entropy, machine)
        projected = _sampled(matmul(q.conj().T, x.array), x)
        w, s, vh = leading_triplets(projected, k, signs, machine)
        triplets = matmul(q, w), s, vh
    return dask.persist(*triplets) if compute and trial_memory.get() is None else triplets


def _range(x: Argument, width: int, iterations: int, entropy: int, machine: Machine) -> da.Array:
    """An orthonormal basis of `width` columns for the leading part of the range of x."""
    dtype = working_dtype(x)
    sample = Gaussian(entropy, (x.array.shape[1], width), real_dtype(dtype))
    [edges] = regular_grid(sample.shape[:1], (max(1, min(machine.memory // 32, 2**25) // 8 // width),))
    basis = lazy_result(sample, "gaussian", (tuple(map(len, spans(edges))), (width,)), machine)
    for step in range(1 + 2 * iterations):
        image = matmul(x.conjugate().array.T if step % 2 else x.array, basis, dtype=dtype)
        basis = TsqrResults("range", [_sampled(image, x)], QrFromR(), machine, long_columns=width).long("q")
    return basis


def _sampled(product: da.Array, x: Argument) -> Argument:
    return Argument(f"the product of {x.name} and a sample", product, product.chunks)


def _count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def _entropy(seed: Any) -> int:
    if isinstance(seed, da.random.RandomState | da.random.Generator):
        return int(tokenize(seed.standard_normal(1).name), 16)
    try:
        source = seed if isinstance(seed, np.random.RandomState) else np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise UsageError(
            f"seed must be None, a whole number that is not negative, or a generator, not {seed!r}"
        ) from None
    return int.from_bytes(source.bytes(16))
