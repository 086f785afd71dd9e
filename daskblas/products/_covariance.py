"""Covariances and correlations, as the Gram matrix of variables that the tasks centre as they read them."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike, NDArray

from daskblas.algorithms.gemm.contraction import Contraction
from daskblas.cluster.budgets import with_budget_advice
from daskblas.core.machine import Machine
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.kernels.gemm import CorrelationKernel, GemmKernel
from daskblas.operands.arguments import Argument, numeric_dtype
from daskblas.operands.opened import warn
from daskblas.products._pairs import ArrayLike, contracted, differ, numeric_arguments


@with_budget_advice
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """The covariance matrix of some variables, by the rules of `numpy.cov`.

    The means are subtracted in double precision before anything is multiplied, so a large mean does no harm.
    Only one triangle is computed.

    Parameters
    ----------
    m : array_like, shape (p, n) or (n,)
        n observations of each of p variables.
    y : array_like, shape (q, n) or (n,), optional
        More variables.
    rowvar : bool, default True
        If false, the variables are the columns of `m` and `y`.
    bias : bool, default False
        Divide by n, not by n − 1.
    ddof : int, optional
        Divide by n − ddof, whatever `bias` is.
    fweights : array_like, shape (n,), optional
        How often each observation was made, in whole numbers.
    aweights : array_like, shape (n,), optional
        The relative weight of each observation.
    dtype : dtype, optional
        That of the sums and of the result; by default at least float64.

    Returns
    -------
    dask.array.Array, shape (p + q, p + q)
        The lazy covariances. That of a single variable has the shape ().

    Raises
    ------
    ShapeError
        If an array has too many axes, their numbers of observations differ, or that of variables is unknown.
    UsageError
        If `ddof` or a frequency is not whole, or a weight is negative. Lazy weights are checked as they are
        computed.
    DtypeError
        If an array does not hold numbers or booleans, or `dtype` is not a float that can hold them.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.

    Warns
    -----
    RuntimeWarning
        If no degree of freedom is left. The result is then infinite or NaN.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> daskblas.cov(1e9 + np.array([[0, 1, 2], [4, 2, 0]])).compute()
    array([[ 1., -2.],
           [-2.,  4.]])
    """
    if ddof is not None and not (isinstance(ddof, Real | np.ndarray) and float(ddof).is_integer()):
        raise UsageError(f"ddof must be a whole number, not {ddof!r}")
    ddof = int(not bias) if ddof is None else int(ddof)
    machine, x, chunks, dtype = _variables({"m": m, "y": y}, rowvar, dtype)
    frequencies, weights = _weights("fweights", fweights, x), _weights("aweights", aweights, x)
    if frequencies is None and weights is None:
        freedom, centred = _count(x) - ddof, x - x.mean(1, keepdims=True)
    else:
        w: Any = math.prod(part for part in (frequencies, weights) if part is not None)
        total = w.sum()
        if isinstance(total, np.floating) and total == 0:
            raise UsageError("the weights sum to zero")
        freedom = total - ddof * (1 if weights is None else (w * weights).sum() / total)
        shares, roots = (da.asarray(v).rechunk(x.chunks[1:]) for v in (w / total, np.sqrt(w)))
        centred = (x - (x * shares).sum(1, keepdims=True)) * roots
    if isinstance(freedom, da.Array):
        return _gram("cov", centred / da.sqrt(da.maximum(freedom, 0)), GemmKernel(dtype), chunks, machine)
    if freedom <= 0:
        warn("Degrees of freedom <= 0: there are too few observations for this ddof", RuntimeWarning)
        return _gram("cov", centred, GemmKernel(dtype), chunks, machine) * math.inf
    return _gram("cov", centred, GemmKernel(dtype, 1 / float(freedom)), chunks, machine)


@with_budget_advice
def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> da.Array:
    """Pearson's correlation coefficients of some variables, by the rules of `numpy.corrcoef`.

    The variables are standardised in double precision before they are multiplied, so a large mean does no
    harm. Only one triangle is computed.

    Parameters
    ----------
    x : array_like, shape (p, n) or (n,)
        n observations of each of p variables.
    y : array_like, shape (q, n) or (n,), optional
        More variables.
    rowvar : bool, default True
        If false, the variables are the columns of `x` and `y`.
    dtype : dtype, optional
        That of the sums and of the result; by default at least float64.

    Returns
    -------
    dask.array.Array, shape (p + q, p + q)
        The lazy correlations, within ±1, and NaN for a variable whose variance is 0. That of a single
        variable has the shape ().

    Raises
    ------
    ShapeError
        If an array has too many axes, their numbers of observations differ, or that of variables is unknown.
    DtypeError
        If an array does not hold numbers or booleans, or `dtype` is not a float that can hold them.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.

    Warns
    -----
    RuntimeWarning
        If there are fewer than two observations. The result is then NaN.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> daskblas.corrcoef(np.array([1, 2, 3]), np.array([1, 3, 2])).compute().round(6)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """
    machine, values, chunks, dtype = _variables({"x": x, "y": y}, rowvar, dtype)
    if values.shape[1] < 2:
        warn("Degrees of freedom <= 0: a correlation needs two observations", RuntimeWarning)
        shape = (len(values),) * 2 * (len(values) != 1)
        return da.full(shape, np.nan, dtype=dtype, chunks=(chunks,) * len(shape))
    length = da.sqrt(values.var(1, keepdims=True) * _count(values))
    scaled = (values - values.mean(1, keepdims=True)) * (1 / da.where(length > 0, length, np.nan))
    return _gram("corrcoef", scaled, CorrelationKernel(dtype), chunks, machine)


def _variables(
    given: dict[str, Any], rowvar: bool, requested: DTypeLike | None
) -> tuple[Machine, da.Array, tuple[int, ...], np.dtype[Any]]:
    """The machine, all variables as rows in double precision, the chunks of the result, and its dtype."""
    machine, arguments = numeric_arguments(**{k: x for k, x in given.items() if k != "y" or x is not None})
    own = np.result_type(np.float64, *(x.array.dtype for x in arguments))
    dtype = own if requested is None else numeric_dtype(requested)
    if not np.can_cast(own, dtype, "same_kind"):
        raise DtypeError(f"dtype is {dtype}, which cannot hold covariances of the kind of {own}")
    rows, chunks = [], list[int]()
    for x in arguments:
        if x.array.ndim > 2:
            raise ShapeError(f"{x.name} has {x.array.ndim} axes, but must be a vector or a matrix")
        # NumPy takes a y of one row as one variable, whatever rowvar is.
        by_columns = not rowvar and x.array.ndim == 2 and not (x.name == "y" and x.array.shape[0] == 1)
        rows.append(x.array.T if by_columns else x.array[(None,) * (2 - x.array.ndim)])
        chunks += x.chunks[by_columns] if x.array.ndim == 2 else [1]
        if math.isnan(rows[-1].shape[0]):
            raise ShapeError(f"{x.name} has an unknown number of variables: call compute_chunk_sizes() on it")
        if differ(n := rows[-1].shape[1], first := rows[0].shape[1]):
            raise ShapeError(f"y has {n} observations but {arguments[0].name} has {first}")
    if len(rows) > 1 and not all(x.is_sized for x in arguments):
        raise ShapeError("with y, the number of observations must be known: call compute_chunk_sizes() first")
    joined = (
        da.concatenate([x.astype(np.result_type(own, dtype)) for x in rows]) if len(rows) > 1 else rows[0]
    )
    return machine, joined.astype(np.result_type(own, dtype)), tuple(filter(None, chunks)) or (0,), dtype


def _count(x: da.Array) -> Any:
    """The number of observations, lazily if it is unknown."""
    return da.ones_like(x[0], dtype=int).sum() if math.isnan(x.shape[1]) else x.shape[1]


def _weights(name: str, values: Any, x: da.Array) -> Any:
    """As floats: lazy if they were, and otherwise in NumPy, so that they are checked at once."""
    if values is None:
        return None
    _, [w] = numeric_arguments(**{name: values})
    if w.array.dtype.kind == "c":
        raise DtypeError(f"{name} must be real, not {w.array.dtype}")
    if not w.is_sized or math.isnan(x.shape[1]):
        raise ShapeError("with weights, the number of observations must be known: call compute_chunk_sizes()")
    if w.array.shape != x.shape[1:]:
        raise ShapeError(f"{name} has shape {w.array.shape}, but there are {x.shape[1]} observations")
    if isinstance(values, np.ndarray | list | tuple | range):
        return _checked(np.asarray(values), name)
    return w.array.map_blocks(_checked, name, meta=w.array._meta.astype(float))


def _checked(weights: NDArray[Any], name: str) -> NDArray[np.float64]:
    weights = weights.astype(float)
    if (weights < 0).any():
        raise UsageError(f"{name} cannot be negative")
    if name == "fweights" and (weights != weights.round()).any():
        raise UsageError("fweights must be whole numbers")
    return weights


def _gram(label: str, z: da.Array, kernel: GemmKernel, chunks: tuple[int, ...], machine: Machine) -> da.Array:
    """Z·Zᴴ, with no axes if it has one element."""
    is_single = z.shape[0] == 1
    z = (z[0] if is_single else z).astype(kernel.tile_dtype)
    x = Argument("the variables", z, z.chunks)
    labels = Contraction("k", "k", "") if is_single else Contraction("ik", "jk", "ij")
    return contracted(label, x, x.conjugate(), labels, kernel, (chunks,) * len(labels.out), machine)
