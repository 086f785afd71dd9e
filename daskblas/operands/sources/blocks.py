"""The blocks of a dask array, as dependencies of a task or in scratch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas._compat.dask import short_name
from daskblas.core.grid import Box, Grid, Shape, as_view, count, largest, overlaps, part, shape_of
from daskblas.core.layout import Footprint
from daskblas.errors import DtypeError, ShapeError
from daskblas.kernels.cuda.backend import is_device_array, on_device, on_host
from daskblas.operands.source import ON_CLIENT, Inputs, Source
from daskblas.operands.sparse.csr import densified, is_sparse
from daskblas.storage.lanes import for_each


@dataclass(frozen=True, eq=False)
class Blocks(Source):
    """An array that Dask computes, once. `token` is its name in `graph`."""

    token: str
    grid: Grid = field(repr=False)
    dtype: np.dtype[Any]
    lazy: bool
    """False if the blocks are in memory already, here or on the workers."""
    graph: Any = field(default=None, repr=False, metadata=ON_CLIENT)
    staged_as: str | None = None
    """If the blocks go through scratch, the key of the task that lists them there."""
    on_device: bool = False
    """The blocks are CuPy arrays."""
    copies: int = 1
    """A worker needs room for this many times a task's blocks, if those of the next are made meanwhile."""

    @cached_property
    def identity(self) -> Any:
        return self.token, self.staged_as, self.copies

    @property
    def label(self) -> str:
        name = short_name(self.token)
        return f"a {name}" if self.graph is None else f"the dask array {name!r}"

    @property
    def layer(self) -> Any:
        """The layer of `graph` that makes the blocks, if there is one."""
        return None if self.graph is None else layer_of(self.graph, self.token)

    @property
    def block_bytes(self) -> int:
        return math.prod(largest(self.grid)) * self.dtype.itemsize

    @property
    def fetched_size(self) -> int:
        return 0 if self.staged_as is None else math.prod(largest(self.grid))

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        held, buffer = (self.copies, 0) if self.staged_as is None else (0, 2 * self.block_bytes)
        return [Footprint(self.token, self.units, self.dtype.itemsize, held, buffer)]

    def block_shape(self, index: Shape) -> Shape:
        return shape_of(part(self.grid, index))

    def bytes_of(self, index: Shape) -> int:
        return math.prod(self.block_shape(index)) * self.dtype.itemsize

    def storable(self, index: Shape, block: Any) -> NDArray[Any]:
        """What is written to scratch for a block that Dask has computed."""
        values = checked_block(block, (self.token, *index), self.dtype, self.block_shape(index))
        return values.astype(self.dtype, copy=False)

    @cached_property
    def fixed_keys(self) -> tuple[Any, ...] | None:
        if self.staged_as is not None:
            return (self.staged_as,)
        return ((self.token, *[0] * len(self.grid)),) if count(self.grid) == 1 else None

    def keys(self, box: Box) -> Iterable[Any]:
        return self.fixed_keys or [(self.token, *index) for index, _, _ in overlaps(self.grid, box)]

    def _held(self, index: Shape, inputs: Inputs) -> Any:
        return _checked(inputs[key := (self.token, *index)], key, self.dtype, self.block_shape(index))

    def lend(self, box: Box, inputs: Inputs) -> NDArray[Any] | None:
        """A view of the box, if it lies within one plain block that the task holds."""
        parts = list(islice(overlaps(self.grid, box), 2))
        if self.staged_as is not None or len(parts) != 1:
            return None
        [(index, inside, _)] = parts
        block = self._held(index, inputs)
        is_plain = isinstance(block, np.ndarray) and block.dtype == self.dtype and block.flags.forc
        return block[as_view(inside)] if is_plain else None

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        if self.staged_as is None:
            for index, inside, place in overlaps(self.grid, box):
                values = self._held(index, inputs)[as_view(inside)]
                if is_device_array(values) != is_device_array(out):
                    values = on_host(values) if is_device_array(values) else on_device(values)
                out[as_view(place)] = values
            return
        saved, parts = inputs[self.staged_as], list(overlaps(self.grid, box))

        def load(overlap: Any) -> None:
            index, inside, place = overlap
            saved[index].read(self.block_shape(index), self.dtype, inside, out[as_view(place)])

        for_each(load, parts, 1 if parts and saved[parts[0][0]].scratch.folder.is_local else lanes)


def layer_of(graph: Any, name: Any) -> Any:
    """The layer as Dask made it, also where daskblas has wrapped it to keep its annotations; or None."""
    layer = graph.layers.get(name)
    return getattr(layer, "original", layer)


def checked_block(block: Any, key: Any, dtype: np.dtype[Any], shape: Shape | None = None) -> NDArray[Any]:
    """The block as a NumPy array, or an error if it is not what its array claims."""
    return on_host(_checked(block, key, dtype, shape))


def _checked(block: Any, key: Any, dtype: np.dtype[Any], shape: Shape | None) -> Any:
    """Dask takes an array's word for its blocks. A block that differs would be cut or cast silently."""
    block = block if is_device_array(block) else _plain(block, key)
    # Functions in map_blocks often give double precision under the name of single: that is only rounding.
    if not np.can_cast(block.dtype, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        block = _cast_exactly(block, key, dtype)
    if shape is not None and block.shape != shape:
        raise ShapeError(f"block {key} has shape {block.shape}, but its array claims {shape}")
    return block


def _plain(block: Any, key: Any) -> NDArray[Any]:
    """Other kinds of block hide behind a plain `meta`: netCDF4 gives masked arrays even with no mask."""
    if np.ma.is_masked(block):
        raise DtypeError(
            f"block {key} has masked entries, and its mask would be lost: fill it first (ma.filled)"
        )
    if is_sparse(block):
        return densified(block, f"block {key}")
    library = type(block).__module__.partition(".")[0]
    if library == "pandas" or isinstance(block, np.ndarray | np.generic | int | float | complex):
        return np.asarray(block)
    raise DtypeError(
        f"block {key} is a {type(block).__name__}, but daskblas needs plain NumPy or CuPy blocks"
    )


def _cast_exactly(block: Any, key: Any, dtype: np.dtype[Any]) -> Any:
    """The block in the declared dtype, if that changes none of its values."""
    with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
        cast = (block.real if block.dtype.kind == "c" else block).astype(dtype)
        if block.dtype.kind in "biufcO" and ((cast == block) | ((cast != cast) & (block != block))).all():
            return cast
    raise DtypeError(
        f"block {key} has dtype {block.dtype}, but its array claims {dtype}, which cannot hold its values: "
        "declare the right dtype where the array is made"
    )
