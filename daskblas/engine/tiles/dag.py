"""The tile DAG: steps whose dependencies and costs follow from what they declare to read and write."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from dask.task_spec import TaskRef

from daskblas.cluster.notices import warn_user
from daskblas.cluster.tags import EAGER, Tag
from daskblas.core import grid as g
from daskblas.core.cost import KernelCall, is_single
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.tiles.matrix import IDENTITY, ZERO, Access, TileGroup, TileMatrix, TileRef, TileRun
from daskblas.engine.tiles.plan import TilePlan
from daskblas.engine.tiles.steps import StepCall, collect, finish_stage, only_vector, run_step
from daskblas.engine.tiles.store import StepContext, TileStore
from daskblas.kernels.triangles import flops
from daskblas.operands.results import Described
from daskblas.storage.journal import NOTE_BYTES, NOTE_BYTES_PER_TILE, Journal, Name

Written = TileRef | TileGroup | str | Name
"""A `str` is a vector, to which each writer adds a part. A bare name costs nothing: it is one part of a
vector, or a tile that is only handed on."""
Read = Written | TileRun | Access

_SIZED = TileRef, TileGroup
_RUN = 16  # steps that one task collects
_MOST_TILES_AT_ONCE = 100


@dataclass(frozen=True)
class FinishedStage:
    """The task that holds a stage's `matrix` and its vectors once all steps are done."""

    ref: TaskRef
    store: TileStore
    matrix: TileMatrix
    held_bytes: int
    """Of its tiles, if they are in memory."""


class Condition(NamedTuple):
    """For stages of which only one may be needed."""

    may_fail: bool = False
    """A `LinAlgError` does not end the run: the stage then has the number `FAILED`, and no matrix."""
    unless: tuple[TaskRef, str] | None = None
    """An earlier stage, and its number that makes this one do nothing. Plans count on that."""


ALWAYS = Condition()


class Stage(Described, Protocol):
    """A factorisation or a solve. Its results wait for all of its steps, so they never mix two roundings."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def add_to(self, graph: Graph) -> FinishedStage:
        """Plan for the graph's machine, and add the steps."""


