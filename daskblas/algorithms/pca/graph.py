"""The recipe of a fit: its passes, and then the tiles of its table."""

from __future__ import annotations

import hashlib
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from daskblas.algorithms.pca import passes, steps, table
from daskblas.algorithms.pca.plan import PcaPlan, cost_of, plan_pca
from daskblas.algorithms.pca.problem import Problem
from daskblas.algorithms.pca.sparse_bands import bands_of
from daskblas.algorithms.pca.state import Checkpoints, State
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, digest_of_witnesses, token_of
from daskblas.engine.sinks import Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.errors import UsageError
from daskblas.kernels.householder import Matrix
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import read_whole
from daskblas.operands.source import Inputs, Namer


@dataclass(frozen=True)
class Fit:
    """The table that `Problem` describes."""

    a: Operand
    weights: Operand | None
    problem: Problem

    @property
    def shape(self) -> g.Shape:
        return self.problem.table_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.problem.double

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a,) if self.weights is None else (self.a, self.weights)

    def describe(self, name_of: Namer) -> list[Any]:
        return ["pca", [x.describe(name_of) for x in self.operands], *astuple(self.problem)]

    def planned(self, graph: Graph) -> tuple[list[Operand], PcaPlan]:
        def plan_for(m: Operand, *_: Operand) -> PcaPlan:
            return plan_pca(self.problem, bands_of(m, graph.machine), graph.machine)

        def reads(plan: PcaPlan) -> list[Reads]:
            times = sum(x.is_expected for x in plan.passes) + self.problem.transposed
            own = plan.bands.reads(plan.tasks, times)
            return [own, *(Reads(g.outline(g.whole(x.shape))) for x in self.operands[1:])]

        operands = [self.a.transpose((1, 0)) if self.problem.transposed else self.a, *self.operands[1:]]
        names, shapes = ["a", "weights"][: len(operands)], [x.shape for x in self.operands]
        return graph.planned(operands, names, plan_for, reads, shapes=shapes)

    def build(self, graph: Graph, sink: Sink) -> None:
        operands, plan = self.planned(graph)
        graph.algorithms.append(plan.describe())
        graph.lower_bounds[token_of(self.describe(by_token))] = bytes_once(layout_of(operands[0], "a"))
        with graph.on("cpu"):
            builder = _PcaGraph(graph, plan, token_of(self.describe(by_token)), operands)
            builder.add_table(sink, builder.add_passes())


