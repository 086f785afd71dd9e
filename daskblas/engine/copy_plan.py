"""The plan for copying any operand to an output, tile by tile."""

from __future__ import annotations

import math
from dataclasses import dataclass

from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.layout import Layout, Target, cheapest
from daskblas.core.limits import with_graph
from daskblas.core.machine import Machine

_LARGEST_USEFUL_TILE = 64 * 2**20  # beyond this a tile saves no overhead worth its memory
_ROUND_TRIPS_SECONDS = 0.07  # a task's link idles while it checks the output, and waits for its last answer


@dataclass(frozen=True)
class CopyPlan:
    tiles: g.Grid
    read_lanes: int
    write_lanes: int
    task_memory: int


def plan_copy(source: Layout, item_bytes: int, target: Target, machine: Machine) -> CopyPlan:
    """The tiles, made of whole objects of `target`, that fetch least and still keep every slot busy."""
    # Tiles that span whole source chunks avoid fetching one twice.
    spanning = tuple(
        g.coarsen(edges, g.ceil_div(chunk, unit))
        for edges, chunk, unit in zip(
            target.grid, g.largest(source.grids[0]), g.largest(target.grid), strict=True
        )
    )
    bases = dict.fromkeys([target.grid, spanning, g.common([target.grid, source.grids[0]])])
    tilings = list(dict.fromkeys(tiles for base in bases for tiles in g.groupings(base, 12)))

    def plan(tiles: g.Grid, read_lanes: int, write_lanes: int) -> CopyPlan:
        elements = math.prod(g.largest(tiles))
        moving = max(source.reading_bytes(elements, read_lanes), write_lanes * target.buffer_bytes)
        memory = elements * item_bytes + source.held_bytes(tiles) + moving
        return CopyPlan(tiles, read_lanes, write_lanes, math.ceil(memory))

    def price(plan: CopyPlan) -> float:
        tiles, count, moved = plan.tiles, g.count(plan.tiles), float(math.prod(source.shape) * item_bytes)
        moved += sum(f.fetched_bytes(tiles) for f in source.footprints)
        each = seconds(machine, stored=moved / count, tasks=1)
        if target.buffer_bytes:  # a store
            each += _ROUND_TRIPS_SECONDS
        oversize = math.prod(g.largest(tiles)) * item_bytes > _LARGEST_USEFUL_TILE
        # Half a tile more stands for the slots that idle at the end, and favours small tiles among equals.
        return with_graph((g.ceil_div(count, machine.slots) + 0.5) * each * (1.1 if oversize else 1), count)

    quick, lean = (machine.lanes(source.buffer_bytes), machine.lanes(target.buffer_bytes)), (1, 1)
    groups = ([plan(tiles, *lanes) for tiles in tilings] for lanes in (quick, lean))
    return cheapest(groups, price, machine, target, source)
