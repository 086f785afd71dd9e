"""The tiling of C += A·Bᵀ.

A has axes (batch, rows, inner), B has (batch, cols, inner) and C has (batch, rows, cols); each name stands
for any number of axes. A task holds one tile of C. For each panel of the inner axes it holds the panel of
B and streams that of A in strips. The planner prices every candidate at once, as NumPy arrays with one
dimension for each decision, and takes the cheapest that fits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.grid import Edges, Grid
from daskblas.core.layout import Layout, Target, bytes_once, cheapest
from daskblas.core.machine import LONGEST_TASK_SECONDS, Machine
from daskblas.kernels.buffers import KERNEL_ROWS, padding
from daskblas.kernels.gemm import ItemBytes


def order_of_steps(panels: int, strips: int, holds_two: bool) -> list[tuple[int, int]]:
    """The (panel, strip) products of a tile. Every strip meets the panels in order.

    If two panels of B are held, the last two take turns. Strips are then final over twice the time, in
    which they can be written. The last panel starts a few strips late, so that it has time to arrive.

    >>> order_of_steps(2, 5, True)
    [(0, 0), (0, 1), (0, 2), (1, 0), (0, 3), (1, 1), (0, 4), (1, 2), (1, 3), (1, 4)]
    """
    steps = list(itertools.product(range(panels), range(strips)))
    if holds_two and panels > 1:
        lag, last = max(1, strips // 3), panels - 1
        steps[-2 * strips :] = sorted(steps[-2 * strips :], key=lambda x: x[1] + (lag + 1) * (x[0] == last))
    return steps


_MOST_AHEAD = 4
_LONGEST_SIDE = 2**31 - 1  # BLAS takes 32-bit sizes
_MOST_FAN_IN = 8
_MOST_LINKS = 50_000  # in all; a graph of more would take minutes to build and to send
_PACKING = 16  # BLAS spends about this many multiply-adds' time on each element that it packs or updates
_BLAS_DEPTH = 512  # and gains nothing from deeper panels
_THRIFT = 0.1  # a store is shared and billed: 10% less traffic is worth 1% more time
# The decisions. A tile's sum is cut into `splits` chains, and each chain into `links` tasks.
_BATCH, _ROWS, _COLS, _PANELS, _STRIP, _SPLITS, _LINKS = range(7)


@dataclass(frozen=True)
class GemmProblem:
    """All that the planner knows of a product. With `symmetric`, one triangle of C gives the other."""

    a: Layout
    b: Layout
    c: Layout | None
    batch_ndim: int
    inner_ndim: int
    items: ItemBytes
    flops_per_term: int = 2
    symmetric: bool = False
    terms_per_panel: int = 0

    @property
    def ndims(self) -> tuple[int, int, int]:
        """The number of batch, row and column axes."""
        shared = self.batch_ndim + self.inner_ndim
        return self.batch_ndim, len(self.a.shape) - shared, len(self.b.shape) - shared

    @property
    def layouts(self) -> list[Layout]:
        return [x for x in (self.a, self.b, self.c) if x is not None]

    @property
    def terms(self) -> float:
        """The multiply-adds, without regard to symmetry."""
        batch, _, cols = self.ndims
        return float(math.prod(self.a.shape)) * math.prod(self.b.shape[batch : batch + cols])


@dataclass(frozen=True)
class GemmPlan:
    """`batch`, `rows` and `cols` cut C into tiles, and `panels` cuts the inner axes.

    Its `repr` is hashed into the names of partial results, so a rerun needs it to stay as it is.
    """

    batch: Grid
    rows: Grid
    cols: Grid
    panels: Grid
    strips: Edges
    """Where the first row axis is cut for streaming A."""
    segments: Grid
    """The part of the inner axes that one task sums."""
    splits: int
    """Segments are dealt into this many chains, which run side by side and are then added in a tree."""
    fan_in: int
    triangular: bool
    """Only tiles on and below the diagonal are computed."""
    prefetch: bool
    """The next panel and strip are read while the kernel runs."""
    read_lanes: int
    """How many requests a reader may have in flight."""
    write_lanes: int
    task_memory: int
    early_lanes: int = field(default=0, repr=False)
    """Writes that fit beside the last panel, in the memory with which B was read."""
    strips_ahead: int = field(default=1, repr=False)
    """How many strips of A are read ahead. They share the network with B, so spare memory goes here."""

    def describe(self) -> str:
        rows, cols, depth = (math.prod(g.largest(grid)) for grid in (self.rows, self.cols, self.panels))
        words = [f"{'syrk' if self.triangular else 'gemm'}: tiles of {rows} x {cols}", f"panels {depth} deep"]
        if (stacked := math.prod(g.largest(self.batch))) > 1:
            words[0] += f" in stacks of {stacked}"
        if self.splits > 1:
            words.append(f"inner axis split {self.splits} ways")
        return ", ".join(words)


def plan_gemm(problem: GemmProblem, target: Target, machine: Machine) -> GemmPlan:
    """The quickest plan that fits. `target` is in the axis order (batch, rows, cols)."""
    machine, shapes = machine.balanced(), (True, False) if problem.symmetric else (False,)
    groups = (
        [_Search(problem, target, machine, triangular, prefetch) for triangular in shapes]
        for prefetch in (True, False)
    )
    return cheapest(groups, lambda search: search.price.min(), machine, target, *problem.layouts).plan()


def lower_bound_bytes(problem: GemmProblem, machine: Machine) -> int:
    """2mnk/√M elements (n²k/√(2M) for A·Aᵀ), and never less than reading the inputs once."""
    stored_item = math.sqrt(math.prod(bytes_once(x) / math.prod(x.shape) for x in (problem.a, problem.b)))
    factor = math.sqrt(0.5) if problem.symmetric else 2
    leading = factor * problem.terms * stored_item / math.sqrt(machine.memory / problem.items.tile)
    return max(int(leading), bytes_once(*problem.layouts))


class _Options:
    """The candidate grids for one decision. Their figures lie along that decision's dimension."""

    def __init__(self, grids: Sequence[Grid], dimension: int) -> None:
        self.grids = list(dict.fromkeys(grids))
        self.dimension = dimension
        self.count = _spread([g.count(grid) for grid in self.grids], dimension)
        self.size = _spread([math.prod(g.largest(grid)) for grid in self.grids], dimension)


