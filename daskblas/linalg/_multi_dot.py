"""The product of a chain of matrices."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

from daskblas.errors import ShapeError, UsageError
from daskblas.products import dot, einsum
from daskblas.products._pairs import differ, numeric_arguments

_MOST_FOR_BEST_ORDER = 24  # arrays; finding the best order of more takes seconds


def multi_dot(arrays: Iterable[Any], *, dtype: DTypeLike | None = None) -> da.Array:
    """The product of two or more matrices, in the order that takes least work, as `numpy.linalg.multi_dot`.

    Parameters
    ----------
    arrays : sequence of array_like
        Matrices. The first and the last may be vectors. Only two arrays may be any that `dot` takes.
    dtype : dtype, optional
        That of the sums and of the result; by default NumPy's.

    Returns
    -------
    dask.array.Array
        The lazy product. A vector's axis is left out.

    Raises
    ------
    UsageError
        If there are fewer than two arrays.
    ShapeError
        If an array is not a matrix, or does not fit the one before it.
    DtypeError
        If an array does not hold numbers or booleans, or cannot be cast to `dtype`.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.

    Warns
    -----
    OverflowWarning
        If the sums are 8- or 16-bit integers, which wrap around as NumPy's do.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> a = np.array([[1, 1], [0, 1]])
    >>> daskblas.linalg.multi_dot([a, a, a, np.array([0, 1])]).compute()
    array([3, 1])
    """
    arrays = list(arrays)
    if len(arrays) < 2:
        raise UsageError(f"multi_dot needs at least two arrays, not {len(arrays)}")
    if len(arrays) == 2:
        return dot(*arrays, dtype=dtype)
    _, checked = numeric_arguments(**{f"arrays[{i}]": x for i, x in enumerate(arrays)})
    for i, x in enumerate(checked):
        if x.array.ndim != 2 and not (x.array.ndim == 1 and i in (0, len(arrays) - 1)):
            raise ShapeError(
                f"{x.name} has shape {x.array.shape}, but must be a matrix, or a vector at an end"
            )
    for a, b in itertools.pairwise(checked):
        if differ(cols := a.array.shape[-1], rows := b.array.shape[0]):
            raise ShapeError(f"{b.name} has {rows} rows but {a.name} has {cols} columns")
    labels = [[i, i + 1] for i in range(len(arrays))]
    labels[0], labels[-1] = labels[0][-checked[0].array.ndim :], labels[-1][: checked[-1].array.ndim]
    operands = itertools.chain.from_iterable(zip(arrays, labels, strict=True))
    method = "dp" if len(arrays) <= _MOST_FOR_BEST_ORDER else "greedy"
    return einsum(*operands, dtype=dtype, optimize=method, casting="same_kind")
