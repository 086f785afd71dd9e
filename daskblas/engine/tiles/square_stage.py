"""The stage for a factorisation of one square matrix that writes each tile once, such as Cholesky or LU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from daskblas.core.layout import Layout, bytes_once
from daskblas.core.machine import Device, Machine
from daskblas.engine.graph import Graph
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.dag import ALWAYS, Condition, FinishedStage, TileDag
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import FACTOR, TileMatrix
from daskblas.engine.tiles.plan import StepTimes, TilePlan
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer


@dataclass(frozen=True)
class SquareStage(ABC):
    """A subclass gives the `plan` and `build`s the steps. Its `routine` is part of stored fingerprints."""

    routine: ClassVar[str]
    a: InputMatrix
    dtype: np.dtype[Any]

    @abstractmethod
    def plan(self, a: Layout, times: StepTimes) -> TilePlan: ...

    @abstractmethod
    def build(self, dag: TileDag, out: TileMatrix) -> None:
        """Add the steps that write the tiles of `out`."""

    def matrix(self, plan: TilePlan) -> TileMatrix:
        return TileMatrix(FACTOR, (plan.cols, plan.cols))

    def passes(self, plan: TilePlan) -> float:
        """How many times the steps read `a`."""
        return 1

    def least_words(self, n: int, memory_words: float) -> float:
        """The entries that any such factorisation has to move, if a task holds so many."""
        return 0

    def device_on(self, machine: Machine) -> Device:
        return machine.device

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a.operand,)

    def describe(self, name_of: Namer) -> list[Any]:
        return [self.routine, self.a.describe(name_of), self.dtype.str]

    def planned(self, graph: Graph) -> tuple[Self, TilePlan]:
        """This stage, with `a` in the form in which the graph's tasks get it, and its plan."""
        [operand], plan = graph.planned(
            self.operands,
            "a",
            lambda x: self.plan(layout_of(x, "a"), StepTimes.of(graph, self.dtype)),
            lambda x: [Reads((x.rows, x.cols), self.passes(x))],
        )
        return replace(self, a=self.a.with_operand(operand)), plan

    def add_to(self, graph: Graph, condition: Condition = ALWAYS) -> FinishedStage:
        (stage, plan), item = self.planned(graph), self.dtype.itemsize
        once = bytes_once(layout_of(stage.a.operand, "a")) // (1 if self.a.triangle.lower is None else 2)
        moved = int(self.least_words(plan.rows[-1], graph.machine.memory / item) * item)
        out = self.matrix(plan)
        with graph.on(self.device_on(graph.machine)):
            dag = TileDag.of(graph, self.routine, stage, plan, max(once, moved), condition=condition)
            if not dag.is_sketch:
                stage.build(dag, out)
        return dag.finish(out)
