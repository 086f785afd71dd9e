"""Lazy arrays from a finished stage: its matrix, or something that follows from its vectors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from daskblas.cluster.tags import Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import Footprint, Layout, too_small
from daskblas.core.machine import Machine
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.core.units import Units
from daskblas.engine.copy_plan import plan_copy
from daskblas.engine.graph import Graph, token_of
from daskblas.engine.recipes import lazy_result
from daskblas.engine.sinks import Sink, Tile
from daskblas.engine.tiles.dag import FinishedStage, Stage
from daskblas.engine.tiles.inputs import WHOLE, Triangle
from daskblas.engine.tiles.matrix import RESULT, ZERO, TileMatrix
from daskblas.engine.tiles.plan import ROW_BYTES
from daskblas.engine.tiles.store import StepContext, StepOutput, TileStore
from daskblas.errors import BudgetError
from daskblas.kernels.buffers import recycled
from daskblas.operands.arguments import Chunks
from daskblas.operands.expression import Operand
from daskblas.operands.source import Namer

SIGNS = "signs"
"""If a stage ends with this vector, the stored columns of its matrix are multiplied by it."""
_WORTH_A_TASK = 2**20  # bytes; a smaller chunk is quicker to cut from a tile than to meter


@dataclass(frozen=True)
class MatrixView:
    """The stage's matrix, or a `triangle` of it. A result with one axis is its first column."""

    label: str
    triangle: Triangle | None = None

    def describe(self) -> list[Any]:
        return [self.label, *(self.triangle.describe() if self.triangle else ())]

    def reads(self, matrix: TileMatrix, box: g.Box) -> list[g.Box]:
        """The stored parts behind `box`."""
        box = (*box, range(1))[:2]
        if matrix.upper:
            return [matrix.box(*ij) for ij, _, _ in g.overlaps(matrix.grid, box) if matrix.name(*ij) != ZERO]
        return (self.triangle or WHOLE).reads(box, matrix.grid[0])

    def fill(self, ctx: StepContext, matrix: TileMatrix, box: g.Box, out: NDArray[Any]) -> None:
        box, out = (*box, range(1))[:2], out if out.ndim == 2 else out[:, None]
        if matrix.transposed:
            box, out = box[::-1], out.T
        (self.triangle or WHOLE).over(ctx.fill(matrix.as_stored), matrix.grid[0])(box, out)
        if (SIGNS, 0) in ctx.vectors:
            out *= ctx.vectors[SIGNS, 0][box[1].start : box[1].stop]
        if matrix.transposed:
            np.conjugate(out, out=out)


def _fill_with_result(ctx: StepContext, box: g.Box, out: NDArray[Any]) -> None:
    out[...] = ctx.vectors[RESULT, 0][slice(box[0].start, box[0].stop) if box else 0]


@dataclass(frozen=True)
class VectorView:
    """What fill(ctx, box, out) makes of the stage's vectors; by default, the vector or number `RESULT`."""

    label: str
    fill: Callable[[StepContext, g.Box, NDArray[Any]], None] = _fill_with_result

    def describe(self) -> list[Any]:
        return [self.label]

    def reads(self, matrix: TileMatrix, box: g.Box) -> list[g.Box]:
        return []


def stage_result(
    stage: Stage, view: MatrixView | VectorView, chunks: Chunks, machine: Machine, dtype: Any = None
) -> da.Array:
    """The lazy array of one view of a stage. The view's label names its tasks."""
    recipe = StageResult(stage, view, tuple(map(sum, chunks)), np.dtype(dtype or stage.dtype))
    return lazy_result(recipe, view.label, chunks, machine)


@dataclass(frozen=True)
class StageResult:
    """The recipe of one view of a stage."""

    stage: Stage
    view: MatrixView | VectorView
    shape: g.Shape
    dtype: np.dtype[Any]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.stage.operands

    def describe(self, name_of: Namer) -> list[Any]:
        return [*self.stage.describe(name_of), self.view.describe(), self.shape]

    def build(self, graph: Graph, sink: Sink) -> None:
        self.add_tiles(graph, sink, self.stage.add_to(graph))

    def add_tiles(self, graph: Graph, sink: Sink, done: FinishedStage) -> None:
        machine, grid, stored_item = graph.machine, done.matrix.grid, done.store.dtype.itemsize
        reserved = done.held_bytes or ROW_BYTES * grid[0][-1]
        cuts = g.clip(grid[: len(self.shape)], g.whole(self.shape))
        footprints = () if done.held_bytes else (_footprint(grid, cuts, stored_item),)
        layout = Layout("the factors", self.shape, footprints)
        item = self.dtype.itemsize * sink.target.tile_copies
        try:
            plan = plan_copy(layout, item, sink.target, replace(machine, memory=machine.memory - reserved))
        except BudgetError as error:
            raise too_small(error.needed + reserved, machine, sink.target) from None
        chunks = sink.target.grid
        if (
            sink.copies_chunks
            and math.prod(g.largest(chunks)) * self.dtype.itemsize >= _WORTH_A_TASK
            and layout.cost(chunks).bytes_read <= layout.cost(plan.tiles).bytes_read
        ):
            plan = replace(plan, tiles=chunks)
        label, *details = self.view.describe()
        name = f"{label}-{token_of(done.ref.key, details, repr(plan), sink.token)}"
        stored, count = _footprint(grid, grid, stored_item), g.count(plan.tiles)
        for i, tile in enumerate(g.boxes(plan.tiles)):
            if (box := sink.still_needed(tile)) is not None:
                parts = [] if done.held_bytes else self.view.reads(done.matrix, box)
                cost = sum((stored.cost(g.outline(part)) for part in parts), Cost())
                # Dask would give them all to the worker that finished the stage.
                affinity = None if done.held_bytes else i % machine.slots / machine.slots
                tag = Tag(
                    in_turn(i, count),
                    plan.task_memory + reserved,
                    cost,
                    recycles=sink.takes_parts,
                    affinity=affinity,
                )
                part = Tile((name, i), box, write_lanes=plan.write_lanes, may_be_chunk=True)
                args = done.store, done.matrix, self.view, box, self.dtype, done.ref
                sink.add(graph, part, tag, _extract, *args)


def _footprint(grid: g.Grid, cuts: g.Grid, item_bytes: int) -> Footprint:
    """The tiles of `grid` that lie under `cuts`, which are its first."""
    sizes = [list(map(len, g.spans(x[: len(y)]))) for x, y in zip(grid, cuts, strict=False)]
    axes = tuple(Units(np.array(x), np.array(n), np.ones(len(n))) for x, n in zip(cuts, sizes, strict=True))
    return Footprint("tiles", axes, item_bytes, 0, item_bytes * math.prod(g.largest(grid)))


def _extract(
    store: TileStore,
    matrix: TileMatrix,
    view: MatrixView | VectorView,
    box: g.Box,
    dtype: Any,
    done: StepOutput,
) -> NDArray[Any]:
    if isinstance(view, MatrixView) and not view.reads(matrix, box):  # the other triangle
        return np.zeros(g.shape_of(box), dtype)  # which touches no memory
    ctx, out = StepContext(store, {}, [done]), recycled(g.shape_of(box), dtype)
    with holding(ctx.nbytes + out.nbytes), phase("read"), store.reading():
        if isinstance(view, MatrixView):
            view.fill(ctx, matrix, box, out)
        else:
            view.fill(ctx, box, out)
    return out
