"""The tiles of substitution. Times are in units of one tile product, with its reads."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.limits import with_graph
from daskblas.engine.tiles.plan import (
    LOOKAHEADS,
    ROW_BYTES,
    PlanSearch,
    StepTimes,
    TilePlan,
    reading_bytes,
    tilings,
)


@dataclass(frozen=True)
class SweepProblem:
    """`sweeps` triangular solves for an n × k right-hand side."""

    n: int
    k: int
    sweeps: int
    factor: Layout | g.Edges
    """The triangles as an operand, or the cuts of the tiles that a factorisation left."""
    b: Layout | None
    permutes: bool
    held_bytes: int
    """What every step has to hold already."""


def plan_sweeps(problem: SweepProblem, times: StepTimes) -> TilePlan:
    n, k, b, item = problem.n, problem.k, problem.b, times.item_bytes
    a = problem.factor if isinstance(problem.factor, Layout) else None
    reserved = problem.held_bytes + problem.permutes * ROW_BYTES * n

    search = PlanSearch(times, n * k * item, a, b, reserved=reserved)

    def consider(rows: g.Edges, cols: g.Edges) -> None:
        count, strips, cuts = len(rows) - 1, len(cols) - 1, (rows, cols)
        side, width = g.largest(cuts)
        unit, step = times.product(side, width, side), times.step(side * width)
        below = count * (count - 1) / 2
        reading = times.reading(a, (rows, rows)) * strips * problem.sweeps / 2 if a else 0
        if b is not None:
            reading += times.reading(b, g.clip(cuts, g.whole(b.shape))) * (count if problem.permutes else 1)
        for lookahead in LOOKAHEADS:
            steps = count * (1 + len(lookahead))
            work = problem.sweeps * strips * ((below + 0.7 * count) * unit + steps * step) + reading
            path = (below / (1 + max(lookahead, default=0)) + count) * unit + count * step
            seconds = with_graph(times.elapsed(work, problem.sweeps * path), problem.sweeps * strips * steps)
            total = n * k * item * (problem.sweeps * (1 + len(lookahead)) + problem.permutes)
            for held, lanes in search.choices(seconds, total):
                elements = (2 if count == 1 else 4) * side**2 + 5 * side * width
                memory = reserved + held + elements * item
                # A row of the triangle, or a column if it is transposed.
                memory += max(reading_bytes(a, (rows, rows), lanes, (rows, (0, n))[::s]) for s in (1, -1))
                if b is not None:
                    met = g.clip(cuts, g.whole(b.shape))
                    memory += reading_bytes(b, met, lanes, ((0, n), met[1]) if problem.permutes else None)
                search.offer(seconds, TilePlan(rows, cols, lookahead, held, lanes, memory))

    cut = problem.factor
    heights = tilings(n, *cut.grids[0]) if isinstance(cut, Layout) else [cut]
    widths = tilings(k, *([(*b.grids[0][1][:-1], k)] if b else []))
    widths = widths[:: 1 + len(widths) * len(heights) // 400] + widths[-1:]
    for rows, cols in itertools.product(heights, widths):
        if not search.rules_out(problem.sweeps * g.count((rows, cols)), len(rows) - 1):
            consider(rows, cols)
    return search.best()
