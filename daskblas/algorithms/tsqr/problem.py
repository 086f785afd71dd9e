"""One factorisation of a matrix whose sizes are known: what is factored, in which order, and its plan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from daskblas.algorithms.tsqr.from_r import FromR, QrFromR
from daskblas.algorithms.tsqr.plan import SecondPassPlan, TsqrPlan, TsqrProblem, plan_second_pass, plan_tsqr
from daskblas.algorithms.tsqr.tasks import NamedOperand
from daskblas.algorithms.tsqr.tree import ReductionTree, trees
from daskblas.cluster.machine import scratch_root
from daskblas.core import grid as g
from daskblas.core.layout import Target
from daskblas.core.machine import Device, Machine
from daskblas.engine.graph import Graph, machine_for
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiers.rewriting import expanded
from daskblas.errors import BudgetError
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.operands.expression import Operand
from daskblas.operands.fingerprint import behind
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer
from daskblas.operands.sources.stored import Stored
from daskblas.storage.scratch import Scratch

Plans = tuple[TsqrPlan, SecondPassPlan | None]


@dataclass(frozen=True)
class TallQr:
    """The QR of `parts` side by side, and what `from_r` makes of its R and of `small`."""

    parts: tuple[NamedOperand, ...]
    small: tuple[NamedOperand, ...]
    dtype: np.dtype[Any]
    from_r: FromR
    long_columns: int | None
    """The columns of Q·C, or None if no result needs Q."""
    given: np.dtype[Any]
    """The dtype of the input and the results; `dtype` may be more precise. Fingerprints hold this one."""
    tree: ReductionTree = field(default=ReductionTree((0, 0), 1))
    device: Device | None = None
    """If there is a Q. `pinned` sets these two."""
    with_short_blocks: Callable[[], TallQr] | None = field(default=None, compare=False, repr=False)
    """Gives it with the tree that it has in the fingerprints of format 1."""

    def pinned(self, chunks: g.Edges, machine: Machine, may_be_tall: bool = True) -> TallQr:
        """With the first tree that fits, and a device. These decide the rounding, so no later plan changes
        them: Q must fit R wherever each is computed. The tree follows the stored chunks, or else `chunks`.
        """
        first, formerly = (
            self.parts[0].operand,
            partial(self.pinned, chunks, machine, False) if may_be_tall else None,
        )
        if any(isinstance(leaf.source, Stored) and not first.is_broadcast(leaf) for leaf in first.leaves):
            chunks, is_derived = layout_of(first, "").grids[0][0], False
        elif is_derived := first.main is not None and isinstance(behind(first.main.source), Operand):
            chunks = expanded([first])[0].pieces[0]
        # R alone takes Q's tree and device, so that the two fit even if they come from two calls.
        is_r_alone = isinstance(self.from_r, QrFromR) and self.long_columns is None
        widths = [self.columns, None] if is_r_alone else [self.long_columns]
        slots: Machine | None = machine_for(self.operands, machine)
        while slots is not None:
            device = None if widths == [None] else slots.steady_device
            candidates = trees(chunks, self.columns, may_be_tall, on_gpu=slots.steady_device == "gpu")
            for width, tree in itertools.product(widths, candidates):
                found = replace(self, tree=tree, device=device, with_short_blocks=formerly)
                with suppress(BudgetError):
                    if is_derived:
                        replace(found, long_columns=width).planned(Graph(slots, Scratch(scratch_root()), ""))
                    else:
                        plan_tsqr(replace(found, long_columns=width).problem(), slots)
                    return found
            slots = slots.larger
        return found

    @property
    def columns(self) -> int:
        return sum(part.operand.shape[1] for part in self.parts)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(part.operand for part in self.parts + self.small)

    def with_operands(self, operands: Sequence[Operand]) -> TallQr:
        named = tuple(
            replace(x, operand=new) for x, new in zip(self.parts + self.small, operands, strict=True)
        )
        return replace(self, parts=named[: len(self.parts)], small=named[len(self.parts) :])

    def describe(self, name_of: Namer) -> list[Any]:
        operands, from_r = [x.describe(name_of) for x in self.operands], self.from_r
        return ["tsqr", operands, self.given.str, [from_r.label, *astuple(from_r)], self.tree.digest]

    def planned(self, graph: Graph, target: Target | None = None) -> tuple[TallQr, Plans]:
        """Itself with its operands as tasks get them, and its plans. A `target` is that of a long result."""

        def plan_for(*operands: Operand) -> Plans:
            problem = self.with_operands(operands).problem()
            if target is None:
                return plan_tsqr(problem, graph.machine), None
            return plan_second_pass(problem, target, graph.machine)

        def reads(plans: Plans) -> list[Reads]:
            panels, leaves = (self.tree.rows(x) for x in (plans[0].panel_level, plans[0].leaf_level))
            if self.device and len(panels) == 2:  # a mean of all rows must round alike under any budget
                panels = self.tree.rows(max(0, self.tree.height - 1))
            across = [(0, part.operand.shape[1]) for part in self.parts]
            small = [Reads(g.outline(g.whole(part.operand.shape))) for part in self.small]
            return [Reads((panels, x), 1 + (target is not None), (leaves, x)) for x in across] + small

        names, streams = [part.name for part in self.parts + self.small], self.long_columns is None
        operands, plans = graph.planned(self.operands, names, plan_for, reads, streams=streams)
        return self.with_operands(operands), plans

    def problem(self) -> TsqrProblem:
        """What the planner needs of it."""
        elements = self.from_r.factors * min(self.columns, self.tree.bands[-1]) * self.columns
        elements += 6 * sum(part.operand.size for part in self.small)
        return TsqrProblem(
            tuple(layout_of(part.operand, part.name, part.operand.dtype) for part in self.parts),
            tuple(part.operand.dtype.itemsize for part in self.parts),
            self.tree,
            self.dtype.itemsize,
            flops_per_term(self.dtype),
            self.long_columns,
            elements * np.result_type(self.dtype, np.float64).itemsize,
        )
