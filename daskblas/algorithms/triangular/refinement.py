"""A solve in mixed precision: factor in single, refine against the stored matrix, as LAPACK's `dsgesv` does.

Three stages follow each other: the factorisation in single precision, which may fail; rounds of refinement;
and the plain solve in double precision, whose steps do nothing if the refinement has converged.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskblas.algorithms.triangular import refinement_tasks as tasks
from daskblas.algorithms.triangular.band_tasks import BandJob
from daskblas.algorithms.triangular.graph import Solve
from daskblas.algorithms.triangular.refinement_tasks import ENDED, MOST_ROUNDS, REFINED, RefinementJob
from daskblas.algorithms.triangular.tasks import PROBES, SOLUTION
from daskblas.cluster.tags import EAGER, Tag
from daskblas.core import grid as g
from daskblas.core.layout import Target, bytes_once, too_small
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, token_of
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.dag import Condition, FinishedStage, Read, TileDag
from daskblas.engine.tiles.matrix import Access, TileGroup, TileMatrix
from daskblas.engine.tiles.plan import ROW_BYTES, TilePlan, reading_bytes
from daskblas.engine.tiles.square_stage import SquareStage
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer

_FEWEST_ROWS_PER_COLUMN = 16  # with a wider b, the residuals cost more than single precision saves
_COPIES = 10  # of b, in a step
_USUAL_ROUNDS = 4
_MOST_PARTS = 32
_BOX_BYTES = 2**24


def gains_from_single(solve: Solve, memory: int) -> bool:
    """Whether there is a factorisation in double precision, and few enough right-hand sides."""
    is_double = isinstance(solve.factor, SquareStage) and solve.dtype.char in "dD"
    fits = 2 * _COPIES * solve.n * (solve.k + PROBES) * solve.dtype.itemsize <= memory
    return is_double and fits and 0 < solve.k <= max(1, solve.n // _FEWEST_ROWS_PER_COLUMN)


@dataclass(frozen=True)
class MixedSolve:
    """The stage that gives what `plain` gives."""

    plain: Solve

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.plain.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.plain.operands

    def describe(self, name_of: Namer) -> list[Any]:
        return ["mixed", *self.plain.describe(name_of)]

    def add_to(self, graph: Graph) -> FinishedStage:
        factor = self.plain.factor
        assert isinstance(factor, SquareStage)
        single = replace(factor, dtype=np.dtype(self.dtype.char.replace("d", "f").replace("D", "F")))
        refined = self._add_refinement(graph, single, single.add_to(graph, Condition(may_fail=True)))
        spare = self.plain.add_to(graph, Condition(unless=(refined.ref, REFINED)))
        key, args = f"solve-choose-{token_of(spare.ref.key)}", (spare.matrix, refined.ref, spare.ref)
        tag = Tag(EAGER, spare.held_bytes + 2 * refined.matrix[0, 0].size * self.dtype.itemsize, Cost())
        return replace(spare, ref=graph.add(key, tag, tasks.choose, *args))

    def _add_refinement(self, graph: Graph, single: SquareStage, below: FinishedStage) -> FinishedStage:
        solve, machine, item = self.plain, graph.machine, self.dtype.itemsize
        assert solve.b is not None
        n, size, is_lower = solve.n, solve.n * (solve.k + PROBES), single.a.triangle.lower
        count, [side] = min(machine.slots, _MOST_PARTS), g.largest(below.matrix.grid[:1])

        def plan_for(a: Operand, b: Operand) -> TilePlan:
            layout, of_b = layout_of(a, "a"), layout_of(b, "b")
            most = min(_BOX_BYTES, machine.memory // 16) // item
            grid = g.refine(layout.grids[0] if is_lower is None else layout.grids[0][:1] * 2, most)
            grid = g.group(grid, max(1, most // 4 // math.prod(g.largest(grid))))
            grid = grid if is_lower is None else (max(grid, key=len),) * 2
            lanes, whole = machine.lanes(layout.buffer_bytes), g.outline(g.whole(b.shape))
            of_residual = 4 * math.prod(g.largest(grid)) * item + reading_bytes(
                layout, grid, lanes, ((0, n),) * 2
            )
            of_correction = below.held_bytes + side**2 * item * 3 // 2 + reading_bytes(of_b, whole, 1)
            memory = _COPIES * size * item + ROW_BYTES * n + max(of_residual, of_correction)
            if memory > machine.memory:
                raise too_small(memory, machine, Target(()), layout, of_b)
            # Every round's iterate and residuals stay until the stage ends.
            held = MOST_ROUNDS * (2 + 2 * count) * size * item
            is_held = held <= min(machine.memory // 5, machine.memory - memory)
            return TilePlan(grid[0], grid[1], (), held * is_held, lanes, memory + held * is_held)

        def reads(plan: TilePlan) -> list[Reads]:
            return [Reads((plan.rows, plan.cols), _USUAL_ROUNDS), Reads(((0, n), (0, solve.k)))]

        (a, b), plan = graph.planned([single.a.operand, solve.b.operand], ["a", "b"], plan_for, reads)
        triangle = single.a.triangle
        if is_lower is not None and triangle.mirror is Mirror.NONE:
            triangle = replace(triangle, mirror=Mirror.CONJUGATE)
        band = BandJob(below.store, None, below.matrix.grid[0], solve.sweeps, None, None, None)
        job = RefinementJob(
            replace(single.a, operand=a, triangle=triangle), solve.b.with_operand(b), band, count
        )
        dag = TileDag.of(
            graph, "refine", self, plan, bytes_once(layout_of(a, "")) // (1 + (is_lower is not None)), below
        )
        refinement_graph(dag, job, below)
        return dag.finish(TileMatrix(SOLUTION, ((0, n), (0, solve.k))), tasks.warn_if_inaccurate)


def refinement_graph(dag: TileDag, job: RefinementJob, below: FinishedStage) -> None:
    (n, k), is_lower = job.b.operand.shape, job.a.triangle.lower
    size, tiles = n * (k + PROBES), len(below.matrix.rows)
    boxes = [
        x for x in g.boxes((dag.plan.rows, dag.plan.cols)) if is_lower is None or _is_stored(x, is_lower)
    ]
    parts = [boxes[len(boxes) * i // job.parts : len(boxes) * (i + 1) // job.parts] for i in range(job.parts)]
    of_a = [] if dag.is_sketch else [job.a.region(*part) for part in parts]
    factor = Access([below.ref], below.store.reading_cost(n * n * (1 + 1 / tiles), tiles * (tiles + 1)))
    state = TileGroup(tasks.ITERATE, 2 * size, 2)
    reads: list[Read] = [factor, job.b.region(g.whole((n, k)))]
    dag.add("start", tasks.start, job, reads=reads, writes=[state, ENDED], terms=n * size)
    for number in range(0 if dag.is_sketch else MOST_ROUNDS):
        with dag.unless(ENDED):
            sums = [TileGroup(("products", i), 2 * size, 2) for i in range(job.parts)]
            for i, part in enumerate(parts):
                # A·x and |A|·|x|, over some of the matrix
                terms = (
                    sum(g.size_of(box) * (1 + tasks.has_image(job, box)) for box in part) * (k + PROBES) * 2
                )
                reads = [of_a[i], state._replace(size=size, tiles=1)]
                options = dict[str, Any](terms=terms, affinity=(i + 0.5) / job.parts)
                dag.add("residual", tasks.multiply, job, i, part, reads=reads, writes=[sums[i]], **options)
            # x ← x + A⁻¹·(b − A·x), unless the backward error is small or has stopped falling
            step = "correct", tasks.correct, job, number + 1 == MOST_ROUNDS
            dag.add(*step, reads=[factor, state, *sums], writes=[state, ENDED], terms=n * size)


def _is_stored(box: g.Box, is_lower: bool) -> bool:
    return box[0] == box[1] or (box[0].start > box[1].start) == is_lower
