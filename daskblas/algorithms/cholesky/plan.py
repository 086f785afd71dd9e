"""The tiles of Cholesky. Times are in units of one tile product, with its reads."""

from __future__ import annotations

import math

from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.limits import with_graph
from daskblas.core.machine import ABOUT_AS_QUICK
from daskblas.engine.tiles.plan import (
    LOOKAHEADS,
    ROW_BYTES,
    PlanSearch,
    StepTimes,
    TilePlan,
    reading_bytes,
    tilings,
)

_TILES_IN_A_STEP = 8  # its own; for each factor, two buffers and one in flight; a conjugate


def plan_cholesky(a: Layout, times: StepTimes) -> TilePlan:
    n, item = a.shape[0], times.item_bytes
    search = PlanSearch(times, n * n * item / 2, a, slack=ABOUT_AS_QUICK)
    for edges in tilings(n, *a.grids[0], widest=times.widest(n)):
        count, cuts = len(edges) - 1, (edges, edges)
        if search.rules_out(below := math.comb(count, 2), count):
            continue
        [side] = g.largest((edges,))
        unit, step = times.product(side, side, side), times.step(side**2)
        reading = times.reading(a, cuts) * (count + 1) / 2 / count
        for lookahead in LOOKAHEADS:
            ahead = sum(math.comb(max(0, count - 1 - distance), 2) for distance in lookahead)
            steps = count + below + max(0, count - 2) + ahead
            work = (below * (count - 2) / 3 + 1.1 * below + 0.35 * count) * unit + steps * step + reading
            path = (below / (1 + max(lookahead, default=0)) + 1.2 * count - 0.85) * unit + 2 * count * step
            seconds = with_graph(times.elapsed(work, path), steps)
            for held, lanes in search.choices(seconds, steps * side**2 * item + ROW_BYTES * n):
                tiles = 0 if held and count == 1 else _TILES_IN_A_STEP
                memory = held + tiles * side**2 * item + reading_bytes(a, cuts, lanes)
                search.offer(seconds, TilePlan(edges, edges, lookahead, held, lanes, memory))
        if search.settles_for_one_tile(n**3 / 6):
            break
    return search.best()
