"""An array whose blocks a task makes by running Dask's own tasks for them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas._compat.tasks import is_blockwise_reshape
from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Footprint
from daskblas.core.meter import holding
from daskblas.operands.expression import Operand
from daskblas.operands.reading import read
from daskblas.operands.source import ON_CLIENT, Inputs, Namer
from daskblas.operands.sources.blocks import checked_block
from daskblas.operands.sources.derived import Derived, reading_bytes


class BlockTasks(NamedTuple):
    """How one block is made: read some blocks of the operands, then run tasks. The last gives the block."""

    reads: list[tuple[Any, int, Shape]]
    """The Dask key of each, the number of its operand, and its index there."""
    tasks: list[tuple[Any, Any]]
    """Keys and their tasks, each after those that it needs."""


@dataclass(frozen=True, eq=False)
class Replayed(Derived):
    """All its tasks are pure, and `recipe` is their digest.

    `grids` cuts each of `operands` into Dask's blocks, as `blocks` does for this array. Some may be empty.
    """

    grids: tuple[Grid, ...]
    name: str
    recipe: str
    blocks: Grid
    dtype: np.dtype[Any] = field()
    by_block: Mapping[Shape, BlockTasks] = field(repr=False, metadata=ON_CLIENT)

    @property
    def label(self) -> str:
        return f"Dask's {self.name}"

    def describe(self, name_of: Namer) -> list[Any]:
        operands = [x.describe(name_of) for x in self.operands]
        return ["replayed", self.recipe, self.blocks, self.dtype.str, operands]

    @property
    def attachment(self) -> Any:
        return self.by_block

    @cached_property
    def grid(self) -> Grid:
        return _without_empty(self.blocks)

    @property
    def fetched_size(self) -> int:
        return math.prod(g.largest(self.blocks))

    @property
    def weight(self) -> float:
        return self.nbytes

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        """What the blocks read is taken to be spread evenly over them."""
        reads = Counter(number for x in self.by_block.values() for _, number, _ in x.reads)
        found = [Footprint(self.token, self.units, self.dtype.itemsize, requests=0, computed=True)]
        for number, (operand, grid) in enumerate(zip(self.operands, self.grids, strict=True)):
            times, cuts = reads[number] / g.count(grid), _without_empty(grid)
            for f in operand.footprints:
                units, volume, _ = f.reach(range(len(cuts)), cuts)
                item = times * volume * f.item_bytes / math.prod(self.shape)
                requests = times * units * f.requests / g.count(self.grid)
                found.append(replace(f, axes=self.units, item_bytes=item, requests=requests))
        return found

    @cached_property
    def piece_bytes(self) -> int:
        """Twice the inputs and the block, for what the tasks make on their way."""
        pairs = list(zip(self.operands, self.grids, strict=True))
        sizes = [math.prod(g.largest(grid)) * x.dtype.itemsize for x, grid in pairs]
        given = max(sum(sizes[number] for _, number, _ in x.reads) for x in self.by_block.values())
        reading = max((reading_bytes(x, 0, grid) for x, grid in pairs), default=0)
        return 2 * (given + self.fetched_size * self.dtype.itemsize) + reading

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        for index, _, _ in g.overlaps(self.blocks, box):
            for _, number, block in self.by_block[index].reads:
                yield self.operands[number], g.part(self.grids[number], block)

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        by_block = self.attached(inputs)

        def fill(overlap: g.Overlap) -> None:
            (index, inside, place), values = overlap, {}
            if self._read_in_place(by_block[index], out[g.as_view(place)], inputs):
                return
            with holding(self.piece_bytes):
                for key, number, block in by_block[index].reads:
                    operand, part = self.operands[number], g.part(self.grids[number], block)
                    values[key] = np.empty(g.shape_of(part), operand.dtype)
                    if values[key].size:
                        read(operand, part, values[key], inputs)
                for key, task in by_block[index].tasks:
                    values[key] = task(values)
                shape = g.shape_of(g.part(self.blocks, index))
                out[g.as_view(place)] = checked_block(values[key], key, self.dtype, shape)[g.as_view(inside)]

        self.each(fill, g.overlaps(self.blocks, box), lanes)

    def _read_in_place(self, block: BlockTasks, out: NDArray[Any], inputs: Inputs) -> bool:
        """If the block is only another one reshaped, and `out` can be seen in that shape, read it there."""
        if len(block.reads) != 1 or len(block.tasks) != 1 or not is_blockwise_reshape(block.tasks[0][1]):
            return False
        [(_, number, index)] = block.reads
        part = g.part(self.grids[number], index)
        if out.size != g.size_of(part) or out.strides[-1:] != (out.itemsize,):
            return False
        if is_view := np.may_share_memory(view := out.reshape(g.shape_of(part)), out):
            read(self.operands[number], part, view, inputs)
        return is_view


def _without_empty(grid: Grid) -> Grid:
    return tuple(tuple(dict.fromkeys(edges)) for edges in grid)
