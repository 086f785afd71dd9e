"""The graph of C = α·A·Bᵀ + β·C₀. Tiles are independent, and most plans give each a single task."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from daskblas.algorithms.gemm.plan import GemmPlan, GemmProblem, order_of_steps
from daskblas.algorithms.gemm.tasks import GemmJob, TileSpec, add_up, finish, multiply, multiply_in_parts
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.cost import KernelCall, is_single
from daskblas.core.limits import check_tasks
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, token_of
from daskblas.engine.sinks import Mirror, Sink, Tile
from daskblas.kernels.gemm import GemmKernel


def sum_in_tree(
    graph: Graph,
    key: tuple[Any, ...],
    kernel: GemmKernel,
    parts: list[TaskRef],
    fan_in: int,
    tag_for: Callable[[int], Tag],
) -> tuple[Tag, Task]:
    """Add the tasks that sum `parts`, `fan_in` at a time, but for the root, which is returned."""
    level = 1
    while len(parts) > fan_in:
        groups = [parts[x.start : x.stop] for x in g.spans(g.coarsen(tuple(range(len(parts) + 1)), fan_in))]
        parts = [
            graph.add((*key, level, i), tag_for(len(x)), add_up, kernel, *x) for i, x in enumerate(groups)
        ]
        level += 1
    return tag_for(len(parts)), Task(None, add_up, kernel, *parts)


@dataclass(frozen=True)
class GemmGraph:
    """A tile's last task is for the sink to add, so a sum is passed on as a tag and a task with no key."""

    graph: Graph
    sink: Sink
    token: str
    problem: GemmProblem
    plan: GemmPlan
    job: GemmJob
    mirror: Mirror

    def add_tiles(self) -> None:
        plan = self.plan
        check_tasks(g.count(plan.batch + plan.rows + plan.cols + plan.segments) // (1 + plan.triangular))
        tiles, segments = list(self._missing_tiles()), list(g.boxes(plan.segments))
        cuts = [i * len(segments) // plan.splits for i in range(plan.splits + 1)]
        chains = [segments[start:stop] for start, stop in itertools.pairwise(cuts)]
        threads = self.graph.machine.blas_threads(len(tiles) * plan.splits)
        for turn, number in enumerate(self._order_of(tiles)):
            tag = Tag(in_turn(turn, len(tiles)), plan.task_memory, None, threads, recycles=self.job.recycles)
            self._add_tile(number, tiles[number], chains, tag)

    def _order_of(self, tiles: list[TileSpec]) -> Sequence[int]:
        """The largest first, so that the workers end together, unless Dask's blocks come or go in order."""
        if not self.sink.takes_parts or any(f.held for x in self.problem.layouts for f in x.footprints):
            return range(len(tiles))
        return sorted(range(len(tiles)), key=lambda i: -g.size_of(tiles[i].box) / (1 + tiles[i].diagonal))

    def _add_tile(self, number: int, tile: TileSpec, chains: list[list[g.Box]], tag: Tag) -> None:
        # S[s] = α·Σ A[i, k]·B[j, k]ᵀ over the segments k of chain s; the first chain starts from β·C₀[i, j]
        sums = [self._add_chain(number, s, tile, chain, tag) for s, chain in enumerate(chains)]
        key, (last, task, _) = (f"gemm-{self.token}", number), sums[0]
        if len(sums) > 1:
            # C[i, j] = Σ S[s]
            parts = [self.graph.add((*key, 0, s), t, x.func, *x.args) for s, (t, x, _) in enumerate(sums)]
            key, nbytes = (f"gemm-sum-{self.token}", number), self._bytes_of(tile)

            def adding(count: int) -> Tag:
                return replace(tag, priority=EAGER, cost=Cost(bytes_received=count * nbytes), recycles=False)

            last, task = sum_in_tree(self.graph, key, self.job.kernel, parts, self.plan.fan_in, adding)
        self._deliver(key, tile, last, task, sum((spent for _, _, spent in sums), Cost()))

    def _add_chain(
        self, number: int, s: int, tile: TileSpec, chain: list[g.Box], tag: Tag
    ) -> tuple[Tag, Task, Cost]:
        """Add all tasks of chain `s` but the last. Returns that, and the cost of them all."""
        graph, job, nbytes = self.graph, self.job, self._bytes_of(tile)
        so_far, spent, at_risk, kept = None, Cost(), Cost(), list[str]()
        for k, segment in enumerate(chain):
            # S ← S + α·A[i, k]·B[j, k]ᵀ
            panels, add_c = g.clip(self.plan.panels, segment), s == k == 0
            reads = [(job.a, tile.batch + tile.rows + segment), (job.b, tile.batch + tile.cols + segment)]
            inputs = graph.inputs([*reads, (job.c, tile.box)] if add_c and job.c else reads)
            task = Task(None, multiply, job, tile, panels, inputs, add_c, so_far)

            cost = self._cost(tile, panels, g.size_of(segment), add_c)
            own = replace(tag, cost=cost, work=self._kernel_call(tile, panels))
            spent, at_risk, is_last = spent + cost, at_risk + cost, k == len(chain) - 1
            if (self.plan.splits > 1 or not is_last) and graph.is_worth_keeping(at_risk, nbytes):
                name = token_of(self.token, g.outline(tile.box), s, k)
                own, task = graph.kept(name, own, nbytes, task, replaces=kept)
                at_risk, kept = Cost(), [name]
            if not is_last:
                so_far = graph.add((f"gemm-chain-{self.token}", number, s, k + 1), own, task.func, *task.args)
        return own, task, spent

    def _deliver(self, key: Any, tile: TileSpec, tag: Tag, total: Task, spent: Cost) -> None:
        """Hand the sink the finished sum, with the axes of the result."""
        box = tuple(tile.box[axis] for axis in self.job.result_axes)
        mirror = Mirror.NONE if tile.diagonal else self.mirror
        made = Tile(key, box, mirror, self.plan.write_lanes, total_cost=spent)
        if self._is_written_early(tile) and total.func is multiply:
            cuts = g.clip((self.sink.target.grid[self.job.result_axes.index(0)],), tile.rows)[0]
            made = made._replace(early_lanes=self.plan.early_lanes)
            self.sink.add(self.graph, made, tag, multiply_in_parts, cuts, *total.args)
        else:
            self.sink.add(self.graph, made, tag, finish, self.job, tile, total)

    def _missing_tiles(self) -> Iterator[TileSpec]:
        """The tiles that the sink still needs. Those on the diagonal are cheap, and come last."""
        plan, axes = self.plan, self.job.result_axes
        nb, nr, _ = self.problem.ndims
        every = list(g.boxes(plan.batch + plan.rows + plan.cols))
        if plan.triangular:
            every = [x for x in every if x[0].start > x[1].start] + [x for x in every if x[0] == x[1]]
        for box in every:
            needed = self.sink.still_needed(tuple(box[axis] for axis in axes), self.mirror)
            if needed is not None:
                box = tuple(needed[axis] for axis in np.argsort(axes))
                rows = box[nb : nb + nr]
                strips = g.clip((plan.strips,), rows[:1]) + g.outline(rows[1:]) if nr else ()
                yield TileSpec(box[:nb], rows, box[nb + nr :], strips, plan.triangular and box[0] == box[1])

    def _is_written_early(self, tile: TileSpec) -> bool:
        """Whether its first strips can go to the store while the last are still being summed."""
        is_plain = self.mirror is Mirror.NONE and self.problem.ndims[:2] == (0, 1)
        return is_plain and self.sink.takes_parts and self.plan.early_lanes > 0 and g.count(tile.strips) > 1

    def _bytes_of(self, tile: TileSpec) -> int:
        return g.size_of(tile.box) * self.problem.items.tile

    def _cost(self, tile: TileSpec, panels: g.Grid, depth: int, add_c: bool) -> Cost:
        problem, kernel = self.problem, self.job.kernel
        batch, rows, cols = map(g.outline, (tile.batch, tile.rows, tile.cols))
        if tile.diagonal:
            return Cost(kernel.lower_flops(g.size_of(tile.rows), depth)) + problem.a.cost(rows + panels)
        cost = Cost(kernel.flops_per_term * g.size_of(tile.box) * depth)
        cost += problem.a.cost(batch + tile.strips + panels) + problem.b.cost(batch + cols + panels)
        return cost + problem.c.cost(batch + rows + cols) if add_c and problem.c else cost

    def _kernel_call(self, tile: TileSpec, panels: g.Grid) -> KernelCall:
        kernel, count, rows, cols = self.job.kernel, g.count(panels), *map(g.size_of, (tile.rows, tile.cols))
        depth, strip = (math.prod(g.largest(grid)) for grid in (panels, tile.strips))
        first_read = 1 / count if tile.diagonal else (strip + cols) / (rows + cols) / count
        writing, strips = 0.0, g.count(tile.strips)
        if self._is_written_early(tile):  # from the step after the one that makes the first strip final
            last = order_of_steps(min(count, 2), strips, self.plan.prefetch)
            writing = last[::-1].index((last[-1][0], 0)) / (count * strips)
        caveat = "products of integers are timed as those of floats" * kernel.exact
        overlaps = self.plan.prefetch * (1 - first_read), writing
        return KernelCall("gemm", min(depth, strip, cols), is_single(kernel.dtype), count, *overlaps, caveat)
