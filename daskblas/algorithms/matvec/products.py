"""A piece of a matrix times a few vectors, and the piece's share of the diagonal blocks."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.kernels.backend import HOST, Array, Backend
from daskblas.kernels.cpu.blas import flops_per_term

_copies: dict[tuple[int, Backend], Array] = {}


def kept_on(backend: Backend, tile: NDArray[Any]) -> Array:
    """A tile that never changes, on `backend`. Dask holds the host's, and the copy lasts as long."""
    key = id(tile), backend
    if key not in _copies and (copy := backend.put(tile)) is not tile:
        _copies[key] = copy
        weakref.finalize(tile, _copies.pop, key, None).atexit = False
    return _copies.get(key, tile)


def add_product(total: Array, a: Array, x: Array, slab: int, backend: Backend = HOST) -> None:
    """total += a·x. If `a` has another dtype than `x`, it is cast `slab` elements at a time."""
    unit = a.shape
    if a.dtype != x.dtype:
        step = 1 if a.strides[0] >= a.strides[1] else -1
        along = min(a.shape[::step][1], slab)
        unit = (slab // along, along)[::step]
    with backend.working(flops_per_term(x.dtype) * a.size * x.shape[1]), np.errstate(all="ignore"):
        for box in g.boxes(g.regular_grid(a.shape, unit)):
            rows, cols = g.within(box, g.whole(a.shape))
            total[rows] += a[rows, cols].astype(x.dtype, copy=False) @ x[cols]


def diagonal_rows(box: g.Box, block_size: int) -> range:
    """The rows in which `box` meets a diagonal block.

    >>> diagonal_rows((range(0, 10), range(5, 7)), 4)
    range(4, 8)
    """
    rows, cols = box
    first, stop = cols.start // block_size, g.ceil_div(cols.stop, block_size)
    return range(max(rows.start, first * block_size), min(rows.stop, stop * block_size))


def copy_diagonal_blocks(band: NDArray[Any], band_rows: range, values: NDArray[Any], box: g.Box) -> None:
    """`values` is `box` of a matrix. Each row of `band` is the part of a row that lies in its block."""
    size = band.shape[1]
    met = diagonal_rows(box, size)
    for start in range(met.start // size * size, met.stop, size):
        shared = tuple(range(max(span.start, start), min(span.stop, start + size)) for span in box)
        band[g.within(shared, (band_rows, range(start, start + size)))] = values[g.within(shared, box)]
