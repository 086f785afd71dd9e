"""Tiled, left-looking Cholesky: A = L·Lᴴ. The upper factor is Lᴴ, so its tiles are stored transposed."""

from __future__ import annotations

import math
from collections.abc import Callable

from daskblas.algorithms.cholesky import tasks
from daskblas.algorithms.cholesky.blocks import cholesky_in_blocks
from daskblas.algorithms.cholesky.plan import BlockPlan, plan_cholesky
from daskblas.core.layout import Layout
from daskblas.engine.tiles.dag import Read, TileDag
from daskblas.engine.tiles.matrix import TileMatrix, TileRef
from daskblas.engine.tiles.plan import StepTimes, TilePlan, split_sum
from daskblas.engine.tiles.square_stage import SquareStage


class Cholesky(SquareStage):
    """The stage whose matrix is the factor, in the triangle of `a` that counts."""

    routine = "cholesky"

    def plan(self, a: Layout, times: StepTimes) -> TilePlan:
        return plan_cholesky(a, times)

    def least_words(self, n: int, memory_words: float) -> float:
        return n**3 / (3 * math.sqrt(2 * memory_words))

    def build(self, dag: TileDag, out: TileMatrix) -> None:
        factor = out if self.a.triangle.lower else out.adjoint
        if isinstance(dag.plan, BlockPlan):
            cholesky_in_blocks(dag, dag.plan, self.a, factor)
            return
        for j in factor.cols:
            n = factor[j, j].shape[0]
            # L[j, j]·L[j, j]ᴴ = A[j, j] − Σ L[j, k]·L[j, k]ᴴ
            self._add(dag, tasks.potrf, factor, j, j, terms=n**3 / 6)
            for i in factor.rows[j + 1 :]:
                # L[i, j]·L[j, j]ᴴ = A[i, j] − Σ L[i, k]·L[j, k]ᴴ
                self._add(dag, tasks.trsm, factor, i, j, factor[j, j], terms=factor[i, j].size * n / 2)

    def _add(
        self,
        dag: TileDag,
        task: Callable[..., None],
        factor: TileMatrix,
        i: int,
        j: int,
        *also: Read,
        terms: float,
    ) -> None:
        """Add the `task` that sums over k < j and writes L[i, j]. Early parts of the sum may run ahead."""
        out, count = factor[i, j], len(factor.rows)
        # The next diagonal tile goes before the rest of this column.
        turn = ((j - 1) * count + j + 0.5 if i == j > 0 else j * count + i) / count**2
        total: Read = self.a.region(tasks.stored_box(factor, i, j))
        # The longest sum comes last, when there is nothing left to run beside it, unless most is done early.
        is_longest = i > j == count - 2 and not (dag.plan.lookahead or dag.plan.held_bytes)
        lookahead = (2,) if is_longest else dag.plan.lookahead or (1,) * (i == j)
        for link, part in enumerate(split_sum(j, lookahead)):
            rows = {k: factor[k, part] for k in {i, j}}  # notes are named by the set's order
            work = rows[i].size * ((out.shape[1] + 1) / 2 if i == j else out.shape[1])
            step, reads, total = tasks.update, [total, *rows.values()], TileRef(("sum", i, j), out.shape)
            if part.stop == j:
                step, reads, total, work = task, [*reads, *also], out, work + terms
            call = step.__name__, step, self.a, factor, i, j, part
            when = (j - 1) / count if is_longest and part.stop < j else turn
            dag.add(
                *call, reads=reads, writes=[total], terms=work, index=(i, j, link), turn=when, recycles=True
            )