class TileDag:
    """The steps of one stage, under construction. `plan` is a `TilePlan` or a `BlockedPlan`.

    A rerun finds the notes of steps by `identity`. `token` names their tasks, so two results with the same
    token share the steps that they have in common. `least_bytes` is the least that the stage could read.
    """

    def __init__(
        self,
        graph: Graph,
        routine: str,
        plan: Any,
        store: TileStore,
        identity: str,
        token: str,
        least_bytes: int,
        condition: Condition = ALWAYS,
    ) -> None:
        self.graph, self.routine, self.plan, self.store, self.dtype = graph, routine, plan, store, store.dtype
        self._identity, self._token = identity[:12], token
        self.is_sketch = False
        """Whether to add no steps: the plan is large, and the graph is only asked for its name."""
        self._tag = graph.with_device(Tag(0, plan.task_memory))
        self._below: FinishedStage | None = None
        self._steps: list[TaskRef] = []
        self._counts: Counter[str] = Counter()
        self._writers: dict[Name, TaskRef] = {}
        self._vector_writers: dict[str, list[TaskRef]] = {}
        self._lines: dict[Any, dict[int, TaskRef]] = defaultdict(dict)
        self._collectors: dict[Any, TaskRef] = {}
        self._always_read: tuple[str, ...] = ()
        self._unless: tuple[str, ...] = ()
        self._condition = condition
        if condition.unless:
            stage, flag = condition.unless
            # The flag alone: the two stages may have the same names for their tiles and vectors.
            ref = graph.add(f"{routine}-flag-{token}", Tag(EAGER, 0), only_vector, stage, flag)
            self._unless, self._vector_writers[flag] = (flag,), [ref]
            self._steps.append(ref)
        graph.uses_scratch |= store.scratch is not None
        graph.resumes |= store.scratch is not None
        if token not in graph.lower_bounds and not condition.unless:
            graph.algorithms.append(plan.describe(routine))
            graph.lower_bounds[token] = least_bytes

    @classmethod
    def of(
        cls,
        graph: Graph,
        routine: str,
        stage: Stage,
        plan: TilePlan,
        least_bytes: int,
        below: FinishedStage | None = None,
        condition: Condition = ALWAYS,
    ) -> TileDag:
        """For a stage that writes each tile once. It may go on from the stage `below`."""
        scratch = None if plan.held_bytes else graph.scratch
        store = TileStore(stage.dtype, scratch, isinstance(graph.scratch, Journal), plan.lanes)
        # It is the same whatever the budget, and wherever the run stages its operands.
        identity = token_of(stage.describe(lambda s: s.token), plan.rows, plan.cols, plan.lookahead)
        device, tiles = graph.with_device(Tag(0, 0)).device, g.count((plan.rows, plan.cols))
        token = token_of(stage.describe(by_token), repr(plan), below and below.ref.key, graph.salt, device)
        token = token if condition == ALWAYS else token_of(token, repr(condition))
        dag = cls(graph, routine, plan, store, identity, token, least_bytes, condition)
        caveat = "a factorisation's steps are timed as products, which are quicker"
        work = KernelCall("gemm", g.largest((plan.rows,))[0], is_single(stage.dtype), caveat=caveat)
        dag._tag = replace(dag._tag, threads=graph.machine.threads if tiles == 1 else 1, work=work)
        dag._below = below
        if plan.slowdown > 1 and not condition.unless:
            advice = (
                f"{routine} keeps small tiles in memory, and may take {plan.slowdown:.0f} times as long as "
                "it need: set daskblas.scratch to storage that all workers share"
            )
            dag.add("advice", _warn, advice)
        dag.sketch_if_large(tiles)
        return dag

    def sketch_if_large(self, tiles: int) -> None:
        self.is_sketch = self.graph.may_sketch and tiles > _MOST_TILES_AT_ONCE
        self.graph.is_sketch |= self.is_sketch

    def add(
        self,
        label: str,
        function: Callable[..., None],
        *args: Any,
        reads: Iterable[Read] = (),
        writes: Sequence[Written] = (),
        terms: float = 0,
        index: tuple[int, ...] | None = None,
        turn: float = 0,
        memory: int = 0,
        affinity: float | None = None,
        reuses: bool = False,
        recycles: bool = False,
    ) -> None:
        """Add the step function(ctx, *args), to run after the steps that last wrote what it `reads`.

        `terms` counts its multiply-adds. Steps that are ready run in the order of `turn`, from 0 to 1.
        `memory` is for a step that needs more bytes than the plan's, and `affinity` and `recycles` are those
        of a `Tag`. With `reuses`, its tiles fit the room of those that earlier steps have deleted.

        Steps of one `label` are told apart by `index`, or else counted. Both, and the order of `reads`, go
        into the name of the step's note: if they change, a run that was killed before starts again.
        """
        if self.is_sketch:
            return
        number, self._counts[label] = self._counts[label], self._counts[label] + 1
        ends_round, graph, like = bool(self._unless) and self._unless[-1] in writes, self.graph, self._tag
        key = f"{self.routine}-{label}-{self._token}", *(index or [number])
        if key not in graph.tasks:  # else another result of the stage has added it
            access = self.access(*self._always_read, *reads, *self._unless)
            name = f"{self._identity} {label} {index or number}"
            tag = Tag(
                -EAGER * turn,
                max(memory, like.memory),
                Cost() if self._condition.unless else access.cost + self._own_cost(writes, terms, reuses),
                like.threads,
                recycles,
                affinity=affinity,
                device=like.device,
                work=like.work,
                scratch=graph.scratch.name,
                shapes=graph.shapes,
            )
            step = StepCall(name, function, args, self._unless, ends_round, self._condition.may_fail)
            graph.add(key, tag, run_step, self.store, step, graph.inputs(access.regions), *access.steps)
        self._steps.append(ref := TaskRef(key))
        for x in writes:
            if not isinstance(x, str):
                self._writers[x.name if isinstance(x, _SIZED) else x] = ref
            elif ends_round:
                self._vector_writers[x] = [ref]
            else:
                self._vector_writers.setdefault(x, []).append(ref)

    def access(self, *reads: Read) -> Access:
        """Work out these reads. Do that once for those that many steps have in common."""
        steps: list[TaskRef] = []
        regions: list[Any] = []
        costs, entries, tiles = [], 0.0, 0
        for x in () if self.is_sketch else reads:
            if type(x) is tuple:
                steps.append(self._writers[x])
            elif isinstance(x, TileRef):
                if x.name not in (ZERO, IDENTITY):
                    steps.append(self._writers[x.name])
                    entries, tiles = entries + (size := x.size), tiles + (size > 0)
            elif isinstance(x, TileGroup):
                steps.append(self._writers[x.name])
                entries, tiles = entries + x.size, tiles + x.tiles * (x.size > 0)
            elif isinstance(x, TileRun):
                steps += self._writers_of(x)
                entries, tiles = entries + x.size, tiles + len(x.part) * (x.size > 0)
            elif isinstance(x, Access):
                steps += x.steps
                regions += x.regions
                costs.append(x.cost)
            else:
                steps += self._vector_writers[str(x)]
        unique = list({ref.key: ref for ref in steps}.values())
        return Access(unique, sum(costs, self.store.reading_cost(entries, tiles)), regions)

    def _own_cost(self, writes: Sequence[Written], terms: float, reuses: bool) -> Cost:
        """Of a step's arithmetic, its tiles and its note, and of its look at the scratch's marker."""
        store, work = self.store, flops(self.dtype, terms)
        if store.scratch is None:
            return Cost(work)
        entries, tiles = 0.0, 0
        for x in writes:
            if isinstance(x, _SIZED) and (size := x.size):
                entries, tiles = entries + size, tiles + (x.tiles if isinstance(x, TileGroup) else 1)
        note = NOTE_BYTES + NOTE_BYTES_PER_TILE * max(0, tiles - (not store.rewrites))
        nbytes, requests = round(entries * self.dtype.itemsize), tiles + 1 + 2 * store.resumes
        return Cost(work, 0, nbytes + note * store.resumes, requests, bytes_reused=nbytes * reuses)

    def _writers_of(self, run: TileRun) -> list[TaskRef]:
        """Long runs go through tasks that collect their writers, or n² steps would have n³ edges."""

        def each(part: range) -> list[TaskRef]:
            known = self._lines[run.line]  # making the names anew for each step would be slow
            return [known.get(k) or known.setdefault(k, self._writers[run.name(k)]) for k in part]

        first, stop = g.ceil_div(run.part.start, _RUN), run.part.stop // _RUN
        if first >= stop or self.store.scratch is None:
            return each(run.part)
        steps = each(range(run.part.start, first * _RUN))
        for i in range(first, stop):
            if (ref := self._collectors.get((run.line, i))) is None:
                key = f"{self.routine}-collect-{self._token}", str(run.line), i
                ref = self.graph.add(key, Tag(EAGER, 0), collect, *each(range(i * _RUN, (i + 1) * _RUN)))
                self._collectors[run.line, i] = ref
            steps.append(ref)
        return steps + each(range(stop * _RUN, run.part.stop))

    @contextmanager
    def unless(self, flag: str) -> Iterator[None]:
        """The steps that are added in the block do nothing if the number `flag` turns out to be true."""
        before, self._unless = self._unless, (*self._unless, flag)
        try:
            yield
        finally:
            self._unless = before

    def rounds(self, most: int, until: str) -> Iterator[int]:
        """Count the rounds of an iteration, each of which ends in one step that writes the number `until`.

        Once that is true, the later rounds do nothing, and their last steps repeat that step's output.
        """
        for number in range(most):
            with self.unless(until) if number else nullcontext():
                yield number

    def always_read(self, vector: str) -> None:
        """Let every later step read `vector`, which must depend on all of the input.

        Their notes then hold for that input alone, so they are kept and trusted even in a lazy result.
        """
        self._always_read, self.store = (vector,), replace(self.store, resumes=True)

    def finish(
        self, matrix: TileMatrix, last: Callable[[StepContext], None] | None = None, result: str = ""
    ) -> FinishedStage:
        """End the stage with `matrix`. last(ctx) sees all that was written, and may check or rename it.

        `result` tells apart the ends of stages that share a token.
        """
        graph, below, held = self.graph, self._below, self.plan.held_bytes
        token = token_of(self._token, result) if result else self._token
        tag = Tag(EAGER, held + (below.held_bytes if below else 0))
        if last and self._condition.unless:
            last = partial(_unless, self._condition.unless[1], last)
        # The word "seal" is hashed into the names of stored notes, so it stays.
        args = self.store, f"{self._identity} seal", matrix.label, last, *([below.ref] if below else [])
        ref = graph.add(f"{self.routine}-seal-{token}", tag, finish_stage, *args, *self._steps)
        witness = graph.add(f"{self.routine}-digest-{token}", tag, operator.attrgetter("digest"), ref)
        graph.witnesses.append(witness.key)
        return FinishedStage(ref, self.store, matrix, held)


def _unless(flag: str, function: Callable[[StepContext], None], ctx: StepContext) -> None:
    if not np.any(ctx.vectors.get((flag, 0))):
        function(ctx)


def _warn(_: StepContext, advice: str) -> None:
    warn_user(advice, RuntimeWarning)
