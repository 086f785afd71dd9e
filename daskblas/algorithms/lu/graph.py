"""The graph of LU: by `columns` if the plan has one band of rows, else Crout's with tournament pivoting.

There rows never move: each stays in its band until it becomes a pivot. For each column of tiles,

1. every band updates its remaining rows, and names the best of them;
2. a tree of tournaments picks the pivot rows among those, and factors them;
3. the bands solve for L in their other rows, and the pivot rows of L and U are gathered.

Costs are those of pivots that are spread evenly over the bands.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from daskblas.algorithms.lu import tasks
from daskblas.algorithms.lu.columns import lu_by_columns
from daskblas.algorithms.lu.plan import plan_lu
from daskblas.algorithms.lu.tasks import LuJob
from daskblas.cluster.machine import scratch_root
from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.machine import Device, Machine
from daskblas.engine.graph import Graph, machine_for
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiles.dag import Read, TileDag, Written
from daskblas.engine.tiles.matrix import Access, TileGroup, TileMatrix, TileRun
from daskblas.engine.tiles.plan import StepTimes, TilePlan, split_sum
from daskblas.engine.tiles.square_stage import SquareStage
from daskblas.kernels.triangles import lu_terms
from daskblas.storage.journal import Name
from daskblas.storage.scratch import Scratch


@dataclass(frozen=True)
class Lu(SquareStage):
    """The stage whose matrix is L and U, packed. Its vectors are the rows' "order" and U's "diagonal"."""

    routine = "lu"
    cuts: g.Grid | None = None
    """The bands and the columns, which decide the pivots."""
    device: Device | None = None

    def plan(self, a: Layout, times: StepTimes) -> TilePlan:
        return plan_lu(a, times, self.a.triangle.mirror is not Mirror.NONE, self.cuts)

    def passes(self, plan: TilePlan) -> float:
        return 1 if len(plan.rows) == 2 else len(plan.cols) / 2

    def least_words(self, n: int, memory_words: float) -> float:
        return 2 * n**3 / (3 * math.sqrt(memory_words))

    def device_on(self, machine: Machine) -> Device:
        return self.device or machine.steady_device

    def pinned(self, machine: Machine) -> Lu:
        """With today's cuts and device for good, so that its factors fit wherever they are computed."""

        def fitted(machine: Machine) -> Lu:
            _, plan = self.planned(Graph(machine, Scratch(scratch_root()), ""))
            return replace(self, cuts=(plan.rows, plan.cols), device=machine.steady_device)

        return machine_for(self.operands, machine).first_fit(fitted) if self.a.operand.size else self

    def build(self, dag: TileDag, out: TileMatrix) -> None:
        job = LuJob(self.a, dag.plan.rows, dag.plan.cols)
        (lu_by_columns if len(job.bands) == 2 else lu_in_bands)(dag, job)


def lu_in_bands(dag: TileDag, job: LuJob) -> None:
    factor, bands, count = job.factor, range(len(job.bands) - 1), len(job.cols) - 1
    inputs = [job.a.region(*((band, job.column(k)) for band in g.spans(job.bands))) for k in factor.cols]
    # The entries of L that a row is expected to have in the first columns of tiles.
    under = [0.0, *itertools.accumulate(len(x) * (1 - x.stop / job.cols[-1]) for x in g.spans(job.cols))]
    for j in factor.cols:
        n, diagonal = len(job.column(j)), factor[j, j]
        # A[rows, j] − Σ L[rows, k]·U[k, j] for the rows that are left; then P·that = L[j:, j]·U[j, j]
        panel = [_add_update(dag, job, i, j, under) for i in bands]
        _add_tournament(dag, job, j)
        for i in bands if j + 1 < count else ():
            # L[rows, j] = (the updated rows)·U[j, j]⁻¹
            reads: list[Read] = [panel[i], _pivots(j + 1), diagonal]
            below = TileGroup(("below", i, j), _rows_left(job, i, j + 1) * n)
            options = dict[str, Any](terms=below.size * n / 2, index=(i, j), turn=(j + 0.3) / count)
            dag.add("divide", tasks.lower_panel, job, i, j, reads=reads, writes=[below], **options)
        for k in range(j):
            # L[j, k] is what the pivot rows have in column k, in whichever bands they lie
            size = len(job.column(k)) * (job.cols[-1] - job.cols[k + 1])
            reads = [_pivots(k + 1), ("order", j), TileRun(("below", k), partial(_below, k=k), bands, size)]
            options = {"index": (j, k), "turn": (j + 0.1) / count}
            dag.add("gather", tasks.gather_left, job, j, k, reads=reads, writes=[factor[j, k]], **options)
        left = dag.access(diagonal, factor[j, range(j)]) if j + 1 < count else Access()
        for k in range(j + 1, count):
            # L[j, j]·U[j, k] = A[pivot rows, k] − L[j, :j]·U[:j, k]
            reads = [inputs[k], left, factor[range(j), k]]
            # Looking ahead: a tile of U waits until just before the column that needs it.
            early = bool(dag.plan.lookahead) and j + 1 < k
            turn = (k - 1 - early + (0.2 * (j + 1) / k + 0.5 * early)) / count
            options = {"terms": factor[j, k].size * (job.cols[j] + n / 2), "index": (j, k), "turn": turn}
            dag.add("row", tasks.upper_tile, job, j, k, reads=reads, writes=[factor[j, k]], **options)


