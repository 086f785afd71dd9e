"""Which arguments of a call to Dask daskblas takes, and in what form."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import dask.array as da
import numpy as np

from daskblas._compat.dropin import empty_chunk
from daskblas.core.limits import check_chunks
from daskblas.engine.tiers.rewriting import expanded
from daskblas.errors import DtypeError
from daskblas.kernels.cuda.backend import is_device_array
from daskblas.operands.fingerprint import recipe_behind
from daskblas.operands.tracing.surface import trace


def is_labelled(value: Any) -> bool:
    return "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataArray)


def arrays_in(values: Iterable[Any]) -> Iterator[Any]:
    """The arrays among `values`, and in lists of them such as `multi_dot` takes."""
    for value in values:
        for item in value if isinstance(value, list | tuple) else [value]:
            if hasattr(item, "shape") and not isinstance(item, np.generic | np.dtype | type):
                yield item


def check_supported(values: Iterable[Any]) -> None:
    """Subclasses of NumPy's array, and other kinds of array, have rules of their own, which Dask follows."""
    for value in arrays_in(values):
        if is_labelled(value):
            if value.chunks is None and not value.variable._in_memory:
                continue  # its `data` would read the whole file
            value = value.data
        chunk, has = (
            (empty_chunk(value), "has chunks of type") if isinstance(value, da.Array) else (value, "is a")
        )
        if not (type(chunk) is np.ndarray or isinstance(chunk, np.generic) or is_device_array(chunk)):
            kind = f"{type(chunk).__module__.partition('.')[0]}.{type(chunk).__name__}"
            raise DtypeError(f"an argument {has} {kind}, and only plain NumPy or CuPy arrays are taken")
        if chunk.dtype.kind not in "biufc":
            raise DtypeError(f"an argument has dtype {chunk.dtype}, and only numbers and booleans are taken")


def trusted(value: Any, dtype: np.dtype[Any]) -> Any:
    """`value` for work in `dtype`, such that it does not matter if its blocks misreport being integers.

    `map_blocks(lambda b: b / 2, dtype=int)` gives fractions. Dask computes with them as they come, whereas a
    task of daskblas reads them into an array of the declared dtype. So Dask is made to cast them first.
    """
    x = value.data if is_labelled(value) and value.chunks is not None else value
    if dtype.kind not in "fc" or not isinstance(x, da.Array) or not _may_hide_fractions(x):
        return value
    wanted = x.dtype if x.dtype.kind in "fc" else np.finfo(dtype).dtype
    return x.map_blocks(_cast, wanted, dtype=wanted, meta=empty_chunk(x).astype(wanted))


def _cast(block: Any, dtype: np.dtype[Any]) -> Any:
    return block.astype(dtype, copy=False) if hasattr(block, "astype") else block


def _may_hide_fractions(x: da.Array) -> bool:
    """Whether integers that Dask computes make up `x`.

    Narrow ones below a cast to floats do not count: scratch would take several times the bytes for them.
    """
    if math.isnan(x.size):
        return x.dtype.kind in "biu"
    check_chunks("an argument", math.prod(x.numblocks))
    least = x.dtype.itemsize if x.dtype.kind in "fc" else 0

    def holds_integers(operand: Any) -> bool:
        return any(
            source.dtype.kind in "biu"
            and source.dtype.itemsize >= least
            and math.prod(source.shape) >= x.size
            for source in operand.blocks
            if source.lazy and recipe_behind(source) is None
        )

    return holds_integers(operand := trace(x)) and holds_integers(*expanded([operand]))
