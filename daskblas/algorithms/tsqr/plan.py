"""Which subtrees of a TSQR are tasks, how they read, and the tiles of a long result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from daskblas.algorithms.tsqr.tree import ReductionTree
from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.grid import Edges
from daskblas.core.layout import Layout, Target, too_small
from daskblas.core.machine import ABOUT_AS_QUICK, LONGEST_TASK_SECONDS, Machine
from daskblas.core.summary import format_bytes
from daskblas.errors import BudgetError

_HOUSEHOLDER_SHARE = 0.4  # of the rate of GEMM
_PADDED = 33 / 32
_TILE_COPIES = 3  # the most that any destination asks for
_RECONCILING = 5  # small factors that matching two passes takes


@dataclass(frozen=True)
class TsqrProblem:
    parts: tuple[Layout, ...]
    """The matrix, as operands side by side."""
    panel_item_bytes: tuple[int, ...]
    tree: ReductionTree
    item_bytes: int
    flops_per_term: int
    long_columns: int | None
    """The columns of Q·C, or None if there is no second pass."""
    root_bytes: int
    """What the work on the final R takes."""

    @property
    def columns(self) -> int:
        return sum(part.shape[1] for part in self.parts)

    @property
    def factor_bytes(self) -> int:
        return min(self.tree.bands[-1], self.columns) * self.columns * self.item_bytes

    def q_bytes(self, rows: int, blocks: int) -> float:
        """The Q of a leaf: of its blocks, and of their joins."""
        return rows * self.columns * self.item_bytes * _PADDED + 2 * blocks * self.factor_bytes

    @property
    def node_bytes(self) -> int:
        """A node's R and its coefficients."""
        return self.factor_bytes + self.columns * (self.long_columns or 0) * self.item_bytes


@dataclass(frozen=True)
class TsqrPlan:
    """Its `repr` goes into the names of stored partial results."""

    leaf_level: int
    """The nodes at this level of the tree are the leaves of the graph: one task each."""
    panel_level: int
    """The nodes at this level are read at once."""
    levels_per_join: int
    prefetch: bool
    lanes: int
    leaf_rows: int
    held_bytes: int
    """The Dask blocks under one leaf."""
    first_memory: int
    second_memory: int
    """Of the second pass, beside the tile, the blocks and the coefficients that Dask hands it."""
    join_memory: int

    def describe(self) -> str:
        return f"tsqr: leaves of {self.leaf_rows} rows, joined {2**self.levels_per_join} at a time"


@dataclass(frozen=True)
class SecondPassPlan:
    """The tiles of a long result. Its `repr` goes into the names of stored partial results."""

    rows: Edges
    write_lanes: int
    task_memory: int


class _TreeLevel:
    """The figures of cutting the rows at one level of the tree."""

    def __init__(self, problem: TsqrProblem, level: int, machine: Machine) -> None:
        edges = problem.tree.rows(level)
        self.count, self.rows = len(edges) - 1, int(np.diff(edges).max())
        self.blocks = int(np.diff(problem.tree.nodes(level)).max())
        self.held = self.read_seconds = 0.0
        for part in problem.parts:
            for f in part.footprints:
                units, volume, peak = f.reach(range(2), (edges, (0, part.shape[1])))
                moved = {"sent" if f.held else "stored": volume * f.item_bytes}
                self.read_seconds += seconds(machine, requests=units * f.requests, **moved)
                self.held += f.held * peak * f.item_bytes


def _candidates(problem: TsqrProblem, machine: Machine) -> Iterator[tuple[int, float, TsqrPlan]]:
    """Each plan, with the memory that it needs and the seconds that it takes."""
    levels = [_TreeLevel(problem, level, machine) for level in range(problem.tree.height + 1)]
    m, n, factor = problem.tree.bands[-1], problem.columns, problem.factor_bytes
    block = levels[0].rows * n * problem.item_bytes
    flops = problem.flops_per_term * m * n * n / _HOUSEHOLDER_SHARE
    second = problem.long_columns is not None
    per_child = 2 * factor + problem.node_bytes if second else factor
    fixed = 2 * problem.node_bytes + _RECONCILING * factor if second else 6 * factor
    depth = next((d for d in (3, 2) if 2**d * (per_child + problem.node_bytes) * 8 <= machine.memory), 1)
    join = 2**depth * (per_child + second * problem.node_bytes) + fixed
    for prefetch in (True, False):
        lanes = machine.lanes(max(part.buffer_bytes for part in problem.parts)) if prefetch else 1
        for low, panel in enumerate(levels):
            sizes = [panel.rows * part.shape[1] for part in problem.parts]
            buffers = sum(size * item for size, item in zip(sizes, problem.panel_item_bytes, strict=True))
            reading = max(
                part.reading_bytes(size, lanes) for part, size in zip(problem.parts, sizes, strict=True)
            )
            for high, leaf in enumerate(levels[low:], low):
                # Memory: of the first pass, and of the second, which keeps the Q of all blocks of a leaf.
                streaming = buffers * (2 if prefetch and leaf.count < panel.count else 1) + reading
                first = streaming + leaf.held + 2 * block + (leaf.blocks.bit_length() + 4) * factor
                kept = problem.q_bytes(leaf.rows, leaf.blocks)
                work = kept + max(streaming + 3 * factor, 2 * block + 3 * factor, _RECONCILING * factor)
                tile = leaf.rows * (problem.long_columns or 0) * problem.item_bytes
                last = work + leaf.held + _TILE_COPIES * tile + 2**depth * problem.node_bytes
                held, first, work = map(math.ceil, (leaf.held, first, work))
                plan = TsqrPlan(high, low, depth, prefetch, lanes, leaf.rows, held, first, work, join)
                # Time: all work, shared out in rounds of one leaf for each slot.
                total = panel.read_seconds + seconds(machine, flops=flops, steps=panel.count)
                waiting = panel.read_seconds / (panel.count if prefetch else leaf.count)
                each = waiting + seconds(machine, sent=2 * factor, tasks=1)
                rounds = g.ceil_div(leaf.count, machine.slots)
                # A tenth of a leaf more stands for the slots that idle at the end.
                time = total * ((rounds - 1) / leaf.count + 1.1 * leaf.rows / m) + rounds * each
                if total * leaf.rows > LONGEST_TASK_SECONDS * m:
                    time *= 2
                needed = max(first, last * second, join * (leaf.count > 1), problem.root_bytes)
                yield math.ceil(needed), time, plan


