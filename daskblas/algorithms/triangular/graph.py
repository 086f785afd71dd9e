"""Solving with triangular factors: one sweep of tiled substitution for each triangle."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np

from daskblas.algorithms.triangular import tasks
from daskblas.algorithms.triangular.plan import SweepProblem, plan_sweeps
from daskblas.algorithms.triangular.tasks import PROBES, SOLUTION, Sweep, SweepJob
from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.engine.graph import Graph
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.dag import ALWAYS, Condition, FinishedStage, Read, TileDag
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import Access, TileMatrix, TileRef
from daskblas.engine.tiles.plan import StepTimes, TilePlan, split_sum
from daskblas.engine.tiles.square_stage import SquareStage
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer


@dataclass(frozen=True)
class Solve:
    """The stage that solves with the triangles of `factor` in turn, for `b` or for the identity.

    Rows are exchanged "before" or "after" the sweeps: as `pivots` say, or as the factorisation did.
    """

    factor: SquareStage | InputMatrix
    sweeps: tuple[Sweep, ...]
    b: InputMatrix | None
    n: int
    dtype: np.dtype[Any]
    exchange: Literal["before", "after"] | None = None
    pivots: Operand | None = None
    probed: bool = False
    """Whether to estimate the condition number, from a few more right-hand sides."""

    @property
    def own(self) -> dict[str, Operand]:
        """The operands that it reads itself, rather than through a factorisation."""
        given = {"factor": self.factor, "b": self.b}
        own = {name: x.operand for name, x in given.items() if isinstance(x, InputMatrix)}
        return own if self.pivots is None else own | {"pivots": self.pivots}

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.own.values(), *(() if isinstance(self.factor, InputMatrix) else self.factor.operands))

    def describe(self, name_of: Namer) -> list[Any]:
        parts = [x and x.describe(name_of) for x in (self.factor, self.b, self.pivots)]
        return ["solve", *parts, self.sweeps, self.exchange, self.dtype.str]

    def with_operands(self, *operands: Operand) -> Solve:
        changes: dict[str, Any] = {
            name: x if name == "pivots" else getattr(self, name).with_operand(x)
            for name, x in zip(self.own, operands, strict=True)
        }
        return replace(self, **changes)

    @property
    def k(self) -> int:
        return self.n if self.b is None else self.b.operand.shape[1]

    @property
    def is_cholesky(self) -> bool:
        """Whether it solves with one triangle and then with its adjoint."""
        return len(self.sweeps) == 2 and self.sweeps[0].lower == self.sweeps[1].lower

    def problem(self, below: FinishedStage | None) -> SweepProblem:
        """What the planners need of it."""
        layouts = {name: layout_of(x, name) for name, x in self.own.items()}
        factor = replace(layouts["factor"], name="a") if below is None else below.matrix.grid[0]
        sizes, held = (
            (self.n, self.k + PROBES * self.probed, len(self.sweeps)),
            below.held_bytes if below else 0,
        )
        return SweepProblem(*sizes, factor, layouts.get("b"), bool(self.exchange), held)

    def factored(self, graph: Graph, condition: Condition = ALWAYS) -> FinishedStage | None:
        """Add the factorisation, unless the factor is given."""
        return None if isinstance(self.factor, InputMatrix) else self.factor.add_to(graph, condition)

    def add_to(self, graph: Graph, condition: Condition = ALWAYS) -> FinishedStage:
        return self.add_after(graph, self.factored(graph, condition), condition)

    def add_after(
        self, graph: Graph, below: FinishedStage | None, condition: Condition = ALWAYS
    ) -> FinishedStage:
        k = self.k

        def plan_for(*operands: Operand) -> TilePlan:
            return plan_sweeps(self.with_operands(*operands).problem(below), StepTimes.of(graph, self.dtype))

        def reads(plan: TilePlan) -> list[Reads]:
            found = {
                "factor": Reads((plan.rows, plan.rows), len(self.sweeps) * (len(plan.cols) - 1) / 2),
                "b": Reads(
                    g.clip((plan.rows, plan.cols), g.whole((self.n, k))),
                    len(plan.rows) - 1 if self.exchange == "before" else 1,
                ),
                "pivots": Reads(((0, self.n),)),
            }
            return [found[name] for name in self.own]

        operands, plan = graph.planned(list(self.own.values()), list(self.own), plan_for, reads)
        stage = self.with_operands(*operands)
        given = stage.factor if isinstance(stage.factor, InputMatrix) else None
        job = SweepJob(given, self.sweeps, stage.b, k, (plan.rows, plan.cols), self.exchange)
        words = len(self.sweeps) * self.n**2 * k / math.sqrt(graph.machine.memory / self.dtype.itemsize)
        once = sum(bytes_once(layout_of(x.operand, "")) // (1 + (x is given)) for x in (given, stage.b) if x)
        least_bytes = max(once, int(words * self.dtype.itemsize) * (not plan.held_bytes))
        dag = TileDag.of(graph, "solve", stage, plan, least_bytes, below, condition)
        if not dag.is_sketch:
            solve_graph(dag, job, below, stage.pivots)
        check = tasks.warn_if_inaccurate if self.probed else None
        return dag.finish(TileMatrix(SOLUTION, job.grid), check)


def solve_graph(dag: TileDag, job: SweepJob, below: FinishedStage | None, pivots: Operand | None) -> None:
    """The triangles are the matrix of the stage `below`, or else the job's input."""
    known: list[Read] = [Access([below.ref])] if below else []
    if pivots is not None:
        region = InputMatrix(pivots, "piv").region(g.whole(pivots.shape))
        dag.add("order", tasks.read_pivots, pivots, reads=[region], writes=["order"], index=(0,))
        known.append("order")
    rows, cols = map(g.spans, job.grid)

    @cache
    def of_b(c: int, *spans: range) -> Access:
        given = job.given(cols[c])
        return job.b.region(*((span, given) for span in spans)) if job.b and given else Access()

    def of_triangle(sweep: Sweep, i: int, met: range, last: bool) -> Access:
        """T[i, met], and in the `last` step T[i, i]."""
        if job.factor is not None:
            boxes = [(rows[i], rows[k]) for k in [*met, *[i] * last]]
            return job.factor.region(*(box[::-1] if sweep.transposed else box for box in boxes))
        assert below is not None
        entries = below.matrix[i, met].size + last * len(rows[i]) ** 2
        return Access(cost=below.store.reading_cost(entries, len(met) + last))

    for c, (s, sweep) in itertools.product(range(len(cols)), enumerate(job.sweeps)):
        x = job.swept(s)
        order = x.rows if sweep.forward else x.rows[::-1]
        for place, i in enumerate(order):
            # T[i, i]·X[i, c] = B[i, c] − Σ T[i, k]·X[k, c], where B is the X of the sweep before
            b_rows = rows if job.exchange == "before" else [rows[i]]
            total: Read = job.swept(s - 1)[i, c] if s else of_b(c, *b_rows)
            (m, n), turn = x[i, c].shape, (s + place / len(order)) / len(job.sweeps)
            for link, part in enumerate(split_sum(place, dag.plan.lookahead)):
                last, met = part.stop == place, order[part.start : part.stop][:: order.step] or range(0)
                out, earlier = x[i, c] if last else TileRef(("sum", i, c), (m, n)), x[met, c]
                step = "trsm" if last else "update", tasks.substitute, job, s, i, c, met, link == 0, last
                reads = [of_triangle(sweep, i, met, last), total, *known, earlier]
                terms = m * (earlier.size + last * m * n / 2)
                dag.add(*step, reads=reads, writes=[out], terms=terms, index=(s, i, c, link), turn=turn)
                total = out
    if job.exchange == "after":
        x, solution = job.swept(len(job.sweeps) - 1), TileMatrix(SOLUTION, job.grid)
        for i, c in itertools.product(x.rows, x.cols):
            reads = [*known, *x.column(c)]
            dag.add("exchange", tasks.exchange, job, i, c, reads=reads, writes=[solution[i, c]], index=(i, c))


def solved(dag: TileDag, label: str, t: TileMatrix, b: TileMatrix) -> TileMatrix:
    """Add the steps for t⁻¹·b, in a decomposition. `t` is an upper triangle, or the adjoint of one.

    A zero on the diagonal is taken for 1. One step solves a whole column of tiles, since `b` is seldom wide.
    """
    x, order = TileMatrix(label, b.grid), b.rows if t.transposed else b.rows[::-1]
    sums = [(i, b.rows[:i] if t.transposed else b.rows[i + 1 :]) for i in order]
    for j in b.cols:
        # T[i, i]·X[i, j] = B[i, j] − Σ T[i, k]·X[k, j]
        reads: list[Read] = [y for i, met in sums for y in (b[i, j], t[i, i], *(t[i, k] for k in met))]
        reads += [Access(cost=dag.store.reading_cost(x[met, j].size, len(met))) for _, met in sums]
        terms = t.shape[0] ** 2 * b[0, j].shape[1] / 2
        dag.add(label, tasks.solve_column, t, b, x, j, sums, reads=reads, writes=x.column(j), terms=terms)
    return x
