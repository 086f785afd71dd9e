"""The tiling of a matrix that is multiplied by one vector after another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.layout import SLAB, Layout, Target, cheapest
from daskblas.core.machine import Machine

KEPT_SHARE = 0.75  # of the budget; the rest is for vectors, and for the user's other work
_MEMORY_BYTES_PER_SECOND = 5e9
_SCHEDULER_SECONDS = 1e-3  # for each task, however many slots there are
WIDEST_ITEM = 16  # vectors may turn out to be complex128
_USUAL_COLUMNS = 32
_LOCAL_PANEL_BYTES = 2**22  # stays in cache between the read and the product
_REMOTE_PANEL_BYTES = 2**27  # keeps many requests in flight


@dataclass(frozen=True)
class TileReading:
    """How a task goes through its tile: in panels of `panel_chunks`, cast `slab` elements at a time."""

    panel_chunks: int
    lanes: int
    prefetch: bool
    slab: int


@dataclass(frozen=True)
class MatvecPlan:
    """One task for each of `tiles`, which are made of whole `chunks`: those of the matrix, or parts."""

    chunks: g.Grid
    tiles: g.Grid
    reading: TileReading
    kept_item_bytes: int
    """The item size at which tiles stay in the workers' memory; 0 if every product reads them again."""
    load_memory: int
    product_memory: int
    """What a product's task needs beside its vectors."""
    spare_memory: int
    """What is left for those."""

    @property
    def task_memory(self) -> int:
        """What a product with one vector needs."""
        return self.product_memory + self.vector_bytes(WIDEST_ITEM)

    def vector_bytes(self, item_bytes: int) -> int:
        """A task's memory for each vector: its parts of x and of y, and a temporary of each."""
        return 2 * sum(g.largest(self.tiles)) * item_bytes

    def columns(self, item_bytes: int) -> int:
        """How many vectors one pass can take."""
        return self.spare_memory // self.vector_bytes(item_bytes)


def plan_matvec(a: Layout, item_bytes: int, working_bytes: int, local: bool, machine: Machine) -> MatvecPlan:
    """Keep the matrix in memory if it fits: at `working_bytes` an item, or else at its own `item_bytes`.

    `local` says that no request for it waits on a network.
    """

    def groups() -> Iterator[list[MatvecPlan]]:
        # Chunks are cut, and so fetched more than once, only where a task cannot work on whole ones.
        cut = (g.refine(a.grids[0], max(machine.memory // share, 64)) for share in (64, 256))
        for chunks in dict.fromkeys([a.grids[0], *cut]):
            for kept in dict.fromkeys([working_bytes, item_bytes, 0]):
                # Blocks that are in memory already would have to move between workers to form larger tiles.
                in_place = not kept and _resident_bytes(a) >= math.prod(a.shape)
                tilings = [chunks] if in_place else _tilings(chunks, machine.slots)
                for reading in _readings(a, chunks, item_bytes, local, machine):
                    plans = (_plan(a, chunks, tiles, reading, item_bytes, kept, machine) for tiles in tilings)
                    yield [plan for plan in plans if not kept or plan.columns(WIDEST_ITEM) >= 1]

    return cheapest(groups(), lambda plan: _rank(plan, item_bytes, machine), machine, Target(a.grids[0]), a)


def _readings(a: Layout, chunks: g.Grid, item_bytes: int, local: bool, machine: Machine) -> list[TileReading]:
    """The quick way, then the lean one."""
    slab = max(1, min(SLAB, machine.memory // 16 // WIDEST_ITEM))
    panel = min(machine.memory // 8, _LOCAL_PANEL_BYTES if local else _REMOTE_PANEL_BYTES)
    panel_chunks = max(1, panel // (math.prod(g.largest(chunks)) * item_bytes))
    lanes = min(panel_chunks, machine.lanes(a.buffer_bytes))
    return [TileReading(panel_chunks, lanes, True, slab), TileReading(1, 1, False, slab)]


def _tilings(chunks: g.Grid, slots: int) -> list[g.Grid]:
    """Strips of rows and strips of columns; among them, those that give each slot one."""
    found = []
    for step in (1, -1):
        grid = chunks[::step]
        across, even = len(grid[1]) - 1, g.ceil_div(len(grid[0]) - 1, slots)
        found += [tiles[::step] for tiles in (*g.groupings(grid, 12), g.group(grid, even * across))]
    return list(dict.fromkeys(found))


def _resident_bytes(a: Layout) -> float:
    """Of the blocks of `a` that Dask holds."""
    return sum(f.fetched_bytes(g.outline(g.whole(a.shape))) for f in a.footprints if f.held)


def _plan(
    a: Layout,
    chunks: g.Grid,
    tiles: g.Grid,
    reading: TileReading,
    item_bytes: int,
    kept: int,
    machine: Machine,
) -> MatvecPlan:
    """If the kept tiles do not fit, the plan has no spare memory."""
    tile = math.prod(g.largest(tiles))
    panel = min(tile, reading.panel_chunks * math.prod(g.largest(chunks)))
    fetching = math.ceil(a.held_bytes(tiles) + a.reading_bytes(panel, reading.lanes))
    casting = min(tile, reading.slab) * WIDEST_ITEM
    if not kept:
        memory = (1 + reading.prefetch) * panel * item_bytes + fetching + casting
        return MatvecPlan(chunks, tiles, reading, 0, 0, memory, machine.memory - memory)
    share = g.ceil_div(g.count(tiles), machine.slots) * tile * kept
    loading = share + _resident_bytes(a) / machine.slots + fetching
    fits = share <= KEPT_SHARE * machine.memory and loading <= machine.memory
    spare = machine.memory - share - casting if fits else 0
    return MatvecPlan(chunks, tiles, reading, kept, tile * kept + fetching, tile * kept + casting, spare)


def _rank(plan: MatvecPlan, item_bytes: int, machine: Machine) -> tuple[int, float]:
    """First room for a block of vectors, where each further pass would read the store; then time."""
    tile, count, kept = math.prod(g.largest(plan.tiles)), g.count(plan.tiles), plan.kept_item_bytes
    waves = g.ceil_div(count, machine.slots)
    overhead = count * (_SCHEDULER_SECONDS + seconds(machine, sent=plan.vector_bytes(4)))
    if kept:
        return 0, waves * tile * kept / _MEMORY_BYTES_PER_SECOND + overhead
    # Reads vary in speed: a tenth of a tile more stands for the slots that idle at the end.
    reading = (waves + 0.1) * seconds(machine, stored=tile * item_bytes, tasks=1)
    return -min(plan.columns(WIDEST_ITEM), _USUAL_COLUMNS), reading + overhead