def plan_tsqr(problem: TsqrProblem, machine: Machine) -> TsqrPlan:
    """The quickest plan that fits. It ignores the destinations, so that all results share the first pass."""
    candidates = list(_candidates(problem, machine.balanced()))
    if fitting := [(time, plan) for needed, time, plan in candidates if needed <= machine.memory]:
        least, best = min(fitting, key=lambda pair: pair[0])
        quick = [plan for time, plan in fitting if time <= ABOUT_AS_QUICK * least]
        alike = [x for x in quick if (x.leaf_level, x.prefetch) == (best.leaf_level, best.prefetch)]
        return min(alike, key=lambda plan: plan.panel_level)
    needed = min(needed for needed, _, _ in candidates)
    if needed > 40 * problem.factor_bytes + problem.root_bytes:
        raise too_small(needed, machine, Target(()), *problem.parts)
    raise BudgetError(
        f"the small factor is {problem.columns} wide, and work on it needs {format_bytes(needed, up=True)}, "
        f"but a task may use {format_bytes(machine.memory)}: raise daskblas.memory, or use svd_compressed",
        needed,
    )


def plan_second_pass(
    problem: TsqrProblem, target: Target, machine: Machine
) -> tuple[TsqrPlan, SecondPassPlan]:
    """Also the tiles. `target` has the long axis first. Leaves shrink if its objects leave them no room."""
    plan, room = plan_tsqr(problem, machine), machine.memory
    while True:
        options = list(_tilings(problem, plan, target, machine.balanced()))
        if fitting := [(rows, tiles) for rows, tiles in options if tiles.task_memory <= machine.memory]:
            return plan, min(fitting, key=lambda pair: pair[0])[1]
        try:
            plan = plan_tsqr(problem, replace(machine, memory=(room := room * 2 // 3)))
        except BudgetError:
            needed = min(tiles.task_memory for _, tiles in options)
            raise too_small(needed, machine, target, *problem.parts) from None


def kept_q_bytes(problem: TsqrProblem, plan: TsqrPlan, tiles: SecondPassPlan, machine: Machine) -> int:
    """The bytes of a leaf's Q, if each slot has room beside its task for its share of them all; else 0."""
    leaves = _TreeLevel(problem, plan.leaf_level, machine)
    each = math.ceil(problem.q_bytes(leaves.rows, leaves.blocks))
    starts = np.array(problem.tree.rows(plan.leaf_level))
    met = int((starts.searchsorted(tiles.rows[1:]) - starts.searchsorted(tiles.rows[:-1], "right")).max()) + 1
    # A task's memory has room for one. It may have to fetch those that it meets.
    beside = g.ceil_div(leaves.count, machine.slots) + met - 1
    return each if tiles.task_memory + beside * each <= machine.memory else 0


def spare_bytes(problem: TsqrProblem, plan: TsqrPlan, machine: Machine) -> int:
    """The memory that a tile made from a kept Q does not need for reading, and so has for writing."""
    leaves, blocks = (_TreeLevel(problem, level, machine) for level in (plan.leaf_level, 0))
    at_work = 2 * blocks.rows * problem.columns * problem.item_bytes + _RECONCILING * problem.factor_bytes
    return max(0, int(plan.second_memory - problem.q_bytes(leaves.rows, leaves.blocks) - at_work))


def _tilings(
    problem: TsqrProblem, plan: TsqrPlan, target: Target, machine: Machine
) -> Iterator[tuple[float, SecondPassPlan]]:
    """Each with the rows that the busiest slot factors: a leaf is redone by every tile that it meets."""
    leaves, allowed = problem.tree.rows(plan.leaf_level), target.grid[:1]
    starts, fan = np.array(leaves), 2**plan.levels_per_join
    for (rows,) in dict.fromkeys([g.common([allowed, (leaves,)]), *g.groupings(allowed, 24)]):
        first, stop = starts.searchsorted(rows[:-1], "right") - 1, starts.searchsorted(rows[1:])
        met, redone = int((stop - first).max()), starts[stop] - starts[first]
        tile = int(np.diff(rows).max()) * (problem.long_columns or 0) * problem.item_bytes
        given = met * plan.held_bytes + min(met * fan, met + 2 * fan, len(leaves) - 1) * problem.node_bytes
        for lanes in (machine.lanes(target.buffer_bytes), 1):
            memory = tile * target.tile_copies + given + max(plan.second_memory, lanes * target.buffer_bytes)
            rounds = g.ceil_div(len(redone), machine.slots)
            yield (rounds - 1) * redone.mean() + 1.1 * redone.max(), SecondPassPlan(rows, lanes, memory)
