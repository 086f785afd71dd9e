"""Where an operand's elements come from: a zarr array, Dask's blocks, or those blocks in scratch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.errors import DtypeError, ShapeError
from daskblas.kernels.cuda import is_device_array, on_device, on_host
from daskblas.plan.grid import Box, Grid, Shape, as_view, largest, overlaps
from daskblas.storage.lanes import for_each
from daskblas.storage.reader import StoredArray

Inputs = Mapping[Any, Any]
"""The values of a task's dependencies, by key."""


@dataclass(frozen=True)
class Stored:
    token: str
    array: StoredArray = field(compare=False)

    @property
    def grid(self) -> Grid:
        return self.array.grid

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def keys(self, box: Box) -> list[Any]:
        return []

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        self.array.read(box, out, lanes)


@dataclass(frozen=True)
class Blocks:
    """The blocks of any dask array: computed once, by Dask. `token` is the array's name."""

    token: str
    grid: Grid = field(repr=False)
    dtype: np.dtype[Any]
    lazy: bool
    """False if the blocks are in memory already, here or on the workers."""
    graph: Any = field(default=None, compare=False, repr=False)
    """The array's graph. It stays on the client."""
    staged_as: str | None = None
    """If the blocks go through scratch, the key of the task that lists them there."""
    on_device: bool = False
    """The blocks are CuPy arrays."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, (self.token, self.grid, self.dtype, self.lazy, None, self.staged_as, self.on_device)

    @property
    def shape(self) -> Shape:
        return tuple(edges[-1] for edges in self.grid)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return math.prod(largest(self.grid)) * self.dtype.itemsize

    def block_shape(self, index: Shape) -> Shape:
        return tuple(edges[i + 1] - edges[i] for edges, i in zip(self.grid, index, strict=True))

    def staged(self, key: str) -> Blocks:
        return replace(self, staged_as=key)

    def keys(self, box: Box) -> list[Any]:
        if self.staged_as is not None:
            return [self.staged_as]
        return [(self.token, *index) for index, _, _ in overlaps(self.grid, box)]

    def lend(self, box: Box, inputs: Inputs) -> NDArray[Any] | None:
        """A view of the box, if it lies within one plain block that the task holds."""
        parts = list(islice(overlaps(self.grid, box), 2))
        if self.staged_as is not None or len(parts) != 1:
            return None
        [(index, inside, _)] = parts
        block = _checked(inputs[key := (self.token, *index)], key, self.dtype, self.block_shape(index))
        is_plain = isinstance(block, np.ndarray) and block.dtype == self.dtype and block.flags.forc
        return block[as_view(inside)] if is_plain else None

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        if self.staged_as is None:
            for index, inside, place in overlaps(self.grid, box):
                key = (self.token, *index)
                part = _checked(inputs[key], key, self.dtype, self.block_shape(index))[as_view(inside)]
                if is_device_array(part) != is_device_array(out):
                    part = on_host(part) if is_device_array(part) else on_device(part)
                out[as_view(place)] = part
            return
        scratch, names = inputs[self.staged_as]

        def load(part: Any) -> None:
            index, inside, place = part
            scratch.load(names[index], self.block_shape(index), self.dtype, inside, out[as_view(place)])

        for_each(load, overlaps(self.grid, box), 1 if scratch.folder.is_local else lanes)


Source = Stored | Blocks


def checked_block(block: Any, key: Any, dtype: np.dtype[Any], shape: Shape | None = None) -> NDArray[Any]:
    """The block as a NumPy array."""
    return on_host(_checked(block, key, dtype, shape))


def _checked(block: Any, key: Any, dtype: np.dtype[Any], shape: Shape | None) -> Any:
    """Dask takes an array's word for its blocks. A block that differs would be cut or cast silently."""
    plain = isinstance(block, np.ndarray | np.generic | int | float | complex)
    if plain and not isinstance(block, np.ma.MaskedArray):
        block = np.asarray(block)
    elif not is_device_array(block):
        raise DtypeError(
            f"block {key} is a {type(block).__name__}, but daskblas needs plain NumPy or CuPy blocks"
        )
    # Functions in map_blocks often give double precision under the name of single: that is only rounding.
    if not np.can_cast(block.dtype, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        raise DtypeError(f"block {key} has dtype {block.dtype}, but its array claims {dtype}")
    if shape is not None and block.shape != shape:
        raise ShapeError(f"block {key} has shape {block.shape}, but its array claims {shape}")
    return block
