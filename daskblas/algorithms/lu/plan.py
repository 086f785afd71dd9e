"""The tiles of LU. Times are in units of one tile product, with its reads."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.limits import with_graph
from daskblas.engine.tiles.plan import (
    ROW_BYTES,
    PlanSearch,
    StepTimes,
    TilePlan,
    reading_bytes,
    tilings,
)

_EDGES_IN_A_STEP = 40  # that take as long to build as a step does


def plan_lu(a: Layout, times: StepTimes, mirrored: bool, pinned: g.Grid | None) -> TilePlan:
    """`rows` are the bands of the tournament; a `mirrored` matrix is read from one triangle."""
    n, item = a.shape[0], times.item_bytes
    search = PlanSearch(times, n * n * item, a)

    def consider(rows: g.Edges, cols: g.Edges) -> None:
        cuts = rows, cols
        height, side = g.largest(cuts)
        for lookahead, seconds, copies in (_lu_by_columns if height == n else _lu_in_bands)(a, times, cuts):
            for held, lanes in search.choices(seconds, copies * n * n * item + ROW_BYTES * n):
                elements = 2 * n * n if held and side == n else (5 * height + 4 * side) * side
                reading = reading_bytes(a, cuts, lanes, ((0, n), cols))
                reading += mirrored * reading_bytes(a, cuts[::-1], lanes, (cols, (0, n)))
                memory = (held or ROW_BYTES * n) + elements * item + reading
                search.offer(seconds, TilePlan(rows, cols, lookahead, held, lanes, memory))

    for cols in [pinned[1]] if pinned else tilings(n, *a.grids[0], widest=times.widest(n)):
        if not search.rules_out(math.comb(len(cols) - 1, 2), len(cols) - 1):
            for [rows] in [pinned[:1]] if pinned else g.groupings((cols,), 6):
                consider(rows, cols)
        if search.settles_for_one_tile(n**3 / 3):
            break
    return search.best()


class _Schedule(NamedTuple):
    lookahead: tuple[int, ...]
    seconds: float
    copies: float
    """The size of all tiles that it makes, in matrices."""


def _lu_by_columns(a: Layout, times: StepTimes, cuts: g.Grid) -> Iterable[_Schedule]:
    n, count, slots = a.shape[0], len(cuts[1]) - 1, times.machine.slots
    side = n / count
    # Of a column's eliminations, the last meets half of its rows on average; all of them, two thirds.
    last, mean = (times.product(rows, side, side) for rows in (n / 2, (2 * count - 1) / 3 * side))
    factoring = 0.75 * (count + 1) / 2 * times.product(side, side, side)
    turn, step = times.step(side**2), times.step(n * side / 2)
    work = math.comb(count, 2) * (mean + turn) + count * (factoring + 2 * step) + times.reading(a, cuts)
    path = (count - 1) * (last + turn) + count * (factoring + step)
    lookahead: tuple[int, ...] = ()
    while True:
        busy = 1 + max(lookahead, default=0)  # columns that can be at work together
        ahead = sum(count - 1 - distance for distance in lookahead)
        copies = 1 + (count - 1) / count / 2 + ahead / count
        seconds = times.elapsed(work + ahead * step, path, busy)
        yield _Schedule(
            lookahead, with_graph(seconds, count**2 / _EDGES_IN_A_STEP * (2 + len(lookahead))), copies
        )
        lookahead += (2 ** len(lookahead),)
        if busy >= slots or lookahead[-1] >= count - 1:
            return


def _lu_in_bands(a: Layout, times: StepTimes, cuts: g.Grid) -> Iterable[_Schedule]:
    n, (bands, count), (height, side) = a.shape[0], (len(edges) - 1 for edges in cuts), g.largest(cuts)
    unit, step, tall = times.product(side, side, side), times.step(side**2), height / side
    below = count * (count - 1) / 2
    # Per tile of L: a share of a leaf's LU, a division and its own store.
    pivoting = (below + count) * 1.45 + count * (bands - 1) * 0.75
    work = (below * (2 * count - 1) / 3 + 0.7 * below + pivoting) * unit
    work += (2 * below + 3 * count * bands) * step
    work += (times.reading(a, cuts) + times.moving(n * n)) * (count + 1) / 2
    path = (below + count * (0.4 * tall + 0.75 * math.log2(bands)) + 0.7 * (count - 1)) * unit
    path += (4 * count - 3) * step
    # The updates of a band are on that path too, unless all but their last parts run ahead.
    steps = 2 * below + 3 * count * bands
    yield _Schedule((), with_graph(times.elapsed(work, path + below * tall / 3 * unit), steps), 4)
    work += max(0, count - 2) * bands * times.step(height * side / 2) + math.comb(count - 1, 2) * unit
    seconds = times.elapsed(work, path + (count - 1) * tall / 2 * unit)
    yield _Schedule((1,), with_graph(seconds, steps + count * bands), 4)
