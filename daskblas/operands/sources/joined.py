"""Operands one after the other along an axis: `concatenate`, `stack` and `block`."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core import units as u
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Footprint
from daskblas.core.units import Units
from daskblas.operands.expression import Operand
from daskblas.operands.reading import memory_order, read
from daskblas.operands.source import Inputs, Namer, digest
from daskblas.operands.sources.derived import Derived, by_pieces, reading_bytes

_MOST_SENT = 32  # parts that travel with every task

_Parts = Sequence[tuple[Operand, Grid]]


@dataclass(frozen=True, eq=False)
class Joined(Derived):
    """No part is empty, and all have one dtype."""

    parts: tuple[Operand, ...]
    axis: int

    label = "a concatenation"
    _SENT = (*Derived._SENT, "dtype", "_edges")

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.parts[0].dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.parts

    def with_operands(self, operands: Sequence[Operand]) -> Joined:
        return replace(self, parts=tuple(operands))

    def describe(self, name_of: Namer) -> list[Any]:
        return ["joined", [x.describe(name_of) for x in self.parts], self.axis]

    @cached_property
    def _edges(self) -> g.Edges:
        return (0, *itertools.accumulate(x.shape[self.axis] for x in self.parts))

    @cached_property
    def _with_pieces(self) -> _Parts:
        return [(x, x.pieces) for x in self.parts]

    @property
    def attachment(self) -> _Parts | None:
        return self._with_pieces if len(self.parts) > _MOST_SENT else None

    @cached_property
    def fixed_keys(self) -> tuple[Any, ...] | None:
        return None if any(x.has_keys for x in self.parts) else super().fixed_keys

    def __getstate__(self) -> dict[str, Any]:
        sent = {"_with_pieces": self._with_pieces} if self.attachment is None else {"parts": ()}
        return super().__getstate__() | sent

    @cached_property
    def _heaviest(self) -> Operand:
        return max(self.parts, key=lambda x: (x.main is not None, x.size))

    @cached_property
    def order(self) -> Shape:
        return tuple(memory_order(self._heaviest))

    @cached_property
    def units(self) -> tuple[Units, ...]:
        axes = list(map(Units.of, self._heaviest.pieces))
        axes[self.axis] = u.joined([Units.of(x.pieces[self.axis]) for x in self.parts])
        return tuple(axes)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        """Those that differ only along the axis become one, so that many files are quick to plan."""
        kinds: dict[Any, dict[int, Footprint]] = defaultdict(dict)
        for number, part in enumerate(self.parts):
            seen: Counter[Any] = Counter()
            for f in by_pieces(part):
                across = tuple(x.signature for i, x in enumerate(f.axes) if i != self.axis)
                seen[kind := (across, f.item_bytes, f.held, f.requests, f.computed)] += 1
                kinds[kind, seen[kind]][number] = f
        return [self._merged(found) for found in kinds.values()]

    def _merged(self, found: dict[int, Footprint]) -> Footprint:
        first, axis = next(iter(found.values())), self.axis
        along = [
            found[i].axes[axis] if i in found else u.unread(x.pieces[axis]) for i, x in enumerate(self.parts)
        ]
        names = sorted({f.source for f in found.values()})
        return replace(
            first,
            source=names[0] if len(names) == 1 else digest(names),
            axes=(*first.axes[:axis], u.joined(along), *first.axes[axis + 1 :]),
            buffer_bytes=max(f.buffer_bytes for f in found.values()),
        )

    @cached_property
    def piece_bytes(self) -> int:
        return max(reading_bytes(x, 0) for x in self.parts)

    def _pieces(self, parts: _Parts, box: Box) -> Iterator[tuple[Operand, Box, list[slice]]]:
        axis = self.axis
        for number, inside, place in g.axis_overlaps(self._edges, box[axis]):
            (part, pieces), span = parts[number], range(inside.start, inside.stop, inside.step)
            for piece, cuts in g.pieces(pieces, (*box[:axis], span, *box[axis + 1 :])):
                index = list(cuts)
                index[axis] = slice(place.start + cuts[axis].start, place.start + cuts[axis].stop)
                yield part, piece, index

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        return ((part, piece) for part, piece, _ in self._pieces(self._with_pieces, box))

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        pieces = self._pieces(self.attached(inputs) or self._with_pieces, box)
        self.each(lambda x: read(x[0], x[1], out[tuple(x[2])], inputs), pieces, lanes)
