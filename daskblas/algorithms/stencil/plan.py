"""The plan of many stencil steps: tiles, the steps that each takes in one pass, and where tiles wait between.

A tile with a halo of `depth` radii takes `depth` steps on its own. A deeper halo saves passes, and costs
memory and work that the neighbours do too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.grid import Box, Edges, Grid
from daskblas.core.layout import Footprint, Layout, Target, cheapest
from daskblas.core.machine import Machine
from daskblas.core.summary import Cost
from daskblas.kernels.stencil import updates
from daskblas.kernels.window import Domain, padded_size, ring_length

_TILINGS_BY_AXIS = {1: 24, 2: 11, 3: 6}
_SHARE_OF_PEAK = 0.25  # of a core's flops, for a kernel that loads a number for each
_COPY_BYTES_PER_SECOND = 1.5e9  # into memory that was never touched
_CELLS_PER_ROW = 48  # what beginning a row costs
_CACHE_BYTES = 2**22
_LARGEST_PIECE = 2**23  # bytes of one scratch object

Neighbour = tuple[int, Box, Box]
"""A tile's number, its box, and the part of it that lies in some window."""


@dataclass(frozen=True)
class HaloProblem:
    domain: Domain
    steps: int
    item_bytes: int
    flops_per_cell: int
    fields: tuple[Layout, ...]
    """What changes from step to step: the grid and, for a three-term recurrence, the one before."""
    constants: tuple[tuple[Layout, int], ...] = ()
    """What each step reads beside them, with the bytes of an item in memory."""

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return self.fields + tuple(layout for layout, _ in self.constants)


@dataclass(frozen=True)
class HaloPlan:
    """Its `repr` goes into the names of stored partial results."""

    tiles: Grid
    depth: int
    """The steps of a pass; the last may have fewer."""
    passes: int
    resident: bool
    """Between passes tiles stay in the workers' memory. Otherwise they go through scratch."""
    piece_items: int
    """The most elements in one scratch object."""
    read_lanes: int
    write_lanes: int
    task_memory: int

    def describe(self) -> str:
        tiles = f"{g.count(self.tiles)} tiles of {' x '.join(map(str, g.largest(self.tiles)))}"
        if self.passes == 1:
            return f"stencil: {tiles}, 1 pass of {self.depth} steps"
        kept = ", kept on their workers" * self.resident
        return f"stencil: {tiles}{kept}, {self.passes} passes of {self.depth} steps"


def pieces_of(tile: Box, domain: Domain, plan: HaloPlan) -> Grid:
    """How a tile is cut for scratch, from its own corner, so that a neighbour fetches only its halo."""
    rims = []
    for span, radius in zip(tile, domain.radius, strict=True):
        halo = min(plan.depth * radius, len(span))
        rims.append(tuple(sorted({0, halo, len(span) - halo, len(span)})))
    return g.refine(tuple(rims), plan.piece_items)


def shared_box(first: Box, second: Box) -> Box:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