class _PcaGraph:
    def __init__(self, graph: Graph, plan: PcaPlan, name: str, operands: list[Operand]) -> None:
        self._graph, self._plan, self._problem, self._name = graph, plan, plan.problem, name
        forms = [x.describe(by_token) for x in operands]
        self._token = token_of(name, forms, repr(plan), graph.machine.memory, graph.salt)
        self._weights: TaskRef | None = None
        for x in operands[1:]:
            tag, inputs = Tag(EAGER, 3 * 8 * x.size), graph.inputs([(x, g.whole(x.shape))])
            self._weights = graph.add(self._key("weights"), tag, _read_weights, x, inputs)

    def _key(self, label: str, *numbers: int) -> Any:
        return f"pca-{label}-{self._token}", *(numbers or (0,))

    def _job(self, rows: range, anchor: TaskRef | None = None) -> Task:
        bands = self._plan.bands
        inputs = self._graph.inputs([(bands.operand, bands.box(rows))])
        return Task(
            None, passes.Job, self._problem, anchor or bands.for_task(rows), rows, inputs, self._weights
        )

    def add_passes(self) -> TaskRef:
        graph, plan, problem, checkpoints = self._graph, self._plan, self._problem, None
        rests_on = Task(None, digest_of_witnesses, *map(TaskRef, dict.fromkeys(graph.witnesses_below)))
        if graph.is_worth_keeping(Cost(), 0):  # which is so whenever the run can resume
            schedule = token_of(plan.passes, plan.may_double)
            checkpoints, graph.resumes = (
                Checkpoints(graph.scratch, self._name, schedule, len(plan.passes)),
                True,
            )
        start = (checkpoints.latest, rests_on) if checkpoints else (State,)
        state = graph.add(self._key("start"), Tag(EAGER, plan.step_memory(plan.passes[0].method)), *start)
        spans = g.spans(plan.tasks)
        places = [plan.bands.affinity(i, len(spans)) for i in range(len(spans))]
        # All passes over the same rows depend on one task, so that they move to another worker together.
        anchors = (
            graph.add(self._key("rows", i), Tag(EAGER, 0, Cost(), affinity=places[i]), replace, bands)
            for i, bands in enumerate(map(plan.bands.for_task, spans))
        )
        jobs, threads = list(map(self._job, spans, anchors)), graph.machine.blas_threads(len(spans))
        methods = [x.method for x in plan.passes]
        costs = {x: [cost_of(problem, plan.bands, rows, x) for rows in spans] for x in set(methods)}
        for number, (method, is_expected) in enumerate(plan.passes):
            request = graph.add(
                self._key("next", number), Tag(EAGER, 0), passes.request_for, method, number, state
            )
            sums, memory = [], plan.sweep_memory(method)
            for i, (job, cost) in enumerate(zip(jobs, costs[method], strict=True)):
                tag = Tag(in_turn(i, len(jobs)), memory, cost if is_expected else Cost(), threads)
                tag = replace(tag, affinity=places[i])
                sums.append(graph.add(self._key(method, number, i), tag, passes.sweep, method, request, job))
            tag = Tag(EAGER, plan.step_memory(method), Cost(), graph.machine.blas_threads(1))
            while len(sums) > plan.joined:
                groups = [sums[i : i + plan.joined] for i in range(0, len(sums), plan.joined)]
                keys = (self._key("join", number, len(sums), i) for i in range(len(groups)))
                sums = [
                    graph.add(key, tag, passes.joined, method, problem, *group)
                    for key, group in zip(keys, groups, strict=True)
                ]
            order = number + 1 == len(methods), methods[-1] != method
            now = steps.Round(problem, method, number, *order, plan.may_double, checkpoints)
            args = now, state, rests_on, self._weights, *sums
            state = graph.add(self._key("step", number), tag, steps.advance, *args)
        state = graph.add(self._key("fit"), Tag(EAGER, 0), steps.finished, problem, state)
        graph.witnesses.append(graph.add(self._key("witness"), Tag(EAGER, 0), _witness, state).key)
        return state

    def add_table(self, sink: Sink, state: TaskRef) -> None:
        problem, (height, width) = self._problem, self._problem.table_shape

        def add(rows: range, tag: Tag | None, *task: Any) -> None:
            box, nbytes = (rows, range(width)), (len(rows) + problem.side) * width * problem.double.itemsize
            if sink.still_needed(box):
                sink.add(
                    self._graph,
                    Tile(self._key("table", rows.start), box),
                    tag or Tag(EAGER, 4 * nbytes),
                    *task,
                )

        add(range(height - 4, height), None, table.summary, problem, state)
        if not problem.transposed:
            add(range(problem.features), None, table.features, problem, state)
            return
        spans = g.spans(g.clip(sink.target.grid[:1], (range(problem.features),))[0])
        loadings = [self._loadings(state, i, len(spans), rows) for i, rows in enumerate(spans)]
        samples = []
        for i, (rows, (tag, values)) in enumerate(zip(spans, loadings, strict=True)):
            task = Task(None, table.sample_of, problem.k, rows.start, values)
            name, nbytes = (
                token_of(self._name, rows.start, rows.stop),
                width * width * problem.double.itemsize,
            )
            tag, task = self._graph.kept(name, tag, nbytes, task) if tag.cost else (tag, task)
            samples.append(self._graph.add(self._key("peaks", i), tag, task.func, *task.args))
        signs = self._graph.add(self._key("signs"), Tag(EAGER, 0), table.signs, problem.k, state, *samples)
        for rows, (tag, values) in zip(spans, loadings, strict=True):
            add(rows, tag, table.signed_features, signs, rows.start, values)
        add(range(problem.features, height - 4), None, table.scores, state, signs)

    def _loadings(self, state: TaskRef, number: int, count: int, rows: range) -> tuple[Tag, Any]:
        """An argument that becomes these rows before their signs are known, and the tag of a task that takes
        it. If the workers cannot hold all rows until then, each such task computes them."""
        plan, problem, machine = self._plan, self._problem, self._graph.machine
        row_bytes = problem.table_shape[1] * problem.double.itemsize
        own = 3 * len(rows) * row_bytes
        memory = plan.sweep_memory("product") - plan.reading_bytes + plan.bands.memory(rows) + own
        cost = cost_of(problem, plan.bands, rows, "product")
        tag = Tag(in_turn(number, count), memory, cost, machine.blas_threads(count))
        tag = replace(tag, affinity=plan.bands.affinity(number, count))
        task = Task(None, table.unsigned_features, state, self._job(rows))
        if problem.features * row_bytes > machine.holdable_bytes // 2:
            return tag, task
        held = self._graph.add(self._key("loadings", number), tag, task.func, *task.args)
        return replace(tag, priority=EAGER, memory=own, cost=None, affinity=None), held


def checked_weights(weights: Matrix) -> Matrix:
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise UsageError(
            f"weights must be finite and not negative, but weights[{wrong[0]}] is {weights[wrong[0]]}"
        )
    return weights.astype(float)


def _read_weights(weights: Operand, inputs: Inputs) -> Matrix:
    return checked_weights(read_whole(weights, inputs))


def _witness(state: State) -> str:
    return hashlib.sha256(state.values.tobytes() + state.vectors.tobytes()).hexdigest()
