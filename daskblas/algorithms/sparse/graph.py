"""The graph of C = α·A·Bᵀ + β·C₀ where A or B is sparse. `Product.build` hands such a product over."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.task_spec import Task

from daskblas.algorithms.gemm.graph import sum_in_tree
from daskblas.algorithms.sparse.bands import pairs_of
from daskblas.algorithms.sparse.plan import SparsePlan, SparseProblem, plan_sparse
from daskblas.algorithms.sparse.tasks import Part, SparseJob, finish, multiply, one_below_the_other
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import Layout, bytes_once
from daskblas.core.limits import check_tasks
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.sinks import Mirror, Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiers.rewriting import expanded, is_sparse
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.sparse.form import SparseForm, required_form, sparse_form

if TYPE_CHECKING:
    from daskblas.algorithms.gemm.recipe import Product


def has_sparse_factor(product: Product) -> bool:
    is_plain = (product.batch_ndim, product.inner_ndim) == (0, 1) and product.dtype.char not in "gG"
    return is_plain and product.kernel.planes == 1 and (is_sparse(product.a) or is_sparse(product.b))


def add_sparse_product(product: Product, graph: Graph, sink: Sink) -> None:
    # The factor that is streamed comes first: the sparse one or, of two, one that is stored across the sum.
    first, second = map(sparse_form, expanded([product.a, product.b]))
    step = -1 if first is None or (second is not None and first.transposed > second.transposed) else 1
    outer = len(product.a.shape) - 1
    own = list(range(len(product.shape)))
    own = own if step == 1 else [outer, *own[:outer]]
    result_axes = tuple(own.index(axis) for axis in product.result_axes)
    target, dtype = sink.target.transposed(tuple(np.argsort(result_axes).tolist())), product.kernel.tile_dtype

    def plan_for(*operands: Operand) -> tuple[SparseProblem, SparsePlan]:
        a, b = operands[:2][::step]
        other = required_form(b) if first and second else layout_of(b, "ab"[::step][1], dtype)
        addend = layout_of(operands[2].transpose(own), "c") if operands[2:] else None
        problem = SparseProblem(required_form(a), other, dtype, product.mirror is not Mirror.NONE, addend)
        return problem, plan_sparse(problem, target, graph.machine)

    def reads(planned: tuple[SparseProblem, SparsePlan]) -> list[Reads]:
        tiles = tuple(planned[1].tiles[i] for i in np.argsort(own))
        return [*_reads(*planned)[::step], Reads(tiles)][: len(product.operands)]

    names = "abc"[: len(product.operands)]
    shapes = [product.a.shape, np.roll(product.b.shape, 1).tolist(), *(x.shape for x in product.operands[2:])]
    operands, (problem, plan) = graph.planned(product.operands, names, plan_for, reads, True, shapes)
    graph.algorithms.append(plan.describe())
    least = bytes_once(*(layout_of(x, "") for x in operands))
    graph.lower_bounds[token_of(product.describe(by_token), sink.token)] = least
    mirror = product.mirror if plan.triangular else Mirror.NONE
    b = problem.b if isinstance(problem.b, SparseForm) else operands[:2][::step][1]
    c = operands[2].transpose(own) if operands[2:] else None
    how = problem.summed_in, mirror is Mirror.CONJUGATE, result_axes, plan.lanes, plan.prefetch
    job = SparseJob(problem.a, b, c, product.kernel, product.beta, *how)
    described = [x.describe(by_token) for x in operands]
    token = token_of(product.describe(by_token), described, repr(plan), sink.token, graph.salt)
    _Builder(graph, sink, token, problem, plan, job, mirror).add_tiles()


def _reads(problem: SparseProblem, plan: SparsePlan) -> list[Reads]:
    """How the plan reads the streamed factor, and the other."""
    rows, depth = (0, plan.tiles[0][-1]), (0, problem.depth)
    cuts = (rows, plan.segments) if problem.sums_bands else (plan.segments, depth)
    a, step = problem.a, -1 if problem.sums_bands else 1
    bands = a.cut(range(a.shape[0]), plan.band_bytes, plan.row_bytes) if a.is_shuffled else plan.segments
    first = Reads((bands, (0, a.shape[1]))[::step], plan.passes[0], cuts, is_sparse=True)
    if isinstance(problem.b, Layout):
        return [first, Reads((*plan.tiles[1:], plan.pieces), plan.passes[1], (*plan.tiles[1:], cuts[1]))]
    cols = (0, plan.tiles[1][-1]) if problem.b.transposed else plan.tiles[1]
    return [first, Reads((cols, cuts[1]), plan.passes[1], is_sparse=True)]


@dataclass(frozen=True)
class _Builder:
    graph: Graph
    sink: Sink
    token: str
    problem: SparseProblem
    plan: SparsePlan
    job: SparseJob
    mirror: Mirror

    def add_tiles(self) -> None:
        plan, tiles = self.plan, list(self._missing_tiles())
        check_tasks(len(tiles) * (len(plan.segments) if self.problem.sums_bands else 1))
        threads = self.graph.machine.blas_threads(len(tiles) * plan.chains)
        for number, box in enumerate(tiles):
            self._add_tile(number, box, Tag(in_turn(number, len(tiles)), plan.task_memory, None, threads))

    def _in_result(self, box: g.Box) -> g.Box:
        return tuple(box[axis] for axis in self.job.result_axes)

    def _missing_tiles(self) -> Iterator[g.Box]:
        for box in g.boxes(self.plan.tiles):
            if self.plan.triangular and box[0].start < box[1].start:
                continue
            if (needed := self.sink.still_needed(self._in_result(box), self.mirror)) is not None:
                yield tuple(needed[axis] for axis in np.argsort(self.job.result_axes))

    def _add_tile(self, number: int, box: g.Box, tag: Tag) -> None:
        graph, job, plan = self.graph, self.job, self.plan
        key, diagonal = (f"sparse-gemm-{self.token}", number), plan.triangular and box[0] == box[1]
        if self.problem.sums_bands:
            parts = [self._part(box, k, diagonal) for k in g.spans(plan.segments)]
            cuts = [i * len(parts) // plan.chains for i in range(plan.chains + 1)]
            chains = [parts[start:stop] for start, stop in itertools.pairwise(cuts)]
        else:
            depth, spans = range(self.problem.depth), g.spans(*g.clip((plan.segments,), box[:1]))
            chains = [[self._part((rows, *box[1:]), depth, diagonal)] for rows in spans]
        sums = [self._add_chain((*key, i), chain, tag, len(chains) > 1) for i, chain in enumerate(chains)]
        (last, task), spent = sums[0], sum(map(self._cost, itertools.chain(*chains)), Cost())
        if len(sums) > 1:
            refs = [graph.add((*key, 0, i), own, x.func, *x.args) for i, (own, x) in enumerate(sums)]
            key, nbytes = (f"sparse-gemm-sum-{self.token}", number), self._bytes_of(box)

            def joining(count: int) -> Tag:
                return replace(tag, priority=EAGER, cost=Cost(bytes_received=count * nbytes))

            if self.problem.sums_bands:
                last, task = sum_in_tree(graph, key, job.kernel, refs, 2, joining)
            else:
                last, task = joining(1), Task(None, one_below_the_other, *refs)
        if self.problem.addend is not None:
            last = replace(last, cost=self.problem.addend.cost(g.outline(box)) + (last.cost or Cost()))
        tile = Tile(key, self._in_result(box), Mirror.NONE if diagonal else self.mirror, total_cost=spent)
        inputs = graph.inputs([(job.c, box)] if job.c else [])
        self.sink.add(graph, tile, last, finish, job, box, diagonal, inputs, task)

    def _add_chain(
        self, key: tuple[Any, ...], chain: list[Part], tag: Tag, is_partial: bool
    ) -> tuple[Tag, Task]:
        """Add all tasks of a chain but the last, which is returned. Sums worth it are kept for a rerun."""
        graph, nbytes = self.graph, self._bytes_of(chain[0].box)
        so_far, at_risk, kept = None, Cost(), list[str]()
        for k, part in enumerate(chain):
            task = Task(None, multiply, self.job, part, graph.inputs(self._regions(part)), so_far)
            own, is_last = replace(tag, cost=(cost := self._cost(part))), k == len(chain) - 1
            if (is_partial or not is_last) and graph.is_worth_keeping(at_risk := at_risk + cost, nbytes):
                name = token_of(self.token, g.outline((*part.box, part.depth)))
                own, task = graph.kept(name, own, nbytes, task, replaces=kept)
                at_risk, kept = Cost(), [name]
            if not is_last:
                so_far = graph.add(
                    (f"sparse-gemm-chain-{self.token}", *key[1:], k), own, task.func, *task.args
                )
        return own, task

    def _part(self, box: g.Box, depth: range, diagonal: bool) -> Part:
        a, b, plan = self.problem.a, self.problem.b, self.plan
        along = depth
        if isinstance(b, SparseForm) and not b.transposed:
            along = range(box[1].start, box[0].stop if diagonal else box[1].stop)
        [pieces] = g.clip((plan.pieces,), (along,))
        if not self.problem.sums_bands:
            bands = a.cut(box[0], plan.band_bytes, plan.row_bytes)
        elif isinstance(b, Layout):
            bands = tuple(
                sorted({x for k in g.spans(pieces) for x in a.cut(k, plan.band_bytes, plan.row_bytes)})
            )
        else:
            bands = pieces
        return Part(box, depth, bands, pieces, diagonal)

    def _regions(self, part: Part) -> list[tuple[Operand, g.Box]]:
        a, b, (rows, *cols) = self.job.a, self.job.b, part.box
        first = a.operand, (part.depth, rows) if a.transposed else (rows, part.depth)
        if isinstance(b, Operand):
            return [first, (b, (*cols, part.depth))]
        own = range(part.pieces[0], part.pieces[-1])
        return [first, (b.operand, (own, cols[0] if b.transposed else part.depth))]

    def _bytes_of(self, box: g.Box) -> int:
        return g.size_of(box) * self.problem.dtype.itemsize

    def _cost(self, part: Part) -> Cost:
        a, b, (rows, *cols) = self.problem.a, self.problem.b, part.box
        per_term, own = self.job.kernel.flops_per_term, range(part.pieces[0], part.pieces[-1])
        entries = _entries(a, rows, part.depth)
        if a.transposed:
            cost = Cost() if part.diagonal else a.cost(part.bands)
        else:
            firsts = (max(rows.start, j) if part.diagonal else rows.start for j in part.pieces[:-1])
            cost = sum(
                (a.cost(*g.clip((part.bands,), (range(first, rows.stop),))) for first in firsts), Cost()
            )
        if isinstance(b, Layout):
            flops = per_term * round(entries) * math.prod(map(len, cols))
            return cost + b.cost((*g.outline(tuple(cols)), part.pieces)) + Cost(flops)
        pairs = pairs_of(entries, _entries(b, cols[0] if b.transposed else own, part.depth), len(part.depth))
        return cost + b.cost(part.pieces) + Cost(per_term * pairs // (1 + (part.diagonal and a.transposed)))


def _entries(form: SparseForm, outer: range, depth: range) -> float:
    """About those of a factor in a box: only their number along the stored rows is known."""
    rows, cols = (depth, outer) if form.transposed else (outer, depth)
    return form.nnz(rows) * len(cols) / form.source.stored_shape[1]
