"""Solving by bands of columns. They are independent, so b is read once and none of it goes to scratch."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from daskblas.algorithms.triangular import band_tasks
from daskblas.algorithms.triangular.band_plan import BandPlan, moves_less_than_tiles, plan_bands
from daskblas.algorithms.triangular.band_tasks import BandJob
from daskblas.algorithms.triangular.graph import Solve
from daskblas.algorithms.triangular.tasks import PROBES
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.cost import KernelCall, is_single
from daskblas.core.layout import Target, bytes_once, too_small
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.sinks import Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.dag import FinishedStage
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import Access
from daskblas.engine.tiles.plan import StepTimes
from daskblas.engine.tiles.results import StageResult
from daskblas.engine.tiles.store import TileStore
from daskblas.errors import BudgetError
from daskblas.kernels.triangles import flops
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer

_MOST_BANDS = 4096  # from which the planner puts those of a diagonal together


@dataclass(frozen=True)
class Solution(StageResult):
    """The recipe of a solve. If b has more columns than rows, it goes by bands where those fit and pay.

    So does an inverse that needs no pivots, since bands skip the zeros of the identity.
    """

    stage: Solve

    def build(self, graph: Graph, sink: Sink) -> None:
        if self.stage.k <= self.stage.n and (self.stage.b or self.stage.exchange):
            super().build(graph, sink)
            return
        below, bands = self.stage.factored(graph), None
        with suppress(BudgetError):
            bands = _Bands(graph, "solve", self.stage, below, sink.target, has_rival=True)
        if bands is None:
            self.add_tiles(graph, sink, self.stage.add_after(graph, below))
            return
        name, spans = f"solve-band-{token_of(bands.token, sink.token)}", g.spans(bands.plan.cols)
        for i, cols in enumerate(spans):
            if (needed := sink.still_needed(box := (range(self.stage.n), cols))) is not None:
                tag, task = bands.task(band_tasks.solve_band, needed[1], in_turn(i, len(spans)))
                tile = Tile(
                    (name, i), (box[0], needed[1]), write_lanes=bands.plan.write_lanes, may_be_chunk=True
                )
                sink.add(graph, tile, tag, task.func, *task.args)


@dataclass(frozen=True)
class InverseDiagonal:
    """The recipe of the diagonal of what `inverse` solves for. Its bands are dropped once they are made."""

    inverse: Solve

    @property
    def shape(self) -> g.Shape:
        return (self.inverse.n,)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.inverse.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inverse.operands

    def describe(self, name_of: Namer) -> list[Any]:
        return ["inverse diagonal", self.inverse.describe(name_of)]

    def build(self, graph: Graph, sink: Sink) -> None:
        n, is_cholesky, item = self.inverse.n, self.inverse.is_cholesky, self.dtype.itemsize
        if (memory := 2 * n * item + sink.target.buffer_bytes) > graph.machine.memory:
            raise too_small(memory, graph.machine, sink.target)
        anywhere = Target(g.regular_grid((n,), (g.ceil_div(n, _MOST_BANDS),)))
        bands = _Bands(graph, "inv_diagonal", self.inverse, self.inverse.factored(graph), anywhere)
        if (box := sink.still_needed((range(n),))) is None:
            return
        # For A = L·Lᴴ, the diagonal of A⁻¹ = L⁻ᴴ·L⁻¹ has the squared lengths of the columns of L⁻¹.
        function = band_tasks.squares_of_band if is_cholesky else band_tasks.diagonal_of_band
        parts, spans = [], g.spans(bands.plan.cols)
        for i, cols in enumerate(spans):
            tag, task = bands.task(function, cols, in_turn(i, len(spans)), sweeps=1 if is_cholesky else None)
            if graph.is_worth_keeping(tag.cost or Cost(), len(cols) * item):
                tag, task = graph.kept(token_of(bands.token, i), tag, len(cols) * item, task)
            parts.append(graph.add((f"inv_diagonal-band-{bands.token}", i), tag, task.func, *task.args))
        key = f"inv_diagonal-join-{token_of(bands.token, sink.token)}", 0
        sink.add(
            graph, Tile(key, box, may_be_chunk=True), Tag(EAGER, memory, Cost()), _joined, box[0], *parts
        )


def _joined(span: range, *parts: Any) -> Any:
    return np.concatenate(parts)[span.start : span.stop]


class _Bands:
    """Plans the bands of a solve, and makes their tasks.

    With `has_rival` it also raises `BudgetError` if the bands that fit would move more than the tile DAG.
    """

    def __init__(
        self,
        graph: Graph,
        routine: str,
        solve: Solve,
        below: FinishedStage | None,
        target: Target,
        has_rival: bool = False,
    ) -> None:
        times, n = StepTimes.of(graph, solve.dtype), solve.n

        def plan_for(*operands: Operand) -> BandPlan:
            problem = solve.with_operands(*operands).problem(below)
            plan = plan_bands(problem, target, times)
            if has_rival and not moves_less_than_tiles(problem, plan, times):
                raise BudgetError("bands would read their inputs too often", 2 * graph.machine.memory)
            return plan

        def reads(plan: BandPlan) -> list[Reads]:
            bands = len(plan.cols) - 1
            found = {
                "factor": Reads((plan.rows, plan.rows), max(1, len(solve.sweeps) * bands / 2)),
                "b": Reads(((0, n), plan.cols)),
                "pivots": Reads(((0, n),), bands),
            }
            return [found[name] for name in solve.own]

        names, streams = list(solve.own), solve.b is not None
        operands, self.plan = graph.planned(list(solve.own.values()), names, plan_for, reads, streams)
        solve = solve.with_operands(*operands)
        given = solve.factor if isinstance(solve.factor, InputMatrix) else None
        store = TileStore(solve.dtype, below.store.scratch if below else None, False, self.plan.lanes)
        self._graph, self._below, self._routine, self._is_probed = graph, below, routine, solve.probed
        self._job = BandJob(store, given, self.plan.rows, solve.sweeps, solve.b, solve.exchange, solve.pivots)
        self._reads: dict[Any, Access] = {}
        self._checks: list[TaskRef] = []
        device = graph.with_device(Tag(0, 0)).device
        self.token = token_of(
            solve.describe(by_token), repr(self.plan), below and below.ref.key, graph.salt, device
        )
        if self.token not in graph.lower_bounds:
            graph.algorithms.append(self.plan.describe(routine))
            once = (bytes_once(layout_of(x.operand, "")) // (1 + (x is given)) for x in (given, solve.b) if x)
            graph.lower_bounds[self.token] = sum(once)

    def task(
        self, function: Callable[..., Any], cols: range, priority: float, sweeps: int | None = None
    ) -> tuple[Tag, Task]:
        """Of one band, which takes the first so many `sweeps`."""
        graph, job, below = self._graph, replace(self._job, sweeps=self._job.sweeps[:sweeps]), self._below
        if self._is_probed and below and not self._checks:
            tag, inputs = self._tag(self._job, None, EAGER)
            key = f"{self._routine}-check-{self.token}"
            self._checks.append(graph.add(key, tag, band_tasks.check_accuracy, self._job, inputs, below.ref))
        tag, inputs = self._tag(job, cols, priority)
        return tag, Task(None, function, job, cols, inputs, below and below.ref, *self._checks)

    def _tag(self, job: BandJob, cols: range | None, priority: float) -> tuple[Tag, Task]:
        """And the inputs. With no `cols`, of the probes."""
        graph, n, dtype = self._graph, job.edges[-1], job.store.dtype
        reaches = [job.reach(s, cols) for s in range(len(job.sweeps))]
        reads = [self._of_factor(s, reach) for s, reach in enumerate(reaches)]
        if job.b and cols:
            reads.append(job.b.region((range(n), cols)))
        if job.pivots is not None:
            reads.append(InputMatrix(job.pivots, "piv").region((range(n),)))
        terms = sum(len(reach) ** 2 / 2 for reach in reaches) * (len(cols) if cols else PROBES)
        cost = sum((x.cost for x in reads), Cost(flops(dtype, terms)))
        caveat = "substitution is timed as a product, which is quicker"
        work = KernelCall("gemm", g.largest((job.edges,))[0], is_single(dtype), caveat=caveat)
        threads = graph.machine.blas_threads(len(self.plan.cols) - 1)
        tag = Tag(priority, self.plan.task_memory, cost, threads, work=work)
        return tag, graph.inputs(region for x in reads for region in x.regions)

    def _of_factor(self, s: int, reach: range) -> Access:
        """What sweep s reads. Most bands have that in common."""
        job = self._job
        if (
            key := (s, bisect_right(job.edges, reach[0]), bisect_right(job.edges, reach[-1]))
        ) not in self._reads:
            boxes = [box[::-1] if job.sweeps[s].transposed else box for box in job.blocks(s, reach)]
            cost = job.store.reading_cost(sum(map(g.size_of, boxes)), len(boxes))
            self._reads[key] = job.factor.region(*boxes) if job.factor else Access(cost=cost)
        return self._reads[key]
