"""The stage for algorithms that load their inputs as square tiles in scratch, and rewrite those tiles.

Such an algorithm is a `Method`. `TiledResults` plans it and gives its results as lazy arrays:

    results = TiledResults("qr", TiledQr(), [a], dtype, machine)
    q, r = results.matrix("q", (m, k)), results.matrix("r", (k, n))
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import dask.array as da
import numpy as np

from daskblas.cluster.machine import scratch_root
from daskblas.core import grid as g
from daskblas.core.layout import Layout, bytes_once
from daskblas.core.limits import LimitError
from daskblas.core.machine import Machine
from daskblas.core.meter import holding
from daskblas.engine.graph import Graph, by_token, machine_for, token_of
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.blocked_plan import BlockedPlan, check_qr_tasks, plan_blocked
from daskblas.engine.tiles.dag import FinishedStage, TileDag
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import RESULT, TileMatrix
from daskblas.engine.tiles.plan import StepTimes
from daskblas.engine.tiles.results import SIGNS, MatrixView, VectorView, stage_result
from daskblas.engine.tiles.store import SCALE, StepContext, TileStore
from daskblas.errors import BudgetError
from daskblas.kernels.triangles import flops, frobenius
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer
from daskblas.storage.journal import Journal, Name
from daskblas.storage.scratch import Scratch

_LOST = "lost"  # the columns that an input which `passes_nan` had NaN or infinity in


class Signed(NamedTuple):
    """A matrix whose stored columns are yet to be multiplied by the vector `SIGNS`."""

    matrix: TileMatrix


@dataclass(frozen=True)
class Method(ABC):
    """An algorithm on matrices of tiles. Its `label` and the values of its fields are its fingerprint."""

    label: ClassVar[str]
    by_column: ClassVar[tuple[str, ...]] = ()
    """The results in which each column, or entry, follows from just that column of the last input."""

    def plan(
        self, inputs: list[Layout], dtype: np.dtype[Any], times: StepTimes, mirrored: bool
    ) -> BlockedPlan:
        """By default the tiles of a QR, of which a step may hold ten. `mirrored` if one triangle is read."""
        check_qr_tasks(plan := plan_blocked(inputs, dtype.itemsize, times.machine, mirrored), inputs[0].shape)
        return plan

    def plan_in_format_1(
        self, inputs: list[Layout], dtype: np.dtype[Any], times: StepTimes, mirrored: bool
    ) -> BlockedPlan:
        """The plan by which an unfinished run of format 1 has named its notes."""
        return plan_blocked(inputs, dtype.itemsize, times.machine, mirrored, shares_rows=False)

    @abstractmethod
    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix | Signed | str:
        """Add the steps for the result `wanted`, and return it: a matrix, or the label of a vector.

        Results share the steps that have the same label and number, so those must do the same for all.
        Every step can read the number `SCALE`.
        """


@dataclass(frozen=True)
class Decomposition:
    """The stage behind one result of a `method`."""

    routine: str
    method: Method
    inputs: tuple[InputMatrix, ...]
    dtype: np.dtype[Any]
    wanted: str
    machine: Machine
    """It decides the tiles for good, so that the results fit each other wherever they are computed."""
    local_scratch: bool
    in_double: Method | None = None
    """What is run in the place of `method`, in double precision. Fingerprints know nothing of that."""

    @property
    def _working_dtype(self) -> np.dtype[Any]:
        return np.result_type(self.dtype, np.float64) if self.in_double else self.dtype

    @property
    def _reads_triangle(self) -> bool:
        return self.inputs[0].triangle.lower is not None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(x.operand for x in self.inputs)

    def describe(self, name_of: Namer) -> list[Any]:
        method = [self.method.label, *astuple(self.method)]
        return ["tiled", method, [x.describe(name_of) for x in self.inputs], self.dtype.str, self.wanted]

    def plan(self, graph: Graph) -> tuple[Decomposition, BlockedPlan]:
        names, dtype = [x.name for x in self.inputs], self._working_dtype
        times = StepTimes(graph.machine, dtype.itemsize, flops(dtype, 1), self.local_scratch)

        def plan_for(*operands: Operand) -> BlockedPlan:
            layouts = list(map(layout_of, operands, names))
            if isinstance(graph.scratch, Journal) and graph.scratch.began_in_format_1:
                with suppress(BudgetError, LimitError):  # with another budget, its notes are no use anyway
                    return self.method.plan_in_format_1(layouts, dtype, times, self._reads_triangle)
            return self.method.plan(layouts, dtype, times, self._reads_triangle)

        def reads(plan: BlockedPlan) -> list[Reads]:
            sides = [tuple(plan.side * count for count in counts) for counts in plan.loads]
            return [
                Reads(g.regular_grid(x.shape, side)) for x, side in zip(self.operands, sides, strict=True)
            ]

        operands, plan = graph.planned(self.operands, names, plan_for, reads, not self._reads_triangle)
        return replace(self, inputs=tuple(map(InputMatrix.with_operand, self.inputs, operands))), plan

    def add_to(self, graph: Graph) -> FinishedStage:
        today, graph.machine = graph.machine, self.machine
        try:
            with graph.on(self.machine.steady_device):
                return self._add_steps(graph)
        finally:
            graph.machine = today

    def _add_steps(self, graph: Graph) -> FinishedStage:
        (stage, plan), dtype = self.plan(graph), self._working_dtype
        shared = replace(stage, wanted="")
        identity = token_of(shared.describe(lambda source: source.token), repr(plan), graph.machine.slots)
        if dtype != self.dtype:
            identity = token_of(identity, dtype.str)
        token = token_of(shared.describe(by_token), identity, repr(self.machine), graph.salt)
        least_bytes = bytes_once(*(layout_of(x, "") for x in stage.operands)) // (1 + self._reads_triangle)
        store = TileStore(dtype, graph.scratch, isinstance(graph.scratch, Journal), plan.lanes, rewrites=True)
        dag = TileDag(graph, self.routine, plan, store, identity, token, least_bytes)
        dag.sketch_if_large(g.count(tuple(map(plan.edges, stage.operands[0].shape))))
        found = (self.in_double or self.method).build(dag, self.wanted, *_add_loads(dag, stage.inputs))
        width = self.operands[-1].shape[1] if self.wanted in self.method.by_column else 0
        if isinstance(found, str):
            column = TileMatrix(RESULT, ((0, max(x.shape[1] for x in self.operands)), (0, 1)))
            return dag.finish(column, partial(_keep_only, {}, {RESULT: found}, width), self.wanted)
        matrix, vectors = (found.matrix, {SIGNS: SIGNS}) if isinstance(found, Signed) else (found, {})
        tiles = {(RESULT, *index): tile.name for index, tile in matrix.nonzero().items()}
        renamed = replace(matrix, label=RESULT, names=None)
        return dag.finish(renamed, partial(_keep_only, tiles, vectors, width), self.wanted)


def _keep_only(tiles: dict[Name, Name], vectors: dict[str, str], width: int, ctx: StepContext) -> None:
    """Both map new names to old ones. `width` is that of a result that goes `by_column`."""
    lost = [columns for name, columns in ctx.vectors.items() if width and name[0] == _LOST]
    ctx.tiles = {new: ctx.tiles[old] for new, old in tiles.items()}
    ctx.vectors = {(new, 0): ctx.vector(old) for new, old in vectors.items()}
    if lost:
        name = (SIGNS if tiles else RESULT, 0)
        ctx.vectors[name] = np.where(
            np.isin(range(width), np.concatenate(lost)), np.nan, ctx.vectors.get(name, 1)
        )


def _add_loads(dag: TileDag, inputs: tuple[InputMatrix, ...]) -> list[TileMatrix]:
    """Copy the inputs into tiles, and find `SCALE`."""
    matrices, norms = [], [f"norms {number}" for number in range(len(inputs))]
    for number, (x, counts) in enumerate(zip(inputs, dag.plan.loads, strict=True)):
        matrices.append(out := TileMatrix(f"input {number}", tuple(map(dag.plan.edges, x.operand.shape))))
        for rows, cols in g.boxes(g.regular_grid((len(out.rows), len(out.cols)), counts)):
            if not dag.plan.loads_upper and not (cols := cols[: max(0, rows.stop - cols.start)]):
                continue
            box = tuple(range(e[s.start], e[s.stop]) for e, s in zip(out.grid, (rows, cols), strict=True))
            tiles = {
                (i, j): out[i, j] for i, j in itertools.product(rows, cols) if dag.plan.loads_upper or i >= j
            }
            args = x, box, {tile.name: out.box(*ij) for ij, tile in tiles.items()}, norms[number]
            reads = [] if dag.is_sketch else [x.region(box)]
            dag.add("load", _load, *args, reads=reads, writes=[*tiles.values(), norms[number]])
    dag.add("scale", _find_scale, reads=norms, writes=[SCALE])
    dag.always_read(SCALE)
    return matrices


def _load(ctx: StepContext, x: InputMatrix, box: g.Box, parts: dict[Name, g.Box], norms: str) -> None:
    values = np.empty(g.shape_of(box), ctx.dtype)
    with holding(values.nbytes):
        (x.unchecked if x.passes_nan else x.fill)(ctx)(box, values)
        if x.passes_nan and len(lost := np.flatnonzero(~np.isfinite(values).all(0))):
            values[:, lost] = 0
            ctx.record_part((_LOST, box[0].start, box[1].start), box[1].start + lost)
        ctx.record_part((norms, box[0].start, box[1].start), frobenius(values))
        for name, part in parts.items():
            ctx.write(name, values[g.within(part, box)])


def _find_scale(ctx: StepContext) -> None:
    norm, limits = math.hypot(*ctx.vector("norms 0")), np.finfo(ctx.dtype)
    exponent = math.frexp(min(norm, float(limits.max)))[1]
    ctx.record_part((SCALE, 0), 2.0 ** -min(max(exponent, 2 - limits.maxexp), limits.maxexp - 2))


class TiledResults:
    """The lazy results of a `method`. Raises `BudgetError` at once if no tiles fit a task."""

    def __init__(
        self,
        routine: str,
        method: Method,
        inputs: list[InputMatrix],
        dtype: np.dtype[Any],
        machine: Machine,
        in_double: Method | None = None,
    ) -> None:
        def fitted(slots: Machine) -> tuple[Decomposition, BlockedPlan]:
            stage = Decomposition(routine, method, tuple(inputs), dtype, "", slots, is_local, in_double)
            return stage, stage.plan(Graph(slots, scratch, ""))[1]

        is_local = (scratch := Scratch(scratch_root())).folder.is_local
        self._machine = machine_for([x.operand for x in inputs], machine)
        self._stage, self._plan = self._machine.first_fit(fitted)

    def matrix(self, wanted: str, shape: g.Shape) -> da.Array:
        """It is chunked as the tiles are."""
        view = MatrixView(f"{self._stage.routine}-{wanted}")
        chunks = tuple(tuple(map(len, g.spans(self._plan.edges(n)))) for n in shape)
        return stage_result(replace(self._stage, wanted=wanted), view, chunks, self._machine)

    def vector(self, wanted: str, shape: g.Shape, dtype: Any = None) -> da.Array:
        """With `shape` (), a number. It is real, unless a `dtype` is given."""
        view, chunks = VectorView(f"{self._stage.routine}-{wanted}"), tuple((n,) for n in shape)
        dtype = dtype or np.finfo(self._stage.dtype).dtype
        return stage_result(replace(self._stage, wanted=wanted), view, chunks, self._machine, dtype)
