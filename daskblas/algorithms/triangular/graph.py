"""Solving with triangular factors: one sweep of tiled substitution for each triangle."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from dask.task_spec import TaskRef

from daskblas.algorithms.triangular import tasks as run
from daskblas.algorithms.triangular.plan import SweepProblem, plan_sweeps
from daskblas.algorithms.triangular.tasks import PROBES, SOLUTION, Sweep, SweepJob
from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.given import Given
from daskblas.engine.tiles.plan import TilePlan, links
from daskblas.engine.tiles.stages import Sealed, Stage, Steps, cost_of_reading, setting_of
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer


@dataclass(frozen=True)
class Solve:
    """`b`, or the identity, divided by the triangles of `factor` in turn.

    Rows are exchanged "before" or "after" the sweeps: as `pivots` say, or as the factorisation did.
    """

    factor: Stage | Given
    sweeps: tuple[Sweep, ...]
    b: Given | None
    n: int
    dtype: np.dtype[Any]
    exchange: Literal["before", "after"] | None = None
    pivots: Operand | None = None
    probed: bool = False
    """Whether to estimate the condition number, from a few more right-hand sides."""

    @property
    def _own(self) -> dict[str, Operand]:
        given = {"factor": self.factor, "b": self.b}
        own = {name: x.operand for name, x in given.items() if isinstance(x, Given)}
        return own if self.pivots is None else own | {"pivots": self.pivots}

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self._own.values(), *(() if isinstance(self.factor, Given) else self.factor.operands))

    def describe(self, name_of: Namer) -> list[Any]:
        parts = [x and x.describe(name_of) for x in (self.factor, self.b, self.pivots)]
        return ["solve", *parts, self.sweeps, self.exchange, self.dtype.str]

    def _with(self, *operands: Operand) -> Solve:
        changes: dict[str, Any] = {
            name: x if name == "pivots" else getattr(self, name).with_operand(x)
            for name, x in zip(self._own, operands, strict=True)
        }
        return replace(self, **changes)

    def add_to(self, graph: Graph) -> Sealed:
        below = None if isinstance(self.factor, Given) else self.factor.add_to(graph)
        k = self.n if self.b is None else self.b.operand.shape[1]

        def plan_for(*operands: Operand) -> TilePlan:
            layouts = {name: layout_of(x, name) for name, x in zip(self._own, operands, strict=True)}
            factor = replace(layouts["factor"], name="a") if below is None else below.grid[0]
            sizes = self.n, k + PROBES * self.probed, len(self.sweeps)
            problem = SweepProblem(
                *sizes, factor, layouts.get("b"), bool(self.exchange), below.held_bytes if below else 0
            )
            return plan_sweeps(problem, setting_of(graph, self.dtype))

        def reads(plan: TilePlan) -> list[Reads]:
            found = {
                "factor": Reads((plan.rows, plan.rows), len(self.sweeps) * (len(plan.cols) - 1) / 2),
                "b": Reads(
                    g.clip((plan.rows, plan.cols), g.whole((self.n, k))),
                    len(plan.rows) - 1 if self.exchange == "before" else 1,
                ),
                "pivots": Reads(((0, self.n),)),
            }
            return [found[name] for name in self._own]

        operands, plan = graph.planned(list(self._own.values()), list(self._own), plan_for, reads)
        stage = self._with(*operands)
        given = stage.factor if isinstance(stage.factor, Given) else None
        job = SweepJob(given, self.sweeps, stage.b, k, (plan.rows, plan.cols), self.exchange)
        steps = Steps(graph, "solve", stage, plan, below)
        if not steps.are_left_out:
            _Builder(steps, job, below).add_sweeps(stage.pivots)
        words = len(self.sweeps) * self.n**2 * k / math.sqrt(graph.machine.memory / self.dtype.itemsize)
        once = sum(bytes_once(layout_of(x.operand, "")) // (1 + (x is given)) for x in (given, stage.b) if x)
        bound = max(once, int(words * self.dtype.itemsize) * (not plan.held_bytes))
        return steps.seal((SOLUTION,), job.grid, bound, partial(run.judge, job) if self.probed else None)


class _Builder:
    def __init__(self, steps: Steps, job: SweepJob, below: Sealed | None) -> None:
        self.steps, self.job, self.below = steps, job, below
        self.rows, self.cols = map(g.spans, job.grid)
        self.known = [below.ref] if below else []
        self.made: dict[tuple[int, int, int], TaskRef] = {}
        self._columns: dict[int, tuple[list[tuple[Operand, g.Box]], Cost]] = {}

    def _given(self, i: int, c: int) -> tuple[list[tuple[Operand, g.Box]], Cost]:
        """What a first step reads of b: its own rows or, if they are exchanged, all."""
        job = self.job
        if job.b is None or not (cols := job.given(self.cols[c])):
            return [], Cost()
        if job.exchange != "before" or c not in self._columns:
            reads = job.b.reads(
                *((x, cols) for x in (self.rows if job.exchange == "before" else [self.rows[i]]))
            )
            self._columns[c] = reads, cost_of_reading(reads)
        return self._columns[c]

    def add_sweeps(self, pivots: Operand | None) -> None:
        steps, job, last = self.steps, self.job, len(self.job.sweeps) - 1
        if pivots is not None:
            reads = [(pivots, g.whole(pivots.shape))]
            self.known.append(steps.add("order", (0,), 0, Cost(), run.read_pivots, pivots, reads=reads))
        for c, s in itertools.product(range(len(self.cols)), range(last + 1)):
            for place in range(len(self.rows)):
                self._add_tile(s, place, c)
        for i, c in np.ndindex(len(self.rows), len(self.cols)) if job.exchange == "after" else ():
            shapes = [(len(rows), len(self.cols[c])) for rows in self.rows]
            after = [*self.known, *(self.made[last, row, c] for row in range(len(self.rows)))]
            cost = steps.moved(shapes) + steps.moved([shapes[i]], written=True)
            steps.add("exchange", (i, c), 0, cost, run.exchange, job, i, c, after=after)

    def _add_tile(self, s: int, place: int, c: int) -> None:
        steps, job, sweep = self.steps, self.job, self.job.sweeps[s]
        order = range(len(self.rows))[:: 1 if sweep.forward else -1]
        i, width = order[place], len(self.cols[c])
        height, parts = len(self.rows[i]), links(place, steps.plan.lookahead)
        turn = (s + place / len(order)) / len(job.sweeps)
        after = [self.made[s - 1, i, c]] if s else []
        for link, part in enumerate(parts):
            last, met = part is parts[-1], order[part.start : part.stop][:: order.step] or range(0)
            depth = job.grid[0][met.stop] - job.grid[0][met.start]
            cost = steps.work(height * width * (depth + last * height / 2)) + steps.streamed(
                width, depth, len(met)
            )
            cost += steps.moved([(height, width)] * bool(s or link)) + steps.moved(
                [(height, width)], written=True
            )
            reads, reading = self._given(i, c) if s == link == 0 else ([], Cost())
            if job.factor is not None:
                boxes = (
                    (self.rows[i], self.rows[k])[:: -1 if sweep.transposed else 1]
                    for k in [*met, *[i] * last]
                )
                triangle = job.factor.reads(*boxes)
                reads, reading = triangle + reads, reading + cost_of_reading(triangle)
            if self.below is not None:
                cost += self.below.streamed(height * (depth + last * height), len(met) + last)
            after += [*self.known, *steps.of_line((s, c), lambda k: self.made[s, k, c], met)]
            args = run.substitute, job, s, i, c, met, link == 0, last
            after = [
                steps.add(
                    "trsm" if last else "update",
                    (s, i, c, link),
                    turn,
                    cost,
                    *args,
                    after=after,
                    reads=reads,
                    reading=reading,
                )
            ]
        self.made[s, i, c] = after[0]
