"""What a planner knows of its operands and its output, and how it chooses a plan or refuses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from daskblas.core.grid import Grid, Shape, largest, outline, whole
from daskblas.core.machine import Machine
from daskblas.core.summary import Cost, format_bytes
from daskblas.core.units import Units
from daskblas.errors import BudgetError

SLAB = 2**15
"""Element-wise work is done on this many elements at a time, so that temporaries stay in cache."""


@dataclass(frozen=True, eq=False)
class Footprint:
    """The chunks of one source (stored ones, or Dask's blocks), as they lie under the axes of an operand.

    To read any part of a chunk is to fetch all of it. A chunk takes `item_bytes` times the product of its
    lengths along `axes`.
    """

    source: str
    axes: tuple[Units, ...]
    item_bytes: float
    held: int = 0
    """If the chunks are Dask dependencies, no store is read, and a task needs room for this many copies."""
    buffer_bytes: int = 0
    """Memory that one fetch in flight takes."""
    requests: float = 1
    """How many requests one chunk takes."""
    computed: bool = False
    """The chunks are made by the task. That is priced as reading them, but moves nothing."""

    @property
    def grid(self) -> Grid:
        return tuple(axis.edges for axis in self.axes)

    def reach(self, axes: range, cuts: Grid) -> tuple[float, float, float]:
        """What the boxes of `cuts`, on `axes`, fetch: chunks in all, elements in all, most for one box."""
        units = volume = most = 1.0
        for axis, edges in zip(axes, cuts, strict=True):
            counts, lengths, longest = self.axes[axis].reach(edges)
            units, volume, most = units * counts, volume * lengths, most * longest
        return units, volume, most

    def fetched_bytes(self, cuts: Grid) -> float:
        """The bytes of all the chunks that are fetched, if each box of `cuts` is read on its own."""
        return self.reach(range(len(cuts)), cuts)[1] * self.item_bytes

    def held_bytes(self, cuts: Grid) -> float:
        """The most memory that Dask's blocks take for a box of `cuts`."""
        return self.held and self.held * self.reach(range(len(cuts)), cuts)[2] * self.item_bytes

    def cost(self, cuts: Grid) -> Cost:
        """The cost of reading each box of `cuts` on its own."""
        units, volume, _ = self.reach(range(len(cuts)), cuts)
        if self.held:
            return Cost(bytes_received=round(volume * self.item_bytes))
        if self.computed:
            return Cost(bytes_evaluated=round(volume * self.item_bytes))
        return Cost(bytes_read=round(volume * self.item_bytes), requests=round(units * self.requests))

    def cut(self, pieces: Grid) -> Footprint:
        """The footprint for a reader that fetches each box of `pieces` on its own."""
        return self if self.held else replace(self, axes=tuple(map(Units.cut, self.axes, pieces)))

    def spanning(self, lengths: Mapping[int, int]) -> Footprint:
        """That of a reduction: these axes get new lengths, and any part needs all of the old axis."""
        axes = list(self.axes)
        for i, length in lengths.items():
            axes[i] = replace(
                axes[i].cut((0, int(axes[i].bounds[-1]))), bounds=np.array([0, length]), exact=False
            )
        return replace(self, axes=tuple(axes))

    @property
    def unit_bytes(self) -> int:
        return round(self.item_bytes * math.prod(axis.lengths.max(initial=0) for axis in self.axes))


@dataclass(frozen=True)
class Layout:
    """An operand as a planner sees it."""

    name: str
    shape: Shape
    footprints: tuple[Footprint, ...]
    copies: tuple[tuple[int, int], ...] = ()
    """For each input of element-wise work: its item size, and its bytes in all."""
    temporary_item_bytes: int = 0
    piece_bytes: int = 0
    """Memory that a source takes to compute one piece of itself."""
    computed: Grid | None = None
    """How to cut an operand that is computed from much smaller arrays, whose chunks say little."""

    @cached_property
    def grids(self) -> list[Grid]:
        """Grids that cost no double reading of some source, the heaviest source first."""
        once = outline(whole(self.shape))
        heaviest = sorted(self.footprints, key=lambda f: -f.fetched_bytes(once))
        grids = [self.computed] * (self.computed is not None) + [f.grid for f in heaviest]
        return list(dict.fromkeys(filter(None, grids)))[:2] or [once]

    @cached_property
    def buffer_bytes(self) -> int:
        return max([self.piece_bytes, *(f.buffer_bytes for f in self.footprints)])

    def reading_bytes(self, elements: Any, lanes: int) -> Any:
        """Memory, beside the destination, for reading a box of `elements` (a number or an array of them)."""
        copies = sum(np.minimum(item * elements, most) for item, most in self.copies)
        return copies + np.minimum(elements, SLAB) * self.temporary_item_bytes + lanes * self.buffer_bytes

    def held_bytes(self, cuts: Grid) -> float:
        """The most memory that Dask's blocks take for a box of `cuts`."""
        return sum(f.held_bytes(cuts) for f in self.footprints)

    def cost(self, cuts: Grid) -> Cost:
        made = self.temporary_item_bytes * math.prod(edges[-1] - edges[0] for edges in cuts)
        return sum((f.cost(cuts) for f in self.footprints), Cost(bytes_evaluated=made))

    def priced_bytes(self, cuts: Grid) -> float:
        """What reading each box of `cuts` fetches from stores, or makes in their place."""
        return sum(f.fetched_bytes(cuts) for f in self.footprints if not f.held)


@dataclass(frozen=True)
class Target:
    """The output as a planner sees it. Tiles must begin and end on `grid`."""

    grid: Grid
    tile_copies: int = 1
    """How many tiles' worth of memory a worker needs for each tile that it makes."""
    buffer_bytes: int = 0
    """Memory that one write in flight takes."""

    def transposed(self, axes: Shape) -> Target:
        return replace(self, grid=tuple(self.grid[axis] for axis in axes))


def bytes_once(*layouts: Layout) -> int:
    """The bytes that reading every stored input once takes."""
    once: dict[str, int] = {}
    for layout in layouts:
        for f in layout.footprints:
            once[f.source] = max(once.get(f.source, 0), f.cost(outline(whole(layout.shape))).bytes_read)
    return sum(once.values())


class Candidate(Protocol):
    @property
    def task_memory(self) -> float: ...


C = TypeVar("C", bound=Candidate)


def cheapest(
    groups: Iterable[Sequence[C]],
    price: Callable[[C], Any],
    machine: Machine,
    target: Target,
    *layouts: Layout,
) -> C:
    """The cheapest candidate that fits a task's memory, from the first group that has any.

    A planner lists its quick ways first and its lean ones last. Later groups are made only if they are
    needed, and only what fits is priced. If nothing fits, the `BudgetError` states the least that would.
    """
    needed = math.inf
    for group in groups:
        if fitting := [x for x in group if x.task_memory <= machine.memory]:
            return min(fitting, key=price)
        needed = min([needed, *(x.task_memory for x in group)])
    raise too_small(needed, machine, target, *layouts)


def too_small(needed: float, machine: Machine, target: Target, *layouts: Layout) -> BudgetError:
    """The refusal of a plan whose leanest task needs `needed` bytes."""
    chunks = [
        f"one chunk of {layout.name} is {format_bytes(max(f.unit_bytes for f in layout.footprints))}"
        for layout in layouts
        if layout.footprints
    ]
    if target.buffer_bytes:
        chunks.append(f"one object of the output has shape {largest(target.grid)}")
    return BudgetError(
        f"the smallest task needs {format_bytes(needed, up=True)}, but a task may use "
        f"{format_bytes(machine.memory)} ({'; '.join(chunks)}): raise daskblas.memory, or use smaller chunks",
        math.ceil(needed),
    )
