"""The graph of LU: by `columns` if the plan has one band of rows, else Crout's with tournament pivoting.

There rows never move: each stays in its band until it wins a pivot. For each column of tiles,

1. every band updates its remaining rows, and names the best of them;
2. a tree of tournaments picks the winners among those, and factors them;
3. the bands divide their other rows by that U, and the winners' rows of L and U are gathered.

Costs are those of pivots that are spread evenly over the bands.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from daskblas.algorithms.lu import tasks as lu_steps
from daskblas.algorithms.lu.columns import add_columns
from daskblas.algorithms.lu.plan import plan_lu
from daskblas.algorithms.lu.tasks import LuJob
from daskblas.cluster.machine import scratch_root
from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.core.machine import Device, Machine
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, machine_for
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.board import SHEET
from daskblas.engine.tiles.given import Given
from daskblas.engine.tiles.plan import TilePlan, links
from daskblas.engine.tiles.stages import Sealed, Steps, cost_of_reading, setting_of
from daskblas.kernels.triangles import lu_terms
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer
from daskblas.storage.scratch import Scratch


@dataclass(frozen=True)
class Lu:
    a: Given
    dtype: np.dtype[Any]
    cuts: g.Grid | None = None
    """The bands and the columns, which decide the pivots."""
    device: Device | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a.operand,)

    def describe(self, name_of: Namer) -> list[Any]:
        return ["lu", self.a.describe(name_of), self.dtype.str]

    def _planned(self, graph: Graph) -> tuple[list[Operand], TilePlan]:
        setting, mirrored = setting_of(graph, self.dtype), self.a.shaped.mirror is not Mirror.NONE
        return graph.planned(
            self.operands,
            "a",
            lambda x: plan_lu(layout_of(x, "a"), setting, mirrored, self.cuts),
            lambda x: [Reads((x.rows, x.cols), 1 if len(x.rows) == 2 else len(x.cols) / 2)],
        )

    def pinned(self, machine: Machine) -> Lu:
        """With today's cuts and device for good, so that its factors fit wherever they are computed."""

        def fitted(machine: Machine) -> Lu:
            _, plan = self._planned(Graph(machine, Scratch(scratch_root()), ""))
            return replace(self, cuts=(plan.rows, plan.cols), device=machine.steady_device)

        return machine_for(self.operands, machine).first_fit(fitted) if self.a.operand.size else self

    def add_to(self, graph: Graph) -> Sealed:
        [operand], plan = self._planned(graph)
        stage = replace(self, a=self.a.with_operand(operand))
        with graph.on(self.device or graph.machine.steady_device):
            steps = Steps(graph, "lu", stage, plan)
            job = LuJob(stage.a, plan.rows, plan.cols)
            if len(plan.rows) == 2 and not steps.are_left_out:
                add_columns(steps, job)
            elif not steps.are_left_out:
                builder = _Builder(steps, job)
                for j in range(len(plan.cols) - 1):
                    builder.add_column(j)
        words = 2 * operand.shape[0] ** 3 / (3 * math.sqrt(graph.machine.memory / self.dtype.itemsize))
        once = bytes_once(layout_of(operand, "a")) // (1 if self.a.shaped.lower is None else 2)
        bound = max(int(words * self.dtype.itemsize), once)
        return steps.seal((SHEET,), (plan.cols, plan.cols), bound)


