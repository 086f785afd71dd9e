"""The tiles of Cholesky, LU and substitution.

A step makes one tile from the finished tiles that it streams. Finished tiles stay in memory if one task can
hold them all, and go through scratch otherwise. Times are in units of one tile product, with its reads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from daskblas.plan import grid as g
from daskblas.plan.layout import Layout, Target, too_small
from daskblas.plan.machine import Machine

_WIDEST = 8192  # wider tiles gain nothing, and some builds of OpenBLAS crash on twice this
_HELD_SHARE = 5  # what is held must leave a task the room to write chunks of the default size
_TILES_IN_A_STEP = 8  # its own; for each factor, two buffers and one in flight; a conjugate
_LOCAL_BYTES_PER_SECOND = 2e9
_PACKING = 150  # a product of tiles of side b takes the time of b²·(b + 150) multiply-adds
_LOOKAHEADS = ((), (1,), (1, 4, 16))
ROW_BYTES = 48
"""What the facts about pivots take for each row."""


@dataclass(frozen=True)
class Setting:
    machine: Machine
    item_bytes: int
    flops_per_term: int
    local_scratch: bool

    def moving(self, elements: float) -> float:
        """Seconds to read or write a tile."""
        rate = _LOCAL_BYTES_PER_SECOND if self.local_scratch else self.machine.store_bytes_per_second
        return elements * self.item_bytes / rate + self.machine.step_seconds

    def product(self, m: float, n: float, k: float) -> float:
        packing = 1 + _PACKING / 3 * (1 / m + 1 / n + 1 / k)
        compute = m * n * k * self.flops_per_term * packing / self.machine.flops_per_second
        return compute + self.moving(m * k) + self.moving(n * k)

    def step(self, elements: float) -> float:
        """Beside its products, a step allocates, reads, copies, hashes and writes its tile."""
        return self.machine.task_seconds + 5 * self.moving(elements)

    def reading(self, layout: Layout, cuts: g.Grid) -> float:
        cost = layout.cost(cuts)
        return (
            cost.bytes_read / self.machine.store_bytes_per_second
            + cost.requests * self.machine.request_seconds
        )

    def elapsed(self, work: float, critical_path: float) -> float:
        """A little more than the longer of the two, since no schedule is perfect."""
        return ((work / self.machine.slots) ** 4 + critical_path**4) ** 0.25


@dataclass(frozen=True)
class TilePlan:
    rows: g.Edges
    cols: g.Edges
    lookahead: tuple[int, ...]
    """A tile's sum is cut this many tiles before its end, so that the earlier parts can run ahead."""
    held_bytes: int
    """Of all tiles, if they stay in memory; else 0."""
    lanes: int
    task_memory: int

    def describe(self, routine: str) -> str:
        rows, cols = g.largest((self.rows, self.cols))
        return f"{routine}: tiles of {rows} x {cols}" + ", looking ahead" * bool(self.lookahead)


def links(depth: int, lookahead: Sequence[int]) -> list[range]:
    """The parts of a sum over `depth` tiles.

    >>> links(6, (1, 4))
    [range(0, 2), range(2, 5), range(5, 6)]
    """
    cuts = sorted(depth - distance for distance in lookahead if distance < depth)
    return g.spans((0, *cuts, depth))


