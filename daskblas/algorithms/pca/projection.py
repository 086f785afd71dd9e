"""Scores: one pass that standardises rows and multiplies them by the components."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from daskblas.algorithms.pca.bands import Bands
from daskblas.algorithms.pca.centred import centred
from daskblas.algorithms.pca.moments import check_finite
from daskblas.algorithms.pca.plan import cost_of, seconds_of
from daskblas.algorithms.pca.problem import Problem
from daskblas.algorithms.pca.sparse_bands import bands_of
from daskblas.algorithms.pca.table import standard_in
from daskblas.cluster.tags import Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import Target, bytes_once, cheapest
from daskblas.core.machine import Machine
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.sinks import Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.kernels.cpu.sparse import aligned_zeros
from daskblas.kernels.householder import Matrix
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import read_whole
from daskblas.operands.source import Inputs, Namer

TILE_BYTES = 2**23


class _Plan(NamedTuple):
    bands: Bands
    tiles: g.Edges
    task_memory: int


@dataclass(frozen=True)
class Projection:
    """The scores of the rows of `a`, for the features' rows of a table."""

    a: Operand
    model: Operand
    problem: Problem

    @property
    def shape(self) -> g.Shape:
        return self.a.shape[0], self.problem.k

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.problem.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.a, self.model

    def describe(self, name_of: Namer) -> list[Any]:
        return ["pca scores", [x.describe(name_of) for x in self.operands], self.dtype.str]

    def _plan(self, a: Operand, target: Target, machine: Machine) -> _Plan:
        problem, [edges] = replace(self.problem, transposed=False), target.grid[:1]
        row_bytes = (problem.k * target.tile_copies + problem.width) * self.dtype.itemsize
        beside = 4 * self.model.size * self.model.dtype.itemsize + target.buffer_bytes
        most = min(
            TILE_BYTES // (g.largest((edges,))[0] * row_bytes), g.ceil_div(len(edges) - 1, machine.slots)
        )

        def plan(bands: Bands, tiles: g.Edges) -> _Plan:
            own = max(bands.memory(rows) + len(rows) * row_bytes for rows in g.spans(tiles))
            return _Plan(bands, tiles, own + bands.slab_bytes("product") + beside)

        def price(x: _Plan) -> float:
            return math.fsum(
                seconds_of(problem, x.bands, rows, "product", machine) for rows in g.spans(x.tiles)
            )

        choices = bands_of(a, machine)
        groups = ([plan(x, tiles) for x in choices] for tiles in (g.coarsen(edges, max(1, most)), edges))
        return cheapest(groups, price, machine, target, layout_of(a, "a"))

    def build(self, graph: Graph, sink: Sink) -> None:
        def reads(plan: _Plan) -> list[Reads]:
            return [plan.bands.reads(plan.tiles, 1), Reads(whole, len(plan.tiles) - 1)]

        whole, problem = g.outline(g.whole(self.model.shape)), replace(self.problem, transposed=False)
        (a, model), plan = graph.planned(
            self.operands, ["a", "components"], lambda a, _: self._plan(a, sink.target, graph.machine), reads
        )
        graph.algorithms.append("pca: scores in one pass")
        forms = replace(self, a=a, model=model).describe(by_token)
        name = f"pca-scores-{token_of(forms, plan.tiles, plan.task_memory, sink.token, graph.salt)}"
        graph.lower_bounds[name] = bytes_once(layout_of(a, "a"))
        spans, bands = g.spans(plan.tiles), plan.bands
        for i, span in enumerate(spans):
            if (box := sink.still_needed((span, range(problem.k)))) is not None:
                cost, threads = (
                    cost_of(problem, bands, box[0], "product"),
                    graph.machine.blas_threads(len(spans)),
                )
                tag = Tag(in_turn(i, len(spans)), plan.task_memory, cost, threads, device="cpu")
                tag = replace(tag, affinity=bands.affinity(i, len(spans)))
                inputs = graph.inputs([(bands.operand, bands.box(box[0])), (model, g.whole(model.shape))])
                own = bands.for_task(box[0])
                sink.add(graph, Tile((name, i), box), tag, _scores, problem, own, box, model, inputs)


def _scores(problem: Problem, bands: Bands, box: g.Box, model: Operand, inputs: Inputs) -> Matrix:
    features, (rows, columns) = read_whole(model, inputs), box
    standard, out = standard_in(features), np.empty(g.shape_of(box), problem.dtype)
    x = aligned_zeros(len(features), problem.width if bands.is_sparse else len(columns), problem.dtype)
    x[:, : len(columns)] = features[:, columns.start : columns.stop].conj() * standard.factor[:, None]
    x[standard.missing] = 0
    with holding(features.nbytes + x.nbytes + out.nbytes), np.errstate(invalid="ignore"):
        for band in bands.read(rows, inputs, False, "product"):
            with phase("kernel"):
                scores = centred(band, standard, problem.dtype).times(x)[:, : len(columns)]
                if not np.isfinite(scores).all():
                    check_finite(band, standard.missing)
                out[band.first_sample - rows.start :][: len(scores)] = scores
    return out