def _pivots(stop: int) -> TileRun:
    return TileRun("pivots", lambda k: ("order", k), range(stop))


def _below(i: int, k: int) -> Name:
    return "below", i, k


def _rows_left(job: LuJob, i: int, j: int) -> float:
    """The rows of band i that are expected to be left when column j begins."""
    return (job.bands[i + 1] - job.bands[i]) * (1 - job.cols[j] / job.cols[-1])


def _add_update(dag: TileDag, job: LuJob, i: int, j: int, under: list[float]) -> Read:
    """Add the steps that update band i of column j and choose its candidates. Returns the updated rows."""
    n, count, band = len(job.column(j)), len(job.cols) - 1, range(job.bands[i], job.bands[i + 1])
    total: Read = job.a.region((band, job.column(j)))
    for link, part in enumerate(split_sum(j, dag.plan.lookahead)):
        rows, last = _rows_left(job, i, part.stop), part.stop == j
        size = len(band) * (under[part.stop] - under[part.start])
        lower = dag.access(TileRun(("band", i), partial(_below, i), part, size))
        upper = dag.access(column := job.factor[part, j])
        # The two alternate in the name of the step's note.
        steps = [step for pair in zip(lower.steps, upper.steps, strict=True) for step in pair]
        reads = [total, _pivots(part.stop), Access(steps, lower.cost + upper.cost)]
        total = TileGroup(("updated" if last else "sum", i, j), rows * n)
        writes = [total, *[TileGroup(("entry", j, 0, i), n * n * (rows > n))] * last]
        terms = rows * column.size + lu_terms(rows, n) * (last and rows > n)
        label, turn = ("panel", j / count) if last else ("update", (j - 1 + 0.05) / count)
        step = tasks.update, job, i, j, part
        dag.add(label, *step, reads=reads, writes=writes, terms=terms, index=(i, j, link), turn=turn)
    return total


def _add_tournament(dag: TileDag, job: LuJob, j: int) -> None:
    """Candidates meet in pairs, until one set is left. Its LU is the diagonal tile."""
    n, turn = len(job.column(j)), j / (len(job.cols) - 1)
    waiting = [((0, i), min(n, _rows_left(job, i, j))) for i in range(len(job.bands) - 1)]
    while len(waiting) > 1:
        node, pair, waiting = (1, len(waiting)), dict(waiting[:2]), waiting[2:]
        rows = sum(pair.values())
        reads = [TileGroup(("entry", j, *child), height * n) for child, height in pair.items()]
        winners: list[Written] = [TileGroup(("entry", j, *node), min(rows, n) * n)]
        writes = winners if waiting else [job.factor[j, j], ("order", j)]
        terms = lu_terms(rows, n) * (rows > n or not waiting)
        step = tasks.merge_candidates, job, j, list(pair), node if waiting else None
        dag.add("pivot", *step, reads=reads, writes=writes, terms=terms, index=(j, node[1]), turn=turn)
        waiting.append((node, min(rows, n)))