class _Builder:
    def __init__(self, steps: Steps, job: LuJob) -> None:
        self.steps, self.job = steps, job
        self.bands, self.cols = g.spans(job.bands), g.spans(job.cols)
        self.widths = list(map(len, self.cols))
        self.pivots: list[TaskRef] = []
        self.below: dict[tuple[int, int], TaskRef] = {}
        self.above: dict[tuple[int, int], TaskRef] = {}
        shares = (
            width * (1 - stop / job.cols[-1]) for width, stop in zip(self.widths, job.cols[1:], strict=True)
        )
        self._under = [0.0, *itertools.accumulate(shares)]
        """For the first columns of tiles together: the entries of L that a row is expected to have there."""
        self._columns: dict[int, tuple[list[tuple[Operand, g.Box]], Cost]] = {}

    def _pivots(self, stop: int) -> list[TaskRef]:
        return self.steps.of_line("pivots", self.pivots.__getitem__, range(stop))

    def _above(self, part: range, j: int) -> list[TaskRef]:
        return self.steps.of_line(("above", j), lambda k: self.above[k, j], part)

    def _remaining(self, i: int, j: int) -> float:
        """The rows of band i that are expected to be left when column j begins."""
        return len(self.bands[i]) * (1 - self.job.cols[j] / self.job.cols[-1])

    def _turn(self, j: int, place: float = 0) -> float:
        return (j + place) / len(self.cols)

    def _written(self, *shapes: tuple[float, float]) -> Cost:
        return self.steps.moved(shapes, written=True)

    def add_column(self, j: int) -> None:
        updates = [self._add_update(i, j) for i in range(len(self.bands))]
        self.pivots.append(self._add_tournament(j, updates))
        for i, update in enumerate(updates if j + 1 < len(self.cols) else ()):
            self._add_division(i, j, update)
        gathered = [self._add_gather(j, k) for k in range(j)]
        left = self.steps.of_line(("left", j), gathered.__getitem__, range(j))
        for k in range(j + 1, len(self.cols)):
            self._add_row(j, k, left)

    def _add_update(self, i: int, j: int) -> TaskRef:
        steps, width, after = self.steps, self.widths[j], []
        for link, part in enumerate(links(j, steps.plan.lookahead)):
            rows, depth = self._remaining(i, part.stop), self.job.cols[part.stop] - self.job.cols[part.start]
            cost = steps.work(rows * width * depth) + steps.streamed(width, depth, len(part))
            cost += steps.streamed(
                len(self.bands[i]), self._under[part.stop] - self._under[part.start], len(part)
            )
            cost += steps.moved([(bool(link) * self._remaining(i, part.start), width)])
            if part.stop < j:
                cost += self._written((rows, width))
            else:
                cost += steps.work(lu_terms(rows, width) * (rows > width))
                cost += self._written((rows, width), (width * (rows > width), width))
            below = steps.of_line(("band", i), lambda k: self.below[i, k], part)
            after += [
                *self._pivots(part.stop),
                *itertools.chain(*zip(below, self._above(part, j), strict=True)),
            ]
            reads = () if link else self.job.a.reads((self.bands[i], self.cols[j]))
            label, turn = ("panel", self._turn(j)) if part.stop == j else ("update", self._turn(j - 1, 0.05))
            args = lu_steps.update, self.job, i, j, part
            after = [steps.add(label, (i, j, link), turn, cost, *args, after=after, reads=reads)]
        return after[0]

    def _add_tournament(self, j: int, updates: list[TaskRef]) -> TaskRef:
        steps, width = self.steps, self.widths[j]
        players = [((0, i), min(width, self._remaining(i, j)), ref) for i, ref in enumerate(updates)]
        while len(players) > 1:
            group = players[:2]
            players, rows, node = players[2:], sum(p[1] for p in group), (1, len(players))
            cost = steps.moved((p[1], width) for p in group) + self._written((min(rows, width), width))
            cost += steps.work(lu_terms(rows, width) * (rows > width or not players))
            args = lu_steps.play, self.job, j, [p[0] for p in group], node if players else None
            ref = steps.add("pivot", (j, node[1]), self._turn(j), cost, *args, after=[p[2] for p in group])
            players.append((node, min(rows, width), ref))
        return players[0][2]

    def _add_division(self, i: int, j: int, update: TaskRef) -> None:
        steps, width, rows = self.steps, self.widths[j], self._remaining(i, j + 1)
        cost = steps.work(rows * width**2 / 2) + self._written((rows, width))
        cost += steps.moved([(self._remaining(i, j), width), (width, width)])
        args = lu_steps.divide, self.job, i, j
        self.below[i, j] = steps.add(
            "divide", (i, j), self._turn(j, 0.3), cost, *args, after=[update, *self._pivots(j + 1)]
        )

    def _add_gather(self, j: int, k: int) -> TaskRef:
        bands, steps = range(len(self.bands)), self.steps
        cost = steps.streamed(self.widths[k], self.job.cols[-1] - self.job.cols[k + 1], len(bands))
        cost += self._written((self.widths[j], self.widths[k]))
        after = [
            *self._pivots(k + 1),
            self.pivots[j],
            *steps.of_line(("below", k), lambda i: self.below[i, k], bands),
        ]
        return steps.add(
            "gather", (j, k), self._turn(j, 0.1), cost, lu_steps.gather_left, self.job, j, k, after=after
        )

    def _add_row(self, j: int, k: int, left: list[TaskRef]) -> None:
        steps, height, width = self.steps, self.widths[j], self.widths[k]
        cost = steps.work(height * width * (self.job.cols[j] + height / 2)) + self._written((height, width))
        cost += steps.moved([(height, height)]) + steps.streamed(height + width, self.job.cols[j], 2 * j)
        after = [self.pivots[j], *left, *self._above(range(j), k)]
        if k not in self._columns:
            reads = self.job.a.reads(*((band, self.cols[k]) for band in self.bands))
            self._columns[k] = reads, cost_of_reading(reads)
        reads, reading = self._columns[k]
        # Looking ahead: a tile of U waits until just before the column that needs it.
        early = bool(steps.plan.lookahead) and j + 1 < k
        turn = self._turn(k - 1 - early, 0.2 * (j + 1) / k + 0.5 * early)
        args = lu_steps.row, self.job, j, k
        self.above[j, k] = steps.add(
            "row", (j, k), turn, cost, *args, after=after, reads=reads, reading=reading
        )
