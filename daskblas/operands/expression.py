"""Operands: element-wise expressions over views of sources.

Transposes, slices and broadcasts are pushed down into the leaves. So any box of an operand can be
evaluated from the same box of each leaf, and two operands that compare equal have equal values.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from daskblas.core.grid import Box, Grid, Shape, refine, whole
from daskblas.core.layout import Footprint
from daskblas.core.units import Units
from daskblas.operands.source import Namer, Source
from daskblas.operands.sources.blocks import Blocks

T = TypeVar("T")

CONJUGATE = "numpy.conjugate"
CAST = "astype astype_dtype="
"""How the label of a cast begins."""
_COMPUTED_AT_ONCE = 2**20  # elements
_READ_AT_ONCE = 2**22
_CHUNKS_AT_ONCE = 6


class Pick(NamedTuple):
    """How a view indexes one axis below it: start + step · i, where i is the index on the view's `axis`.

    With `axis` None the index is just `start`.
    """

    axis: int | None
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class SourceView:
    """A source, sliced, transposed or broadcast, with one pick for each of its axes. A leaf of an operand."""

    source: Source
    picks: tuple[Pick, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    @property
    def axes(self) -> list[int]:
        """The operand axes along which the leaf varies, in the source's order."""
        return [pick.axis for pick in self.picks if pick.axis is not None]

    def source_box(self, box: Box) -> Box:
        """The part of the source under `box`, ascending."""
        spans = []
        for axis, start, step in self.picks:
            span = range(1) if axis is None else box[axis]
            below = range(start + step * span.start, start + step * span.stop, step * span.step)
            spans.append(below[:: np.sign(step)])
        return tuple(spans)

    def units(self, axes: Sequence[Units], shape: Shape) -> tuple[Units, ...]:
        """The units of the source's `axes`, under an operand of `shape`."""
        found = list(map(Units.broadcast, shape))
        for (axis, start, step), units in zip(self.picks, axes, strict=True):
            if axis is not None:
                found[axis] = units.sliced(range(start, start + step * shape[axis], step))
        return tuple(found)

    def footprint(self, below: Footprint, shape: Shape) -> Footprint:
        """A footprint of the source, under an operand of `shape`."""
        item, requests = below.item_bytes, below.requests
        for (axis, start, _), units in zip(self.picks, below.axes, strict=True):
            if axis is None:
                [count], [length] = units.along((start, start + 1))
                item, requests = item * float(length), requests * float(count)
        return replace(below, axes=self.units(below.axes, shape), item_bytes=item, requests=requests)


@dataclass(frozen=True)
class Scalar:
    """A constant. It is compared and described by `text`, which tells its type too."""

    text: str
    value: Any = field(compare=False)

    @classmethod
    def of(cls, value: Any) -> Scalar:
        if isinstance(value, np.ndarray | np.generic):
            return cls(f"{value.dtype.str}:{value.tobytes().hex()}", value.copy())
        return cls(repr(value), value)


@dataclass(frozen=True)
class Apply:
    """A pure element-wise function. `label` names it and its keywords, the same in every process."""

    label: str
    args: tuple[Expression, ...]
    dtype: np.dtype[Any]
    function: Callable[..., Any] = field(compare=False, repr=False)
    axes: tuple[int, ...] = ()
    """If there are any, the function is a reduction along these axes. Only `Spanned` has such nodes."""


Expression = SourceView | Scalar | Apply


