"""The square tiles of a decomposition: QR, SVD, `eigh` or least squares where no factor fits a task.

There is no search by time, as in plan.py: memory and the number of workers decide.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from daskblas.core import grid as g
from daskblas.core.layout import Layout, Target, too_small
from daskblas.core.limits import check_tasks
from daskblas.core.machine import Machine
from daskblas.core.summary import format_bytes
from daskblas.engine.tiles.plan import reading_bytes
from daskblas.errors import BudgetError

LEAST_SIDE = 8
PROBES = 8
"""Random vectors that bound a condition number."""
_FEW_BLOCKS, _FEW_TILES = 64, 2**17  # along the short side and in all; beyond that, wider tiles save tasks
_QR_TILES = 10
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

    @property
    def loads_upper(self) -> bool:
        """If not, only the tiles on and below the diagonal of the input exist."""
        return True

    def describe(self, routine: str) -> str:
        return f"{routine}: tiles of {self.side} x {self.side}"

    def groups(self, tiles: int) -> list[range]:
        """So many tiles of a column, in runs that make one task each."""
        return g.spans(g.coarsen(tuple(range(tiles + 1)), self.leaf))

    def edges(self, length: int) -> g.Edges:
        return g.regular_grid((length,), (self.side,))[0]


def plan_blocked(
    inputs: list[Layout],
    item_bytes: int,
    machine: Machine,
    mirrored: bool = False,
    bytes_per_entry: int = 0,
    narrowed: Callable[[int], int] = lambda side: side,
    shares_rows: bool = True,
) -> BlockedPlan:
    """`bytes_per_entry` is what a step holds for each entry of a tile, if that is more than in a QR.

    `narrowed` may take a narrower side than the one that it is offered. With `shares_rows`, a tall matrix
    gets wider tiles, since its rows keep the workers busy.
    """
    long, short = sorted(inputs[0].shape, reverse=True)
    per_entry, vectors = max(_QR_TILES * item_bytes, bytes_per_entry), short * (64 + 3 * PROBES * item_bytes)
    if (needed := vectors + per_entry * min(short, LEAST_SIDE) ** 2) > machine.memory:
        raise too_large(inputs[0].shape, needed, machine)
    # A sweep of block Jacobi over p blocks keeps about p / 4 tasks busy.
    shared = min(_WIDEST, max(_NARROWEST, g.ceil_div(short, min(4 * machine.slots, 24))))
    if shares_rows:
        shared = max(shared, min(_WIDEST, short // 2, math.isqrt(long * short // (16 * machine.slots**2))))
    few = max(g.ceil_div(short, _FEW_BLOCKS), math.isqrt(long * short // _FEW_TILES))
    side = min(math.isqrt((machine.memory - vectors) // per_entry), max(shared, few))
    side = narrowed(g.ceil_div(short, g.ceil_div(short, side)) if side < short else side)
    tiles = g.ceil_div(long, side) * g.ceil_div(short, side)
    check_tasks(tiles)
    leaf = min(32, max(4, g.ceil_div(tiles, 2 * machine.slots)))
    if shares_rows:
        leaf = min(leaf, max(4, g.ceil_div(long, side * machine.slots)))
    for lanes in (machine.lanes(max(x.buffer_bytes for x in inputs)), 1):
        loads = [_load(x, side, item_bytes, lanes, machine, mirrored) for x in inputs]
        memory = max(vectors + per_entry * side**2, *(memory for _, memory in loads))
        if memory <= machine.memory:
            return BlockedPlan(side, leaf, tuple(tiles for tiles, _ in loads), lanes, memory)
    raise too_small(memory, machine, Target(()), *inputs)


def too_large(shape: g.Shape, needed: int, machine: Machine) -> BudgetError:
    return BudgetError(
        f"work on the tiles of a matrix of shape {shape} needs {format_bytes(needed, up=True)}, but a task "
        f"may use {format_bytes(machine.memory)}: raise daskblas.memory",
        needed,
    )


def check_qr_tasks(plan: BlockedPlan, shape: g.Shape) -> None:
    """Refuse a graph that is too large before building it."""
    short, long = sorted(g.ceil_div(n, plan.side) for n in shape)
    check_tasks(short**2 * (long / 2 - short / 6) / plan.leaf)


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
