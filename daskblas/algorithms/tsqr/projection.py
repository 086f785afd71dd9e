"""The R of a wide matrix, from the Q of its first columns: A = [A₁ A₂], A₁ = Q·R₁, R = Qᴴ·A.

It is no `matmul`, because it names the entries that are not finite, and makes R₁ an exact triangle.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.tsqr.tasks import NamedOperand, flops, read_small
from daskblas.cluster.tags import Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import bytes_once, too_small
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.engine.copy_plan import CopyPlan, plan_copy
from daskblas.engine.graph import Graph, by_token, held_bytes, token_of
from daskblas.engine.sinks import Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.errors import BudgetError
from daskblas.kernels.dispatch import current_backend
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import empty_for, read
from daskblas.operands.source import Inputs, Namer


@dataclass(frozen=True)
class Projection:
    """The upper triangle of qᴴ·a, for a small square q."""

    q: Operand
    a: Operand

    @property
    def shape(self) -> g.Shape:
        return self.a.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.q.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.q, self.a

    def describe(self, name_of: Namer) -> list[Any]:
        return ["projection", [x.describe(name_of) for x in self.operands]]

    def build(self, graph: Graph, sink: Sink) -> None:
        m, item, machine = self.shape[0], self.dtype.itemsize, graph.machine
        reserved, target = 3 * m * m * item, replace(sink.target, grid=((0, m), sink.target.grid[1]))

        def plan_for(q: Operand, a: Operand) -> CopyPlan:
            room, layout = replace(machine, memory=max(1, machine.memory - reserved)), layout_of(a, "a")
            try:
                return plan_copy(layout, item * (1 + target.tile_copies), target, room)
            except BudgetError as error:
                raise too_small(error.needed + reserved, machine, target, layout) from None

        def reads(plan: CopyPlan) -> list[Reads]:
            return [Reads(((0, m), (0, m)), g.count(plan.tiles)), Reads(plan.tiles)]

        (q, a), plan = graph.planned(self.operands, "qa", plan_for, reads, streams=True)
        layout, boxes = layout_of(a, "a"), list(g.boxes(plan.tiles))
        graph.algorithms.append(f"projection: tiles of {g.largest(plan.tiles)[1]} columns")
        described = replace(self, q=q, a=a).describe(by_token)
        name = f"project-{token_of(described, repr(plan), sink.token, graph.salt)}"
        graph.lower_bounds[name] = bytes_once(layout)
        for number, box in enumerate(boxes):
            if (needed := sink.still_needed(box)) is not None:
                box = (box[0], needed[1])
                cost = Cost(flops(self.dtype, len(box[1]), m, m)) + layout.cost(g.outline(box))
                cost += layout_of(q, "q").cost(g.outline(g.whole(q.shape)))
                tag = Tag(in_turn(number, len(boxes)), plan.task_memory + reserved, cost)
                args = q, a, box, plan.read_lanes, graph.inputs([(q, g.whole(q.shape)), (a, box)])
                sink.add(graph, Tile((name, number), box, write_lanes=plan.write_lanes), tag, _project, *args)


def _project(q: Operand, a: Operand, box: g.Box, lanes: int, inputs: Inputs) -> NDArray[Any]:
    panel, (m, first) = empty_for(a, g.shape_of(box), q.dtype), (len(box[0]), box[1].start)
    with holding(2 * panel.nbytes + held_bytes(inputs)):
        with phase("read"):
            basis = read_small(NamedOperand(q, "q"), inputs)
            read(a, box, panel, inputs, lanes)
        NamedOperand(a, "a", transposed=True).check_finite(panel.T, first)
        backend = current_backend()
        left, right = backend.put(np.conjugate(basis, out=basis).T), backend.put(panel)
        with backend.working(flops(q.dtype, len(box[1]), m, m)):
            product = left @ right
        tile = backend.get(product)
        for j in range(first, min(m, box[1].stop)):
            tile[j, j - first], tile[j + 1 :, j - first] = abs(tile[j, j - first]), 0
    return tile
