"""Reductions along some axes, such as x.mean(1), and expressions that use them, such as x − x.mean(1)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import SLAB, Footprint
from daskblas.core.meter import holding
from daskblas.kernels.reductions import Reduction
from daskblas.operands.expression import Apply, Expression, Operand, Pick, SourceView, substituted
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import memory_order, read, slab_shape, values_of
from daskblas.operands.source import ON_CLIENT, Inputs, Namer, Source
from daskblas.operands.sources.derived import Derived, by_pieces, reading_bytes
from daskblas.operands.sources.gathered import Gathered

_REDUCING_BYTES = 17  # for each element: a mask of NaN, and two copies
SHRINKS = 8
"""An array that is this many times smaller than what it is made of is worth computing once."""


class _Spanning(Derived):
    """A source of which every element needs all of `operand` along `axes`."""

    axes: tuple[int, ...]

    @cached_property
    def order(self) -> Shape:
        return tuple(memory_order(self.operand))

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        return [(self.operand, self._widened(box))]

    def _widened(self, box: Box) -> Box:
        return tuple(range(n) if i in self.axes else box[i] for i, n in enumerate(self.operand.shape))


@dataclass(frozen=True, eq=False)
class Reduced(_Spanning):
    """A reduction of `operand`. It keeps the reduced axes, with length 1."""

    reduction: Reduction
    by_dask: Operand | None = field(default=None, repr=False, metadata=ON_CLIENT)
    """The same values, as the blocks that Dask would compute."""
    is_repeated: bool = False
    """Whether the expression above uses each of its elements many times."""

    _SENT = (*Derived._SENT, "_pieces")

    @property
    def axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.reduction.axes

    @property
    def label(self) -> str:
        return f"a {self.reduction.kind}"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reduction.dtype

    @property
    def is_small(self) -> bool:
        """Whether it is worth computing once and keeping, rather than again in every task."""
        return self.is_repeated or math.prod(self.operand.shape[axis] for axis in self.axes) >= SHRINKS

    @cached_property
    def identity(self) -> Any:
        return self.token, self.is_repeated

    @property
    def weight(self) -> float:
        return self.nbytes if self.is_small else super().weight

    def describe(self, name_of: Namer) -> list[Any]:
        return ["reduced", self.operand.describe(name_of), self.reduction.describe()]

    @cached_property
    def _pieces(self) -> Grid:
        return self.operand.pieces

    @cached_property
    def grid(self) -> Grid:
        return tuple((0, 1) if i in self.axes else edges for i, edges in enumerate(self._pieces))

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        return [f.spanning(dict.fromkeys(self.axes, 1)) for f in by_pieces(self.operand)]

    @cached_property
    def piece_bytes(self) -> int:
        return working_bytes(self.operand, [self.reduction], self._pieces)

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        def fill(pair: tuple[Box, tuple[slice, ...]]) -> None:
            (part, place), reduction = pair, self.reduction
            pieces = g.pieces(self._pieces, self._widened(part))
            states = (reduction.partial(values_of(self.operand, piece, inputs)) for piece, _ in pieces)
            with holding(g.size_of(part) * reduction.state_bytes):
                out[g.as_view(place)] = reduction.finished(reduce(reduction.merged, states))

        self.each(fill, g.pieces(self.grid, box), lanes)


def working_bytes(operand: Operand, reductions: Sequence[Reduction], pieces: Grid) -> int:
    """The memory for reading one piece and adding it to the states of these reductions."""
    shape, item = g.largest(pieces), operand.dtype.itemsize
    states = sum(
        math.prod(g.reduced(shape, x.axes)) * (x.state_bytes if x.dtype.kind in "fc" else x.dtype.itemsize)
        for x in reductions
    )
    copies = max(
        x.skips_nan * (1 + item) + (x.kind == "var") * 2 * max(item, x.dtype.itemsize) for x in reductions
    )
    return reading_bytes(operand, 1, pieces) + copies * math.prod(shape) + 3 * states


@dataclass(frozen=True, eq=False)
class Spanned(_Spanning):
    """An expression, such as x − x.mean(1), that takes its reductions from the region that it has read."""

    axes: tuple[int, ...]

    label = "a reduction along an axis that the task spans"

    def describe(self, name_of: Namer) -> list[Any]:
        return ["spanned", self.operand.describe(name_of)]

    @cached_property
    def grid(self) -> Grid:
        edges = [axis.edges for axis in self.operand.units]
        return tuple((0, x[-1]) if i in self.axes else x for i, x in enumerate(edges))

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        lengths = {axis: self.shape[axis] for axis in self.axes}
        return [f.spanning(lengths) for f in by_pieces(self.operand, self.grid)]

    @cached_property
    def piece_bytes(self) -> int:
        slab = math.prod(slab_shape(self.operand, g.largest(self.grid)))
        longer = max(0, slab - SLAB) * layout_of(self.operand, "").temporary_item_bytes
        return reading_bytes(self.operand, 0, self.grid) + longer + slab * _REDUCING_BYTES

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        """Plans are chosen so that boxes span the axes. Any other box takes a whole piece of memory more."""
        for part, place in g.pieces(self.grid, box):
            if (wide := self._widened(part)) == part:
                read(self.operand, part, out[g.as_view(place)], inputs, lanes)
                continue
            cuts = [
                slice(s.start, s.stop, s.step) if i in self.axes else slice(None) for i, s in enumerate(part)
            ]
            with holding(g.size_of(wide) * self.dtype.itemsize):
                out[g.as_view(place)] = values_of(self.operand, wide, inputs, lanes)[g.as_view(cuts)]


def with_repeats_marked(operand: Operand, is_repeated: bool = False) -> Operand:
    """Set `is_repeated` in the reductions that `operand` broadcasts, or repeats by a list of indices."""

    def marked(leaf: SourceView) -> SourceView:
        source, again = leaf.source, is_repeated or operand.is_broadcast(leaf)
        if isinstance(source, Reduced):
            source, again = replace(source, is_repeated=again), False
        elif isinstance(source, Gathered):
            again |= math.prod(source.shape) >= 2 * source.operand.size
        if source.operands:
            source = source.with_operands([with_repeats_marked(x, again) for x in source.operands])
        return SourceView(source, leaf.picks)

    has_short = any(isinstance(source, Reduced) and not source.is_small for source in operand.sources)
    return operand.with_leaves(marked) if has_short else operand


def with_spans(operands: Sequence[Operand]) -> list[Operand]:
    """Make a `Spanned` source of each expression that reduces an array which it also reads directly."""

    def below(source: Source) -> Source | None:
        if not source.operands or (isinstance(source, Reduced) and source.is_small):
            return source
        inner = with_spans(source.operands)
        return source if inner == list(source.operands) else source.with_operands(inner)

    return substituted([_spanned(x) for x in operands], below)


def _spanned(operand: Operand) -> Operand:
    read_anyway = {leaf for leaf in operand.leaves if not operand.is_broadcast(leaf)}

    def along(leaf: SourceView) -> Expression:
        """A broadcast reduction as a step of the expression, if its input lines up with a direct read."""
        source = leaf.source
        if not (isinstance(source, Reduced) and operand.is_broadcast(leaf)):
            return leaf
        shape, reduced = source.operand.shape, [i for i in source.axes if source.operand.shape[i] > 1]
        free = [i for i, n in enumerate(operand.shape) if n > 1 and i not in leaf.axes]
        for axes in itertools.permutations(free, len(reduced)) if reduced else ():
            if any(operand.shape[i] != shape[j] for i, j in zip(axes, reduced, strict=True)):
                continue
            picks = list(leaf.picks)
            for i, j in zip(axes, reduced, strict=True):
                picks[j] = Pick(i)
            if (inner := source.operand.view(picks, operand.shape)).main in read_anyway:
                reduction = replace(source.reduction, axes=tuple(sorted(axes)))
                args = (inner.with_leaves(along).root,)
                return Apply(str(reduction.describe()), args, reduction.dtype, reduction, reduction.axes)
        return leaf

    if any(isinstance(node, Apply) and node.axes for node in operand.nodes):
        return operand
    if any(leaf.source.is_sparse for leaf in read_anyway):  # `keeping_zeros` needs the reductions as leaves
        return operand
    found = operand.with_leaves(along)
    axes = sorted({axis for node in found.nodes if isinstance(node, Apply) for axis in node.axes})
    return Operand.of(Spanned((found,), tuple(axes))) if axes else operand
