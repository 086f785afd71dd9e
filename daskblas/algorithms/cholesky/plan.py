"""The tiles of Cholesky. Times are in units of one tile product, with its reads."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.limits import with_graph
from daskblas.core.machine import ABOUT_AS_QUICK, DEVICE_COPIES
from daskblas.engine.tiles.plan import (
    LOOKAHEADS,
    ROW_BYTES,
    PlanSearch,
    StepTimes,
    TilePlan,
    reading_bytes,
    tilings,
)
from daskblas.errors import BudgetError

_TILES_IN_A_STEP = 8  # its own; for each factor, two buffers and one in flight; a conjugate
_WIDEST_ON_A_GPU = 4096  # assumed to be wide enough for cuBLAS; untested on hardware
_TILES_IN_A_BLOCK = 16  # along its side; with fewer, the diagonal's and the streaming tiles take much room


@dataclass(frozen=True)
class BlockPlan(TilePlan):
    blocks: g.Edges
    """Counted in tiles. A step holds a block on the device."""

    def describe(self, routine: str) -> str:
        side = g.largest((tuple(self.cols[i] for i in self.blocks),))[0]
        return f"{super().describe(routine)}, in blocks of {side} on the GPU"


def plan_cholesky(a: Layout, times: StepTimes) -> TilePlan:
    if times.machine.gpu_slots >= times.machine.slots:
        with suppress(BudgetError):
            return _in_blocks(a, times)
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


def _in_blocks(a: Layout, times: StepTimes) -> TilePlan:
    """As few blocks as fit, or more where several GPUs gain from that."""
    n, item, machine = a.shape[0], times.item_bytes, times.machine
    search = PlanSearch(times, n * n * item / 2, a)
    widest = min(
        _WIDEST_ON_A_GPU, max(min(n, 8), min(n, math.isqrt(machine.memory // item)) // _TILES_IN_A_BLOCK)
    )
    for edges in tilings(n, *a.grids[0], widest=widest)[:4]:
        count, cuts, [side] = len(edges) - 1, (edges, edges), g.largest((edges,))
        for p in dict.fromkeys(g.ceil_div(count, most) for most in range(count, 0, -1)):
            wide, steps = g.ceil_div(count, p), math.comb(p + 1, 2)
            # A block reads those to its left, and those to the left of the diagonal above it.
            again = (p**3 - p) / 3 - math.comb(p, 2) / 2
            work = n**3 / 6 * times.flops_per_term / machine.flops_per_second + again * times.moving(
                (n / p) ** 2
            )
            work += times.reading(a, cuts) / 2 + math.comb(count + 1, 2) * times.moving(side**2)
            busy = min(
                machine.slots, max(1, p / 3)
            )  # about a third of the blocks of a side are at work at once
            seconds = with_graph(work / busy + (2 * p - 1) * machine.task_seconds, steps)
            tiles = (math.comb(wide + 1, 2) if p == 1 else wide**2) + wide + _TILES_IN_A_STEP
            for held, lanes in search.choices(
                seconds, math.comb(count + 1, 2) * side**2 * item + ROW_BYTES * n
            ):
                reading = reading_bytes(a, cuts, lanes, ((0, n),) * 2)
                on_host, on_device = (x * side**2 * item for x in (_TILES_IN_A_STEP, tiles))
                # Under "auto" the host may have to take the step over, and so must have room for it.
                is_sure = machine.device == "gpu"
                memory = held + (
                    max(on_host + reading, on_device // DEVICE_COPIES) if is_sure else on_device + reading
                )
                blocks = g.coarsen(tuple(range(count + 1)), wide)
                search.offer(seconds, BlockPlan(edges, edges, (), held, lanes, memory, blocks))
    return search.best()
