"""The diagonal of an operand. Only the chunks that it crosses are read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid
from daskblas.core.layout import Footprint
from daskblas.core.units import Units
from daskblas.operands.expression import Operand
from daskblas.operands.reading import values_of
from daskblas.operands.source import Inputs, Namer
from daskblas.operands.sources.derived import Derived, by_pieces, reading_bytes


@dataclass(frozen=True, eq=False)
class Diagonal(Derived):
    """x[..., i, i] for an operand x whose last two axes are equally long. It is read in squares."""

    label = "a diagonal"

    def describe(self, name_of: Namer) -> list[Any]:
        return ["diagonal", self.operand.describe(name_of)]

    @cached_property
    def grid(self) -> Grid:
        *others, rows, cols = self.operand.pieces
        return (*others, tuple(sorted({*rows, *cols})))

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        found = []
        for f in by_pieces(self.operand, (*self.grid, self.grid[-1])):
            *others, down, across = f.axes
            rows, cols = (x.cut(tuple(sorted({*down.edges, *across.edges}))) for x in (down, across))
            squares = Units(rows.bounds, rows.lengths * cols.lengths, rows.counts * cols.counts)
            found.append(replace(f, axes=(*others, squares)))
        return found

    @cached_property
    def piece_bytes(self) -> int:
        return reading_bytes(self.operand, 1, (*self.grid, self.grid[-1]))

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        return ((self.operand, (*piece, piece[-1])) for piece, _ in g.pieces(self.grid, box))

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        def fill(pair: tuple[Box, tuple[slice, ...]]) -> None:
            piece, place = pair
            out[place] = np.diagonal(values_of(self.operand, (*piece, piece[-1]), inputs), 0, -2, -1)

        self.each(fill, g.pieces(self.grid, box), lanes)
