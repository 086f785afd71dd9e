"""What all products share: their arguments, their dtype, and the lazy product of a pair of arrays."""

from __future__ import annotations

import math
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from daskblas.algorithms.gemm.contraction import Contraction
from daskblas.algorithms.gemm.recipe import Product
from daskblas.algorithms.gemm.unsized import unsized_product
from daskblas.cluster.machine import current_machine
from daskblas.core.machine import Machine
from daskblas.engine.recipes import lazy_result
from daskblas.errors import DtypeError, OverflowWarning
from daskblas.kernels.gemm import GemmKernel
from daskblas.operands.arguments import Argument, Chunks, argument, numeric_dtype
from daskblas.operands.expression import Operand
from daskblas.operands.opened import warn

ArrayLike = Any
"""A dask, NumPy or zarr array, or an xarray DataArray."""


def numeric_arguments(**values: ArrayLike) -> tuple[Machine, list[Argument]]:
    machine = current_machine()
    arguments = [argument(value, name, machine) for name, value in values.items()]
    for x in arguments:
        if x.array.dtype.kind not in "biufc":
            raise DtypeError(f"{x.name} has dtype {x.array.dtype}, but products need numbers or booleans")
    return machine, arguments


def differ(m: float, n: float) -> bool:
    """Whether two lengths, either of which may be unknown, are known to differ."""
    return m != n and not math.isnan(m + n)


def result_dtype(parts: dict[str, Any], requested: DTypeLike | None) -> np.dtype[Any]:
    """`parts` are dtypes and scalars by name. The product of a and b is typed first, as in NumPy."""
    if requested is None:
        dtype = np.result_type(*parts.values())
    else:
        dtype = numeric_dtype(requested)
        for name, part in parts.items():
            own = part if isinstance(part, np.dtype) else np.result_type(part, dtype)
            if not np.can_cast(own, dtype, "same_kind"):
                raise DtypeError(
                    f"{name} is {own}, which cannot be cast to dtype {dtype} without changing its kind"
                )
    warn_if_narrow(dtype)
    return dtype


def warn_if_narrow(dtype: np.dtype[Any]) -> None:
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        message = (
            f"the product is summed in {dtype}, and 8- and 16-bit integers wrap around: pass dtype='int64'"
        )
        warn(message, OverflowWarning)


def contracted(
    label: str,
    a: Argument,
    b: Argument,
    labels: Contraction,
    kernel: GemmKernel,
    chunks: Chunks,
    machine: Machine,
    c: Argument | None = None,
    beta: Any = 1,
) -> da.Array:
    """The kernel's product of `a` and `b`, plus beta·c. Where sizes are unknown, it has Dask's chunks."""
    if not all(x.is_sized for x in (a, b, c) if x is not None):
        product = unsized_product(label, a.array, b.array, labels, kernel, machine)
        if c is None:
            return product
        return (product + beta * c.array.astype(kernel.tile_dtype)).astype(kernel.dtype)
    left, right = a.operand().transpose(labels.a_axes), b.operand().transpose(labels.b_axes)
    inner = len(labels.inner)
    if 0 in left.shape[len(left.shape) - inner :]:  # an empty sum is one term of zero
        left, right = (Operand.full(x.shape[:-inner] + (1,) * inner, 0, x.dtype) for x in (left, right))
    addend = c.operand().broadcast_to(tuple(map(sum, chunks))).transpose(labels.c_axes) if c else None
    recipe = Product(left, right, addend, len(labels.batch), inner, labels.result_axes, kernel, beta)
    return lazy_result(recipe, label, chunks, machine)
