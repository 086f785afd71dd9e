"""What it costs to read an operand, or to deliver a result, box by box."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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
    """The units (stored chunks, or Dask's) of one source, as they lie under each axis of an operand.

    `item_bytes` is the size of a unit of length 1 everywhere.
    """

    source: str
    axes: tuple[Units, ...]
    item_bytes: float
    held: int = 0
    """If the units are Dask dependencies, no store is read, and a task needs room for this many copies."""
    buffer_bytes: int = 0
    """Memory that one fetch in flight takes."""
    requests: float = 1
    """For a unit that counts 1 along every axis."""
    computed: bool = False
    """The units are made by the task. That is priced as reading them, but moves nothing."""

    @property
    def grid(self) -> Grid:
        return tuple(axis.edges for axis in self.axes)

    def reach(self, axes: range, cuts: Grid) -> tuple[float, float, float]:
        """Over the boxes of `cuts` on `axes`: all units met, all their volume, and the most for one box."""
        units = volume = most = 1.0
        for axis, edges in zip(axes, cuts, strict=True):
            counts, lengths, longest = self.axes[axis].reach(edges)
            units, volume, most = units * counts, volume * lengths, most * longest
        return units, volume, most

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
        """For a reader that takes each box of `pieces` on its own."""
        return self if self.held else replace(self, axes=tuple(map(Units.cut, self.axes, pieces)))

    def spanning(self, lengths: Mapping[int, int]) -> Footprint:
        """With new lengths for some axes, any part of which needs all that lay along the old one."""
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
        heaviest = sorted(self.footprints, key=lambda f: -f.reach(range(len(once)), once)[1] * f.item_bytes)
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
        return sum(f.reach(range(len(cuts)), cuts)[1] * f.item_bytes for f in self.footprints if not f.held)

    def bytes_once(self) -> dict[str, int]:
        """By source, the stored bytes under the operand."""
        once: dict[str, int] = {}
        for f in self.footprints:
            once[f.source] = max(once.get(f.source, 0), f.cost(outline(whole(self.shape))).bytes_read)
        return once


@dataclass(frozen=True)
class Target:
    """Where tiles go. They begin and end on `grid`."""

    grid: Grid
    tile_copies: int = 1
    """How many tiles' worth of memory a worker needs for each tile that it makes."""
    buffer_bytes: int = 0
    """Memory that one write in flight takes."""

    def transposed(self, axes: Shape) -> Target:
        return Target(tuple(self.grid[axis] for axis in axes), self.tile_copies, self.buffer_bytes)


def bytes_once(*layouts: Layout) -> int:
    """The bytes that reading every stored input once takes."""
    once: dict[str, int] = {}
    for layout in layouts:
        for source, nbytes in layout.bytes_once().items():
            once[source] = max(once.get(source, 0), nbytes)
    return sum(once.values())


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
