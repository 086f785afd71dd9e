"""A matrix that exists only as a function of its rows and columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Footprint
from daskblas.core.meter import holding
from daskblas.errors import UsageError
from daskblas.operands.source import ON_CLIENT, Inputs, Source
from daskblas.operands.sources.blocks import checked_block
from daskblas.storage.halting import halt_if_unwanted

_TEMPORARIES = 8  # blocks that the function is taken to hold at once
_PROBED = 8  # rows and columns


@dataclass(frozen=True, eq=False)
class Formula(Source):
    """Values come only from whole blocks of shape `block`, so that every task sees one matrix."""

    token: str
    function: Callable[[slice, slice], Any] = field(repr=False, metadata=ON_CLIENT)
    lengths: Shape
    dtype: np.dtype[Any]
    block: Shape
    user_stamp: str | None
    """Made from the `token` that was given to `from_function`, if one was."""

    label = "a formula"

    @cached_property
    def grid(self) -> Grid:
        return g.regular_grid(self.lengths, self.block)

    @property
    def attachment(self) -> Any:
        return self.function

    @property
    def fetched_size(self) -> int:
        return math.prod(self.block)

    @property
    def weight(self) -> float:
        return math.prod(self.shape) / 2  # less than any stored array's

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        return [Footprint(self.token, self.units, self.dtype.itemsize, requests=0, computed=True)]

    @property
    def piece_bytes(self) -> int:
        return _TEMPORARIES * math.prod(self.block) * self.dtype.itemsize

    @property
    def has_stamp(self) -> bool:
        return self.user_stamp is not None

    def stamp(self, boxes: Sequence[Box]) -> str | None:
        return self.user_stamp

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        function = self.attached(inputs)
        with holding(self.piece_bytes):
            for index, inside, place in g.overlaps(self.grid, box):
                halt_if_unwanted()
                out[place] = self._block(function, g.part(self.grid, index))[inside]
            if out.size:
                self._check_pure(function, tuple(span[:_PROBED] for span in g.part(self.grid, index)))

    def _block(self, function: Callable[[slice, slice], Any], box: Box) -> NDArray[Any]:
        rows, columns = (slice(span.start, span.stop) for span in box)
        name = f"[{rows.start}:{rows.stop}, {columns.start}:{columns.stop}] of the function"
        return checked_block(function(rows, columns), name, self.dtype, g.shape_of(box))

    def _check_pure(self, function: Callable[[slice, slice], Any], box: Box) -> None:
        first = self._block(function, box).copy()
        if not np.array_equal(first, self._block(function, box), equal_nan=True):
            raise UsageError(
                f"the function gave two values for the block at row {box[0].start}, column {box[1].start}: "
                "from_function needs a pure one, so seed it by the block's place, or use map_blocks"
            )
