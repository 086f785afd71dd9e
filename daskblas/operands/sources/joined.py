"""Operands one after the other along an axis: `concatenate`, `stack` and `block`."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core import units as u
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Footprint
from daskblas.core.units import Units
from daskblas.operands.expression import Expression, Operand, SourceView, with_item
from daskblas.operands.reading import memory_order, read
from daskblas.operands.source import Inputs, Namer, digest
from daskblas.operands.sources.derived import Derived, by_pieces, reading_bytes

_MOST_SENT = 32  # parts that travel with every task

_Parts = Sequence[tuple[Operand, Grid]]


@dataclass(frozen=True, eq=False)
class Joined(Derived):
    """Its operands are its parts along `axis`. None is empty, and all have one dtype."""

    axis: int

    label = "a concatenation"
    _SENT = (*Derived._SENT, "_edges")

    def describe(self, name_of: Namer) -> list[Any]:
        return ["joined", [x.describe(name_of) for x in self.operands], self.axis]

    @cached_property
    def _edges(self) -> g.Edges:
        return (0, *itertools.accumulate(x.shape[self.axis] for x in self.operands))

    @cached_property
    def _with_pieces(self) -> _Parts:
        return [(x, x.pieces) for x in self.operands]

    @property
    def attachment(self) -> _Parts | None:
        return self._with_pieces if len(self.operands) > _MOST_SENT else None

    @cached_property
    def fixed_keys(self) -> tuple[Any, ...] | None:
        return None if any(x.has_keys for x in self.operands) else super().fixed_keys

    def __getstate__(self) -> dict[str, Any]:
        sent = {"_with_pieces": self._with_pieces} if self.attachment is None else {"operands": ()}
        return super().__getstate__() | sent

    @cached_property
    def _heaviest(self) -> Operand:
        return max(self.operands, key=lambda x: (x.main is not None, x.size))

    @cached_property
    def order(self) -> Shape:
        return tuple(memory_order(self._heaviest))

    @cached_property
    def grid(self) -> Grid:
        along = u.joined([Units.of(x.pieces[self.axis]) for x in self.operands])
        return with_item(self._heaviest.pieces, self.axis, along.edges)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        """Footprints of parts that differ only along `axis` are merged, so many files are quick to plan."""
        kinds: dict[Any, dict[int, Footprint]] = defaultdict(dict)
        for number, part in enumerate(self.operands):
            seen: Counter[Any] = Counter()
            for f in by_pieces(part):
                across = tuple(x.signature for i, x in enumerate(f.axes) if i != self.axis)
                seen[kind := (across, f.item_bytes, f.held, f.requests, f.computed)] += 1
                kinds[kind, seen[kind]][number] = f
        return [self._merged(found) for found in kinds.values()]

    def _merged(self, found: dict[int, Footprint]) -> Footprint:
        first, axis = next(iter(found.values())), self.axis
        parts = enumerate(self.operands)
        along = u.joined([found[i].axes[axis] if i in found else u.unread(x.pieces[axis]) for i, x in parts])
        names = sorted({f.source for f in found.values()})
        name = names[0] if len(names) == 1 else digest(names)
        buffer = max(f.buffer_bytes for f in found.values())
        return replace(first, source=name, axes=with_item(first.axes, axis, along), buffer_bytes=buffer)

    @cached_property
    def piece_bytes(self) -> int:
        return max(reading_bytes(x, 0) for x in self.operands)

    def _pieces(self, parts: _Parts, box: Box) -> Iterator[tuple[Operand, Box, tuple[slice, ...]]]:
        """The pieces of the parts under `box`, each with its index in an array that holds `box`."""
        axis = self.axis
        for number, inside, place in g.axis_overlaps(self._edges, box[axis]):
            (part, pieces), span = parts[number], range(inside.start, inside.stop, inside.step)
            for piece, cuts in g.pieces(pieces, with_item(box, axis, span)):
                shifted = slice(place.start + cuts[axis].start, place.start + cuts[axis].stop)
                yield part, piece, with_item(cuts, axis, shifted)

    def part_under(self, leaf: SourceView, shape: Shape) -> Operand | None:
        """A view of it, in an operand of this shape, as a view of one part; None if it meets several."""
        met = list(g.axis_overlaps(self._edges, leaf.source_box(g.whole(shape))[self.axis]))
        if len(met) != 1:
            return None
        number, pick = met[0][0], leaf.picks[self.axis]
        picks = with_item(leaf.picks, self.axis, pick._replace(start=pick.start - self._edges[number]))
        return self.operands[number].view(picks, shape)

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        return ((part, piece) for part, piece, _ in self._pieces(self._with_pieces, box))

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        pieces = self._pieces(self.attached(inputs) or self._with_pieces, box)
        self.each(lambda x: read(x[0], x[1], out[x[2]], inputs), pieces, lanes)


def without_unused_parts(operand: Operand) -> Operand:
    """A slice within one part of a concatenation, as a slice of that part, so no other is computed."""

    def narrowed(leaf: SourceView) -> Expression:
        source = leaf.source
        if isinstance(source, Joined) and any(x.lazy for part in source.operands for x in part.blocks):
            part = source.part_under(leaf, operand.shape)
            return leaf if part is None else without_unused_parts(part).root
        return leaf

    has_join = operand.size and any(isinstance(leaf.source, Joined) for leaf in operand.leaves)
    return operand.with_leaves(narrowed) if has_join else operand
