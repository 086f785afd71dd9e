"""The tiles of Cholesky, LU and substitution.

A step makes one tile from the finished tiles that it streams. Finished tiles stay in memory, where one task
must be able to hold them all, or go through scratch. Times are in units of one tile product, with its reads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from daskblas.plan import grid as g
from daskblas.plan.layout import Layout
from daskblas.plan.limits import with_graph
from daskblas.plan.machine import ABOUT_AS_QUICK
from daskblas.plan.tiles import Search, Setting, TilePlan, reading_bytes, tilings

_TILES_IN_A_STEP = 8  # its own; for each factor, two buffers and one in flight; a conjugate
_EDGES_IN_A_STEP = 40  # that take as long to build as a step does
_LOOKAHEADS = ((), (1,), (1, 4, 16))
ROW_BYTES = 48
"""What the facts about pivots take for each row."""


def plan_cholesky(a: Layout, setting: Setting) -> TilePlan:
    n, item = a.shape[0], setting.item_bytes
    search = Search(setting, n * n * item / 2, a, slack=ABOUT_AS_QUICK)
    for edges in tilings(n, *a.grids[0], widest=setting.widest(n)):
        count, cuts = len(edges) - 1, (edges, edges)
        if search.rules_out(below := math.comb(count, 2), count):
            continue
        [side] = g.largest((edges,))
        unit, step = setting.product(side, side, side), setting.step(side**2)
        reading = setting.reading(a, cuts) * (count + 1) / 2 / count
        for lookahead in _LOOKAHEADS:
            ahead = sum(math.comb(max(0, count - 1 - distance), 2) for distance in lookahead)
            steps = count + below + max(0, count - 2) + ahead
            work = (below * (count - 2) / 3 + 1.1 * below + 0.35 * count) * unit + steps * step + reading
            path = (below / (1 + max(lookahead, default=0)) + 1.2 * count - 0.85) * unit + 2 * count * step
            seconds = with_graph(setting.elapsed(work, path), steps)
            for held, lanes in search.choices(seconds, steps * side**2 * item + ROW_BYTES * n):
                tiles = 0 if held and count == 1 else _TILES_IN_A_STEP
                memory = held + tiles * side**2 * item + reading_bytes(a, cuts, lanes)
                search.offer(seconds, TilePlan(edges, edges, lookahead, held, lanes, memory))
        if search.settles_for_one_tile(n**3 / 6):
            break
    return search.best()


def plan_lu(a: Layout, setting: Setting, mirrored: bool, pinned: g.Grid | None) -> TilePlan:
    """`rows` are the bands of the tournament; a `mirrored` matrix is read from one triangle."""
    n, item = a.shape[0], setting.item_bytes
    search = Search(setting, n * n * item, a)

    def consider(rows: g.Edges, cols: g.Edges) -> None:
        cuts = rows, cols
        height, side = g.largest(cuts)
        for lookahead, seconds, copies in (_lu_by_columns if height == n else _lu_in_bands)(a, setting, cuts):
            for held, lanes in search.choices(seconds, copies * n * n * item + ROW_BYTES * n):
                elements = 2 * n * n if held and side == n else (5 * height + 4 * side) * side
                reading = reading_bytes(a, cuts, lanes, ((0, n), cols))
                reading += mirrored * reading_bytes(a, cuts[::-1], lanes, (cols, (0, n)))
                memory = (held or ROW_BYTES * n) + elements * item + reading
                search.offer(seconds, TilePlan(rows, cols, lookahead, held, lanes, memory))

    for cols in [pinned[1]] if pinned else tilings(n, *a.grids[0], widest=setting.widest(n)):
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


def _lu_by_columns(a: Layout, setting: Setting, cuts: g.Grid) -> Iterable[_Schedule]:
    n, count, slots = a.shape[0], len(cuts[1]) - 1, setting.machine.slots
    side = n / count
    # Of a column's eliminations, the last meets half of its rows on average; all of them, two thirds.
    last, mean = (setting.product(rows, side, side) for rows in (n / 2, (2 * count - 1) / 3 * side))
    factoring = 0.75 * (count + 1) / 2 * setting.product(side, side, side)
    turn, step = setting.step(side**2), setting.step(n * side / 2)
    work = math.comb(count, 2) * (mean + turn) + count * (factoring + 2 * step) + setting.reading(a, cuts)
    path = (count - 1) * (last + turn) + count * (factoring + step)
    lookahead: tuple[int, ...] = ()
    while True:
        busy = 1 + max(lookahead, default=0)  # columns that can be at work together
        ahead = sum(count - 1 - distance for distance in lookahead)
        copies = 1 + (count - 1) / count / 2 + ahead / count
        seconds = setting.elapsed(work + ahead * step, path, busy)
        yield _Schedule(
            lookahead, with_graph(seconds, count**2 / _EDGES_IN_A_STEP * (2 + len(lookahead))), copies
        )
        lookahead += (2 ** len(lookahead),)
        if busy >= slots or lookahead[-1] >= count - 1:
            return


def _lu_in_bands(a: Layout, setting: Setting, cuts: g.Grid) -> Iterable[_Schedule]:
    n, (bands, count), (height, side) = a.shape[0], (len(edges) - 1 for edges in cuts), g.largest(cuts)
    unit, step, tall = setting.product(side, side, side), setting.step(side**2), height / side
    below = count * (count - 1) / 2
    # Per tile of L: a share of a leaf's LU, a division and its own store.
    pivoting = (below + count) * 1.45 + count * (bands - 1) * 0.75
    work = (below * (2 * count - 1) / 3 + 0.7 * below + pivoting) * unit
    work += (2 * below + 3 * count * bands) * step
    work += (setting.reading(a, cuts) + setting.moving(n * n)) * (count + 1) / 2
    path = (below + count * (0.4 * tall + 0.75 * math.log2(bands)) + 0.7 * (count - 1)) * unit
    path += (4 * count - 3) * step
    # The updates of a band are on that path too, unless all but their last parts run ahead.
    steps = 2 * below + 3 * count * bands
    yield _Schedule((), with_graph(setting.elapsed(work, path + below * tall / 3 * unit), steps), 4)
    work += max(0, count - 2) * bands * setting.step(height * side / 2) + math.comb(count - 1, 2) * unit
    seconds = setting.elapsed(work, path + (count - 1) * tall / 2 * unit)
    yield _Schedule((1,), with_graph(seconds, steps + count * bands), 4)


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


def plan_sweeps(problem: SweepProblem, setting: Setting) -> TilePlan:
    n, k, b, item = problem.n, problem.k, problem.b, setting.item_bytes
    a = problem.factor if isinstance(problem.factor, Layout) else None
    reserved = problem.held_bytes + problem.permutes * ROW_BYTES * n

    search = Search(setting, n * k * item, a, b, reserved=reserved)

    def consider(rows: g.Edges, cols: g.Edges) -> None:
        count, strips, cuts = len(rows) - 1, len(cols) - 1, (rows, cols)
        side, width = g.largest(cuts)
        unit, step = setting.product(side, width, side), setting.step(side * width)
        below = count * (count - 1) / 2
        reading = setting.reading(a, (rows, rows)) * strips * problem.sweeps / 2 if a else 0
        if b is not None:
            reading += setting.reading(b, g.clip(cuts, g.whole(b.shape))) * (count if problem.permutes else 1)
        for lookahead in _LOOKAHEADS:
            steps = count * (1 + len(lookahead))
            work = problem.sweeps * strips * ((below + 0.7 * count) * unit + steps * step) + reading
            path = (below / (1 + max(lookahead, default=0)) + count) * unit + count * step
            seconds = with_graph(
                setting.elapsed(work, problem.sweeps * path), problem.sweeps * strips * steps
            )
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
