"""Sparse matrices as dask arrays that claim NumPy blocks.

Much of `dask.array` fails on SciPy's blocks, or takes `*` for a matrix product. On these arrays all of it
works, and tracing finds the sparse matrix under it again. A block is made dense only if Dask computes it.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from dask.tokenize import tokenize

from daskblas.core.grid import ceil_div
from daskblas.operands.sliceable import as_dask
from daskblas.operands.sparse.compressed import Compressed, blocks_in_memory, in_memory
from daskblas.operands.sparse.csr import densified

_DENSE_BYTES = 2**25  # of a block
_MOST_BLOCKS = 2048
_MOST_HELD = 2**22  # entries in one block of a matrix in memory


def sparse_as_dask(source: Compressed, transposed: bool) -> da.Array:
    """Its blocks are whole stored rows."""
    m, n = source.shape
    rows = max(_DENSE_BYTES // (n * source.dtype.itemsize), ceil_div(m, _MOST_BLOCKS))
    array = as_dask(source, "sparse", (min(m, rows), n), blocks_in_memory(source))
    return array.T if transposed else array


def from_memory(value: Any, name: str, memory: int) -> da.Array:
    """A sparse array of SciPy or `sparse`, for tasks with this much memory."""
    if value.ndim != 2 or getattr(value, "fill_value", 0) != 0 or 0 in value.shape:
        return da.from_array(densified(value, name), -1 if 0 in value.shape else "auto")
    length = max(1, min(memory // 64 // (value.dtype.itemsize + 8), _MOST_HELD))
    return sparse_as_dask(*in_memory(value, name, length))


def with_dense_blocks(array: da.Array) -> da.Array:
    meta = np.empty((0,) * array.ndim, array.dtype)
    return array.map_blocks(densified, meta=meta, name=f"densified-{tokenize(array.name)}")
