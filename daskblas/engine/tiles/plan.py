"""What the planners of Cholesky, LU and the solves share: the times of steps, the tilings, and the search.

A step makes one tile from the finished tiles that it streams. Finished tiles stay in memory, where one task
must be able to hold them all, or go through scratch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from daskblas.core import grid as g
from daskblas.core.layout import Layout, Target, too_small
from daskblas.core.machine import LONGEST_TASK_SECONDS, Machine
from daskblas.engine.graph import Graph
from daskblas.kernels.triangles import flops

LOOKAHEADS = ((), (1,), (1, 4, 16))
ROW_BYTES = 48
"""What the pivots, and what is recorded with them, take for each row."""
_WIDEST = 8192  # wider tiles gain nothing, and some builds of OpenBLAS crash on twice this
_MOST_TILES = 256  # along a side, for the sake of short steps
_HELD_SHARE = 5  # what is held must leave a task the room to write chunks of the default size
_LEANER = 0.8
_SCRATCH_GAIN = 1.5  # how many times quicker its tiles must be, for scratch to be used where memory would do
_LOCAL_BYTES_PER_SECOND = 2e9
_BRIEF_SECONDS = 0.25  # about what Dask takes to pass a few tiles among workers and to find the idle ones
_MUCH_SLOWER, _NOTICEABLE_SECONDS = 2, 1.0
_PACKING = 150  # a product of tiles of side b takes the time of b²·(b + 150) multiply-adds


@dataclass(frozen=True)
class StepTimes:
    """The predicted seconds of the parts of a step."""

    machine: Machine
    item_bytes: int
    flops_per_term: int
    local_scratch: bool

    @classmethod
    def of(cls, graph: Graph, dtype: np.dtype[Any]) -> StepTimes:
        return cls(graph.machine, dtype.itemsize, flops(dtype, 1), graph.scratch.folder.is_local)

    def moving(self, elements: float) -> float:
        """Seconds to read or write a tile."""
        rate = _LOCAL_BYTES_PER_SECOND if self.local_scratch else self.machine.store_bytes_per_second
        return elements * self.item_bytes / rate + self.machine.step_seconds

    def product(self, m: float, n: float, k: float) -> float:
        packing = 1 + _PACKING / 3 * (1 / m + 1 / n + 1 / k)
        compute = m * n * k * self.flops_per_term * packing / self.machine.flops_per_second
        return compute + self.moving(m * k) + self.moving(n * k)

    def widest(self, n: int) -> int:
        """The side of a tile whose sum over `n` terms takes a few minutes."""
        terms = LONGEST_TASK_SECONDS * self.machine.flops_per_second / self.flops_per_term
        return min(_WIDEST, max(n // _MOST_TILES, math.isqrt(int(terms / max(n, 1)))))

    def step(self, elements: float) -> float:
        """Beside its products, a step allocates, reads, copies, hashes and writes its tile."""
        return self.machine.task_seconds + 5 * self.moving(elements)

    def reading(self, layout: Layout, cuts: g.Grid) -> float:
        """A block in the workers' memory goes at most once to each that lacks it."""
        cost, machine = layout.cost(cuts), self.machine
        once = layout.cost(g.outline(g.whole(layout.shape))).bytes_received
        sent = min(cost.bytes_received, machine.slots * once) * (1 - 1 / machine.slots)
        fetching = cost.bytes_read / machine.store_bytes_per_second + cost.requests * machine.request_seconds
        return fetching + sent / machine.link_bytes_per_second

    def elapsed(self, work: float, critical_path: float, most_at_once: float = math.inf) -> float:
        """A little more than the longer of the two, since no schedule is perfect."""
        return ((work / min(self.machine.slots, most_at_once)) ** 4 + critical_path**4) ** 0.25


@dataclass(frozen=True)
class TilePlan:
    """The tiles of a stage. Its `repr` goes into the names of results."""

    rows: g.Edges
    cols: g.Edges
    lookahead: tuple[int, ...]
    """A tile's sum is cut this many tiles before its end, so that the earlier parts can run ahead."""
    held_bytes: int
    """Of all tiles, if they stay in memory; else 0."""
    lanes: int
    task_memory: int
    slowdown: float = field(default=1, repr=False, compare=False, kw_only=True)
    """How many times as long it takes as with a scratch that all workers see, if that is much longer."""

    def describe(self, routine: str) -> str:
        rows, cols = g.largest((self.rows, self.cols))
        return f"{routine}: tiles of {rows} x {cols}" + ", looking ahead" * bool(self.lookahead)


