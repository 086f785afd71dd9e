"""The bands of columns that tasks solve for, and the tiles in which they read the factor."""

from __future__ import annotations

import math
from dataclasses import dataclass

from daskblas.algorithms.triangular.plan import SweepProblem
from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.layout import Layout, Target, cheapest
from daskblas.core.limits import with_graph
from daskblas.core.machine import LONGEST_TASK_SECONDS
from daskblas.engine.tiles.plan import ROW_BYTES, StepTimes, reading_bytes, tilings

_TILES_HELD = 3  # of the factor: one in use, one on its way, and a copy for BLAS
_TILES_IN_A_STEP = 9  # of the tile DAG
_LARGEST_USEFUL_BAND = 64 * 2**20  # bytes; beyond this, a band saves nothing but reading the factor


@dataclass(frozen=True)
class BandPlan:
    """Its `repr` goes into the names of results."""

    rows: g.Edges
    """The tiles of the factor."""
    cols: g.Edges
    lanes: int
    write_lanes: int
    task_memory: int

    def describe(self, routine: str) -> str:
        return f"{routine}: bands of {g.largest((self.cols,))[0]} columns"


def plan_bands(problem: SweepProblem, target: Target, times: StepTimes) -> BandPlan:
    """The quickest bands that fit. They begin and end on the last axis of `target`."""
    n, b, item, machine = problem.n, problem.b, times.item_bytes, times.machine
    a = problem.factor if isinstance(problem.factor, Layout) else None
    layouts, allowed = [x for x in (a, b) if x], target.grid[-1:]
    bases = [allowed]
    if b is not None:  # bands that span whole chunks of b fetch none twice
        chunks = b.grids[0][1:]
        spanning = g.coarsen(allowed[0], g.ceil_div(*g.largest(chunks), *g.largest(allowed)))
        bases += [(spanning,), g.common([allowed, chunks])]
    widths = list(dict.fromkeys(cols for base in bases for [cols] in g.groupings(base, 16)))
    heights = tilings(n, *problem.factor.grids[0]) if isinstance(problem.factor, Layout) else [problem.factor]

    def plans(lanes: int, write_lanes: int) -> list[BandPlan]:
        for_factor = {
            rows: _TILES_HELD * g.largest((rows,))[0] ** 2 * item
            + reading_bytes(a, (rows, rows), lanes, ((0, n), (0, n)))
            for rows in heights
        }
        fixed, found = problem.held_bytes + ROW_BYTES * n + write_lanes * target.buffer_bytes, []
        for cols in widths:
            # A few rows more are for exchanging rows, and for marking columns that are not finite.
            band = (n * target.tile_copies + 2) * g.largest((cols,))[0] * item
            memory = fixed + band + reading_bytes(b, ((0, n), cols), lanes)
            found += [BandPlan(rows, cols, lanes, write_lanes, memory + x) for rows, x in for_factor.items()]
        return found

    def price(plan: BandPlan) -> float:
        bands, count = len(plan.cols) - 1, len(plan.rows) - 1
        side, width = g.largest((plan.rows, plan.cols))
        each = problem.sweeps * count * (count + 1) / 2 * times.product(side, width, side)
        each += seconds(machine, stored=_bytes_read(problem, plan, item) / bands, tasks=1)
        each *= 2 if each > LONGEST_TASK_SECONDS else 1.1 if n * width * item > _LARGEST_USEFUL_BAND else 1
        # Half a band more stands for the slots that idle at the end.
        return with_graph((g.ceil_div(bands, machine.slots) + 0.5) * each, bands)

    quick = (
        machine.lanes(max((x.buffer_bytes for x in layouts), default=0)),
        machine.lanes(target.buffer_bytes),
    )
    return cheapest((plans(*lanes) for lanes in (quick, (1, 1))), price, machine, target, *layouts)


def _bytes_read(problem: SweepProblem, plan: BandPlan, item_bytes: int) -> float:
    n, bands, rows = problem.n, len(plan.cols) - 1, plan.rows
    if isinstance(problem.factor, Layout):
        factor = problem.factor.priced_bytes((rows, rows))
    else:
        factor = 0 if problem.held_bytes else n * n * item_bytes
    b = problem.b.priced_bytes(((0, n), plan.cols)) if problem.b else 0
    return b + bands * problem.sweeps * factor / 2


def moves_less_than_tiles(problem: SweepProblem, plan: BandPlan, times: StepTimes) -> bool:
    """Narrow bands read the factor often, and bands that cut chunks of b read those often.

    The tile DAG reads b once, but each of its sweeps goes through scratch.
    """
    n, item = problem.n, times.item_bytes
    side = math.sqrt(times.machine.memory / item / _TILES_IN_A_STEP)
    by_tiles = n * problem.k * item * (1 + problem.sweeps * (2 + n / side))
    return _bytes_read(problem, plan, item) <= by_tiles