def relative(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple(range(part.start, part.stop) for part in g.within(box, outer))


def under_window(tile: Box, domain: Domain, plan: HaloPlan) -> Iterator[Neighbour]:
    """The tiles that make up the window of `tile`, itself included."""
    counts = [len(edges) - 1 for edges in plan.tiles]
    for box, _ in domain.parts(domain.window(tile, plan.depth)):
        for index, _, _ in g.overlaps(plan.tiles, box):
            other = g.part(plan.tiles, index)
            yield int(np.ravel_multi_index(index, counts)), other, shared_box(box, other)


def reading_cost(layouts: tuple[Layout, ...], tile: Box, domain: Domain, plan: HaloPlan) -> Cost:
    """Of the window of `tile`, from each of `layouts`."""
    parts = domain.parts(domain.window(tile, plan.depth))
    return sum((layout.cost(g.outline(box)) for box, _ in parts for layout in layouts), Cost())


def pass_cost(problem: HaloProblem, plan: HaloPlan, tile: Box, steps: int, *before: Neighbour) -> Cost:
    """Of one pass over `tile`, without storing the result. In the first pass there are no tiles `before`."""
    domain, fields = problem.domain, len(problem.fields)
    cost = Cost(problem.flops_per_cell * updates(domain, tile, domain.window(tile, plan.depth), steps))
    if not before:
        cost += reading_cost(problem.fields, tile, domain, plan)
    if plan.resident:
        return cost
    for _, other, box in before:
        pieces = pieces_of(other, domain, plan)
        for index, _, _ in g.overlaps(pieces, relative(box, other)):
            size = math.prod(edges[k + 1] - edges[k] for edges, k in zip(pieces, index, strict=True))
            cost += Cost(bytes_read=size * problem.item_bytes * fields, requests=fields)
    return cost + reading_cost(problem.layouts[fields:], tile, domain, plan)


class _AxisCut(NamedTuple):
    """One axis, cut into tiles with halos. Lengths are summed over the tiles, but for the `longest`."""

    edges: Edges
    longest_tile: int
    longest_window: int
    windows: int
    worked: float
    """The length that a step updates, on average."""
    fetched: tuple[tuple[int, int], ...]
    """For each footprint, the length of the units under all windows, and the most under one."""
    unblocked: bool


def _cut(domain: Domain, axis: int, edges: Edges, depth: int, footprints: list[Footprint]) -> _AxisCut:
    n, halo = domain.shape[axis], depth * domain.radius[axis]
    start, stop = np.array(edges[:-1]), np.array(edges[1:])
    longest = int((stop - start).max())
    unblocked = domain.wraps_in_place(axis, longest, depth)
    before = after = np.full(len(start), halo)
    if domain.boundary[axis] != "periodic" or unblocked:
        before, after = np.minimum(start, halo), np.minimum(n - stop, halo)
    low, high = start - before, stop + after
    # A halo shrinks to nothing during a pass; one that the grid's end has cut short begins to later.
    worked = n + sum(float((side - side * (side / max(2 * halo, 1))).sum()) for side in (before, after))
    fetched = []
    for footprint in footprints:
        lengths = np.zeros(len(start))
        for lap in range(int(low.min()) // n, g.ceil_div(int(high.max()), n)):
            ends = np.clip(np.stack([low, high], axis=1) - lap * n, 0, n)
            lengths += footprint.axes[axis].along(tuple(ends.ravel()))[1][::2] * (ends[:, 0] < ends[:, 1])
        fetched.append((int(lengths.sum()), int(lengths.max())))
    windows = high - low
    return _AxisCut(edges, longest, int(windows.max()), int(windows.sum()), worked, tuple(fetched), unblocked)


class _HaloCandidate(NamedTuple):
    seconds: float
    task_memory: int
    """The memory of a slot: the task's, and that of the tiles that wait there."""
    plan: HaloPlan


def plan_halo(problem: HaloProblem, target: Target, machine: Machine) -> HaloPlan:
    """The quickest plan that fits. Tiles are made of whole parts of `target`."""
    footprints = [f for layout in problem.layouts for f in layout.footprints]
    tilings = [
        [edges for [edges] in g.groupings((parts,), _TILINGS_BY_AXIS[len(target.grid)])]
        for parts in target.grid
    ]
    cuts = {
        depth: [
            [_cut(problem.domain, axis, edges, depth, footprints) for edges in options]
            for axis, options in enumerate(tilings)
        ]
        for depth in _depths(problem.steps)
    }
    buffer = max(layout.buffer_bytes for layout in problem.layouts)
    shapes = [(axes, depth) for depth, by_axis in cuts.items() for axes in itertools.product(*by_axis)]
    groups = (
        [x for axes, depth in shapes for x in _candidates(problem, target, machine, axes, depth, *lanes)]
        for lanes in ((machine.lanes(buffer), machine.lanes(target.buffer_bytes)), (1, 1))
    )
    return cheapest(groups, lambda x: x.seconds, machine, target, *problem.layouts).plan


def _depths(steps: int) -> list[int]:
    """From one pass to a pass for each step, each as shallow as its number of passes allows."""
    counts = {1, 3, steps} | {2**i for i in range(steps.bit_length())}
    return sorted({g.ceil_div(steps, count) for count in counts if count})


def _candidates(
    problem: HaloProblem,
    target: Target,
    machine: Machine,
    axes: tuple[_AxisCut, ...],
    depth: int,
    readers: int,
    writers: int,
) -> Iterator[_HaloCandidate]:
    domain, item, fields = problem.domain, problem.item_bytes, len(problem.fields)
    tiles, shape = tuple(cut.edges for cut in axes), tuple(cut.longest_window for cut in axes)
    count, passes = g.count(tiles), g.ceil_div(problem.steps, depth) if depth else 1
    cells, windows = math.prod(domain.shape), math.prod(cut.windows for cut in axes)
    tile_cells = math.prod(cut.longest_tile for cut in axes)

    # Of the fields and of the constants: the bytes fetched in all, and those that Dask holds for a task.
    fetched, held, place = [0.0, 0.0], [0.0, 0.0], 0
    for number, layout in enumerate(problem.layouts):
        for footprint in layout.footprints:
            reach = [cut.fetched[place] for cut in axes]
            fetched[number >= fields] += footprint.item_bytes * math.prod(total for total, _ in reach)
            held[number >= fields] += footprint.held * footprint.item_bytes * math.prod(m for _, m in reach)
            place += 1

    # The memory of one task.
    padded = padded_size(shape, item)
    moving, still = padded * item * fields, padded * sum(size for _, size in problem.constants)
    ring = shape[0] if axes[0].unblocked else ring_length(shape[0], domain.radius, item)
    spare = padded_size((ring, *shape[1:]), item) * item if fields == 1 else 0
    reading = max(layout.reading_bytes(math.prod(shape), readers) for layout in problem.layouts)
    delivering = writers * target.buffer_bytes + (target.tile_copies - 1) * tile_cells * item
    piece = min(_LARGEST_PIECE, machine.memory // 16 // max(readers, writers), tile_cells * item)

    # The time of all tasks, wherever their tiles wait between the passes.
    worked = math.prod(cut.worked for cut in axes) * (1 + _CELLS_PER_ROW / shape[-1])
    if any(cut.unblocked for cut in axes) and moving > _CACHE_BYTES:
        worked *= 3
    flops = problem.steps * worked * problem.flops_per_cell / _SHARE_OF_PEAK * item / 8
    shared = seconds(machine, flops=flops, stored=sum(fetched) + cells * item * fields, tasks=passes * count)
    shared += passes * windows * item * fields / _COPY_BYTES_PER_SECOND
    # The slot with the most tiles decides; a tenth of a tile more stands for those that idle at the end.
    share = max(g.ceil_div(count, machine.slots) / count, tile_cells / cells) + 0.1 / count

    def candidate(between: float, memory: float, waiting: float, resident: bool) -> _HaloCandidate:
        """`between` is the time of getting from each pass to the next."""
        task = math.ceil(memory)
        plan = HaloPlan(tiles, depth, passes, resident, max(1, piece // item), readers, writers, task)
        time = (shared + (passes - 1) * between) * share
        if machine.rates is not None:  # on many slots the scheduler holds up the tasks that cut halos
            tasks = count * (1 + (passes - 1) * (3 ** len(axes) if resident else 1))
            time = math.hypot(time, tasks * machine.rates.scheduler_seconds)
        return _HaloCandidate(time, task + math.ceil(waiting), plan)

    extra = max(spare, reading, max(readers, writers) * piece if passes > 1 else 0)
    memory = moving + sum(held) + max(still + extra, delivering)
    again, requests = fetched[1] + (windows + cells) * item * fields, count * fields * 2 * 3 ** len(axes)
    yield candidate(seconds(machine, stored=again, requests=requests), memory, 0, False)
    if passes > 1:
        # A task also holds the tile of the pass before, and its halo; so does each tile that waits.
        halo = (math.prod(shape) - tile_cells) * item * fields
        memory = moving + still + max(sum(held) + max(spare, reading), moving + halo + max(spare, delivering))
        waiting = (g.ceil_div(count, machine.slots) - 1) * (moving + still + 2 * halo) + halo
        exchange = seconds(machine, sent=(windows - cells) * item * fields, tasks=3 * count)
        yield candidate(exchange, memory, waiting, True)
