"""Operands: element-wise expressions over views of sources.

Transposes, slices and broadcasts are pushed down into the leaves. So any box of an operand can be
evaluated from the same box of each leaf, and two operands that compare equal have equal values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskblas.operands.sources import Blocks, Source
from daskblas.plan.grid import Box, Shape

CONJUGATE = "numpy.conjugate"


class Pick(NamedTuple):
    """One axis below a view: its index is start + step · (index on `axis` of the view), or just start."""

    axis: int | None
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class Leaf:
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
            spans.append(range(start + step * span.start, start + step * span.stop, step)[:: np.sign(step)])
        return tuple(spans)


@dataclass(frozen=True)
class Scalar:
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
    args: tuple[Node, ...]
    dtype: np.dtype[Any]
    function: Callable[..., Any] = field(compare=False, repr=False)


Node = Leaf | Scalar | Apply


@dataclass(frozen=True)
class Operand:
    root: Node
    shape: Shape
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, source: Source) -> Operand:
        shape = tuple(edges[-1] for edges in source.grid)
        picks = tuple(Pick(None if n == 1 else axis) for axis, n in enumerate(shape))
        return cls(Leaf(source, picks), shape, source.dtype)

    @classmethod
    def full(cls, shape: Shape, value: int, dtype: np.dtype[Any]) -> Operand:
        return cls(Scalar.of(np.full((), value, dtype)), shape, dtype)

    def __repr__(self) -> str:
        return f"<operand {self.shape} {self.dtype}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nodes(self) -> list[Node]:
        """The distinct nodes, each after its arguments."""
        return list(dict.fromkeys(walk(self.root)))

    @property
    def leaves(self) -> list[Leaf]:
        return [node for node in self.nodes if isinstance(node, Leaf)]

    @property
    def blocks(self) -> list[Blocks]:
        return list(dict.fromkeys(leaf.source for leaf in self.leaves if isinstance(leaf.source, Blocks)))

    def is_broadcast(self, leaf: Leaf) -> bool:
        return len(leaf.axes) < sum(n > 1 for n in self.shape)

    @property
    def is_view(self) -> bool:
        """Whether a source can be read straight into the destination."""
        return isinstance(self.root, Leaf) and not self.is_broadcast(self.root)

    @property
    def is_view_on_device(self) -> bool:
        """Whether that destination may be a CuPy array, with nothing passing through the host."""
        return self.is_view and any(source.on_device and not source.staged_as for source in self.blocks)

    def view(self, picks: Sequence[Pick], shape: Shape) -> Operand:
        """A view of `shape`, with one pick for each present axis. An axis that no pick names is broadcast."""

        def compose(inner: Pick) -> Pick:
            if inner.axis is None:
                return inner
            axis, start, step = picks[inner.axis]
            start = inner.start + inner.step * start
            return (
                Pick(None, start)
                if axis is None or shape[axis] == 1
                else Pick(axis, start, inner.step * step)
            )

        root = _map_leaves(self.root, lambda leaf: Leaf(leaf.source, tuple(map(compose, leaf.picks))))
        return Operand(root, shape, self.dtype)

    def transpose(self, axes: Sequence[int]) -> Operand:
        """As `numpy.transpose`; axes of length 1 may be left out."""
        picks = [Pick(axes.index(axis) if axis in axes else None) for axis in range(len(self.shape))]
        return self.view(picks, tuple(self.shape[axis] for axis in axes))

    def broadcast_to(self, shape: Shape) -> Operand:
        offset = len(shape) - len(self.shape)
        return self.view(
            [Pick(None if n == 1 else offset + axis) for axis, n in enumerate(self.shape)], shape
        )

    def conjugate(self) -> Operand:
        if self.dtype.kind != "c":
            return self
        if isinstance(self.root, Apply) and self.root.label == CONJUGATE:
            return replace(self, root=self.root.args[0])
        return replace(self, root=Apply(CONJUGATE, (self.root,), self.dtype, np.conjugate))

    def with_sources(self, change: Callable[[Source], Source]) -> Operand:
        return replace(self, root=_map_leaves(self.root, lambda leaf: Leaf(change(leaf.source), leaf.picks)))

    def keys(self, box: Box) -> list[Any]:
        """The Dask keys that reading `box` needs."""
        return [key for leaf in self.leaves for key in leaf.source.keys(leaf.source_box(box))]

    def describe(self, name_of: Callable[[Source], Any]) -> list[Any]:
        """As JSON. Stored fingerprints hash this, so its form must not change (docs/formats.md)."""

        def described(node: Node) -> Any:
            if isinstance(node, Leaf):
                return [name_of(node.source), node.picks]
            if isinstance(node, Scalar):
                return node.text
            return [node.label, node.dtype.str, *map(described, node.args)]

        return [self.shape, self.dtype.str, described(self.root)]


def walk(node: Node) -> Iterator[Node]:
    if isinstance(node, Apply):
        for arg in node.args:
            yield from walk(arg)
    yield node


def _map_leaves(node: Node, change: Callable[[Leaf], Leaf]) -> Node:
    if isinstance(node, Apply):
        return replace(node, args=tuple(_map_leaves(arg, change) for arg in node.args))
    return change(node) if isinstance(node, Leaf) else node
