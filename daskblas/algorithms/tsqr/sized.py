"""The results of a TSQR whose sizes are known: its leaves with their costs, and its tiles for a sink."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef

from daskblas.algorithms.tsqr import tasks
from daskblas.algorithms.tsqr.from_r import WIDE, QrFromR, SvdFromR
from daskblas.algorithms.tsqr.graph import LeafTask, TsqrGraph
from daskblas.algorithms.tsqr.least_squares import LeastSquares
from daskblas.algorithms.tsqr.plan import SecondPassPlan, TsqrPlan, kept_q_bytes, spare_bytes
from daskblas.algorithms.tsqr.problem import TallQr
from daskblas.algorithms.tsqr.tree import trees
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.cost import KernelCall, is_single
from daskblas.core.layout import Target, bytes_once, too_small
from daskblas.core.machine import Machine
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.recipes import in_place_of
from daskblas.engine.sinks import Sink, StoreSink, Tile
from daskblas.errors import UsageError
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer

_KEEPS_Q = "Q waits in memory for R"


@dataclass(frozen=True)
class TsqrResult:
    """The recipe of output `index` of `qr.from_r`; if `long`, of Q times that, or of its transpose."""

    qr: TallQr
    shape: g.Shape
    index: int
    dtype: np.dtype[Any]
    long: bool = False
    transposed: bool = False
    first: int = 0
    """The first column of the coefficients that a long result takes."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.qr.operands

    def sliced(self, box: g.Box, grid: g.Grid, machine: Machine) -> Operand | None:
        """See `in_place_of`. Only the columns of Q·C that are wanted are computed."""
        order = -1 if self.transposed else 1
        if not self.long or len(box) < 2 or len(columns := box[::order][1]) == self.shape[::order][1]:
            return None
        box = (range(self.shape[::order][0]), columns)[::order]
        narrower = replace(self, shape=g.shape_of(box), first=self.first + columns.start)
        return in_place_of(narrower, box, grid, machine)

    def describe(self, name_of: Namer) -> list[Any]:
        return [*self.qr.describe(name_of), self.index, self.shape, self.transposed]

    def formerly(self) -> TsqrResult | None:
        return replace(self, qr=self.qr.with_short_blocks()) if self.qr.with_short_blocks else None

    def build(self, graph: Graph, sink: Sink) -> None:
        machine = graph.machine
        if self.qr.device == "gpu" and not machine.gpu_slots:
            raise UsageError(
                "this factorisation was made for GPUs, and its factors fit each other only if all are "
                "computed there, but no GPU can now take its tasks: make it again with daskblas.device='cpu'"
            )
        target = sink.target.transposed((1, 0)) if self.transposed else sink.target
        # Without GPUs, R alone has the leaves of every other routine on the same matrix.
        with graph.on(self.qr.device or (machine.device if machine.gpu_slots else machine.steady_device)):
            qr, (plan, tiles) = self.qr.planned(graph, target if self.long else None)
            passes = _TwoPasses(qr, plan, graph, tiles if isinstance(sink, StoreSink) else None)
            # Stored tiles are found by this name, so the plan keeps its spelling of format 1.
            described = repr(tiles).replace("SecondPassPlan", "TilePlan")
            which = self.index, self.transposed, self.first, self.shape
            name = f"tsqr-result-{token_of(passes.token, which, described, sink.token)}"
            if tiles is None:
                passes.add_small(self, name, sink)
            else:
                passes.add_long(self, name, sink, tiles)


def _factored_key(leaf: LeafTask) -> tuple[str, int]:
    return leaf.key[0].replace("leaf", "factor", 1), leaf.key[1]


