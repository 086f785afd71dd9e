"""The tiling of a matrix that is multiplied by one vector after another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from daskblas.core import grid as g
from daskblas.core.layout import SLAB, Layout, Target, too_small
from daskblas.core.machine import Machine

_KEPT_SHARE = 0.75  # of the budget; the rest is for vectors, and for the user's other work
_MEMORY_BYTES_PER_SECOND = 5e9
_SCHEDULER_SECONDS = 1e-3  # for each task, however many slots there are
_WIDEST_ITEM = 16  # vectors may turn out to be complex128
_USUAL_COLUMNS = 32
_LOCAL_PANEL_BYTES = 2**22  # stays in cache between the read and the product
_REMOTE_PANEL_BYTES = 2**27  # keeps many requests in flight


@dataclass(frozen=True)
class Reading:
    """How a task goes through its tile: in panels of `panel_units` chunks, cast `slab` elements at a time."""

    panel_units: int
    lanes: int
    prefetch: bool
    slab: int


@dataclass(frozen=True)
class MatvecPlan:
    """One task for each of `tiles`, which are made of whole `units`: the chunks of the matrix."""

    units: g.Grid
    tiles: g.Grid
    reading: Reading
    kept_item_bytes: int
    """The item size at which tiles stay in the workers' memory; 0 if every product reads them again."""
    load_memory: int
    product_memory: int
    """What a product's task needs beside its vectors."""
    spare_memory: int

    def vector_bytes(self, item_bytes: int) -> int:
        """For one column: a task's part of it, of the result, and of a product on its way there."""
        return 2 * sum(g.largest(self.tiles)) * item_bytes

    def columns(self, item_bytes: int) -> int:
        """How many vectors one pass can take."""
        return self.spare_memory // self.vector_bytes(item_bytes)


def plan_matvec(a: Layout, item_bytes: int, working_bytes: int, local: bool, machine: Machine) -> MatvecPlan:
    """Keep the matrix in memory if it fits: at `working_bytes` an item, or else at its own `item_bytes`.

    `local` says that no request for it waits on a network.
    """
    least = math.inf
    # Chunks are cut, and so fetched more than once, only where a task cannot work on whole ones.
    cut = (g.refine(a.grids[0], max(machine.memory // share, 64)) for share in (64, 256))
    for units in dict.fromkeys([a.grids[0], *cut]):
        readings = list(_readings(a, units, item_bytes, local, machine))
        for kept in dict.fromkeys([working_bytes, item_bytes, 0]):
            # Blocks that are in memory already would have to move between workers to form larger tiles.
            in_place = not kept and _resident_bytes(a) >= math.prod(a.shape)
            tilings = [units] if in_place else _tilings(units, machine.slots)
            for reading in readings:
                plans = [_plan(a, units, tiles, reading, item_bytes, kept, machine) for tiles in tilings]
                if fitting := [plan for plan in plans if plan.columns(_WIDEST_ITEM) >= 1]:
                    return min(fitting, key=lambda plan: _rank(plan, item_bytes, machine))
                if not kept:
                    least = min(least, *(p.product_memory + p.vector_bytes(_WIDEST_ITEM) for p in plans))
    raise too_small(least, machine, Target(a.grids[0]), a)


def _readings(a: Layout, units: g.Grid, item_bytes: int, local: bool, machine: Machine) -> Iterator[Reading]:
    """The quick way, then the lean one."""
    slab = max(1, min(SLAB, machine.memory // 16 // _WIDEST_ITEM))
    panel = min(machine.memory // 8, _LOCAL_PANEL_BYTES if local else _REMOTE_PANEL_BYTES)
    panel_units = max(1, panel // (math.prod(g.largest(units)) * item_bytes))
    yield Reading(panel_units, min(panel_units, machine.lanes(a.buffer_bytes)), True, slab)
    yield Reading(1, 1, False, slab)


def _tilings(units: g.Grid, slots: int) -> list[g.Grid]:
    """Strips of rows and strips of columns; among them, those that give each slot one."""
    found = []
    for step in (1, -1):
        grid = units[::step]
        across, even = len(grid[1]) - 1, g.ceil_div(len(grid[0]) - 1, slots)
        found += [tiles[::step] for tiles in (*g.groupings(grid, 12), g.group(grid, even * across))]
    return list(dict.fromkeys(found))


def _resident_bytes(a: Layout) -> float:
    once = g.outline(g.whole(a.shape))
    return sum(f.reach(range(2), once)[1] * f.item_bytes for f in a.footprints if f.held)


def _plan(
    a: Layout, units: g.Grid, tiles: g.Grid, reading: Reading, item_bytes: int, kept: int, machine: Machine
) -> MatvecPlan:
    """A plan that does not fit has no spare memory."""
    tile = math.prod(g.largest(tiles))
    panel = min(tile, reading.panel_units * math.prod(g.largest(units)))
    fetching = math.ceil(a.held_bytes(tiles) + a.reading_bytes(panel, reading.lanes))
    casting = min(tile, reading.slab) * _WIDEST_ITEM
    if not kept:
        memory = (1 + reading.prefetch) * panel * item_bytes + fetching + casting
        return MatvecPlan(units, tiles, reading, 0, 0, memory, machine.memory - memory)
    share = g.ceil_div(g.count(tiles), machine.slots) * tile * kept
    loading = share + _resident_bytes(a) / machine.slots + fetching
    fits = share <= _KEPT_SHARE * machine.memory and loading <= machine.memory
    spare = machine.memory - share - casting if fits else 0
    return MatvecPlan(units, tiles, reading, kept, tile * kept + fetching, tile * kept + casting, spare)


def _rank(plan: MatvecPlan, item_bytes: int, machine: Machine) -> tuple[int, float]:
    """First room for a block of vectors, where each further pass would read the store; then time."""
    tile, count, kept = math.prod(g.largest(plan.tiles)), g.count(plan.tiles), plan.kept_item_bytes
    waves = g.ceil_div(count, machine.slots)
    overhead = count * (_SCHEDULER_SECONDS + plan.vector_bytes(4) / machine.link_bytes_per_second)
    if kept:
        return 0, waves * tile * kept / _MEMORY_BYTES_PER_SECOND + overhead
    # Reads vary in speed: a tenth of a tile more stands for the slots that idle at the end.
    seconds = (waves + 0.1) * (tile * item_bytes / machine.store_bytes_per_second + machine.task_seconds)
    return -min(plan.columns(_WIDEST_ITEM), _USUAL_COLUMNS), seconds + overhead
