"""The numbers 0, 1, 2, ... An identity matrix is made by comparing them along its two axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.grid import Box, Grid
from daskblas.operands.source import Inputs, Source


@dataclass(frozen=True, eq=False)
class Counting(Source):
    length: int

    dtype = np.dtype(np.int64)
    label = "a range of numbers"
    has_stamp = True

    @property
    def token(self) -> str:
        return f"counting {self.length}"

    @property
    def grid(self) -> Grid:
        return ((0, self.length),)

    def stamp(self, boxes: Sequence[Box]) -> str:
        return self.token

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        out[...] = np.arange(box[0].start, box[0].stop, box[0].step)
