"""A product as a recipe: what is to be computed, before any machine or output is known."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskblas.algorithms.gemm.graph import GemmGraph
from daskblas.algorithms.gemm.plan import GemmPlan, GemmProblem, lower_bound_bytes, plan_gemm
from daskblas.algorithms.gemm.tasks import GemmJob
from daskblas.algorithms.sparse.graph import add_sparse_product, has_sparse_factor
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.recipes import in_place_of
from daskblas.engine.sinks import Mirror, Sink
from daskblas.engine.tiers.choice import Reads
from daskblas.kernels.gemm import GemmKernel
from daskblas.operands.expression import Operand, Scalar
from daskblas.operands.layouts import layout_of
from daskblas.operands.results import any_on_device
from daskblas.operands.source import Namer
from daskblas.operands.sources.thin import thin_product


@dataclass(frozen=True)
class Product:
    """alpha · a·bᵀ + beta · c, with axes as in `plan.py`, then transposed by `result_axes`."""

    a: Operand
    b: Operand
    c: Operand | None
    batch_ndim: int
    inner_ndim: int
    result_axes: g.Shape
    kernel: GemmKernel
    beta: Any

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.kernel.dtype

    @property
    def shape(self) -> g.Shape:
        a, b = (x.shape[: len(x.shape) - self.inner_ndim] for x in (self.a, self.b))
        return tuple((a + b[self.batch_ndim :])[axis] for axis in self.result_axes)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a, self.b) if self.c is None else (self.a, self.b, self.c)

    @property
    def mirror(self) -> Mirror:
        """How one triangle of the result follows from the other."""
        is_plain = self.c is None and not self.batch_ndim and len(self.shape) == 2
        if is_plain and self.kernel.has_symmetric_form:
            if self.a == self.b:
                return Mirror.TRANSPOSE
            if self.a == self.b.conjugate() and np.isreal(self.kernel.alpha):
                return Mirror.CONJUGATE
        return Mirror.NONE

    def describe(self, name_of: Namer) -> list[Any]:
        factors = [Scalar.of(x).text for x in (self.kernel.alpha, self.beta)]
        operands = [x.describe(name_of) for x in self.operands]
        axes = self.batch_ndim, self.inner_ndim, self.result_axes
        return ["product", operands, *axes, self.dtype.str, factors, *self.kernel.variant]

    def as_operand(self) -> Operand | None:
        """The product as a formula, if a task can compute its part of it quicker than read it."""
        is_plain = self.c is None and (self.batch_ndim, self.inner_ndim, self.kernel.alpha) == (0, 1, 1)
        if not is_plain or self.kernel.variant or any_on_device(self.operands):
            return None
        found = thin_product(self.a, self.b, self.dtype)
        return found and found.transpose(self.result_axes)

    def sliced(self, box: g.Box, grid: g.Grid, machine: Machine) -> Operand:
        """The smaller product that gives only `box` of the result. See `in_place_of`."""
        own = tuple(box[axis] for axis in np.argsort(self.result_axes))
        batch, rows = self.batch_ndim, len(self.a.shape) - self.inner_ndim
        inner = g.whole(self.a.shape[rows:])
        a, b = self.a.part(own[:rows] + inner), self.b.part(own[:batch] + own[rows:] + inner)
        return in_place_of(replace(self, a=a, b=b, c=self.c and self.c.part(own)), box, grid, machine)

    def build(self, graph: Graph, sink: Sink) -> None:
        if has_sparse_factor(self):
            add_sparse_product(self, graph, sink)
            return
        target = sink.target.transposed(tuple(np.argsort(self.result_axes).tolist()))
        if sink.copies_chunks and self.kernel.planes > 1:  # the sink has allowed for one number an element
            most = graph.machine.memory // 16 // self.kernel.planes // self.kernel.tile_dtype.itemsize
            target = replace(target, grid=g.refine(target.grid, most))

        def plan_for(a: Operand, b: Operand, c: Operand | None = None) -> tuple[GemmProblem, GemmPlan]:
            problem = GemmProblem(
                layout_of(a, "a", self.kernel.panel_dtype(a.dtype)),
                layout_of(b, "b", self.kernel.panel_dtype(b.dtype)),
                layout_of(c, "c") if c else None,
                self.batch_ndim,
                self.inner_ndim,
                self.kernel.item_bytes(a.dtype, b.dtype, batched=self.batch_ndim > 0),
                self.kernel.flops_per_term,
                symmetric=self.mirror is not Mirror.NONE,
                terms_per_panel=self.kernel.terms_per_panel,
            )
            return problem, plan_gemm(problem, target, graph.machine)

        count, batch, inner = len(self.operands), self.batch_ndim, len(self.b.shape) - self.inner_ndim
        shapes = [x.shape for x in self.operands]
        shapes[1] = (*self.b.shape[:batch], *self.b.shape[inner:], *self.b.shape[batch:inner])
        (a, b, *rest), (problem, plan) = graph.planned(
            self.operands,
            "abc"[:count],
            plan_for,
            lambda x: _reads(x[1])[:count],
            streams=True,
            shapes=shapes,
        )
        graph.algorithms.append(plan.describe())
        name = token_of(self.describe(by_token), sink.token)
        graph.lower_bounds[name] = lower_bound_bytes(problem, graph.machine)
        # In the form in which tasks get them, a and b need no longer look alike.
        mirror, c = self.mirror if plan.triangular else Mirror.NONE, rest[0] if rest else None
        reading = plan.prefetch, plan.read_lanes, plan.strips_ahead, graph.machine.steady_device == "gpu"
        job = GemmJob(a, b, c, self.kernel, self.beta, mirror is Mirror.CONJUGATE, self.result_axes, *reading)
        token = token_of(replace(self, a=a, b=b, c=c).describe(by_token), repr(plan), sink.token, graph.salt)
        GemmGraph(graph, sink, token, problem, plan, job, mirror).add_tiles()


def _reads(plan: GemmPlan) -> list[Reads]:
    """How the plan reads a, b and c."""
    down, across = g.count(plan.rows), g.count(plan.cols)
    times = ((down + 1) / 2, (down - 1) / 2) if plan.triangular else (across, down)
    strips = plan.rows
    if plan.rows and down * across > plan.triangular:  # a lone diagonal tile is not read in strips
        strips = (tuple(sorted({*plan.rows[0], *plan.strips})), *plan.rows[1:])
    return [
        Reads(plan.batch + strips + plan.panels, times[0], plan.batch + plan.rows + plan.segments),
        Reads(plan.batch + plan.cols + plan.panels, times[1], plan.batch + plan.cols + plan.segments),
        Reads(plan.batch + plan.rows + plan.cols),
    ]
