"""The square tiles of a decomposition: QR, SVD, `eigh` or least squares where no factor fits a task.

There is no search by time, as in plan.py: how many sweeps will run is not known, so memory decides.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

from daskblas.core import grid as g
from daskblas.core.layout import Layout, Target, too_small
from daskblas.core.machine import Machine
from daskblas.core.summary import format_bytes
from daskblas.engine.tiles.plan import reading_bytes
from daskblas.errors import BudgetError

MOST_BLOCKS = 64
"""Along the short side. A sweep has a task for each pair of them, and the graph must stay quick to build."""
PROBES = 8
"""Random vectors that bound a condition number."""
_MOST_TILES = 2**17
_QR_TILES = 10
_ROTATION_TILES = 48  # twelve matrices of two blocks' width, in double precision
_NARROWEST = 256  # narrower tiles are not worth a task of their own
_WIDEST = 4096


@dataclass(frozen=True)
class BlockedPlan:
    """Its `repr` goes into the names of the steps' notes."""

    side: int
    leaf: int
    """The tiles of a column that one task factors."""
    loads: tuple[g.Shape, ...]
    """For each input, the tiles that one task reads, down and across."""
    lanes: int
    task_memory: int
    held_bytes: ClassVar[int] = 0

    def describe(self, routine: str) -> str:
        return f"{routine}: tiles of {self.side} x {self.side}"

    def groups(self, tiles: int) -> list[range]:
        """So many tiles of a column, in runs that make one task each."""
        return g.spans(g.coarsen(tuple(range(tiles + 1)), self.leaf))

    def edges(self, length: int) -> g.Edges:
        return g.regular_grid((length,), (self.side,))[0]


def plan_blocked(
    inputs: list[Layout], item_bytes: int, rotation_item_bytes: int, machine: Machine, mirrored: bool = False
) -> BlockedPlan:
    """`rotation_item_bytes` is that of block Jacobi's small problems, or 0 for a QR alone."""
    long, short = sorted(inputs[0].shape, reverse=True)
    per_entry = max(_QR_TILES * item_bytes, _ROTATION_TILES * rotation_item_bytes)
    vectors = short * (64 + 3 * PROBES * item_bytes)
    narrowest = max(g.ceil_div(short, MOST_BLOCKS), math.isqrt(long * short // _MOST_TILES), min(short, 8))
    if (needed := vectors + per_entry * narrowest**2) > machine.memory:
        raise BudgetError(
            f"a matrix of shape {inputs[0].shape} needs tiles {narrowest} wide, and work on them needs "
            f"{format_bytes(needed, up=True)}, but a task may use {format_bytes(machine.memory)}: "
            "raise daskblas.memory",
            needed,
        )
    # A sweep over p blocks keeps about p / 4 tasks busy.
    shared = max(_NARROWEST, g.ceil_div(short, min(4 * machine.slots, 24)))
    side = max(narrowest, min(math.isqrt((machine.memory - vectors) // per_entry), shared, _WIDEST))
    if side < short:
        side = g.ceil_div(short, g.ceil_div(short, side))
    tiles = g.ceil_div(long, side) * g.ceil_div(short, side)
    leaf = min(32, max(4, g.ceil_div(tiles, 2 * machine.slots)))
    for lanes in (machine.lanes(max(x.buffer_bytes for x in inputs)), 1):
        loads = [_load(x, side, item_bytes, lanes, machine, mirrored) for x in inputs]
        memory = max(vectors + per_entry * side**2, *(memory for _, memory in loads))
        if memory <= machine.memory:
            return BlockedPlan(side, leaf, tuple(tiles for tiles, _ in loads), lanes, memory)
    raise too_small(memory, machine, Target(()), *inputs)


def _load(
    x: Layout, side: int, item: int, lanes: int, machine: Machine, mirrored: bool
) -> tuple[g.Shape, int]:
    """The box of tiles that is read quickest, or the leanest if none fits; and its memory."""
    counts = [{min(2**i, g.ceil_div(n, side)) for i in range(8)} for n in x.shape]
    options = []
    for tiles in itertools.product(*counts):
        cuts = g.regular_grid(x.shape, tuple(side * count for count in tiles))
        reading = reading_bytes(x, cuts, lanes) + (reading_bytes(x, cuts[::-1], lanes) if mirrored else 0)
        memory = (math.prod(g.largest(cuts)) + 2 * side**2) * item + reading
        cost, count = x.cost(cuts), g.count(cuts)
        seconds = (cost.bytes_read + math.prod(x.shape) * item) / machine.store_bytes_per_second
        seconds += cost.requests * machine.request_seconds + count * machine.task_seconds
        seconds *= (g.ceil_div(count, machine.slots) + 0.5) / count
        options.append((max(memory, machine.memory), seconds, tiles, memory))
    return min(options)[2:]