def _spread(values: Any, dimension: int) -> Any:
    return np.array(values, dtype=float).reshape([-1 if d == dimension else 1 for d in range(7)])


def _reach(layout: Layout, *options: _Options) -> list[tuple[int, Any, Any, list[Any], list[Any]]]:
    """`Footprint.reach` for every candidate.

    For each footprint: its `held` and `item_bytes`, the requests, and for each of `options` the elements
    that are fetched in all and for one box at most.
    """
    found = []
    for f in layout.footprints:
        units, totals, peaks, start = f.requests, [], [], 0
        for option in options:
            axes = range(start, start := start + len(option.grids[0]))
            reach = zip(*(f.reach(axes, grid) for grid in option.grids), strict=True)
            met, total, peak = (_spread(values, option.dimension) for values in reach)
            units = units * met
            totals.append(total)
            peaks.append(peak)
        found.append((f.held, f.item_bytes, units, totals, peaks))
    return found


def _tilings(allowed: Grid, preferred: Sequence[Grid], limit: int) -> list[Grid]:
    aligned = [g.common([allowed, grid]) for grid in preferred]
    grids = dict.fromkeys([*aligned, allowed])
    return [tuple(map(_evened, x, grid)) for grid in grids for x in g.groupings(grid, limit)]


def _evened(cuts: Edges, allowed: Edges) -> Edges:
    """As many parts as `cuts` has, of more even lengths if `allowed` has the edges for that.

    >>> _evened((0, 30, 41), (0, 10, 20, 30, 40, 41))
    (0, 20, 41)
    """
    edges, parts = np.array(allowed), len(cuts) - 1
    if not 1 < parts < len(edges) - 1:
        return cuts
    nearest = np.searchsorted((edges[1:] + edges[:-1]) / 2, np.linspace(edges[0], edges[-1], parts + 1))
    lengths = np.diff(even := edges[nearest])
    return tuple(even.tolist()) if lengths.min() > 0 and lengths.max() < np.diff(cuts).max() else cuts


