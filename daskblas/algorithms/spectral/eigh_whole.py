"""The eigenpairs of a Hermitian matrix that fits one task, by LAPACK."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskblas.algorithms.tsqr.from_r import peaks
from daskblas.core import grid as g
from daskblas.core.layout import Layout, Target, too_small
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.matrix import RESULT, TileMatrix
from daskblas.engine.tiles.plan import StepTimes, TilePlan, reading_bytes
from daskblas.engine.tiles.square_stage import SquareStage
from daskblas.engine.tiles.store import StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels.householder import phases
from daskblas.kernels.triangles import flops
from daskblas.operands.source import Namer


@dataclass(frozen=True)
class WholeEigh(SquareStage):
    routine = "eigh"
    subset: range
    vectors: bool

    def describe(self, name_of: Namer) -> list[Any]:
        return [*super().describe(name_of), (self.subset.start, self.subset.stop), self.vectors]

    @property
    def terms(self) -> float:
        return self.a.operand.shape[0] ** 3 * (7 / 3 if self.vectors else 2 / 3)

    @property
    def nbytes(self) -> int:
        """NumPy works in double precision, on a copy, with two more for divide and conquer."""
        n, double = self.a.operand.shape[0], np.result_type(self.dtype, np.float64).itemsize
        copies = (4 if self.vectors else 1) + (double > self.dtype.itemsize)
        return (n + 64) * n * (self.dtype.itemsize + double * copies)

    def plan(self, a: Layout, times: StepTimes) -> TilePlan:
        edges, machine = (0, a.shape[0]), times.machine
        held = (a.shape[0] * self.vectors + 2) * len(self.subset) * self.dtype.itemsize
        for lanes in (machine.lanes(a.buffer_bytes), 1):
            if (memory := self.nbytes + reading_bytes(a, (edges, edges), lanes)) <= machine.memory:
                return TilePlan(edges, edges, (), held, lanes, memory)
        raise too_small(memory, machine, Target(()), a)

    def matrix(self, plan: TilePlan) -> TileMatrix:
        return TileMatrix(RESULT, (plan.rows, (0, len(self.subset))))

    def build(self, dag: TileDag, out: TileMatrix) -> None:
        whole = self.a.region(g.whole(self.a.operand.shape))
        dag.add("lapack", _decompose, self, reads=[whole], writes=[out[0, 0]], terms=self.terms, index=(0,))


def _decompose(ctx: StepContext, stage: WholeEigh) -> None:
    a, subset = np.empty(stage.a.operand.shape, ctx.dtype), slice(stage.subset.start, stage.subset.stop)
    with holding(stage.nbytes):
        with phase("read"):
            stage.a.fill(ctx)(g.whole(a.shape), a)
        with phase("kernel"), np.errstate(over="ignore"):
            w, v = np.linalg.eigh(a) if stage.vectors else (np.linalg.eigvalsh(a), None)
        del a
        current_meter().add(flops=flops(ctx.dtype, stage.terms))
        if not np.isfinite(w).all():
            raise LinAlgError(f"the norm of a is too large for {ctx.dtype}: scale the input down")
        ctx.record_part((RESULT, 0), w[subset])
        if v is not None:
            ctx.write((RESULT, 0, 0), v[:, subset] * phases(peaks(v[:, subset], ctx.dtype)[1]).conj())