class _TwoPasses:
    """Adds the first pass at once: all results of one factorisation share it.

    `stored` are the tiles of a long result that goes straight to a store.
    """

    def __init__(self, qr: TallQr, plan: TsqrPlan, graph: Graph, stored: SecondPassPlan | None) -> None:
        self.qr, self.plan, self.graph, self.problem = qr, plan, graph, qr.problem()
        self.token = token_of(qr.describe(by_token), repr(plan), qr.device, graph.salt)
        self.factor, q_bytes = self._leaf_method()
        self.leaves = list(self._leaves())
        if self.leaves[0].key not in graph.tasks:
            graph.algorithms.append(plan.describe())
            graph.lower_bounds[self.leaves[0].key] = bytes_once(*self.problem.parts)
        if stored and (nbytes := self._q_bytes_to_keep(stored)):
            self._add_factored_leaves(nbytes)
        if _factored_key(self.leaves[0]) in graph.tasks:
            self.leaves = [x._replace(factored=TaskRef(_factored_key(x))) for x in self.leaves]
        self.tsqr = TsqrGraph(graph, self.token, self.leaves, plan.levels_per_join, plan.join_memory)
        self.outputs = self.tsqr.outputs(qr.from_r, self._root_tag(q_bytes), qr.small)

    def _leaf_method(self) -> tuple[Callable[..., tasks.RFactor], int]:
        """What factors a leaf, and the bytes of Q that it keeps: one wide block needs no second pass."""
        qr, m, n = self.qr, self.qr.tree.bands[-1], self.qr.columns
        if qr.device == "cpu" and qr.long_columns is not None and n >= WIDE and len(qr.tree.addresses) == 1:
            if isinstance(qr.from_r, SvdFromR) and m == n and len(qr.parts) == 1:
                return tasks.read_square, 0
            nbytes = m * n * qr.dtype.itemsize
            if m <= 2 * n and self.problem.root_bytes + nbytes <= self.graph.machine.memory:
                return tasks.factor_and_keep_q, nbytes
        return tasks.factor_leaf, 0

    def _q_bytes_to_keep(self, tiles: SecondPassPlan) -> int:
        """For each leaf. One factorisation of a run may keep its Q, to save reading over a link."""
        is_local = all(leaf.source.is_local for x in self.qr.parts for leaf in x.operand.leaves)
        is_taken = _KEEPS_Q in self.graph.algorithms
        if is_local or is_taken or self.qr.device != "cpu" or self.factor is not tasks.factor_leaf:
            return 0
        return kept_q_bytes(self.problem, self.plan, tiles, self.graph.machine)

    def _add_factored_leaves(self, nbytes: int) -> None:
        self.graph.algorithms.append(_KEEPS_Q)
        for x in self.leaves:
            tag = replace(x.tag, memory=self.plan.second_memory + self.plan.held_bytes)
            self.graph.add(_factored_key(x), tag, tasks.factor_for_both_passes, x.leaf, nbytes)

    def _leaves(self) -> Iterator[LeafTask]:
        qr, plan, graph, n = self.qr, self.plan, self.graph, self.qr.columns
        edges, addresses = qr.tree.edges.tolist(), qr.tree.addresses.tolist()
        panels, starts = qr.tree.rows(plan.panel_level), qr.tree.nodes(plan.leaf_level).tolist()
        is_short = 4 * edges[-1] < len(addresses) * next(trees((0, 1), n)).block_rows and len(addresses) > 1
        caveat = f"{'blocks of so few rows take' if is_short else 'an ill-conditioned matrix takes'} longer"
        kernel = "tsqr_fit" if isinstance(qr.from_r, LeastSquares) else "tsqr_r"
        # Every routine that reads these rows in this way has the same leaves.
        reading = plan.leaf_level, plan.panel_level, plan.prefetch, plan.lanes, self.factor.__name__
        described = [x.operand.describe(by_token) for x in qr.parts], qr.dtype.str, qr.tree.digest
        name = f"tsqr-leaf-{token_of(described, reading, graph.with_device(Tag(0, 0)).device, graph.salt)}"
        for i, (first, stop) in enumerate(itertools.pairwise(starts)):
            rows = range(edges[first], edges[stop])
            [cuts] = g.clip((panels,), (rows,))
            blocks = tuple(edges[first : stop + 1]), tuple(addresses[first:stop])
            leaf = tasks.TsqrLeaf(qr.parts, qr.dtype, *blocks, cuts, plan.prefetch, plan.lanes)
            inputs = graph.inputs((x.operand, (rows, range(x.operand.shape[1]))) for x in qr.parts)
            task = Task(None, tasks.TsqrLeaf.with_inputs, leaf, inputs)
            cost = sum((x.cost((cuts, (0, x.shape[1]))) for x in self.problem.parts), self._flops(rows, n))
            ahead = plan.prefetch * (1 - 1 / (len(cuts) - 1))
            work = KernelCall(kernel, n, is_single(qr.dtype), len(cuts) - 1, ahead, caveat=caveat)
            tag = Tag(in_turn(i, len(starts) - 1), plan.first_memory, cost, recycles=True, work=work)
            sizes = len(rows), tasks.r_entries(len(rows), n) * qr.dtype.itemsize
            yield LeafTask((name, i), addresses[first] >> plan.leaf_level, task, tag, self.factor, *sizes)

    def _flops(self, rows: range, times: int) -> Cost:
        has_q = self.factor is not tasks.read_square
        return Cost(has_q * tasks.flops(self.qr.dtype, len(rows), self.problem.columns, times))

    def _root_tag(self, q_bytes: int) -> Tag:
        qr, side = self.qr, min(self.qr.tree.bands[-1], self.qr.columns)
        reading = (layout_of(x.operand, "").cost(g.outline(g.whole(x.operand.shape))) for x in qr.small)
        flops = qr.from_r.flops(side, qr.dtype)
        tag = Tag(EAGER, self.problem.root_bytes + q_bytes, sum(reading, Cost(flops)))
        caveat = "the SVD of R is timed as a product, which is much quicker"
        work = KernelCall("gemm", side, False, caveat=caveat)
        return replace(tag, threads=self.graph.machine.threads, work=work, alone=True) if flops else tag

    def _signed(self) -> TaskRef:
        memory = self.plan.second_memory + self.plan.held_bytes
        return self.tsqr.signed(self.qr.from_r, self.outputs, self.qr.dtype, memory)

    def add_small(self, result: TsqrResult, name: str, sink: Sink) -> None:
        box, machine, target = g.whole(result.shape), self.graph.machine, sink.target
        memory = (
            3 * self.problem.node_bytes + 2 * g.size_of(box) * result.dtype.itemsize + target.buffer_bytes
        )
        if memory > machine.memory:
            raise too_small(memory, machine, Target(target.grid, buffer_bytes=target.buffer_bytes))
        if sink.still_needed(box) is not None:
            outputs = self._signed() if len(box) == 2 else self.outputs  # values have no signs to wait for
            if len(box) == 2 and sink.copies_chunks and isinstance(self.qr.from_r, QrFromR | SvdFromR):
                self.tsqr.add_witness(outputs)  # a factor is not unique, and many tiles may be made from it
            args = outputs, result.index, result.shape, result.dtype
            sink.add(self.graph, Tile((name, 0), box), Tag(EAGER, memory, Cost()), tasks.pick, *args)

    def add_long(self, result: TsqrResult, name: str, sink: Sink, tiles: SecondPassPlan) -> None:
        order, leaf_rows = -1 if result.transposed else 1, self.qr.tree.rows(self.plan.leaf_level)
        across, spans = g.whole(result.shape[::order][1:]), g.spans(tiles.rows)
        columns = slice(result.first, result.first + g.size_of(across))
        c = self.tsqr.coefficients(self._signed())
        leaves = [x.leaf if x.factored is None else x.factored for x in self.leaves]
        early_lanes = 0
        if self.leaves[0].factored is not None and sink.takes_parts and across and not result.transposed:
            spare = spare_bytes(self.problem, self.plan, self.graph.machine)
            early_lanes = min(tiles.write_lanes, spare // sink.target.buffer_bytes)
        for number, rows in enumerate(spans):
            if (needed := sink.still_needed((rows, *across)[::order])) is None:
                continue
            # (Q·C)ᵢ = Qᵢ·Cᵢ, for each leaf that the tile meets
            rows = needed[::order][0]
            met = range(bisect_right(leaf_rows, rows.start) - 1, bisect_left(leaf_rows, rows.stop))
            pairs = [List(leaves[i], Task(None, tasks.columns_of, c[i], columns)) for i in met]
            cost, threads = self._flops(rows, g.size_of(across)), 1
            work: KernelCall | None = KernelCall("gemm", self.problem.columns, is_single(self.qr.dtype))
            if self.factor is not tasks.factor_leaf:
                threads = self.graph.machine.blas_threads(len(spans))
            elif self.leaves[0].factored is None:
                again = [self.leaves[i].tag for i in met]
                cost = sum((tag.cost for tag in again if tag.cost), cost)
                work = again[0].work and again[0].work._replace(kernel="tsqr_q")
            priority, alone = in_turn(number, len(spans)), len(spans) == 1
            tag = Tag(priority, tiles.task_memory, cost, threads, recycles=True, work=work, alone=alone)
            tile = Tile((name, number), (rows, *across)[::order], write_lanes=tiles.write_lanes)
            if early_lanes:
                [cuts], tile = g.clip(sink.target.grid[:1], (rows,)), tile._replace(early_lanes=early_lanes)
                sink.add(self.graph, tile, tag, tasks.long_tile_in_parts, cuts, rows, *pairs)
            else:
                form = result.transposed, len(result.shape)
                sink.add(self.graph, tile, tag, tasks.long_tile, rows, *form, *pairs)
