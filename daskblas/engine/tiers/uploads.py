"""Large NumPy arrays that the client of a cluster writes to scratch, for tasks to read by region."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from daskblas.core.grid import Shape
from daskblas.core.machine import MOST_LANES
from daskblas.core.summary import Cost
from daskblas.operands.sources.blocks import Blocks, checked_block
from daskblas.storage.lanes import for_each
from daskblas.storage.scratch import Saved, Scratch, digest_of


@dataclass(frozen=True)
class Upload:
    """Calling it writes the blocks of `source` with these `indices` to `scratch`."""

    source: Blocks
    indices: Sequence[Shape]
    scratch: Scratch

    @cached_property
    def saved(self) -> dict[Shape, Saved]:
        """Where the blocks will be."""
        digests = {index: digest_of(self._block(index)) for index in self.indices}
        return {index: Saved(self.scratch, digest, digest) for index, digest in digests.items()}

    @property
    def cost(self) -> Cost:
        size = sum(math.prod(self.source.block_shape(index)) for index in self.indices)
        return Cost(bytes_written=size * self.source.dtype.itemsize, requests=len(self.indices))

    def __call__(self) -> None:
        lanes = 1 if self.scratch.folder.is_local else MOST_LANES
        for_each(lambda index: self.scratch.put(self._block(index)), self.indices, lanes)

    def _block(self, index: Shape) -> NDArray[Any]:
        source, key = self.source, (self.source.token, *index)
        block = checked_block(source.layer[key], key, source.dtype, source.block_shape(index))
        return block.astype(source.dtype, copy=False)
