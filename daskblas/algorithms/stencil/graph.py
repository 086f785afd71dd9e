"""The graph of many stencil steps: a task for each tile and pass, which depends on the tile's neighbours."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from daskblas.algorithms.stencil import tasks
from daskblas.algorithms.stencil.plan import HaloPlan, HaloProblem, pieces_of, plan_halo
from daskblas.algorithms.stencil.tasks import HaloJob
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.grid import Box
from daskblas.core.layout import Layout, Target, bytes_once
from daskblas.core.predict import KernelCall, is_single
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.sinks import ChunkSink, Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.kernels.stencil import Acceleration, Rule, updates
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer

_PARTS_PER_SLOT = 4


@dataclass(frozen=True)
class Steps:
    """`count` steps of `rule`. There is one field, or with `acceleration` also the one before it."""

    rule: Rule
    count: int
    fields: tuple[Operand, ...]
    source: Operand | None = None
    fixed: Operand | None = None
    acceleration: Acceleration | None = None

    @property
    def shape(self) -> g.Shape:
        return self.rule.domain.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rule.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.fields, *(x for x in (self.source, self.fixed) if x is not None))

    def describe(self, name_of: Namer) -> list[Any]:
        rule = self.rule
        numbers = [rule.offsets, rule.weights, rule.is_mean, rule.source_factor, rule.omega]
        operands = [x and x.describe(name_of) for x in (*self.fields, self.source, self.fixed)]
        domain = [rule.domain.boundary, rule.domain.radius]
        return ["stencil", operands, self.dtype.str, domain, numbers, self.count]

    def with_operands(self, operands: list[Operand]) -> Steps:
        rest = iter(operands[len(self.fields) :])
        fields = tuple(operands[: len(self.fields)])
        return replace(
            self, fields=fields, source=self.source and next(rest), fixed=self.fixed and next(rest)
        )

    def problem(self) -> HaloProblem:
        item = self.dtype.itemsize
        named = ((self.source, "source", item), (self.fixed, "fixed", 1))
        return HaloProblem(
            self.rule.domain,
            self.count,
            item,
            self.rule.flops_per_cell(self.acceleration is not None),
            tuple(layout_of(x, "u") for x in self.fields),
            tuple((layout_of(x, name), size) for x, name, size in named if x is not None),
        )

    def build(self, graph: Graph, sink: Sink) -> None:
        target = sink.target
        if isinstance(sink, ChunkSink):  # it joins a chunk from several tiles, so one chunk can keep all busy
            most = g.ceil_div(math.prod(self.shape), _PARTS_PER_SLOT * graph.machine.slots)
            target = replace(target, grid=g.refine(target.grid, most))
        passes = Passes(self, graph, target, sink.token)
        for key, box, tag, patch in passes.last(sink.still_needed):
            sink.add(graph, Tile(key, box, write_lanes=passes.plan.write_lanes), tag, tasks.only_field, patch)


class Passes:
    """Plans some steps, and adds their tasks to a graph. `token` tells one destination from another."""

    def __init__(self, steps: Steps, graph: Graph, target: Target, token: str) -> None:
        def plan_for(*operands: Operand) -> HaloPlan:
            return plan_halo(steps.with_operands(list(operands)).problem(), target, graph.machine)

        def reads(plan: HaloPlan) -> list[Reads]:
            again = [1 if name == "u" or plan.resident else plan.passes for name in names]
            return [Reads(plan.tiles, times) for times in again]

        names = ["u"] * len(steps.fields) + [name for name in ("source", "fixed") if getattr(steps, name)]
        operands, plan = graph.planned(steps.operands, names, plan_for, reads)
        self.plan = plan
        self._steps = steps = steps.with_operands(operands)
        self._graph, self._domain, self._problem = graph, steps.rule.domain, steps.problem()
        self._job = HaloJob(steps.rule, steps.fields, steps.source, steps.fixed, plan)
        self._tiles = list(g.boxes(plan.tiles))
        self._cell_bytes = steps.dtype.itemsize * len(steps.fields)
        described = steps.describe(by_token)
        self._token = token_of(described, repr(plan), graph.machine.slots, token, graph.salt)
        self._needs = [self._under_window(tile) for tile in self._tiles] if plan.passes > 1 else []
        self._costs: dict[tuple[int, bool, int], Cost] = {}
        graph.algorithms.append(plan.describe())
        graph.lower_bounds[self._token] = bytes_once(*self._problem.layouts)
        graph.uses_scratch |= plan.passes > 1 and not plan.resident

    def last(self, still_needed: Callable[[Box], Box | None]) -> Iterator[tuple[Any, Box, Tag, Task]]:
        """Add all passes but the last. For that, give each tile's key, box, tag and `Patch` task."""
        for number in range(self.plan.passes - 1):
            self._add_pass(number)
        number = self.plan.passes - 1
        for i, tile in enumerate(self._tiles):
            if (box := still_needed(tile)) is not None:
                # Halos are cut for the whole tile, and so is a window that wraps in place.
                box = tile if number or "periodic" in self._domain.boundary else box
                yield self._key(number, i), box, *self._pass(number, i, box)

    def _key(self, number: int, i: int) -> Any:
        return f"stencil-{self._token}", number, i

    def _slot(self, i: int) -> int:
        """Tiles that follow each other share a slot, so that most halos stay where they are."""
        return i * self._graph.machine.slots // len(self._tiles)

    def _tag(self, i: int, priority: float, memory: int, cost: Cost | None) -> Tag:
        affinity = (self._slot(i) + 0.5) / self._graph.machine.slots if self.plan.resident else None
        return Tag(priority, memory, cost, affinity=affinity)

    def _under_window(self, tile: Box) -> list[tuple[int, Box]]:
        """The tiles that make up the window of `tile`, each with the box that it gives."""
        counts = [len(edges) - 1 for edges in self.plan.tiles]
        found = []
        for box, _ in self._domain.parts(self._job.window(tile)):
            for index, _, _ in g.overlaps(self.plan.tiles, box):
                j = int(np.ravel_multi_index(index, counts))
                found.append((j, tasks.shared_box(box, self._tiles[j])))
        return found

    def _add_pass(self, number: int) -> None:
        graph = self._graph
        for i, tile in enumerate(self._tiles):
            tag, patch = self._pass(number, i, tile)
            if self.plan.resident:
                graph.add(self._key(number, i), tag, patch.func, *patch.args)
                continue
            pieces = g.count(pieces_of(tile, self._domain, self.plan)) * len(self._steps.fields)
            written = Cost(bytes_written=g.size_of(tile) * self._cell_bytes, requests=pieces + 1)
            before = TaskRef(self._key(number - 1, i)) if number else None
            tag = replace(tag, cost=written + tag.cost)
            graph.add(self._key(number, i), tag, tasks.store_patch, self._job, graph.scratch, before, patch)
        if self.plan.resident:
            self._add_halos(number)

    def _add_halos(self, number: int) -> None:
        """For each tile, a task for each slot that needs some of it: only that task's result travels."""
        wanted: dict[tuple[int, int], dict[Box, None]] = defaultdict(dict)
        for i, needs in enumerate(self._needs):
            for j, box in needs:
                if j != i:
                    wanted[j, self._slot(i)][box] = None
        for (j, slot), boxes in wanted.items():
            outermost = [a for a in boxes if not any(a != b and tasks.shared_box(a, b) == a for b in boxes)]
            tag = self._tag(j, EAGER, sum(map(g.size_of, outermost)) * self._cell_bytes, None)
            key = (f"stencil-halo-{self._token}", number, j, slot)
            self._graph.add(key, tag, tasks.cut_halos, TaskRef(self._key(number, j)), outermost)

    def _pass(self, number: int, i: int, tile: Box) -> tuple[Tag, Task]:
        steps, plan = self._steps, self.plan
        done = number * plan.depth
        count = min(plan.depth, steps.count - done)
        acceleration = steps.acceleration and replace(
            steps.acceleration, boosts=steps.acceleration.boosts[done : done + count]
        )
        before: list[Any] = []
        if number:
            others = sorted({j for j, _ in self._needs[i]} - {i})
            before = [self._key(number - 1, i)] + [
                (f"stencil-halo-{self._token}", number - 1, j, self._slot(i))
                if plan.resident
                else self._key(number - 1, j)
                for j in others
            ]
        inputs = self._inputs(() if number else steps.fields, tile)
        args = self._job, tile, count, acceleration, self._constants(i, tile), inputs, *map(TaskRef, before)
        if (kind := (i, number == 0, count)) not in self._costs:
            self._costs[kind] = self._cost(i, tile, number == 0, count)
        # Pass by pass: no tile runs ahead of its neighbours, so halos do not pile up.
        priority = in_turn(number * len(self._tiles) + i, plan.passes * len(self._tiles))
        tag = self._tag(i, priority, plan.task_memory, self._costs[kind])
        work = KernelCall("stencil", count, is_single(steps.dtype))
        return replace(tag, work=work), Task(None, tasks.take_pass, *args)

    def _inputs(self, operands: tuple[Operand, ...], tile: Box) -> Task:
        parts = self._domain.parts(self._job.window(tile)) if operands else ()
        return self._graph.inputs([(x, box) for box, _ in parts for x in operands])

    def _constants(self, i: int, tile: Box) -> Any:
        """An argument that becomes the source and the mask. A resident tile reads them once."""
        if not (operands := self._steps.operands[len(self._steps.fields) :]):
            return None, None
        if not self.plan.resident:
            return Task(None, tasks.read_constants, self._job, tile, self._inputs(operands, tile))
        if (key := (f"stencil-constants-{self._token}", i)) not in self._graph.tasks:
            cost = self._reading(self._problem.layouts[len(self._steps.fields) :], tile)
            priority = in_turn(i, self.plan.passes * len(self._tiles))
            tag = self._tag(i, priority, self.plan.task_memory, cost)
            self._graph.add(key, tag, tasks.read_constants, self._job, tile, self._inputs(operands, tile))
        return TaskRef(key)

    def _reading(self, layouts: tuple[Layout, ...], tile: Box) -> Cost:
        parts = self._domain.parts(self._job.window(tile))
        return sum((layout.cost(g.outline(box)) for box, _ in parts for layout in layouts), Cost())

    def _cost(self, i: int, tile: Box, is_first: bool, count: int) -> Cost:
        problem, fields = self._problem, len(self._problem.fields)
        cost = Cost(problem.flops_per_cell * updates(self._domain, tile, self._job.window(tile), count))
        if is_first:
            cost += self._reading(problem.fields, tile)
        if self.plan.resident:
            return cost
        for j, box in () if is_first else self._needs[i]:
            pieces = pieces_of(self._tiles[j], self._domain, self.plan)
            for index, _, _ in g.overlaps(pieces, tasks.relative(box, self._tiles[j])):
                size = math.prod(edges[k + 1] - edges[k] for edges, k in zip(pieces, index, strict=True))
                cost += Cost(bytes_read=size * self._cell_bytes, requests=fields)
        return cost + self._reading(problem.layouts[fields:], tile)