@dataclass(frozen=True)
class Operand:
    """An array as a tree of element-wise functions, whose leaves are views of sources, and scalars."""

    root: Expression
    shape: Shape
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, source: Source) -> Operand:
        shape = source.shape
        picks = tuple(Pick(None if n == 1 else axis) for axis, n in enumerate(shape))
        return cls(SourceView(source, picks), shape, source.dtype)

    @classmethod
    def full(cls, shape: Shape, value: int, dtype: np.dtype[Any]) -> Operand:
        return cls(Scalar.of(np.full((), value, dtype)), shape, dtype)

    def __repr__(self) -> str:
        return f"<operand {self.shape} {self.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Operand, (self.root, self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nodes(self) -> list[Expression]:
        """The distinct nodes, each after its arguments."""
        return list(dict.fromkeys(walk(self.root)))

    @property
    def leaves(self) -> list[SourceView]:
        return [node for node in self.nodes if isinstance(node, SourceView)]

    @cached_property
    def sources(self) -> list[Source]:
        """The distinct sources at any depth, each after those that it is computed from."""
        found: dict[Source, None] = {}
        for leaf in self.leaves:
            found |= dict.fromkeys(source for x in leaf.source.operands for source in x.sources)
            found[leaf.source] = None
        return list(found)

    @property
    def blocks(self) -> list[Blocks]:
        return [source for source in self.sources if isinstance(source, Blocks)]

    @cached_property
    def footprints(self) -> tuple[Footprint, ...]:
        return tuple(leaf.footprint(f, self.shape) for leaf in self.leaves for f in leaf.source.footprints)

    @cached_property
    def main(self) -> SourceView | None:
        """The leaf that decides how the operand is cut: the heaviest one that is not broadcast."""
        whole = [leaf for leaf in self.leaves if not self.is_broadcast(leaf)]
        return max(whole, key=lambda leaf: leaf.source.weight, default=None)

    @cached_property
    def units(self) -> tuple[Units, ...]:
        """For each axis, the parts that are best read at once: as a rule, the chunks of `main`."""
        if self.main is not None:
            return self.main.units(self.main.source.units, self.shape)
        options = [leaf.units(leaf.source.units, self.shape) for leaf in self.leaves]
        finest = (max([(0, n), *(x[i].edges for x in options)], key=len) for i, n in enumerate(self.shape))
        return tuple(map(Units.of, refine(tuple(finest), _COMPUTED_AT_ONCE)))

    @cached_property
    def pieces(self) -> Grid:
        """The boxes to read it in: `units`, cut smaller where that is free or they hold many chunks."""
        fetched = self.main.source.fetched_size if self.main else 0
        return refine(tuple(x.edges for x in self.units), max(_READ_AT_ONCE, _CHUNKS_AT_ONCE * fetched))

    def is_broadcast(self, leaf: SourceView) -> bool:
        return len(leaf.axes) < sum(n > 1 for n in self.shape)

    @property
    def is_view(self) -> bool:
        """Whether a source can be read straight into the destination."""
        return isinstance(self.root, SourceView) and not self.is_broadcast(self.root)

    @property
    def is_view_on_device(self) -> bool:
        """Whether it can be read straight into a CuPy array, with nothing passing through the host."""
        source = self.root.source if isinstance(self.root, SourceView) and self.is_view else None
        return isinstance(source, Blocks) and source.on_device and not source.staged_as

    def view(self, picks: Sequence[Pick], shape: Shape) -> Operand:
        """A view of `shape`, with one pick for each present axis. An axis that no pick names is broadcast."""

        def compose(inner: Pick) -> Pick:
            if inner.axis is None:
                return inner
            axis, start, step = picks[inner.axis]
            start = inner.start + inner.step * start
            is_fixed = axis is None or shape[axis] == 1
            return Pick(None, start) if is_fixed else Pick(axis, start, inner.step * step)

        root = _map_leaves(self.root, lambda leaf: SourceView(leaf.source, tuple(map(compose, leaf.picks))))
        return Operand(root, shape, self.dtype)

    def part(self, box: Box) -> Operand:
        return self.view([Pick(axis, s.start, s.step) for axis, s in enumerate(box)], tuple(map(len, box)))

    def transpose(self, axes: Sequence[int]) -> Operand:
        """As `numpy.transpose`; axes of length 1 may be left out."""
        picks = [Pick(axes.index(axis) if axis in axes else None) for axis in range(len(self.shape))]
        return self.view(picks, tuple(self.shape[axis] for axis in axes))

    def broadcast_to(self, shape: Shape) -> Operand:
        offset = len(shape) - len(self.shape)
        picks = [Pick(None if n == 1 else offset + axis) for axis, n in enumerate(self.shape)]
        return self.view(picks, shape)

    def conjugate(self) -> Operand:
        if self.dtype.kind != "c":
            return self
        if isinstance(self.root, Apply) and self.root.label == CONJUGATE:
            return replace(self, root=self.root.args[0])
        return replace(self, root=Apply(CONJUGATE, (self.root,), self.dtype, np.conjugate))

    def with_leaves(self, change: Callable[[SourceView], Expression]) -> Operand:
        return replace(self, root=_map_leaves(self.root, change))

    @cached_property
    def has_keys(self) -> bool:
        """Whether a task that reads it may depend on other tasks."""
        return any(leaf.source.fixed_keys != () for leaf in self.leaves)

    def keys(self, box: Box) -> list[Any]:
        """The Dask keys that reading `box` needs."""
        return [key for leaf in self.leaves for key in leaf.source.keys(leaf.source_box(box))]

    @cached_property
    def blocks_used(self) -> dict[str, set[Shape]]:
        """By their array's name, the indices of the blocks that it reads and that are not staged."""
        found: dict[str, set[Shape]] = {x.token: set() for x in self.blocks}
        for key in self.keys(whole(self.shape)) if found and self.size else ():
            if isinstance(key, tuple):
                found[key[0]].add(key[1:])
        return found

    def under(self, box: Box) -> Iterator[tuple[Source, Box]]:
        """What reading `box` reads of the sources that are not derived."""
        for leaf in self.leaves:
            if not leaf.source.is_derived:
                yield leaf.source, leaf.source_box(box)
            for operand, part in leaf.source.below(leaf.source_box(box)):
                yield from operand.under(part)

    def describe(self, name_of: Namer) -> list[Any]:
        """As JSON. Stored fingerprints hash this, so its form must not change (docs/formats.md)."""

        def described(node: Expression) -> Any:
            if isinstance(node, SourceView):
                return [name_of(node.source), node.picks]
            if isinstance(node, Scalar):
                return node.text
            return [node.label, node.dtype.str, *map(described, node.args)]

        return [self.shape, self.dtype.str, described(self.root)]


