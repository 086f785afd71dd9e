"""What it costs to read an operand, or to deliver a result, box by box."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.errors import BudgetError
from daskblas.plan.grid import Edges, Grid, Shape, largest, outline, whole
from daskblas.plan.machine import Machine
from daskblas.plan.summary import Cost, format_bytes

SLAB = 2**15
"""Element-wise work is done on this many elements at a time, so that temporaries stay in cache."""


@dataclass(frozen=True)
class Footprint:
    """The units (stored chunks, or Dask's) of one source, as they lie under an operand.

    A unit is fetched whole. Along each operand axis a new one begins at each of `grid`'s edges, and
    `lengths` says how long it is at the source. `item_bytes` is the size of a unit of length 1 everywhere.
    """

    source: str
    grid: Grid
    lengths: tuple[tuple[int, ...], ...]
    item_bytes: float
    held: bool = False
    """The units are Dask dependencies: they take memory for the whole task, and no store is read."""
    buffer_bytes: int = 0
    """Memory that one fetch in flight takes."""

    @cached_property
    def _tables(self) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        return [(np.array(e), np.cumsum((0, *n))) for e, n in zip(self.grid, self.lengths, strict=True)]

    def along(self, axis: int, cuts: Edges) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each part of `cuts`: the number of units that it meets, and their summed length."""
        edges, sums = self._tables[axis]
        first = edges.searchsorted(cuts[:-1], "right") - 1
        stop = edges.searchsorted(cuts[1:], "left")
        return stop - first, sums[stop] - sums[first]

    def reach(self, axes: range, cuts: Grid) -> tuple[float, float, float]:
        """Over the boxes of `cuts` on `axes`: all units met, all their volume, and the most for one box."""
        parts = [self.along(axis, edges) for axis, edges in zip(axes, cuts, strict=True)]
        return (
            math.prod(float(units.sum()) for units, _ in parts),
            math.prod(float(lengths.sum()) for _, lengths in parts),
            math.prod(float(lengths.max(initial=0)) for _, lengths in parts),
        )

    def cost(self, cuts: Grid) -> Cost:
        """The cost of reading each box of `cuts` on its own."""
        units, volume, _ = self.reach(range(len(cuts)), cuts)
        if self.held:
            return Cost(bytes_received=round(volume * self.item_bytes))
        return Cost(bytes_read=round(volume * self.item_bytes), requests=round(units))

    @property
    def unit_bytes(self) -> int:
        return round(self.item_bytes * math.prod(max(n, default=0) for n in self.lengths))


@dataclass(frozen=True)
class Layout:
    """An operand as a planner sees it."""

    name: str
    shape: Shape
    footprints: tuple[Footprint, ...]
    copies: tuple[tuple[int, int], ...] = ()
    """For each input of element-wise work: its item size, and its bytes in all."""
    temporary_item_bytes: int = 0

    @cached_property
    def grids(self) -> list[Grid]:
        """Grids that cost no double reading of some source, the heaviest source first."""
        once = outline(whole(self.shape))
        heaviest = sorted(self.footprints, key=lambda f: -f.reach(range(len(once)), once)[1] * f.item_bytes)
        return list(dict.fromkeys(f.grid for f in heaviest))[:2] or [once]

    @property
    def buffer_bytes(self) -> int:
        return max((f.buffer_bytes for f in self.footprints), default=0)

    def reading_bytes(self, elements: Any, lanes: int) -> Any:
        """Memory, beside the destination, for reading a box of `elements` (a number or an array of them)."""
        copies = sum(np.minimum(item * elements, most) for item, most in self.copies)
        return copies + np.minimum(elements, SLAB) * self.temporary_item_bytes + lanes * self.buffer_bytes

    def cost(self, cuts: Grid) -> Cost:
        made = self.temporary_item_bytes * math.prod(edges[-1] - edges[0] for edges in cuts)
        return sum((f.cost(cuts) for f in self.footprints), Cost(bytes_evaluated=made))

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
