"""The steps that turn matrices of tiles into others.

Unlike a left-looking factorisation, these algorithms rewrite their tiles again and again. So a step deletes
the tiles that it alone reads, and always leaves a note, from which a second attempt takes its outcome.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from daskblas.cluster.tags import EAGER, Tag
from daskblas.core import grid as g
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, token_of
from daskblas.engine.tiles.blocked import BlockedPlan
from daskblas.engine.tiles.board import Board, Desk, Done, digest_of_all, outcome_of, seal
from daskblas.engine.tiles.stages import Sealed, add_seal, cost_of_reading
from daskblas.engine.tiles.tiled import RESULT, Bench, Place, Tiled
from daskblas.kernels.triangles import flops
from daskblas.operands.expression import Operand
from daskblas.operands.source import Inputs
from daskblas.storage.journal import NOTE_BYTES, Journal, Name


@dataclass(frozen=True, repr=False)
class _Step:
    name: str
    function: Callable[..., None]
    args: tuple[Any, ...]
    gates: tuple[str, ...]
    carries: bool


def _perform(desk: Desk, step: _Step, inputs: Inputs, *before: Done) -> Done:
    rests_on = {done.name: done.digest for done in before}
    for gate in step.gates:
        if closed := next((x for x in before if np.any(x.facts.get((gate, 0), False))), None):
            if step.carries and gate == step.gates[-1]:
                return replace(closed, name=step.name, rests_on=rests_on)
            return Done(step.name, "skipped", rests_on, {}, {})
    note = token_of(step.name, rests_on)
    found = outcome_of(Bench(desk, inputs, before, note), note, step.function, step.args)
    return Done(step.name, digest_of_all(*found, note), rests_on, *found)


def _sealed(
    desk: Desk, name: str, tiles: Mapping[Name, Name], facts: Mapping[str, str], *steps: Done
) -> Done:
    """These tiles and facts under their new names. Later steps override earlier ones."""
    whole = seal(desk, name, {old[0] for old in tiles.values()}, None, *steps)
    board = Board(desk, {}, [whole])
    found = {new: board.tiles[old] for new, old in tiles.items()}
    noted = {(new, 0): board.noted(old) for new, old in facts.items()}
    return Done(name, digest_of_all(found, noted), {}, found, noted)


class Work:
    """The steps for one result. Those of another result with the same `token` and label are the same tasks.

    A fact is known by its kind; the parts that several steps note are joined.
    """

    def __init__(
        self, graph: Graph, routine: str, plan: BlockedPlan, dtype: np.dtype[Any], identity: str, token: str
    ) -> None:
        self.graph, self.routine, self.plan, self.dtype = graph, routine, plan, dtype
        self._identity, self._token = identity, token
        self._desk = Desk(dtype, graph.scratch, True, plan.lanes, rewrites=True)
        # What a lazy result's input holds may change from one computation to the next.
        self._loading_desk = replace(self._desk, resumes=isinstance(graph.scratch, Journal))
        self._makers: dict[Name, TaskRef] = {}
        self._noters: dict[str, list[TaskRef]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._refs: list[TaskRef] = []
        self._gates: tuple[str, ...] = ()
        self.root: list[TaskRef] = []
        """A step that rests on all of the input. Every later step rests on it, and so does every note."""
        graph.uses_scratch = graph.resumes = True

    @contextmanager
    def unless(self, kind: str) -> Iterator[None]:
        """Steps that are added in the block do nothing if this fact turns out true."""
        before, self._gates = self._gates, (*self._gates, kind)
        try:
            yield
        finally:
            self._gates = before

    def moved(self, sizes: Iterable[int], written: bool = False) -> Cost:
        sizes = list(sizes)
        nbytes = sum(sizes) * self.dtype.itemsize
        return Cost(0, nbytes * (not written), nbytes * written + len(sizes) * 70 * written, len(sizes))

    def add(
        self,
        label: str,
        function: Callable[..., None],
        *args: Any,
        reads: Iterable[Place] = (),
        writes: Iterable[Place] = (),
        needs: Iterable[str] = (),
        notes: Iterable[str] = (),
        renotes: Iterable[str] = (),
        after: Iterable[TaskRef] = (),
        terms: float = 0,
        cost: Cost = Cost(),  # noqa: B008
        given: Sequence[tuple[Operand, g.Box]] = (),
        turn: float = 0,
        memory: int = 0,
        affinity: float | None = None,
    ) -> TaskRef:
        """function(bench, *args). Steps go by `turn`, from 0 to 1.

        It `notes` a part of some facts, or `renotes` them whole. If it renotes the fact that would skip it,
        it hands on the outcome of the step that noted it last.
        """
        reads, writes, renotes = [x for x in reads if x.is_stored], list(writes), list(renotes)
        cost += self.moved(x.size for x in reads) + self.moved((x.size for x in writes), written=True)
        cost += Cost(flops(self.dtype, terms), 0, NOTE_BYTES, 3) + cost_of_reading(given)
        refs = [*self.root, *after, *(self._makers[x.name] for x in reads)]
        refs += [ref for kind in (*needs, *self._gates) for ref in self._noters[kind]]
        number = self._counts[label]
        self._counts[label] += 1
        carries = bool(self._gates) and self._gates[-1] in renotes
        step = _Step(f"{self._identity[:12]} {label} {number}", function, args, self._gates, carries)
        ref = self.graph.add(
            (f"{self.routine}-{label}-{self._token}", number),
            Tag(-EAGER * turn, max(memory, self.plan.task_memory), cost, affinity=affinity),
            _perform,
            self._desk if self.root else self._loading_desk,
            step,
            self.graph.inputs(given),
            *{ref.key: ref for ref in refs}.values(),
        )
        self._refs.append(ref)
        self.made((x.name for x in writes), ref)
        for kind in notes:
            self._noters[kind].append(ref)
        self._noters.update({kind: [ref] for kind in renotes})
        return ref

    def made(self, names: Iterable[Name], ref: TaskRef) -> None:
        self._makers.update(dict.fromkeys(names, ref))

    def makers(self, places: Iterable[Place]) -> list[TaskRef]:
        return [self._makers[x.name] for x in places if x.is_stored]

    def seal(self, label: str, grid: g.Grid, matrix: Tiled | None, facts: Mapping[str, str]) -> Sealed:
        """End with `matrix` as the sheet `RESULT`, and with these facts, by their new kinds."""
        assert matrix is None or not matrix.transposed
        tiles = {(RESULT, *index): name for index, name in matrix.names.items()} if matrix else {}
        call = _sealed, self._desk, f"{self._identity[:12]} {label}", tiles, facts, *self._refs
        ref = add_seal(self.graph, self.routine, token_of(self._token, label), 0, *call)
        return Sealed(ref, self._desk, grid, 0)
