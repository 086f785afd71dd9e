"""The graph of a product: for each tile, chains of tasks along the inner axes and a tree that adds them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import Task

from daskblas.algorithms.gemm.plan import GemmPlan, GemmProblem, lower_bound_bytes, order_of_steps, plan_gemm
from daskblas.algorithms.gemm.tasks import GemmJob, TileSpec, add_up, finish, multiply, multiply_in_parts
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.limits import check_tasks
from daskblas.core.machine import Machine
from daskblas.core.predict import KernelCall, is_single
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.recipes import in_place_of
from daskblas.engine.sinks import Mirror, Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.kernels.gemm import GemmKernel
from daskblas.operands.expression import Operand, Scalar
from daskblas.operands.layouts import layout_of
from daskblas.operands.results import any_on_device
from daskblas.operands.source import Namer
from daskblas.operands.sources.thin import thin_product


@dataclass(frozen=True)
class Product:
    """alpha · a·bᵀ + beta · c, with axes as in `plan.py`, then transposed by `result_axes`."""

    a: Operand
    b: Operand
    c: Operand | None
    batch_ndim: int
    inner_ndim: int
    result_axes: g.Shape
    kernel: GemmKernel
    beta: Any

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.kernel.dtype

    @property
    def shape(self) -> g.Shape:
        a, b = (x.shape[: len(x.shape) - self.inner_ndim] for x in (self.a, self.b))
        return tuple((a + b[self.batch_ndim :])[axis] for axis in self.result_axes)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a, self.b) if self.c is None else (self.a, self.b, self.c)

    @property
    def mirror(self) -> Mirror:
        """How one triangle of the result follows from the other."""
        if (
            self.c is not None
            or self.batch_ndim
            or len(self.shape) != 2
            or not self.kernel.has_symmetric_form
        ):
            return Mirror.NONE
        if self.a == self.b:
            return Mirror.TRANSPOSE
        return (
            Mirror.CONJUGATE if self.a == self.b.conjugate() and np.isreal(self.kernel.alpha) else Mirror.NONE
        )

    def describe(self, name_of: Namer) -> list[Any]:
        factors = [Scalar.of(x).text for x in (self.kernel.alpha, self.beta)]
        operands = [x.describe(name_of) for x in self.operands]
        return [
            "product",
            operands,
            self.batch_ndim,
            self.inner_ndim,
            self.result_axes,
            self.dtype.str,
            factors,
        ]

    def as_operand(self) -> Operand | None:
        """If any task can compute its part of the result quicker than read it."""
        is_plain = self.c is None and (self.batch_ndim, self.inner_ndim, self.kernel.alpha) == (0, 1, 1)
        found = (
            thin_product(self.a, self.b, self.dtype)
            if is_plain and not any_on_device(self.operands)
            else None
        )
        return found and found.transpose(self.result_axes)

    def sliced(self, box: g.Box, grid: g.Grid, machine: Machine) -> Operand:
        """See `in_place_of`."""
        own = tuple(box[axis] for axis in np.argsort(self.result_axes))
        batch, rows = self.batch_ndim, len(self.a.shape) - self.inner_ndim
        inner = g.whole(self.a.shape[rows:])
        a, b = self.a.part(own[:rows] + inner), self.b.part(own[:batch] + own[rows:] + inner)
        return in_place_of(replace(self, a=a, b=b, c=self.c and self.c.part(own)), box, grid, machine)

    def build(self, graph: Graph, sink: Sink) -> None:
        target = sink.target.transposed(tuple(np.argsort(self.result_axes).tolist()))

        def plan_for(a: Operand, b: Operand, c: Operand | None = None) -> tuple[GemmProblem, GemmPlan]:
            problem = GemmProblem(
                layout_of(a, "a", self.kernel.panel_dtype(a.dtype)),
                layout_of(b, "b", self.kernel.panel_dtype(b.dtype)),
                layout_of(c, "c") if c else None,
                self.batch_ndim,
                self.inner_ndim,
                self.kernel.item_bytes(a.dtype, b.dtype, batched=self.batch_ndim > 0),
                self.kernel.flops_per_term,
                symmetric=self.mirror is not Mirror.NONE,
            )
            return problem, plan_gemm(problem, target, graph.machine)

        (a, b, *c), (problem, plan) = graph.planned(
            self.operands,
            "abc"[: len(self.operands)],
            plan_for,
            lambda x: _reads(x[1])[: len(self.operands)],
            streams=True,
        )
        check_tasks(g.count(plan.batch + plan.rows + plan.cols + plan.segments) // (1 + plan.triangular))
        graph.algorithms.append(plan.describe())
        graph.lower_bounds[token_of(self.describe(by_token), sink.token)] = lower_bound_bytes(
            problem, graph.machine
        )
        # In the form in which tasks get them, a and b need no longer look alike.
        mirror = self.mirror if plan.triangular else Mirror.NONE
        _Builder(
            replace(self, a=a, b=b, c=c[0] if c else None), mirror, problem, plan, graph, sink
        ).add_tiles()


def _reads(plan: GemmPlan) -> list[Reads]:
    """Of a, b and c."""
    down, across = g.count(plan.rows), g.count(plan.cols)
    times = ((down + 1) / 2, (down - 1) / 2) if plan.triangular else (across, down)
    strips = (
        (tuple(sorted({*plan.rows[0], *plan.strips})), *plan.rows[1:])
        if plan.rows and down * across > plan.triangular
        else plan.rows
    )
    return [
        Reads(plan.batch + strips + plan.panels, times[0], plan.batch + plan.rows + plan.segments),
        Reads(plan.batch + plan.cols + plan.panels, times[1], plan.batch + plan.cols + plan.segments),
        Reads(plan.batch + plan.rows + plan.cols),
    ]


class _Builder:
    def __init__(
        self, product: Product, mirror: Mirror, problem: GemmProblem, plan: GemmPlan, graph: Graph, sink: Sink
    ) -> None:
        self.problem, self.plan, self.graph, self.sink = problem, plan, graph, sink
        self.mirror = mirror
        self.job = GemmJob(
            product.a,
            product.b,
            product.c,
            product.kernel,
            product.beta,
            self.mirror is Mirror.CONJUGATE,
            product.result_axes,
            plan.prefetch,
            plan.read_lanes,
            plan.strips_ahead,
        )
        described = product.describe(by_token)
        self.token = token_of(described, repr(plan), sink.token, graph.salt)
        self._spent = Cost()
        """On the tile that is being added."""
        segments = list(g.boxes(plan.segments))
        cuts = [i * len(segments) // plan.splits for i in range(plan.splits + 1)]
        self.chains = [segments[start:stop] for start, stop in itertools.pairwise(cuts)]

    def add_tiles(self) -> None:
        tiles = list(self._tiles())
        threads = self.graph.machine.blas_threads(len(tiles) * self.plan.splits)
        for number, tile in enumerate(tiles):
            self._add_tile(
                number, tile, Tag(in_turn(number, len(tiles)), self.plan.task_memory, None, threads)
            )

    def _tiles(self) -> Iterator[TileSpec]:
        """Those still to be computed, the costly ones first."""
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

    def _add_tile(self, number: int, tile: TileSpec, tag: Tag) -> None:
        """Each step is held back until it is known not to be the last, which the sink has to add."""
        self._spent = Cost()
        steps = [self._add_chain((number, i), tile, chain, tag) for i, chain in enumerate(self.chains)]
        name, level = f"gemm-{self.token}", 0
        while len(steps) > 1:
            parts = [self.graph.add((name, number, level, i), *step) for i, step in enumerate(steps)]
            groups = g.spans(g.coarsen(tuple(range(len(parts) + 1)), self.plan.fan_in))
            adding, nbytes = replace(tag, priority=EAGER), g.size_of(tile.box) * self.problem.items.tile
            steps = [
                (replace(adding, cost=Cost(bytes_received=len(x) * nbytes)), add_up, *parts[x.start : x.stop])
                for x in groups
            ]
            name, level = f"gemm-sum-{self.token}", level + 1
        [(last, function, *args)] = steps
        box = tuple(tile.box[axis] for axis in self.job.result_axes)
        made = Tile((name, number), box, Mirror.NONE if tile.diagonal else self.mirror, self.plan.write_lanes)
        made = made._replace(total_cost=self._spent)
        if self._is_written_early(tile) and function is multiply:
            cuts = g.clip((self.sink.target.grid[self.job.result_axes.index(0)],), tile.rows)[0]
            made = made._replace(early_lanes=self.plan.early_lanes)
            self.sink.add(self.graph, made, last, multiply_in_parts, cuts, *args)
        else:
            self.sink.add(self.graph, made, last, finish, self.job, tile, Task(None, function, *args))

    def _is_written_early(self, tile: TileSpec) -> bool:
        """Whether its first strips can go to the store while the last are still being summed."""
        is_plain = self.mirror is Mirror.NONE and self.problem.ndims[:2] == (0, 1)
        return is_plain and self.sink.takes_parts and self.plan.early_lanes > 0 and g.count(tile.strips) > 1

    def _add_chain(
        self, number: tuple[int, int], tile: TileSpec, chain: list[g.Box], tag: Tag
    ) -> tuple[Any, ...]:
        """Add all tasks of a chain but the last, which is returned as (tag, function, *args)."""
        job = self.job
        step: tuple[Any, ...] = ()
        nbytes, unkept, kept = g.size_of(tile.box) * self.problem.items.tile, Cost(), list[str]()
        for link, segment in enumerate(chain):
            so_far = self.graph.add((f"gemm-chain-{self.token}", *number, link), *step) if step else None
            panels, add_c = g.clip(self.plan.panels, segment), number[1] == link == 0
            reads = [(job.a, tile.batch + tile.rows + segment), (job.b, tile.batch + tile.cols + segment)]
            inputs = self.graph.inputs([*reads, (job.c, tile.box)] if add_c and job.c else reads)
            cost = self._cost(tile, panels, g.size_of(segment), add_c)
            timed = replace(tag, cost=cost, work=self._work(tile, panels))
            task, unkept = Task(None, multiply, job, tile, panels, inputs, add_c, so_far), unkept + cost
            self._spent += cost
            is_partial = len(self.chains) > 1 or link < len(chain) - 1
            if is_partial and self.graph.is_worth_keeping(unkept, nbytes):
                name = token_of(self.token, g.outline(tile.box), number[1], link)
                timed, task = self.graph.kept(name, timed, nbytes, task, replaces=kept)
                unkept, kept = Cost(), [name]
            step = (timed, task.func, *task.args)
        return step

    def _work(self, tile: TileSpec, panels: g.Grid) -> KernelCall:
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

    def _cost(self, tile: TileSpec, panels: g.Grid, depth: int, add_c: bool) -> Cost:
        problem, kernel, batch = self.problem, self.job.kernel, g.outline(tile.batch)
        if tile.diagonal:
            return Cost(kernel.lower_flops(g.size_of(tile.rows), depth)) + problem.a.cost(
                g.outline(tile.rows) + panels
            )
        cost = Cost(kernel.flops_per_term * g.size_of(tile.box) * depth)
        cost += problem.a.cost(batch + tile.strips + panels) + problem.b.cost(
            batch + g.outline(tile.cols) + panels
        )
        return cost + problem.c.cost(g.outline(tile.box)) if add_c and problem.c else cost