def with_item(items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    """`items` with `item` at `index`."""
    return (*items[:index], item, *items[index + 1 :])


def walk(node: Expression) -> Iterator[Expression]:
    """Every node after its arguments, as often as it is used."""
    if isinstance(node, Apply):
        for arg in node.args:
            yield from walk(arg)
    yield node


def substituted(
    operands: Sequence[Operand], change: Callable[[Source], Source | Operand | None]
) -> list[Operand]:
    """With each source replaced by what `change` gives. Where that is None, its own operands are changed."""

    @cache
    def new_source(source: Source) -> Source | Operand:
        if (found := change(source)) is not None:
            return found
        below = list(map(new_operand, source.operands))
        return source if all(map(operator.is_, below, source.operands)) else source.with_operands(below)

    def new_operand(operand: Operand) -> Operand:
        def new_leaf(leaf: SourceView) -> Expression:
            found = new_source(leaf.source)
            if isinstance(found, Operand):
                return found.view(leaf.picks, operand.shape).root
            return SourceView(found, leaf.picks)

        same = all(new_source(x.source) == x.source for x in operand.leaves)
        return operand if same else operand.with_leaves(new_leaf)

    return list(map(new_operand, operands))


def _map_leaves(node: Expression, change: Callable[[SourceView], Expression]) -> Expression:
    if isinstance(node, Apply):
        return replace(node, args=tuple(_map_leaves(arg, change) for arg in node.args))
    return change(node) if isinstance(node, SourceView) else node
