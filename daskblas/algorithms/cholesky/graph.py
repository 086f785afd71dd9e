"""Tiled, left-looking Cholesky. Indices are those of L; for the upper factor every tile is transposed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from daskblas.algorithms.cholesky.plan import plan_cholesky
from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.core.meter import holding
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.board import SHEET, Board, Fill
from daskblas.engine.tiles.given import Given
from daskblas.engine.tiles.plan import links
from daskblas.engine.tiles.stages import Sealed, Steps, setting_of
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer


@dataclass(frozen=True)
class Cholesky:
    a: Given
    dtype: np.dtype[Any]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a.operand,)

    def describe(self, name_of: Namer) -> list[Any]:
        return ["cholesky", self.a.describe(name_of), self.dtype.str]

    def add_to(self, graph: Graph) -> Sealed:
        setting, n = setting_of(graph, self.dtype), self.a.operand.shape[0]
        [operand], plan = graph.planned(
            self.operands,
            "a",
            lambda x: plan_cholesky(layout_of(x, "a"), setting),
            lambda x: [Reads((x.rows, x.cols))],
        )
        stage = replace(self, a=self.a.with_operand(operand))
        steps, job = Steps(graph, "cholesky", stage, plan), _Job(stage.a, plan.rows)
        made: list[list[TaskRef]] = [[] for _ in plan.rows[1:]]
        for j in range(0 if steps.are_left_out else len(plan.rows) - 1):
            for i in range(j, len(plan.rows) - 1):
                made[i].append(_add_tile(steps, job, i, j, made))
        words = n**3 / (3 * math.sqrt(2 * graph.machine.memory / self.dtype.itemsize))
        bound = max(int(words * self.dtype.itemsize), bytes_once(layout_of(operand, "a")) // 2)
        return steps.seal((SHEET,), (plan.rows, plan.rows), bound)


@dataclass(frozen=True, repr=False)
class _Job:
    a: Given
    edges: g.Edges

    def stored(self, i: Any, j: Any) -> tuple[Any, Any]:
        return (i, j) if self.a.shaped.lower else (j, i)

    def span(self, i: int) -> range:
        return range(self.edges[i], self.edges[i + 1])


def _add_tile(steps: Steps, job: _Job, i: int, j: int, made: list[list[TaskRef]]) -> TaskRef:
    count, m, n = len(job.edges) - 1, len(job.span(i)), len(job.span(j))
    # Looking ahead: the next diagonal tile goes before the rest of this column.
    turn = ((j - 1) * count + j + 0.5 if i == j > 0 else j * count + i) / count**2
    parts, after = links(j, steps.plan.lookahead or (1,) * (i == j)), []
    for link, part in enumerate(parts):
        last, depth = part is parts[-1], job.edges[part.stop] - job.edges[part.start]
        tiles, cost = [(m, n)] * (link > 0), Cost()
        for row in {i, j}:
            after += steps.of_line(row, made[row].__getitem__, part)
            cost += steps.streamed(len(job.span(row)), depth, len(part))
        terms = depth * (n * (n + 1) / 2 if i == j else m * n)
        if last and i > j:
            after.append(made[j][j])
            tiles.append((n, n))
        terms += last * (n**3 / 6 if i == j else m * n * n / 2)
        cost += steps.work(terms) + steps.moved(tiles) + steps.moved([(m, n)], written=True)
        label = "update" if not last else "potrf" if i == j else "trsm"
        reads = job.a.reads(job.stored(job.span(i), job.span(j))) if link == 0 else ()
        after = [steps.add(label, (i, j, link), turn, cost, _step, job, i, j, part, after=after, reads=reads)]
    return after[0]


def _start(board: Board, job: _Job, i: int, j: int, part: range) -> Fill:
    """The sum so far. A diagonal one is in its lower triangle, unless nothing is subtracted from it."""
    if part.start:
        return board.tile("sum", i, j)
    given = job.a.fill(board)

    def fill(box: g.Box, out: Any) -> None:
        given(box, out.T if i == j > 0 and not job.a.shaped.lower else out)
        board.note(("norm", i, j), math.sqrt(2) * triangles.frobenius(out))

    return fill


def _step(board: Board, job: _Job, i: int, j: int, part: range) -> None:
    lower, n = job.a.shaped.lower, job.edges[-1]
    factor = board.operand(board.sheet(SHEET, (job.edges, job.edges)), (n, n))
    factor = factor if lower else factor.transpose((1, 0))
    sides, box = (factor, factor.conjugate()), (job.span(i), job.span(j))
    if i > j:
        sides, box = job.stored(*sides), job.stored(*box)
    # A[i, j] − Σ L[i, k]·L[j, k]ᴴ
    panels = job.edges[part.start : part.stop + 1]
    tile = board.subtract(_start(board, job, i, j, part), *sides, box, panels, diagonal=i == j)
    with holding(tile.nbytes):
        if part.stop < j:
            board.put(("sum", i, j), tile)
        elif i == j:
            block = tile if lower or j else tile.T
            if minor := triangles.potrf(block):
                order = box[0].start + minor
                raise LinAlgError(f"a is not positive definite: its leading minor of order {order} is not")
            board.put((SHEET, j, j), block if lower else block.T)
        else:
            diagonal = board.get(SHEET, j, j)
            with holding(diagonal.nbytes):
                triangles.trsm(tile, np.conjugate(diagonal, out=diagonal).T, left=not lower, lower=not lower)
            board.put((SHEET, *job.stored(i, j)), tile)
