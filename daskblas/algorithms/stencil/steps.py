"""Some steps of a stencil on a grid: their description, and their plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from daskblas.algorithms.stencil.plan import HaloPlan, HaloProblem, plan_halo
from daskblas.core import grid as g
from daskblas.core.layout import Target
from daskblas.engine.graph import Graph
from daskblas.engine.tiers.choice import Reads
from daskblas.kernels.stencil import Extrapolation, Rule
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer


@dataclass(frozen=True, repr=False)
class StencilSteps:
    """`count` steps of `rule`. There is one field, or with `extrapolation` also the one before it."""

    rule: Rule
    count: int
    fields: tuple[Operand, ...]
    source: Operand | None = None
    fixed: Operand | None = None
    extrapolation: Extrapolation | None = None

    @property
    def shape(self) -> g.Shape:
        return self.rule.domain.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rule.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.fields, *(x for x in (self.source, self.fixed) if x is not None))

    def describe(self, name_of: Namer) -> list[Any]:
        rule = self.rule
        numbers = [rule.offsets, rule.weights, rule.is_mean, rule.source_factor, rule.omega]
        operands = [x and x.describe(name_of) for x in (*self.fields, self.source, self.fixed)]
        domain = [rule.domain.boundary, rule.domain.radius]
        return ["stencil", operands, self.dtype.str, domain, numbers, self.count]

    def with_operands(self, operands: Sequence[Operand]) -> Self:
        fields, rest = tuple(operands[: len(self.fields)]), iter(operands[len(self.fields) :])
        source, fixed = self.source and next(rest), self.fixed and next(rest)
        return replace(self, fields=fields, source=source, fixed=fixed)

    def problem(self) -> HaloProblem:
        """What the planner needs of it."""
        item = self.dtype.itemsize
        named = ((self.source, "source", item), (self.fixed, "fixed", 1))
        return HaloProblem(
            self.rule.domain,
            self.count,
            item,
            self.rule.flops_per_cell(self.extrapolation is not None),
            tuple(layout_of(x, "u") for x in self.fields),
            tuple((layout_of(x, name), size) for x, name, size in named if x is not None),
        )

    def planned(self, graph: Graph, target: Target) -> tuple[Self, HaloPlan]:
        """Itself with its operands as tasks get them, and its plan."""

        def plan_for(*operands: Operand) -> HaloPlan:
            return plan_halo(self.with_operands(operands).problem(), target, graph.machine)

        def reads(plan: HaloPlan) -> list[Reads]:
            return [Reads(plan.tiles, 1 if name == "u" or plan.resident else plan.passes) for name in names]

        names = ["u"] * len(self.fields) + [name for name in ("source", "fixed") if getattr(self, name)]
        operands, plan = graph.planned(self.operands, names, plan_for, reads)
        return self.with_operands(operands), plan

    def stretch(self, done: int, most: int) -> Self:
        """Up to `most` of the steps, after the first `done`."""
        count, x = min(most, self.count - done), self.extrapolation
        return replace(
            self, count=count, extrapolation=x and replace(x, boosts=x.boosts[done : done + count])
        )
