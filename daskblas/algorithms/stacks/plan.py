"""How many matrices of a stack one task takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.layout import Layout, Target, cheapest
from daskblas.core.limits import with_graph
from daskblas.core.machine import Machine

_LAPACK_SHARE = 0.1  # of the rate of GEMM, on small matrices
_SECONDS_A_MATRIX = 1e-6
_SLAB_BYTES = 2**22  # of workspace
_LARGEST_USEFUL_TILE = 64 * 2**20


@dataclass(frozen=True)
class StackProblem:
    stack: g.Shape
    """The leading axes. Each operand has them too, with length 1 where it is broadcast."""
    layouts: Sequence[Layout]
    item_bytes: Sequence[int]
    result_bytes: int
    """This and the rest are for one matrix."""
    work_bytes: int
    flops: int
    is_blocked: bool
    """Whether the kernel keeps its work in cache itself, and so is best given as much as possible."""


@dataclass(frozen=True)
class StackPlan:
    tiles: g.Grid
    """Of the leading axes."""
    slab: int
    """How many matrices go to the kernel at once."""
    lanes: int
    part_bytes: int
    """What a task gives."""
    task_memory: int


def cuts_of(tiles: g.Grid, shape: g.Shape) -> g.Grid:
    """How `tiles` cut an operand."""
    return tuple(tiles[i] if i < len(tiles) and n > 1 else (0, n) for i, n in enumerate(shape))


def times_read(tiles: g.Grid, shape: g.Shape) -> int:
    return g.count(tiles) // g.count(cuts_of(tiles, shape))


def plan_stack(problem: StackProblem, machine: Machine) -> StackPlan:
    """The quickest plan that fits. It ignores the destinations, so that all results share its tasks."""
    layouts, count = problem.layouts, math.prod(problem.stack)
    largest_first = sorted(layouts, key=lambda x: -math.prod(x.shape))
    chunks = [
        next(x.grids[0][i] for x in largest_first if x.shape[i] == n) for i, n in enumerate(problem.stack)
    ]
    stored = g.refine(tuple(chunks), count)
    most = math.prod(g.largest(stored))
    # Chunks are cut no further than the memory or the workers can ask for.
    least = max(1, min(machine.memory // 64 // problem.work_bytes, count // 8 // machine.slots))
    finer = [g.refine(stored, most >> i) for i in range(1, (most // least).bit_length())]
    tilings = list(dict.fromkeys([*g.groupings(stored, 12), *finer]))

    slab_bytes = machine.memory // 8 if problem.is_blocked else min(_SLAB_BYTES, machine.memory // 8)

    def plan(tiles: g.Grid, lanes: int) -> StackPlan:
        matrices = math.prod(g.largest(tiles))
        slab = max(1, min(matrices, slab_bytes // problem.work_bytes))
        # The results of the task before may still wait to be written.
        memory, reading = 2.0 * matrices * problem.result_bytes, 0
        for layout, item in zip(layouts, problem.item_bytes, strict=True):
            size = math.prod(g.largest(cuts := cuts_of(tiles, layout.shape)))
            memory += size * item + layout.held_bytes(cuts)
            reading = max(reading, layout.reading_bytes(size, lanes))
        memory += max(reading, slab * problem.work_bytes)
        return StackPlan(tiles, slab, lanes, matrices * problem.result_bytes, math.ceil(memory))

    def price(plan: StackPlan) -> float:
        tiles, tasks, moved = plan.tiles, g.count(plan.tiles), float(count * problem.result_bytes)
        for x in layouts:
            moved += times_read(tiles, x.shape) * sum(
                f.fetched_bytes(cuts_of(tiles, x.shape)) for f in x.footprints
            )
        total = seconds(machine, flops=count * problem.flops / _LAPACK_SHARE, stored=moved, tasks=2 * tasks)
        total += count * _SECONDS_A_MATRIX
        total *= 1.1 if plan.task_memory > 2 * _LARGEST_USEFUL_TILE else 1
        # Half a task more stands for the slots that idle at the end.
        return with_graph((g.ceil_div(tasks, machine.slots) + 0.5) * total / tasks, tasks)

    quick = machine.lanes(max(x.buffer_bytes for x in layouts))
    candidates = [plan(tiles, lanes) for lanes in dict.fromkeys([quick, 1]) for tiles in tilings]
    # Large parts would leave no room for the tiles of the output that are gathered from several.
    roomy = [x for x in candidates if 4 * x.part_bytes <= machine.memory]
    return cheapest([roomy, candidates], price, machine, Target(()), *layouts)
