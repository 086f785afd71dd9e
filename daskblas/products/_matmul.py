"""The products of two arrays that NumPy and BLAS name."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from dataclasses import replace
from numbers import Number
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from daskblas.algorithms.gemm.contraction import Contraction
from daskblas.cluster.budgets import with_budget_advice
from daskblas.core.machine import Machine
from daskblas.errors import DtypeError, ShapeError, UsageError
from daskblas.kernels.gemm import GemmKernel
from daskblas.operands.arguments import Argument
from daskblas.products._pairs import ArrayLike, contracted, differ, numeric_arguments, result_dtype


@with_budget_advice
def matmul(a: ArrayLike, b: ArrayLike, *, dtype: DTypeLike | None = None) -> da.Array:
    """The matrix product of two arrays, by the rules of `numpy.matmul`.

    Of ``matmul(x, x.T)`` and ``matmul(x, x.conj().T)`` only one triangle is computed. Products of integers
    are exact.

    Parameters
    ----------
    a : array_like, shape (..., m, k) or (k,)
        A dask, NumPy or zarr array, or an xarray DataArray.
    b : array_like, shape (..., k, n) or (k,)
        The leading axes of `a` and `b` are broadcast against each other.
    dtype : dtype, optional
        That of the sums and of the result; by default NumPy's.

    Returns
    -------
    dask.array.Array, shape (..., m, n)
        The lazy product, with the chunks that `dask.array` would give. A vector's axis is left out.

    Raises
    ------
    ShapeError
        If an argument is a scalar, the inner lengths differ, or the stacks do not broadcast.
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
    >>> daskblas.matmul(np.eye(2), np.array([3.0, 4.0])).compute()
    array([3., 4.])
    """
    machine, (x, y) = numeric_arguments(a=a, b=b)
    return _product("matmul", x, y, _matmul_labels(x, y), dtype, machine)


@with_budget_advice
def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """``alpha * (a @ b) + beta * c``, in one pass.

    As in BLAS, a term whose factor is 0 is left out, even if it holds NaN. Unlike in BLAS, `c` is not
    changed.

    Parameters
    ----------
    a : array_like, shape (..., m, k) or (k,)
    b : array_like, shape (..., k, n) or (k,)
        The factors, as for `matmul`.
    c : array_like, optional
        It must broadcast to the shape of the product. It is not read if `beta` is 0.
    alpha : number, default 1
        The factor of the product.
    beta : number, default 0
        The factor of `c`.
    dtype : dtype, optional
        That of the sums and of the result; by default NumPy's.

    Returns
    -------
    dask.array.Array, shape (..., m, n)
        The lazy result.

    Raises
    ------
    ShapeError
        If `a` and `b` cannot be multiplied, or `c` does not broadcast to their product.
    DtypeError
        If an array does not hold numbers or booleans, or cannot be cast to `dtype`.
        Also if `alpha` or `beta` is not a number that the dtype can hold.
    UsageError
        If `beta` is not 0 and there is no `c`.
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
    >>> daskblas.gemm(np.eye(2), np.eye(2), np.ones((2, 2)), alpha=2, beta=-1).compute()
    array([[ 1., -1.],
           [-1.,  1.]])
    """
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, Number | np.bool_) or np.asarray(value).dtype.kind not in "biufc":
            raise DtypeError(f"{name} must be a number, not {type(value).__name__}")
    if c is None and beta != 0:
        raise UsageError(f"beta is {beta}, but there is no c to scale")
    machine, (x, y, *z) = numeric_arguments(a=a, b=b, **({} if c is None else {"c": c}))
    return _product("gemm", x, y, _matmul_labels(x, y), dtype, machine, z[0] if z else None, alpha, beta)


@with_budget_advice
def gram(a: ArrayLike, *, dtype: DTypeLike | None = None) -> da.Array:
    """The Gram matrix AᴴA, where ᴴ is the conjugate transpose.

    Only one triangle is computed, and it is mirrored.

    Parameters
    ----------
    a : array_like, shape (m, n)
        The matrix.
    dtype : dtype, optional
        That of the sums and of the result; by default NumPy's.

    Returns
    -------
    dask.array.Array, shape (n, n)
        The lazy result, which is symmetric or Hermitian.

    Raises
    ------
    ShapeError
        If `a` is not a matrix.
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
    >>> daskblas.gram(np.array([[1, 2], [3, 4]])).compute()
    array([[10, 14],
           [14, 20]])
    """
    machine, [x] = numeric_arguments(a=a)
    if x.array.ndim != 2:
        raise ShapeError(f"a must be a matrix, but has shape {x.array.shape}")
    return _product("gram", x.conjugate(), x, Contraction("ki", "kj", "ij"), dtype, machine)


@with_budget_advice
def dot(a: ArrayLike, b: ArrayLike, *, dtype: DTypeLike | None = None) -> da.Array:
    """The dot product of two arrays, by the rules of `numpy.dot`.

    Parameters
    ----------
    a : array_like, shape (..., k) or ()
        It is summed over its last axis.
    b : array_like, shape (..., k, n), (k,) or ()
        It is summed over its second-to-last or only axis. If either is a scalar, nothing is summed.
    dtype : dtype, optional
        That of the sums and of the result; by default NumPy's.

    Returns
    -------
    dask.array.Array
        The lazy product, with the other axes of `a` and then those of `b`.

    Raises
    ------
    ShapeError
        If the summed axes differ in length.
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
    >>> int(daskblas.dot(np.array([1, 2]), np.array([3, 4])))
    11
    """
    machine, (x, y) = numeric_arguments(a=a, b=b)
    axes = ([-1], [max(y.array.ndim - 2, 0)]) if x.array.ndim and y.array.ndim else 0
    return _product("dot", x, y, _tensordot_labels(x, y, axes), dtype, machine)


@with_budget_advice
def tensordot(lhs: ArrayLike, rhs: ArrayLike, axes: Any = 2, *, dtype: DTypeLike | None = None) -> da.Array:
    """The sum of products over some axes of two arrays, by the rules of `numpy.tensordot`.

    Parameters
    ----------
    lhs, rhs : array_like
        Arrays of any shapes, whose summed axes have equal lengths.
    axes : int or pair of sequences of int, default 2
        A count sums over that many of the last axes of `lhs` and of the first of `rhs`. A pair lists the
        axes of each.
    dtype : dtype, optional
        That of the sums and of the result; by default NumPy's.

    Returns
    -------
    dask.array.Array
        The lazy product, with the other axes of `lhs` and then those of `rhs`.

    Raises
    ------
    ShapeError
        If `axes` does not name distinct axes in pairs of equal length.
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
    >>> daskblas.tensordot(np.ones((2, 3, 4)), np.ones((4, 3)), axes=([1, 2], [1, 0])).compute()
    array([12., 12.])
    """
    machine, (x, y) = numeric_arguments(lhs=lhs, rhs=rhs)
    return _product("tensordot", x, y, _tensordot_labels(x, y, axes), dtype, machine)


@with_budget_advice
def vdot(a: ArrayLike, b: ArrayLike, *, dtype: DTypeLike | None = None) -> da.Array:
    """The sum of ``conj(a) * b`` over all elements, by the rules of `numpy.vdot`.

    Parameters
    ----------
    a, b : array_like
        Arrays of equal size. If their shapes differ, they are flattened in C order.
    dtype : dtype, optional
        That of the sums and of the result; by default NumPy's.

    Returns
    -------
    dask.array.Array, shape ()
        The lazy sum.

    Raises
    ------
    ShapeError
        If the sizes differ, or an array that must be flattened has unknown chunk sizes.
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
    >>> complex(daskblas.vdot(np.array([1j, 2]), np.array([1j, 3])))
    (7+0j)
    """
    machine, (x, y) = numeric_arguments(a=a, b=b)
    if differ(x.array.size, y.array.size):
        raise ShapeError(f"a has {x.array.size} elements but b has {y.array.size}")
    if x.array.ndim != y.array.ndim or any(map(differ, x.array.shape, y.array.shape)):
        x, y = _flattened(x), _flattened(y)
    return _product("vdot", x.conjugate(), y, _tensordot_labels(x, y, x.array.ndim), dtype, machine)


def _flattened(x: Argument) -> Argument:
    if not x.is_sized and x.array.ndim > 1:
        raise ShapeError(f"{x.name} has unknown chunk sizes: call compute_chunk_sizes() on it first")
    flat = x.array.ravel()
    return Argument(x.name, flat, flat.chunks)


def _matmul_labels(a: Argument, b: Argument) -> Contraction:
    for x in (a, b):
        if x.array.ndim == 0:
            raise ShapeError(f"{x.name} is a scalar, but matmul needs at least one axis: use * instead")
    a_shape, b_shape = a.array.shape, b.array.shape
    rows, cols = ["i"] * (len(a_shape) > 1), ["j"] * (len(b_shape) > 1)
    depth = b_shape[-1 - len(cols)]
    if differ(a_shape[-1], depth):
        raise ShapeError(
            f"b has {depth} {'rows' if cols else 'elements'} but a has {a_shape[-1]} "
            f"{'columns' if rows else 'elements'} (shapes {a_shape} and {b_shape})"
        )
    # Stack axes are labelled from the right. One that is broadcast belongs to the other operand alone.
    a_stack: list[Hashable] = list(range(-len(a_shape[:-2]), 0))
    b_stack: list[Hashable] = list(range(-len(b_shape[:-2]), 0))
    out = [*max(a_stack, b_stack, key=len), *rows, *cols]
    for i in range(-min(len(a_stack), len(b_stack)), 0):
        m, n = a_shape[i - 2], b_shape[i - 2]
        if m != n and 1 in (m, n):
            (a_stack if m == 1 else b_stack)[i] = f"broadcast {i}"
        elif differ(m, n):
            raise ShapeError(f"the stacks of a {a_shape[:-2]} and of b {b_shape[:-2]} do not broadcast")
    return Contraction([*a_stack, *rows, "k"], [*b_stack, "k", *cols], out)


def _tensordot_labels(a: Argument, b: Argument, axes: Any) -> Contraction:
    a_shape, b_shape = a.array.shape, b.array.shape
    try:
        if not isinstance(axes, Iterable):
            if operator.index(axes) < 0:
                raise ValueError
            axes = range(-axes, 0), range(axes)
        left, right = (
            [range(len(shape))[operator.index(i)] for i in (side if isinstance(side, Iterable) else [side])]
            for side, shape in zip(axes, (a_shape, b_shape), strict=True)
        )
        if not len(left) == len(set(left)) == len(right) == len(set(right)):
            raise ValueError
    except (TypeError, ValueError, IndexError):
        raise ShapeError(
            f"axes must be a count, or equally long lists of distinct axes of {a_shape} and of {b_shape}"
        ) from None
    a_labels = list(range(len(a_shape)))
    b_labels = list(range(len(a_shape), len(a_shape) + len(b_shape)))
    for i, j in zip(left, right, strict=True):
        if differ(a_shape[i], b_shape[j]):
            raise ShapeError(
                f"axis {j} of {b.name} has length {b_shape[j]} but axis {i} of {a.name} has {a_shape[i]}"
            )
        b_labels[j] = i
    return Contraction(a_labels, b_labels, [label for label in a_labels + b_labels if label not in left])


def _product(
    label: str,
    a: Argument,
    b: Argument,
    labels: Contraction,
    dtype: DTypeLike | None,
    machine: Machine,
    c: Argument | None = None,
    alpha: Any = 1,
    beta: Any = 0,
) -> da.Array:
    by_label = labels.chunks(a.chunks, b.chunks)
    chunks = tuple(by_label[label] for label in labels.out)
    shape, c_shape = tuple(map(sum, chunks)), c.array.shape if c else ()
    pairs = zip(c_shape[::-1], shape[::-1], strict=False)
    if len(c_shape) > len(shape) or any(m != 1 and differ(m, n) for m, n in pairs):
        raise ShapeError(f"c has shape {c_shape}, which does not broadcast to the product's {shape}")
    c, beta = (None, 1) if beta == 0 else (c, beta)
    parts = {x.name: x.array.dtype for x in (a, b, c) if x is not None}
    parts |= {name: x for name, x in (("alpha", alpha), ("beta", beta)) if not (type(x) is int and x == 1)}
    kernel = GemmKernel(result_dtype(parts, dtype))
    alpha, beta = (_factor(x, name, kernel.tile_dtype) for name, x in (("alpha", alpha), ("beta", beta)))
    return contracted(label, a, b, labels, replace(kernel, alpha=alpha), chunks, machine, c, beta)


def _factor(value: Any, name: str, dtype: np.dtype[Any]) -> Any:
    try:
        return dtype.type(value)
    except OverflowError:
        raise DtypeError(f"{name} is {value}, which {dtype} cannot hold: pass a wider dtype") from None
