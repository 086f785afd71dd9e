"""The graph of many stencil steps: a task for each tile and pass, which depends on the tile's neighbours.

With S for one step, and the window of a tile for the tile and its halo of `depth` radii, a pass is

    u′[tile] = (S^depth u[window])[tile]

Between passes a tile is *resident* on its worker if the grid fits the cluster's memory, and else in scratch.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from dask.task_spec import Task, TaskRef

from daskblas.algorithms.stencil import tasks
from daskblas.algorithms.stencil.plan import pass_cost, pieces_of, reading_cost, shared_box, under_window
from daskblas.algorithms.stencil.steps import StencilSteps
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.cost import KernelCall, is_single
from daskblas.core.grid import Box
from daskblas.core.layout import Target, bytes_once
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.sinks import ChunkSink, Sink, Tile
from daskblas.operands.expression import Operand

_PARTS_PER_SLOT = 4


class StencilResult(StencilSteps):
    """The recipe of the grid after the steps."""

    def build(self, graph: Graph, sink: Sink) -> None:
        target = sink.target
        if isinstance(sink, ChunkSink):  # it joins a chunk from several tiles, so one chunk can keep all busy
            most = g.ceil_div(math.prod(self.shape), _PARTS_PER_SLOT * graph.machine.slots)
            target = replace(target, grid=g.refine(target.grid, most))
        passes = StencilGraph(self, graph, target, sink.token)
        for key, box, tag, patch in passes.last_pass(sink.still_needed):
            sink.add(graph, Tile(key, box, write_lanes=passes.plan.write_lanes), tag, tasks.only_field, patch)


class StencilGraph:
    """Adds the tasks of some steps to a graph. `token` tells one destination from another."""

    def __init__(self, steps: StencilSteps, graph: Graph, target: Target, token: str) -> None:
        steps, plan = steps.planned(graph, target)
        self._steps, self.plan, self._graph = steps, plan, graph
        self._domain, self._problem, self._tiles = (
            steps.rule.domain,
            steps.problem(),
            list(g.boxes(plan.tiles)),
        )
        self._cell_bytes = steps.dtype.itemsize * len(steps.fields)
        self._token = token_of(steps.describe(by_token), repr(plan), graph.machine.slots, token, graph.salt)
        self._needs = [list(under_window(x, self._domain, plan)) for x in self._tiles if plan.passes > 1]
        self._cost = cache(partial(pass_cost, self._problem, plan))
        self._pieces = cache(partial(pieces_of, domain=self._domain, plan=plan))
        self._passes = [steps.stretch(number * plan.depth, plan.depth) for number in range(plan.passes)]
        graph.algorithms.append(plan.describe())
        graph.lower_bounds[self._token] = bytes_once(*self._problem.layouts)
        graph.uses_scratch |= plan.passes > 1 and not plan.resident

    def last_pass(self, still_needed: Callable[[Box], Box | None]) -> Iterator[tuple[Any, Box, Tag, Task]]:
        """Add all passes but the last. For that, give each tile's key, box, tag and `Patch` task."""
        last = self.plan.passes - 1
        for number in range(last):
            for i, tile in enumerate(self._tiles):
                # u′[tile] = (S^depth u[window])[tile]
                tag, patch = self._sweep(number, i, tile)
                if not self.plan.resident:
                    tag, patch = self._stored(number, i, tag, patch)
                self._graph.add(self._key(number, i), tag, patch.func, *patch.args)
            if self.plan.resident:
                self._exchange_halos(number)
        for i, tile in enumerate(self._tiles):
            if (box := still_needed(tile)) is not None:
                # Halos are cut for the whole tile, and so is a window that wraps in place.
                box = tile if last or "periodic" in self._domain.boundary else box
                yield self._key(last, i), box, *self._sweep(last, i, box)

    def _sweep(self, number: int, i: int, tile: Box) -> tuple[Tag, Task]:
        steps, plan, needs = self._passes[number], self.plan, self._needs[i] if number else []
        halos = [self._halo(number - 1, j, i) for j in sorted({j for j, _, _ in needs} - {i})]
        before = [TaskRef(self._key(number - 1, i)), *halos] if number else []
        inputs = self._inputs(() if number else steps.fields, tile)
        # Pass by pass: no tile runs ahead of its neighbours, so halos do not pile up.
        priority = in_turn(number * len(self._tiles) + i, plan.passes * len(self._tiles))
        tag = self._tag(i, priority, plan.task_memory, self._cost(tile, steps.count, *needs))
        task = Task(None, tasks.take_pass, steps, plan, tile, self._constants(i, tile), inputs, *before)
        return replace(tag, work=KernelCall("stencil", steps.count, is_single(steps.dtype))), task

    def _stored(self, number: int, i: int, tag: Tag, patch: Task) -> tuple[Tag, Task]:
        """A task that puts `patch` into scratch."""
        pieces = self._pieces(self._tiles[i])
        objects = g.count(pieces) * len(self._steps.fields)
        written = Cost(bytes_written=g.size_of(self._tiles[i]) * self._cell_bytes, requests=objects + 1)
        before = TaskRef(self._key(number - 1, i)) if number else None
        task = Task(
            None, tasks.store_patch, self._graph.scratch, pieces, self.plan.write_lanes, before, patch
        )
        return replace(tag, cost=written + tag.cost), task

    def _exchange_halos(self, number: int) -> None:
        """For each tile, a task for each slot that needs some of it: only that task's result travels."""
        wanted: dict[tuple[int, int], dict[Box, None]] = defaultdict(dict)
        for i, needs in enumerate(self._needs):
            for j, _, box in needs:
                if j != i:
                    wanted[j, self._slot(i)][box] = None
        for (j, slot), boxes in wanted.items():
            outermost = [a for a in boxes if not any(a != b and shared_box(a, b) == a for b in boxes)]
            tag = self._tag(j, EAGER, sum(map(g.size_of, outermost)) * self._cell_bytes, None)
            key = (f"stencil-halo-{self._token}", number, j, slot)
            self._graph.add(key, tag, tasks.cut_halos, TaskRef(self._key(number, j)), outermost)

    def _halo(self, number: int, j: int, i: int) -> TaskRef:
        """What tile i gets of tile j after pass `number`."""
        if self.plan.resident:
            return TaskRef((f"stencil-halo-{self._token}", number, j, self._slot(i)))
        return TaskRef(self._key(number, j))

    def _constants(self, i: int, tile: Box) -> Any:
        """An argument that becomes the source and the mask. A resident tile reads them once."""
        steps, plan, key = self._passes[0], self.plan, (f"stencil-constants-{self._token}", i)
        if not (operands := steps.operands[len(steps.fields) :]):
            return None, None
        if not plan.resident:
            return Task(None, tasks.read_constants, steps, plan, tile, self._inputs(operands, tile))
        if key not in self._graph.tasks:
            cost = reading_cost(self._problem.layouts[len(steps.fields) :], tile, self._domain, plan)
            tag = self._tag(i, in_turn(i, plan.passes * len(self._tiles)), plan.task_memory, cost)
            self._graph.add(key, tag, tasks.read_constants, steps, plan, tile, self._inputs(operands, tile))
        return TaskRef(key)

    def _inputs(self, operands: tuple[Operand, ...], tile: Box) -> Task:
        parts = self._domain.parts(self._domain.window(tile, self.plan.depth)) if operands else ()
        return self._graph.inputs([(x, box) for box, _ in parts for x in operands])

    def _key(self, number: int, i: int) -> Any:
        return f"stencil-{self._token}", number, i

    def _slot(self, i: int) -> int:
        """Tiles that follow each other share a slot, so that most halos stay where they are."""
        return i * self._graph.machine.slots // len(self._tiles)

    def _tag(self, i: int, priority: float, memory: int, cost: Cost | None) -> Tag:
        affinity = (self._slot(i) + 0.5) / self._graph.machine.slots if self.plan.resident else None
        return Tag(priority, memory, cost, affinity=affinity)