def _panellings(preferred: Sequence[Grid], machine: Machine, tight: bool) -> list[Grid]:
    """Runs of whole chunks and, when memory is `tight` or chunks are deep, parts of chunks."""
    grids = list(dict.fromkeys([*preferred, g.common(preferred)]))
    found = [x for grid in grids for x in g.groupings(grid, min(10, g.count(grid).bit_length()))]
    finest = max(grids, key=g.count)
    depth = math.prod(g.largest(finest))
    for parts in (2, 4, 16, 64) if tight or depth * 64 > machine.memory else (2, 4):
        found.append(g.refine(finest, depth // parts))
    return found


class _Search:
    """The `memory` and the `price` of every candidate. `task_memory` is that of the leanest."""

    def __init__(
        self, problem: GemmProblem, target: Target, machine: Machine, triangular: bool, prefetch: bool
    ) -> None:
        self.problem, self.target, self.machine = problem, target, machine
        self.triangular, self.prefetch = triangular, prefetch
        self.read_lanes = machine.lanes(max(x.buffer_bytes for x in problem.layouts)) if prefetch else 1
        self.write_lanes = machine.lanes(target.buffer_bytes) if prefetch else 1
        self._list_candidates(held=any(f.held for x in problem.layouts for f in x.footprints))
        self.a_reach = _reach(problem.a, self.batch, self.rows, self.panels)
        self.b_reach = _reach(problem.b, self.batch, self.cols, self.panels)
        self.c_reach = _reach(problem.c, self.batch, self.rows, self.cols) if problem.c else []
        longest = np.maximum(np.maximum(self.rows.size, self.cols.size), self.panels.size)
        self.memory = np.maximum(self._memory(), np.where(longest > _LONGEST_SIDE, machine.memory + 1, 0))
        self.task_memory, traffic = self.memory.min(), self._traffic_seconds()
        price = self._seconds(traffic) * (traffic + machine.task_seconds) ** _THRIFT
        self.price = np.where(self.memory <= machine.memory, price, np.inf)

    def _list_candidates(self, held: bool) -> None:
        a, b, allowed, slots = self.problem.a, self.problem.b, self.target.grid, self.machine.slots
        nb, nr, nc = self.problem.ndims
        limit = 12 if nb else 40
        self.batch = _Options(_tilings(allowed[:nb], [x[:nb] for x in a.grids + b.grids], 6), _BATCH)
        rows = g.common([allowed[:1], allowed[1:]]) if self.triangular else allowed[nb : nb + nr]
        self.rows = _Options(_tilings(rows, [x[nb : nb + nr] for x in a.grids], limit), _ROWS)
        self.cols = self.rows
        if not self.triangular:
            self.cols = _Options(
                _tilings(allowed[nb + nr :], [x[nb : nb + nc] for x in b.grids], limit), _COLS
            )
        inner = [x[nb + nr :] for x in a.grids] + [x[nb + nc :] for x in b.grids]
        self.panels = _Options(_panellings(inner, self.machine, tight=not self.prefetch), _PANELS)

        first = a.grids[0][nb] if nr else (0, 1)
        self.strips = _Options([(g.coarsen(first, most),) for most in (len(first), 16, 4, 2, 1)], _STRIP)
        first_side = _spread([g.largest(grid)[0] if nr else 1 for grid in self.rows.grids], _ROWS)
        self.strip_rows = self.rows.size * np.minimum(1, self.strips.size / first_side)

        n = self.rows.count
        self.tiles = self.batch.count * (n * (n + 1) / 2 if self.triangular else n * self.cols.count)
        even = slots / np.gcd(self.tiles.astype(np.int64), slots)
        wanted = [np.ones_like(even), np.maximum(1, slots // self.tiles), np.ceil(slots / self.tiles), even]
        per_chain = np.ceil(self.panels.count / np.concatenate(wanted, axis=_SPLITS))
        self.splits = np.ceil(self.panels.count / per_chain)
        self.longest_chain = per_chain / self.panels.count
        # Dask's blocks are all in memory before a task starts, so it may have to take few panels.
        links = _spread((1, 2, 4, 16, 64, 2**62) if held else (1,), _LINKS)
        self.panels_per_task = np.minimum(np.ceil(per_chain / links), self._most_panels())
        self.links = np.ceil(per_chain / self.panels_per_task)
        self.tile_bytes = self.batch.size * self.rows.size * self.cols.size * self.problem.items.tile

    def _most_panels(self) -> Any:
        """As many as a task gets through in a few minutes."""
        problem, machine, items = self.problem, self.machine, self.problem.items
        in_all = seconds(machine, flops=problem.flops_per_term * problem.terms / (1 + self.triangular))
        if in_all > _MOST_LINKS * LONGEST_TASK_SECONDS:
            return np.inf
        computing = seconds(machine, flops=self.rows.size * self.cols.size * problem.flops_per_term)
        reading = seconds(machine, stored=self.rows.size * items.a + self.cols.size * items.b)
        per_panel = self.batch.size * self.panels.size * np.maximum(computing, reading)
        return np.maximum(1, LONGEST_TASK_SECONDS // per_panel)

    def _memory(self) -> Any:
        problem, items, tile = self.problem, self.problem.items, self.tile_bytes
        strip = self.batch.size * self.strip_rows * self.panels.size
        panel = self.batch.size * self.cols.size * self.panels.size
        a_reading = problem.a.reading_bytes(strip, self.read_lanes)
        b_reading = problem.b.reading_bytes(panel, self.read_lanes)
        if self.triangular:  # a diagonal tile takes its one panel from A
            b_reading = np.maximum(b_reading, problem.a.reading_bytes(panel, self.read_lanes))
        self.b_reading, self.strip_bytes = b_reading, strip * items.a
        buffers = strip * items.a + panel * items.b
        in_hand = tile / items.tile * items.tile_temporary * np.minimum(1, KERNEL_ROWS / self.rows.size)
        kernel = np.minimum((strip + panel) * items.panel_temporary + in_hand, items.most_temporary)
        if self.prefetch:
            streaming = 2 * buffers + a_reading + b_reading + kernel
        else:
            streaming = buffers + np.maximum(np.maximum(a_reading, b_reading), kernel)
        if problem.c is not None:
            streaming = np.maximum(streaming, problem.c.reading_bytes(tile / items.tile, self.read_lanes))

        held: Any = sum(copies * item * math.prod(peaks) for copies, item, _, _, peaks in self.c_reach)
        for times, item, _, totals, peaks in self.a_reach + self.b_reach:
            if times:
                inner = np.minimum(totals[2].min(), peaks[2] * self.panels_per_task)
                held = held + times * item * peaks[0] * peaks[1] * inner

        self.writing = self.write_lanes * self.target.buffer_bytes
        copies = np.maximum(self.target.tile_copies, np.where(self.links > 1, 2, 1))
        gaps = self.batch.size * self.rows.size * padding(self.cols.size * items.tile)
        tile = tile + gaps
        pinned: Any = 0
        if self.machine.steady_device == "gpu":  # its buffers stay for the next task
            parts = problem.a.reading_bytes(strip, 0) + problem.b.reading_bytes(panel, 0)
            pinned = (1 + self.prefetch) * buffers + parts
        product = tile * copies + held + np.maximum(streaming, pinned + self.writing)
        return np.maximum(product, np.where(self.splits > 1, 3 * tile + self.writing, 0))

    def _traffic_seconds(self) -> Any:
        machine, n = self.machine, self.rows.count
        traffic: Any = 0.0
        repeats = ((n + 1) / 2, (n - 1) / 2) if self.triangular else (self.cols.count, n)
        for reach, times in zip((self.a_reach, self.b_reach, self.c_reach), (*repeats, 1), strict=True):
            for held, item, requests, totals, _ in reach:
                moved = {"sent" if held else "stored": item * math.prod(totals)}
                traffic = traffic + times * seconds(machine, requests=requests, **moved)
        return traffic

    def _seconds(self, traffic: Any) -> Any:
        problem, machine, n = self.problem, self.machine, self.rows.count
        nb, nr, nc = problem.ndims
        overhead = _PACKING * (
            1 / np.minimum(self.panels.size, _BLAS_DEPTH) + 1 / self.strip_rows + 1 / self.cols.size
        )
        overhead = overhead + problem.terms_per_panel / self.panels.size
        compute = seconds(machine, flops=problem.terms * problem.flops_per_term) * (1 + overhead)
        steps = self.tiles * self.panels.count * self.rows.size / self.strip_rows
        work = traffic + (compute / 2 if self.triangular else compute) + seconds(machine, steps=steps)

        # The run lasts as long as the busiest slot: whole rounds of tiles, one of them the largest.
        chains = self.tiles * self.splits
        result_size = math.prod(problem.a.shape[: nb + nr]) * math.prod(problem.b.shape[nb : nb + nc])
        largest = self.tile_bytes / problem.items.tile / result_size * self.longest_chain
        if self.triangular:  # a diagonal tile is half the work of the others
            full = np.ceil(n * (n - 1) / 2 * self.splits / machine.slots)
            share = np.maximum(2 * full, np.ceil(n * n * self.splits / machine.slots)) * largest
        else:
            share = (np.ceil(chains / machine.slots) - 1) / chains + largest

        moving = seconds(machine, sent=self.tile_bytes)
        first_read = self.batch.size * (self.strip_rows + self.cols.size) * self.panels.size * problem.items.a
        per_chain = self.links * seconds(machine, stored=first_read, tasks=1) + (self.links - 1) * moving
        per_chain = per_chain + np.log2(self.splits) * (moving + machine.task_seconds)
        writing = seconds(machine, stored=np.ceil(self.tiles / machine.slots) * self.tile_bytes)
        return work * share + np.ceil(chains / machine.slots) * per_chain + writing

    def plan(self) -> GemmPlan:
        where = np.unravel_index(self.price.argmin(), self.price.shape)

        def grid(options: _Options) -> Grid:
            return options.grids[where[options.dimension]]

        def value(array: Any) -> int:
            return math.ceil(np.broadcast_to(array, self.price.shape)[where])

        segments = g.group(grid(self.panels), value(self.panels_per_task))
        tile, memory = value(self.tile_bytes), value(self.memory)
        spare = value(self.b_reading) if self.prefetch else 0
        is_streamed = self.prefetch and not all(f.held for f in self.problem.a.footprints)
        most = min(_MOST_AHEAD, value(self.rows.size / self.strip_rows)) if is_streamed else 1
        more = min(most - 1, (self.machine.memory - memory) // (strip := value(self.strip_bytes)))
        return GemmPlan(
            batch=grid(self.batch),
            rows=grid(self.rows),
            cols=grid(self.cols),
            panels=grid(self.panels),
            strips=grid(self.strips)[0],
            segments=segments,
            splits=min(value(self.splits), g.count(segments)),
            fan_in=max(2, min(_MOST_FAN_IN, (memory - self.writing) // tile - 1)),
            triangular=self.triangular,
            prefetch=self.prefetch,
            read_lanes=self.read_lanes,
            write_lanes=self.write_lanes,
            task_memory=memory + more * strip,
            strips_ahead=1 + more,
            early_lanes=min(self.write_lanes, spare // max(1, self.target.buffer_bytes)),
        )