def tilings(n: int, *preferred: g.Edges) -> list[g.Edges]:
    """Runs of whole chunks, parts of chunks, and even cuts, in geometric steps."""
    sides = {g.ceil_div(n, round(2 ** (i / 3))) for i in range(3 * n.bit_length())}
    found = []
    for side in sorted((x for x in sides if x <= _WIDEST), reverse=True):
        for edges in map(tuple, map(dict.fromkeys, preferred)):
            [longest] = g.largest((edges,))
            found.append(
                g.coarsen(edges, side // longest) if side >= longest else g.refine((edges,), side)[0]
            )
        found.append(g.coarsen(range(n + 1), side))  # type: ignore[arg-type]
        if n // side > 512:
            break
    return list(dict.fromkeys(found))


def reading_bytes(layout: Layout | None, cuts: g.Grid, lanes: int, reach: g.Grid | None = None) -> int:
    """Memory, beside the tile, for reading a box of `cuts` in a task that meets a box of `reach`."""
    if layout is None:
        return 0
    held = sum(f.reach(range(2), reach or cuts)[2] * f.item_bytes for f in layout.footprints if f.held)
    return math.ceil(held + layout.reading_bytes(math.prod(g.largest(cuts)), lanes))


def _lanes(machine: Machine, *layouts: Layout | None) -> set[int]:
    return {machine.lanes(max((x.buffer_bytes for x in layouts if x), default=0)), 1}


def _placed(total: float, machine: Machine, reserved: int = 0) -> list[int]:
    """The choices for `held_bytes`."""
    return [math.ceil(total)] * (total + reserved <= machine.memory // _HELD_SHARE) + [0]


def best(priced: Iterable[tuple[float, TilePlan]], machine: Machine, *layouts: Layout | None) -> TilePlan:
    """The quickest that fits. Scratch needs shared storage, so it is used only where it must be."""
    options = list(priced)
    if fitting := [(not p.held_bytes, t, -p.lanes, p) for t, p in options if p.task_memory <= machine.memory]:
        return min(fitting, key=lambda option: option[:3])[-1]
    raise too_small(min(p.task_memory for _, p in options), machine, Target(()), *filter(None, layouts))


def plan_cholesky(a: Layout, setting: Setting) -> TilePlan:
    n, machine, item = a.shape[0], setting.machine, setting.item_bytes

    def options(edges: g.Edges) -> Iterable[tuple[float, TilePlan]]:
        count, [side], cuts = len(edges) - 1, g.largest((edges,)), (edges, edges)
        unit, step = setting.product(side, side, side), setting.step(side**2)
        below, reading = count * (count - 1) / 2, setting.reading(a, cuts) * (count + 1) / 2 / count
        for lookahead in _LOOKAHEADS:
            steps = (
                count
                + below
                + max(0, count - 2)
                + sum(math.comb(max(0, count - 1 - d), 2) for d in lookahead)
            )
            work = (below * (count - 2) / 3 + 1.1 * below + 0.35 * count) * unit + steps * step + reading
            path = (below / (1 + max(lookahead, default=0)) + 1.2 * count - 0.85) * unit + 2 * count * step
            places = _placed(steps * side**2 * item + ROW_BYTES * n, machine)
            for held, lanes in itertools.product(places, _lanes(machine, a)):
                tiles = 0 if held and count == 1 else _TILES_IN_A_STEP
                memory = held + tiles * side**2 * item + reading_bytes(a, cuts, lanes)
                yield setting.elapsed(work, path), TilePlan(edges, edges, lookahead, held, lanes, memory)

    return best(itertools.chain(*map(options, tilings(n, *a.grids[0]))), machine, a)


def plan_lu(a: Layout, setting: Setting, mirrored: bool, pinned: g.Grid | None) -> TilePlan:
    """`rows` are the bands of the tournament; a `mirrored` matrix is read from one triangle."""
    n, machine, item = a.shape[0], setting.machine, setting.item_bytes

    def options(cols: g.Edges, rows: g.Edges) -> Iterable[tuple[float, TilePlan]]:
        count, bands, cuts = len(cols) - 1, len(rows) - 1, (rows, cols)
        height, side = g.largest(cuts)
        unit, step, tall = setting.product(side, side, side), setting.step(side**2), height / side
        below = count * (count - 1) / 2
        # Per tile of L: a share of a leaf's LU and, with several bands, a division and its own store.
        pivoting = (below + count) * (0.75 if bands == 1 else 1.45) + count * (bands - 1) * 0.75
        steps = 2 * below + count * (1 if bands == 1 else 3 * bands)
        work = (below * (2 * count - 1) / 3 + 0.7 * below + pivoting) * unit + steps * step
        work += (setting.reading(a, cuts) + setting.moving(n * n)) * (count + 1) / 2
        path = below + count * (0.4 * tall + 0.75 * math.log2(bands)) + 0.7 * (count - 1)
        # The updates of a band are on that path too, unless all but their last parts run ahead.
        ahead = max(0, count - 2)
        seconds = {
            (): setting.elapsed(work, (path + below * tall / 3) * unit + (4 * count - 3) * step),
            (1,): setting.elapsed(
                work + ahead * bands * setting.step(height * side / 2) + math.comb(count - 1, 2) * unit,
                (path + (count - 1) * tall / 2) * unit + (4 * count - 3) * step,
            ),
        }
        total = n * n * item * (1 if count == 1 else 4) + ROW_BYTES * n
        for held, lanes, lookahead in itertools.product(_placed(total, machine), _lanes(machine, a), seconds):
            elements = 2 * n * n if held and count == 1 else (5 * height + 4 * side) * side
            reading = reading_bytes(a, cuts, lanes, ((0, n), cols))
            reading += mirrored * reading_bytes(a, cuts[::-1], lanes, (cols, (0, n)))
            memory = (held or ROW_BYTES * n) + elements * item + reading
            yield seconds[lookahead], TilePlan(rows, cols, lookahead, held, lanes, memory)

    pairs = [(cols, rows) for cols in tilings(n, *a.grids[0]) for [rows] in g.groupings((cols,), 6)]
    return best(itertools.chain(*itertools.starmap(options, [pinned[::-1]] if pinned else pairs)), machine, a)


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
    n, k, b, machine, item = problem.n, problem.k, problem.b, setting.machine, setting.item_bytes
    a = problem.factor if isinstance(problem.factor, Layout) else None
    reserved = problem.held_bytes + problem.permutes * ROW_BYTES * n

    def options(rows: g.Edges, cols: g.Edges) -> Iterable[tuple[float, TilePlan]]:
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
            total = n * k * item * (problem.sweeps * (1 + len(lookahead)) + problem.permutes)
            for held, lanes in itertools.product(_placed(total, machine, reserved), _lanes(machine, a, b)):
                elements = (2 if count == 1 else 4) * side**2 + 5 * side * width
                memory = reserved + held + elements * item
                # A row of the triangle, or a column if it is transposed.
                memory += max(reading_bytes(a, (rows, rows), lanes, (rows, (0, n))[::s]) for s in (1, -1))
                if b is not None:
                    met = g.clip(cuts, g.whole(b.shape))
                    memory += reading_bytes(b, met, lanes, ((0, n), met[1]) if problem.permutes else None)
                seconds = setting.elapsed(work, problem.sweeps * path)
                yield seconds, TilePlan(rows, cols, lookahead, held, lanes, memory)

    cut = problem.factor
    heights = tilings(n, *cut.grids[0]) if isinstance(cut, Layout) else [cut]
    widths = tilings(k, *([(*b.grids[0][1][:-1], k)] if b else []))
    pairs = itertools.product(heights, widths[:: 1 + len(widths) * len(heights) // 400] + widths[-1:])
    return best(itertools.chain(*itertools.starmap(options, pairs)), machine, a, b)
