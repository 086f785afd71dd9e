"""A product over a short inner axis, which is quicker to compute again than to store."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Footprint
from daskblas.core.units import Units
from daskblas.operands.expression import Operand, Pick
from daskblas.operands.reading import values_of
from daskblas.operands.source import Inputs, Namer
from daskblas.operands.sources.derived import Derived, by_pieces, reading_bytes

_DEEPEST = 64
_LONGEST_PIECE = 2048


def thin_product(a: Operand, b: Operand, dtype: np.dtype[Any]) -> Operand | None:
    """a·bᵀ, if `a` and `b` are matrices that are far smaller than that."""
    if len(a.shape) != 2 or len(b.shape) != 2 or dtype.char not in "fdFD":
        return None
    (m, depth), (n, _) = a.shape, b.shape
    return Operand.of(Thin(a, b, dtype)) if 0 < depth <= min(_DEEPEST, min(m, n) // 4) else None


@dataclass(frozen=True, eq=False)
class Thin(Derived):
    a: Operand
    b: Operand
    dtype: np.dtype[Any]

    label = "a thin product"

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.a, self.b

    def with_operands(self, operands: Sequence[Operand]) -> Thin:
        return replace(self, a=operands[0], b=operands[1])

    def describe(self, name_of: Namer) -> list[Any]:
        return ["thin", self.a.describe(name_of), self.b.describe(name_of), self.dtype.str]

    @property
    def order(self) -> Shape:
        return 0, 1

    @property
    def fetched_size(self) -> int:
        return 0

    @cached_property
    def units(self) -> tuple[Units, ...]:
        return tuple(Units.of(g.refine(x.pieces[:1], _LONGEST_PIECE)[0]) for x in self.operands)

    def _pieces_of(self, side: int) -> Grid:
        return self.grid[side], (0, self.a.shape[1])

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        shape, pieces, found = (*self.shape, self.a.shape[1]), (*self.grid, (0, self.a.shape[1])), []
        for side, operand in enumerate(self.operands):
            for f in by_pieces(operand.view([Pick(side), Pick(2)], shape), pieces):
                [count], [length] = f.axes[2].along(pieces[2])
                found.append(
                    replace(f, axes=f.axes[:2], item_bytes=f.item_bytes * length, requests=f.requests * count)
                )
        return found

    @cached_property
    def piece_bytes(self) -> int:
        factors = sum(reading_bytes(x, 3, self._pieces_of(side)) for side, x in enumerate(self.operands))
        return factors + math.prod(g.largest(self.grid)) * self.dtype.itemsize

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        return [(x, (span, range(x.shape[1]))) for x, span in zip(self.operands, box, strict=True)]

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        for piece, place in g.pieces(self.grid, box):
            a, b = (
                values_of(x, part, inputs, lanes).astype(self.dtype, copy=False)
                for x, part in self.below(piece)
            )
            np.matmul(a, b.T, out=out[place])
