"""Large NumPy arrays that the client of a cluster writes to scratch, for tasks to read by region."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from daskblas.operands.fingerprint import literal_values
from daskblas.operands.source import digest
from daskblas.operands.sources.blocks import Blocks, checked_block
from daskblas.plan.grid import Shape
from daskblas.plan.machine import MOST_LANES
from daskblas.plan.summary import Cost
from daskblas.storage.lanes import for_each
from daskblas.storage.scratch import Scratch


@dataclass(frozen=True)
class Upload:
    source: Blocks
    indices: Sequence[Shape]
    scratch: Scratch

    @cached_property
    def names(self) -> list[str]:
        """Those of the blocks in scratch."""
        return [digest(["upload", self.source.token, index])[:32] for index in self.indices]

    @property
    def cost(self) -> Cost:
        size = sum(math.prod(self.source.block_shape(index)) for index in self.indices)
        return Cost(bytes_written=size * self.source.dtype.itemsize, requests=len(self.indices))

    def __call__(self) -> None:
        source, blocks = self.source, literal_values(self.source) or {}

        def put(pair: tuple[Shape, str]) -> None:
            index, name = pair
            key = source.token, *index
            block = checked_block(blocks[key], key, source.dtype, source.block_shape(index))
            self.scratch.put(name, block.astype(source.dtype, copy=False))

        lanes = 1 if self.scratch.folder.is_local else MOST_LANES
        for_each(put, zip(self.indices, self.names, strict=True), lanes)
