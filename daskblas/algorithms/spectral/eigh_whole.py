"""The eigenpairs of a Hermitian matrix that fits one task, by LAPACK."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskblas.core import grid as g
from daskblas.core.layout import Target, bytes_once, too_small
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.graph import Graph
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.board import Board
from daskblas.engine.tiles.given import Given
from daskblas.engine.tiles.plan import TilePlan, reading_bytes
from daskblas.engine.tiles.stages import Sealed, Steps
from daskblas.engine.tiles.tiled import RESULT
from daskblas.errors import LinAlgError
from daskblas.kernels.finishes import peaks
from daskblas.kernels.householder import phases
from daskblas.kernels.triangles import flops
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer


@dataclass(frozen=True)
class WholeEigh:
    a: Given
    dtype: np.dtype[Any]
    subset: range
    vectors: bool

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a.operand,)

    def describe(self, name_of: Namer) -> list[Any]:
        ends = self.subset.start, self.subset.stop
        return ["eigh", self.a.describe(name_of), self.dtype.str, ends, self.vectors]

    @property
    def terms(self) -> float:
        return self.a.operand.shape[0] ** 3 * (7 / 3 if self.vectors else 2 / 3)

    @property
    def nbytes(self) -> int:
        """NumPy works in double precision, on a copy, with two more for divide and conquer."""
        n, double = self.a.operand.shape[0], np.result_type(self.dtype, np.float64).itemsize
        copies = (4 if self.vectors else 1) + (double > self.dtype.itemsize)
        return (n + 64) * n * (self.dtype.itemsize + double * copies)

    def add_to(self, graph: Graph) -> Sealed:
        n, machine = self.a.operand.shape[0], graph.machine
        grid = (0, n), (0, len(self.subset))

        def plan_for(operand: Operand) -> TilePlan:
            layout = layout_of(operand, "a")
            held = (n * self.vectors + 2) * len(self.subset) * self.dtype.itemsize
            for lanes in (machine.lanes(layout.buffer_bytes), 1):
                memory = self.nbytes + reading_bytes(layout, (grid[0], grid[0]), lanes)
                if memory <= machine.memory:
                    return TilePlan(grid[0], grid[0], (), held, lanes, memory)
            raise too_small(memory, machine, Target(()), layout)

        [operand], plan = graph.planned(self.operands, "a", plan_for, lambda x: [Reads((x.rows, x.cols))])
        stage = replace(self, a=self.a.with_operand(operand))
        steps, reads = Steps(graph, "eigh", stage, plan), stage.a.reads(g.whole((n, n)))
        steps.add("lapack", (0,), 0, steps.work(self.terms), _decompose, stage, reads=reads)
        return steps.seal((RESULT,), grid, bytes_once(layout_of(operand, "a")) // 2)


def _decompose(board: Board, stage: WholeEigh) -> None:
    a, subset = np.empty(stage.a.operand.shape, board.dtype), slice(stage.subset.start, stage.subset.stop)
    with holding(stage.nbytes):
        with phase("read"):
            stage.a.fill(board)(g.whole(a.shape), a)
        with phase("kernel"), np.errstate(over="ignore"):
            w, v = np.linalg.eigh(a) if stage.vectors else (np.linalg.eigvalsh(a), None)
        del a
        current_meter().add(flops=flops(board.dtype, stage.terms))
        if not np.isfinite(w).all():
            raise LinAlgError(f"the norm of a is too large for {board.dtype}: scale the input down")
        board.note((RESULT, 0), w[subset])
        if v is not None:
            board.put((RESULT, 0, 0), v[:, subset] * phases(peaks(v[:, subset], board.dtype)[1]).conj())
