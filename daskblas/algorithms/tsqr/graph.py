"""The recipes of everything that follows from the QR of a tall matrix."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import List, Task

from daskblas.algorithms.tsqr import tasks
from daskblas.algorithms.tsqr.joins import LeafSpec, TreeTasks
from daskblas.algorithms.tsqr.plan import TilePlan, TsqrPlan, TsqrProblem, plan_second_pass, plan_tsqr
from daskblas.algorithms.tsqr.tasks import Leaf, Part
from daskblas.algorithms.tsqr.tree import Tree, trees
from daskblas.cluster.machine import scratch_root
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import Target, bytes_once, too_small
from daskblas.core.machine import Device, Machine
from daskblas.core.predict import KernelCall, is_single
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, machine_for, token_of
from daskblas.engine.recipes import in_place_of
from daskblas.engine.sinks import Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiers.forms import expanded
from daskblas.errors import BudgetError, UsageError
from daskblas.kernels.finishes import WIDE, Finish, Qr, Svd
from daskblas.kernels.least_squares import LeastSquares
from daskblas.operands.expression import Operand
from daskblas.operands.fingerprint import behind
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer
from daskblas.operands.sources.stored import Stored
from daskblas.storage.scratch import Scratch


@dataclass(frozen=True)
class Factorisation:
    """`finish` of the R of `parts`, side by side, and of `small`."""

    parts: tuple[Part, ...]
    small: tuple[Part, ...]
    dtype: np.dtype[Any]
    finish: Finish
    long_columns: int | None
    tree: Tree
    device: Device | None
    """If there is a Q. Both passes, of all results, must round alike wherever they run."""
    given: np.dtype[Any]
    """The dtype of the input and the results; `dtype` may be more precise. Fingerprints hold this one."""

    @classmethod
    def of(
        cls,
        parts: tuple[Part, ...],
        small: tuple[Part, ...],
        dtype: np.dtype[Any],
        finish: Finish,
        long_columns: int | None,
        chunks: g.Edges,
        machine: Machine,
        given: np.dtype[Any],
    ) -> Factorisation:
        """With the first tree that fits. It follows the stored chunks if there are any, else `chunks`."""
        first = parts[0].operand
        if any(isinstance(leaf.source, Stored) and not first.is_broadcast(leaf) for leaf in first.leaves):
            chunks, is_derived = layout_of(first, "").grids[0][0], False
        elif is_derived := first.main is not None and isinstance(behind(first.main.source), Operand):
            chunks = expanded([first])[0].pieces[0]
        n = sum(part.operand.shape[1] for part in parts)
        # R alone takes Q's tree and device, so that the two fit even if they come from two calls.
        widths = [n, None] if isinstance(finish, Qr) and long_columns is None else [long_columns]
        slots: Machine | None = machine_for([part.operand for part in parts + small], machine)
        while slots is not None:
            device = None if widths == [None] else slots.steady_device
            for width, tree in itertools.product(widths, trees(chunks, n)):
                found = cls(parts, small, dtype, finish, long_columns, tree, device, given)
                with suppress(BudgetError):
                    if is_derived:
                        replace(found, long_columns=width).planned(Graph(slots, Scratch(scratch_root()), ""))
                    else:
                        plan_tsqr(replace(found, long_columns=width).problem(), slots)
                    return found
            slots = slots.larger
        return found

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(part.operand for part in self.parts + self.small)

    def with_operands(self, operands: Sequence[Operand]) -> Factorisation:
        parts = tuple(map(Part.with_operand, self.parts + self.small, operands))
        return replace(self, parts=parts[: len(self.parts)], small=parts[len(self.parts) :])

    def describe(self, name_of: Namer) -> list[Any]:
        finish = [self.finish.label, *astuple(self.finish)]
        return [
            "tsqr",
            [x.describe(name_of) for x in self.operands],
            self.given.str,
            finish,
            self.tree.digest,
        ]

    def planned(
        self, graph: Graph, target: Target | None = None
    ) -> tuple[Factorisation, TsqrPlan, TilePlan | None]:
        """With its operands as tasks get them. A `target` is that of a long result."""

        def plan_for(*operands: Operand) -> tuple[TsqrPlan, TilePlan | None]:
            problem = self.with_operands(operands).problem()
            if target is None:
                return plan_tsqr(problem, graph.machine), None
            return plan_second_pass(problem, target, graph.machine)

        def reads(plans: tuple[TsqrPlan, TilePlan | None]) -> list[Reads]:
            panels, leaves = (self.tree.rows(x) for x in (plans[0].panel_level, plans[0].leaf_level))
            if self.device and len(panels) == 2:  # a mean of all rows must round alike under any budget
                panels = self.tree.rows(max(0, self.tree.height - 1))
            across = [(0, part.operand.shape[1]) for part in self.parts]
            small = [Reads(g.outline(g.whole(part.operand.shape))) for part in self.small]
            return [Reads((panels, x), 1 + (target is not None), (leaves, x)) for x in across] + small

        names = [part.name for part in self.parts + self.small]
        operands, plans = graph.planned(
            self.operands, names, plan_for, reads, streams=self.long_columns is None
        )
        return self.with_operands(operands), *plans

    def problem(self) -> TsqrProblem:
        n = sum(part.operand.shape[1] for part in self.parts)
        elements = self.finish.factors * min(n, self.tree.bands[-1]) * n
        elements += 6 * sum(part.operand.size for part in self.small)
        return TsqrProblem(
            tuple(layout_of(part.operand, part.name, part.operand.dtype) for part in self.parts),
            tuple(part.operand.dtype.itemsize for part in self.parts),
            self.tree,
            self.dtype.itemsize,
            tasks.flops(self.dtype, 1, 1, 1),
            self.long_columns,
            elements * np.result_type(self.dtype, np.float64).itemsize,
        )


@dataclass(frozen=True)
class Factor:
    """Part `index` of a factorisation's finish; if `long`, Q times that, transposed if `transposed`."""

    of: Factorisation
    index: int
    shape: g.Shape
    dtype: np.dtype[Any]
    long: bool = False
    transposed: bool = False
    first: int = 0
    """The first column of the part that a long result takes."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.of.operands

    def sliced(self, box: g.Box, grid: g.Grid, machine: Machine) -> Operand | None:
        """See `in_place_of`. Only the columns that are wanted of Q times the part are computed."""
        order = -1 if self.transposed else 1
        if not self.long or len(box) < 2 or len(columns := box[::order][1]) == self.shape[::order][1]:
            return None
        box = (range(self.shape[::order][0]), columns)[::order]
        return in_place_of(
            replace(self, shape=g.shape_of(box), first=self.first + columns.start), box, grid, machine
        )

    def describe(self, name_of: Namer) -> list[Any]:
        return [*self.of.describe(name_of), self.index, self.shape, self.transposed]

    def build(self, graph: Graph, sink: Sink) -> None:
        if self.of.device == "gpu" and not graph.machine.gpu_slots:
            raise UsageError(
                "this factorisation was made for GPUs, and its factors fit each other only if all are "
                "computed there, but no GPU can now take its tasks: make it again with daskblas.device='cpu'"
            )
        # Without GPUs, R alone has the leaves of every other routine on the same matrix.
        with graph.on(
            self.of.device
            or (graph.machine.device if graph.machine.gpu_slots else graph.machine.steady_device)
        ):
            self._build(graph, sink)

    def _build(self, graph: Graph, sink: Sink) -> None:
        target = sink.target.transposed((1, 0)) if self.transposed else sink.target
        of, plan, tiles = self.of.planned(graph, target if self.long else None)
        builder = _Builder(of, plan, graph)
        part = self.index, self.transposed, self.first, self.shape
        name = f"tsqr-result-{token_of(builder.token, part, repr(tiles), sink.token)}"
        if tiles is None:
            builder.add_small(self, name, sink)
        else:
            builder.add_long(self, name, sink, tiles)


class _Builder:
    def __init__(self, of: Factorisation, plan: TsqrPlan, graph: Graph) -> None:
        self.of, self.plan, self.graph, self.problem = of, plan, graph, of.problem()
        described = of.describe(by_token)
        self.token = token_of(described, repr(plan), of.device, graph.salt)
        self.leaf_rows = of.tree.rows(plan.leaf_level)
        self.kept_bytes, self.factor = self._first_pass()
        self.leaves = self._leaves()
        if self.leaves[0].key not in graph.tasks:
            graph.algorithms.append(plan.describe())
            graph.lower_bounds[self.leaves[0].key] = bytes_once(*self.problem.parts)
        self.tree = TreeTasks(
            graph, self.token, self.leaves, plan.levels_per_join, plan.first_memory, plan.join_memory
        )
        reads = [(part, (part.operand, g.whole(part.operand.shape))) for part in of.small]
        small = [Task(None, tasks.read_small, part, graph.inputs([read])) for part, read in reads]
        cost = sum((layout_of(x, "").cost(g.outline(box)) for _, (x, box) in reads), Cost())
        self.parts = self.tree.finish(of.finish, self._finishing(cost), *small)

    def _finishing(self, reading: Cost) -> Tag:
        of, side = self.of, min(self.of.tree.bands[-1], self.problem.columns)
        tag = Tag(EAGER, self.problem.finish_bytes + self.kept_bytes, reading)
        if not (flops := of.finish.flops(side, of.dtype)):
            return tag
        work = KernelCall(
            "gemm", side, False, caveat="the SVD of R is timed as a product, which is much quicker"
        )
        threads = self.graph.machine.threads
        return replace(tag, cost=reading + Cost(flops), threads=threads, work=work, alone=True)

    def _first_pass(self) -> tuple[int, Callable[..., tasks.Factor]]:
        """The bytes of Q that it keeps, and its function. One wide block gains nothing from two passes."""
        of, machine, m, n = self.of, self.graph.machine, self.of.tree.bands[-1], self.problem.columns
        if of.device == "cpu" and of.long_columns is not None and n >= WIDE and len(of.tree.addresses) == 1:
            if isinstance(of.finish, Svd) and m == n and len(of.parts) == 1:
                return 0, tasks.as_its_own_factor
            nbytes = m * n * of.dtype.itemsize
            if m <= 2 * n and self.problem.finish_bytes + nbytes <= machine.memory:
                return nbytes, tasks.factor_and_keep
        return 0, tasks.factor_leaf

    def _leaves(self) -> list[LeafSpec]:
        of, plan, n = self.of, self.plan, self.problem.columns
        edges, addresses, panels = (
            of.tree.edges.tolist(),
            of.tree.addresses.tolist(),
            of.tree.rows(plan.panel_level),
        )
        is_short = 4 * edges[-1] < len(addresses) * next(trees((0, 1), n)).block_rows and len(addresses) > 1
        caveat = f"{'blocks of so few rows take' if is_short else 'an ill-conditioned matrix takes'} longer"
        # Every routine that reads these rows in this way has the same leaves.
        reading = plan.leaf_level, plan.panel_level, plan.prefetch, plan.lanes, self.factor.__name__
        described = [x.operand.describe(by_token) for x in of.parts], of.dtype.str, of.tree.digest
        token = token_of(described, reading, self.graph.with_device(Tag(0, 0)).device, self.graph.salt)
        kernel, leaves = "tsqr_fit" if isinstance(of.finish, LeastSquares) else "tsqr_r", list[LeafSpec]()
        for first, stop in itertools.pairwise(of.tree.nodes(plan.leaf_level).tolist()):
            rows = range(edges[first], edges[stop])
            [cuts] = g.clip((panels,), (rows,))
            blocks = tuple(edges[first : stop + 1]), tuple(addresses[first:stop])
            leaf = Leaf(of.parts, of.dtype, *blocks, cuts, plan.prefetch, plan.lanes)
            inputs = self.graph.inputs((x.operand, (rows, range(x.operand.shape[1]))) for x in of.parts)
            cost = Cost(self._flops(len(rows), n))
            cost = sum((x.cost((cuts, (0, x.shape[1]))) for x in self.problem.parts), cost)
            ahead = plan.prefetch * (1 - 1 / (len(cuts) - 1))
            work = KernelCall(kernel, n, is_single(of.dtype), len(cuts) - 1, ahead, caveat=caveat)
            task, key = Task(None, Leaf.given, leaf, inputs), (f"tsqr-leaf-{token}", len(leaves))
            nbytes = min(len(rows), n) * n * of.dtype.itemsize
            leaves.append(
                LeafSpec(
                    key,
                    addresses[first] >> plan.leaf_level,
                    task,
                    cost,
                    work,
                    self.factor,
                    (len(rows), nbytes),
                )
            )
        return leaves

    def _flops(self, rows: int, times: int) -> int:
        has_q = self.factor is not tasks.as_its_own_factor
        return has_q * tasks.flops(self.of.dtype, rows, self.problem.columns, times)

    def _signed(self) -> Any:
        memory = self.plan.second_memory + self.plan.held_bytes
        return self.tree.signed(self.of.finish, self.parts, self.of.dtype, memory)

    def add_small(self, result: Factor, name: str, sink: Sink) -> None:
        box, machine = g.whole(result.shape), self.graph.machine
        memory = 3 * self.problem.share_bytes + 2 * g.size_of(box) * result.dtype.itemsize
        if (memory := memory + sink.target.buffer_bytes) > machine.memory:
            raise too_small(memory, machine, Target(sink.target.grid, buffer_bytes=sink.target.buffer_bytes))
        if sink.still_needed(box) is not None:
            parts = (
                self._signed() if len(box) == 2 else self.parts
            )  # singular values have no signs to wait for
            args = parts, result.index, result.shape, result.dtype
            sink.add(self.graph, Tile((name, 0), box), Tag(EAGER, memory, Cost()), tasks.pick, *args)

    def add_long(self, result: Factor, name: str, sink: Sink, tiles: TilePlan) -> None:
        shares, spans = self.tree.shares(self._signed()), g.spans(tiles.rows)
        order = -1 if result.transposed else 1
        across = g.whole(result.shape[::order][1:])
        columns = slice(result.first, result.first + g.size_of(across))
        for number, rows in enumerate(spans):
            if (needed := sink.still_needed((rows, *across)[::order])) is None:
                continue
            rows = needed[::order][0]
            met = range(bisect_right(self.leaf_rows, rows.start) - 1, bisect_left(self.leaf_rows, rows.stop))
            cost, work, threads = Cost(self._flops(len(rows), g.size_of(across))), None, 1
            if self.factor is tasks.factor_leaf:
                cost, work = sum((self.leaves[i].cost for i in met), cost), self.leaves[met[0]].work
                work = work and work._replace(kernel="tsqr_q")
            else:
                threads = self.graph.machine.blas_threads(len(spans))
                work = KernelCall("gemm", self.problem.columns, is_single(self.of.dtype))
            tag = Tag(in_turn(number, len(spans)), tiles.task_memory, cost, threads, recycles=True, work=work)
            sink.add(
                self.graph,
                Tile((name, number), (rows, *across)[::order], write_lanes=tiles.write_lanes),
                replace(tag, alone=len(spans) == 1),
                tasks.long_tile,
                rows,
                result.transposed,
                len(result.shape),
                *(List(self.leaves[i].leaf, Task(None, tasks.narrowed, shares[i], columns)) for i in met),
            )
