"""A product over a short inner axis, which is quicker to compute again than to store."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid
from daskblas.core.layout import Footprint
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
    return Operand.of(Thin((a, b), dtype)) if 0 < depth <= min(_DEEPEST, min(m, n) // 4) else None


@dataclass(frozen=True, eq=False)
class Thin(Derived):
    """a·bᵀ for its two operands a and b."""

    dtype: np.dtype[Any] = field()

    label = "a thin product"
    fetched_size = 0

    def describe(self, name_of: Namer) -> list[Any]:
        return ["thin", *(x.describe(name_of) for x in self.operands), self.dtype.str]

    @cached_property
    def grid(self) -> Grid:
        return tuple(g.refine(x.pieces[:1], _LONGEST_PIECE)[0] for x in self.operands)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        """Those of each factor broadcast to (rows, columns, depth), with the depth then summed away."""
        pieces, found = (*self.grid, (0, self.operand.shape[1])), []
        for side, operand in enumerate(self.operands):
            for f in by_pieces(operand.view([Pick(side), Pick(2)], g.lengths(pieces)), pieces):
                [count], [length] = f.axes[2].along(pieces[2])
                item, requests = f.item_bytes * length, f.requests * count
                found.append(replace(f, axes=f.axes[:2], item_bytes=item, requests=requests))
        return found

    @cached_property
    def piece_bytes(self) -> int:
        factors = sum(
            reading_bytes(x, 3, (self.grid[i], (0, x.shape[1]))) for i, x in enumerate(self.operands)
        )
        return factors + math.prod(g.largest(self.grid)) * self.dtype.itemsize

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        return [(x, (span, range(x.shape[1]))) for x, span in zip(self.operands, box, strict=True)]

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        for piece, place in g.pieces(self.grid, box):
            factors = (values_of(x, part, inputs, lanes) for x, part in self.below(piece))
            a, b = map(methodcaller("astype", self.dtype, copy=False), factors)
            np.matmul(a, b.T, out=out[place])
