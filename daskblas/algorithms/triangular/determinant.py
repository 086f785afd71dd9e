"""The determinant from a triangular factor, of which only the tiles on the diagonal are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.triangular.tasks import Sweep, stored_triangle
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import Target, cheapest
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.sinks import Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.dag import Stage
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import Access
from daskblas.engine.tiles.plan import TilePlan, reading_bytes, tilings
from daskblas.engine.tiles.store import StepContext, StepOutput, TileStore
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Inputs, Namer


@dataclass(frozen=True)
class Determinant:
    """The recipe of the sign of det T or, if `logarithm`, of log|det T|. If `squared`, those of det T·Tᴴ."""

    factor: Stage | InputMatrix
    squared: bool
    working_dtype: np.dtype[Any]
    logarithm: bool
    shape: g.Shape = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.finfo(self.working_dtype).dtype if self.logarithm else self.working_dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.factor.operand,) if isinstance(self.factor, InputMatrix) else self.factor.operands

    def describe(self, name_of: Namer) -> list[Any]:
        return ["determinant", self.factor.describe(name_of), self.squared, self.logarithm, self.dtype.str]

    def build(self, graph: Graph, sink: Sink) -> None:
        dtype, given, below = self.working_dtype, None, None
        if isinstance(self.factor, InputMatrix):
            given, plan = _planned(graph, self.factor, dtype.itemsize)
            edges, memory = plan.rows, plan.task_memory
            token = token_of(given.describe(by_token), repr(plan), graph.salt)
        else:
            below = self.factor.add_to(graph)
            edges, token = below.matrix.grid[0], token_of(below.ref.key)
            memory = below.held_bytes + g.largest((edges,))[0] ** 2 * dtype.itemsize
        if sink.still_needed(()) is None:
            return
        store, spans, parts = TileStore(dtype, None, False, 1), g.spans(edges), []
        for i, rows in enumerate(spans):
            access = Access(cost=below.store.reading_cost(len(rows) ** 2, 1)) if below else Access()
            access = given.region((rows, rows)) if given else access
            args = store, given, edges, rows, graph.inputs(access.regions), below and below.ref
            tag = Tag(in_turn(i, len(spans)), memory, access.cost)
            parts.append(graph.add((f"slogdet-diagonal-{token}", i), tag, _of_tile, *args))
        if token not in graph.lower_bounds:
            graph.algorithms.append(f"slogdet: the diagonal, in tiles of {max(map(len, spans))}")
            graph.lower_bounds[token] = 0
        key = f"slogdet-sum-{token_of(token, self.squared, self.logarithm, sink.token)}", 0
        total = self.squared, self.logarithm, self.dtype, *parts
        sink.add(graph, Tile(key, ()), Tag(EAGER, sink.target.buffer_bytes, Cost()), _total, *total)


def _planned(graph: Graph, factor: InputMatrix, item_bytes: int) -> tuple[InputMatrix, TilePlan]:
    def plan_for(operand: Operand) -> TilePlan:
        a = layout_of(operand, factor.name)

        def plan(edges: g.Edges) -> TilePlan:
            memory = g.largest((edges,))[0] ** 2 * item_bytes + reading_bytes(a, (edges, edges), 1)
            return TilePlan(edges, edges, (), 0, 1, memory)

        def price(x: TilePlan) -> float:
            count, [side], machine = len(x.rows) - 1, g.largest((x.rows,)), graph.machine
            moved = a.priced_bytes((x.rows, x.rows)) / count + count * side**2 * item_bytes
            return count * machine.task_seconds + moved / machine.store_bytes_per_second

        plans = list(map(plan, tilings(a.shape[0], *a.grids[0])))
        return cheapest([plans], price, graph.machine, Target(()), a)

    [operand], found = graph.planned(
        [factor.operand], [factor.name], plan_for, lambda x: [Reads((x.rows, x.rows), 1 / (len(x.rows) - 1))]
    )
    return factor.with_operand(operand), found


def _of_tile(
    store: TileStore,
    given: InputMatrix | None,
    edges: g.Edges,
    rows: range,
    inputs: Inputs,
    below: StepOutput | None,
) -> tuple[Any, float]:
    """The sign and the logarithm of the product of its diagonal."""
    ctx = StepContext(store, inputs, [below] if below else [])
    tile = np.empty((len(rows),) * 2, store.dtype)
    with holding(ctx.nbytes + tile.nbytes), phase("read"):
        stored_triangle(ctx, given, Sweep(bool(given and given.triangle.lower)), edges)((rows, rows), tile)
    diagonal = tile.diagonal().astype(np.result_type(tile, np.float64))
    with np.errstate(divide="ignore"):
        return np.prod(np.sign(diagonal)), np.log(np.abs(diagonal)).sum()


def _total(squared: bool, logarithm: bool, dtype: np.dtype[Any], *parts: tuple[Any, float]) -> NDArray[Any]:
    signs, logs = zip(*parts, strict=True)
    sign = np.sign(np.prod(signs))
    return np.array((1 + squared) * sum(logs) if logarithm else sign != 0 if squared else sign, dtype)
