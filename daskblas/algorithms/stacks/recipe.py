"""A kernel on every matrix of a stack, and the recipes of its results."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from daskblas.algorithms.stacks.plan import StackPlan, StackProblem, cuts_of, plan_stack, times_read
from daskblas.algorithms.stacks.tasks import StackCall, box_of, run_on_box
from daskblas.cluster.tags import Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.cost import KernelCall
from daskblas.core.layout import bytes_once
from daskblas.core.summary import Cost
from daskblas.engine.gathering import add_gathered
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.sinks import Sink
from daskblas.engine.tiers.choice import Reads
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer


@dataclass(frozen=True)
class StackResult:
    """The recipe of result `index` of a call."""

    call: StackCall
    index: int

    @property
    def shape(self) -> g.Shape:
        return self.call.stack + self.call.results[self.index][0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.call.results[self.index][1]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(self.call.operands.values())

    def describe(self, name_of: Namer) -> list[Any]:
        return [*self.call.describe(name_of), self.index]

    def build(self, graph: Graph, sink: Sink) -> None:
        call, machine, names = self.call, graph.machine, list(self.call.operands)

        def plan_for(*operands: Operand) -> StackPlan:
            return plan_stack(_problem(call, dict(zip(names, operands, strict=True))), machine)

        def reads(plan: StackPlan) -> list[Reads]:
            return [
                Reads(cuts_of(plan.tiles, x.shape), times_read(plan.tiles, x.shape)) for x in self.operands
            ]

        operands, plan = graph.planned(self.operands, names, plan_for, reads, streams=True)
        call = replace(call, operands=dict(zip(names, operands, strict=True)))
        layouts, count = [layout_of(x, "") for x in operands], g.count(plan.tiles)
        name = f"{call.routine}-stack-{token_of(call.describe(by_token), repr(plan), graph.salt)}"
        graph.algorithms.append(f"{call.routine}: a stack, {math.prod(g.largest(plan.tiles))} to a task")
        graph.lower_bounds[name] = bytes_once(*layouts)
        caveat = "LAPACK on small matrices is timed as a product, which is much quicker"
        work = KernelCall("gemm", max(1, min(operands[0].shape[-2:])), False, caveat=caveat)

        def add_part(index: g.Shape) -> tuple[TaskRef, Cost]:
            box = g.part(plan.tiles, index[: len(call.stack)])
            number = int(np.ravel_multi_index(index[: len(box)], [len(edges) - 1 for edges in plan.tiles]))
            boxes = [box_of(box, x.shape) for x in operands]
            reading = (x.cost(g.outline(part)) for x, part in zip(layouts, boxes, strict=True))
            cost = sum(reading, Cost(g.size_of(box) * call.flops))
            tag = Tag(
                in_turn(number, count), plan.task_memory, cost, machine.blas_threads(count), True, work=work
            )
            args = call, box, plan.slab, plan.lanes, graph.inputs(zip(operands, boxes, strict=True))
            return graph.add((name, number), tag, run_on_box, *args), cost

        parts = plan.tiles + g.outline(g.whole(call.results[self.index][0]))
        add_gathered(graph, sink, name, parts, add_part, self.index, self.dtype, plan.part_bytes)


def _problem(call: StackCall, operands: Mapping[str, Operand]) -> StackProblem:
    return StackProblem(
        call.stack,
        [layout_of(x, name, x.dtype) for name, x in operands.items()],
        [x.dtype.itemsize for x in operands.values()],
        sum(math.prod(shape) * dtype.itemsize for shape, dtype in call.results),
        call.work_bytes,
        call.flops,
        call.workspace is not None,
    )