def split_sum(depth: int, lookahead: Sequence[int]) -> list[range]:
    """The parts of a sum over `depth` tiles, each of which is a step.

    >>> split_sum(6, (1, 4))
    [range(0, 2), range(2, 5), range(5, 6)]
    """
    cuts = sorted(depth - distance for distance in lookahead if distance < depth)
    return g.spans((0, *cuts, depth))


def tilings(n: int, *preferred: g.Edges, widest: int = _WIDEST) -> list[g.Edges]:
    """One tile, and then runs of whole chunks, parts of chunks, and even cuts, in geometric steps."""
    sides = {g.ceil_div(n, round(2 ** (i / 3))) for i in range(3 * n.bit_length())}
    chunks = {edges: max(g.largest((edges,))) for edges in map(tuple, map(dict.fromkeys, preferred))}
    found: list[g.Edges] = [(0, n)] if n <= widest else []
    for side in sorted((x for x in sides if x <= widest), reverse=True):
        for edges, longest in chunks.items():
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
    held = layout.held_bytes(reach or cuts)
    return math.ceil(held + layout.reading_bytes(math.prod(g.largest(cuts)), lanes))


class PlanSearch:
    """Keeps the quickest of the plans that it is offered and that fit.

    Tiles stay in memory if they can, unless they would have to be so small that scratch is much quicker.

    Memory is costly to work out, so it is asked only of plans that would win. No plan makes less than
    `least_bytes` of tiles, and every step holds `reserved` bytes already. Narrower tiles in scratch win
    if they take at most `slack` times as long.
    """

    def __init__(
        self,
        times: StepTimes,
        least_bytes: float,
        *layouts: Layout | None,
        reserved: int = 0,
        slack: float = 1,
    ) -> None:
        self._slack = slack
        self._times, self._layouts, machine = times, list(filter(None, layouts)), times.machine
        self._room = machine.memory // _HELD_SHARE - reserved
        self._must_store = least_bytes > self._room
        self._lanes = {machine.lanes(max((x.buffer_bytes for x in self._layouts), default=0)), 1}
        self._best: TilePlan | None = None
        self._rank: tuple[bool, float, int] = True, math.inf, 0
        self._leanest = self._quickest = math.inf

    def rules_out(self, steps: int, in_a_chain: int) -> bool:
        """Whether merely starting this many steps takes longer than the best plan so far."""
        each = self._times.machine.task_seconds
        seconds = self._times.elapsed(steps * each, in_a_chain * each)
        return self._price(seconds, self._must_store) > self._rank[:2]

    def _price(self, seconds: float, stores: bool) -> tuple[bool, float]:
        is_last_resort = stores and not self._times.machine.shares_scratch
        return is_last_resort, _SCRATCH_GAIN * seconds + _BRIEF_SECONDS if stores else seconds

    def choices(self, seconds: float, tile_bytes: float) -> Iterable[tuple[int, int]]:
        """The `held_bytes` and `lanes` with which a plan of this length would be the best so far."""
        self._quickest = min(self._quickest, seconds)
        places = [math.ceil(tile_bytes)] * (tile_bytes <= self._room) + [0]
        for held, lanes in itertools.product(places, sorted(self._lanes, reverse=True)):
            if (*self._price(seconds / (1 if held else self._slack), not held), -lanes) < self._rank:
                yield held, lanes

    def offer(self, seconds: float, plan: TilePlan) -> None:
        """A plan with one of the `choices`."""
        self._leanest = min(self._leanest, plan.task_memory)
        if plan.task_memory > self._times.machine.memory:
            return
        rank, best = (*self._price(seconds, not plan.held_bytes), -plan.lanes), self._best
        if best is None or rank < self._rank:
            self._best, self._rank = plan, rank
        elif (
            not best.held_bytes and plan.lanes == best.lanes and plan.task_memory < _LEANER * best.task_memory
        ):
            self._best = plan

    def settles_for_one_tile(self, terms: float) -> bool:
        """Whether the best plan holds the matrix whole, and has too few multiply-adds to share them out."""
        best, times = self._best, self._times
        whole = best is not None and bool(best.held_bytes) and len(best.rows) == len(best.cols) == 2
        return whole and terms * times.flops_per_term < _BRIEF_SECONDS * times.machine.flops_per_second

    def best(self) -> TilePlan:
        if self._best is None:
            raise too_small(self._leanest, self._times.machine, Target(()), *self._layouts)
        is_last_resort, seconds, _ = self._rank
        is_slow = seconds > _MUCH_SLOWER * self._quickest + _NOTICEABLE_SECONDS
        if is_slow and not (is_last_resort or self._times.machine.shares_scratch):
            return replace(self._best, slowdown=seconds / self._quickest)
        return self._best
