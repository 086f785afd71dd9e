"""Matrices of square tiles in scratch, and the steps that turn them into others.

Unlike a left-looking factorisation, these algorithms rewrite their tiles again and again. So a step deletes
the tiles that it alone reads, and always leaves a note, from which a second attempt takes its outcome.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import TaskRef

from daskblas.cluster.tags import EAGER, Tag
from daskblas.errors import NotFoundError
from daskblas.graphs.board import Board, Desk, Done, seal
from daskblas.graphs.graph import Graph, token_of
from daskblas.graphs.stages import Sealed
from daskblas.kernels.householder import Matrix
from daskblas.kernels.triangles import flops
from daskblas.meter import holding, phase
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.sources import Inputs
from daskblas.plan import grid as g
from daskblas.plan.blocked import BlockedPlan
from daskblas.plan.summary import Cost
from daskblas.storage.journal import NOTE_BYTES, Journal, Kept, Name, digest_of, read_note, write_note

ZERO: Name = ("zero",)
IDENTITY: Name = ("identity",)
RESULT = "result"
"""The sheet, or the fact, that a seal keeps."""


class Place(NamedTuple):
    """A tile, cut or padded with zeros to `shape`; if `turned`, its conjugate transpose."""

    name: Name
    shape: tuple[int, int]
    turned: bool = False

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_stored(self) -> bool:
        return self.name not in (ZERO, IDENTITY)


@dataclass(frozen=True)
class Tiled:
    """A matrix. Tiles that have no name are zero."""

    grid: g.Grid
    names: Mapping[tuple[int, int], Name]
    turned: bool = False

    @classmethod
    def named(cls, label: str, grid: g.Grid) -> Tiled:
        return cls(grid, {(i, j): (label, i, j) for i, j in np.ndindex(len(grid[0]) - 1, len(grid[1]) - 1)})

    @classmethod
    def identity(cls, edges: g.Edges) -> Tiled:
        return cls((edges, edges), {(i, i): IDENTITY for i in range(len(edges) - 1)})

    @property
    def rows(self) -> range:
        return range(len(self.grid[0]) - 1)

    @property
    def cols(self) -> range:
        return range(len(self.grid[1]) - 1)

    @property
    def adjoint(self) -> Tiled:
        return Tiled(self.grid[::-1], {(j, i): x for (i, j), x in self.names.items()}, not self.turned)

    def with_rows(self, edges: g.Edges) -> Tiled:
        """Cut off, or padded with zeros."""
        return replace(self, grid=(edges, self.grid[1]))

    def __getitem__(self, index: tuple[int, int]) -> Place:
        (i, j), (down, across) = index, self.grid
        return Place(
            self.names.get(index, ZERO), (down[i + 1] - down[i], across[j + 1] - across[j]), self.turned
        )

    def column(self, j: int, rows: Iterable[int] | None = None) -> list[Place]:
        return [self[i, j] for i in (self.rows if rows is None else rows)]

    def row(self, i: int) -> list[Place]:
        return [self[i, j] for j in self.cols]


class Bench(Board):
    """A board whose tiles have objects of their own, even if two are equal, so that each can be deleted."""

    def __init__(self, desk: Desk, inputs: Inputs, steps: Sequence[Done], salt: str) -> None:
        super().__init__(desk, inputs, steps)
        self._salt, self.spent = salt, set[str]()

    def read(self, place: Place, last: bool = False) -> Matrix:
        """A copy. With `last` no other step reads the tile, and it is deleted once this step is noted."""
        if place.name == IDENTITY:
            return np.eye(*place.shape, dtype=self.dtype)
        if place.name == ZERO:
            return np.zeros(place.shape, self.dtype)
        tile, shape = (
            np.empty(self.tiles[place.name].shape, self.dtype),
            place.shape[:: -1 if place.turned else 1],
        )
        self.read_into(place.name, tile, last)
        if tile.shape != shape:
            tile = tile[: shape[0], : shape[1]]
            tile = np.pad(tile, [(0, want - have) for want, have in zip(shape, tile.shape, strict=True)])
        return tile.conj().T if place.turned else tile

    def read_into(self, name: Name, out: Matrix, last: bool = False) -> None:
        with phase("read"):
            self.tiles[name].read(..., out)
        if last:
            self.spent.add(self.tiles[name].digest)

    def put(self, name: Name, tile: Matrix) -> None:
        assert self.desk.scratch is not None
        with phase("write"):
            tile = np.ascontiguousarray(tile)
            digest = token_of(self._salt, name, digest_of(tile))
            self.desk.scratch.put(digest, tile)
        kept = Kept(digest, (len(tile), tile.shape[1]), tile.dtype.str, self.desk.scratch)
        self.tiles[name] = self.new_tiles[name] = kept

    def pass_on(self, old: Name, new: Name) -> None:
        self.new_tiles[new] = self.tiles[old]

    def state(self, **facts: Any) -> None:
        for kind, fact in facts.items():
            self.note((kind, 0), fact)

    def number(self, kind: str) -> Any:
        return self.facts[kind, 0].item()


@dataclass(frozen=True, repr=False)
class _Step:
    name: str
    function: Callable[..., None]
    args: tuple[Any, ...]
    gates: tuple[str, ...]
    carries: bool


def _perform(desk: Desk, step: _Step, inputs: Inputs, *before: Done) -> Done:
    scratch, rests_on = desk.scratch, {done.name: done.digest for done in before}
    assert scratch is not None
    for gate in step.gates:
        if closed := next((x for x in before if np.any(x.facts.get((gate, 0), False))), None):
            if step.carries and gate == step.gates[-1]:
                return replace(closed, name=step.name, rests_on=rests_on)
            return Done(step.name, "skipped", rests_on, {}, {})
    note = token_of(step.name, rests_on)
    if (found := read_note(scratch, note) if desk.resumes else None) is None:
        scratch.check_visible()
        bench = Bench(desk, inputs, before, note)
        try:
            with holding(bench.nbytes):
                step.function(bench, *step.args)
        except NotFoundError:  # another attempt may have finished meanwhile, and deleted what it read
            if not desk.resumes or (found := read_note(scratch, note)) is None:
                raise
        else:
            found = bench.new_tiles, bench.new_facts
            if desk.resumes:
                write_note(scratch, note, *found)
            if bench.spent:
                scratch.discard(bench.spent)
    digest = token_of(note, [x.digest for x in found[0].values()], list(map(digest_of, found[1].values())))
    return Done(step.name, digest, rests_on, *found)


def _sealed(
    desk: Desk, name: str, tiles: Mapping[Name, Name], facts: Mapping[str, str], *steps: Done
) -> Done:
    """These tiles and facts under their new names. Later steps override earlier ones."""
    whole = seal(desk, name, {old[0] for old in tiles.values()}, None, *steps)
    board = Board(desk, {}, [whole])
    found = {new: board.tiles[old] for new, old in tiles.items()}
    noted = {(new, 0): board.noted(old) for new, old in facts.items()}
    digest = token_of([x.digest for x in found.values()], list(map(digest_of, noted.values())))
    return Done(name, digest, {}, found, noted)


class Work:
    """The steps for one result. Those of another result with the same `token` and label are the same tasks.

    A fact is known by its kind; the parts that several steps note are joined.
    """

    def __init__(
        self, graph: Graph, routine: str, plan: BlockedPlan, dtype: np.dtype[Any], identity: str, token: str
    ) -> None:
        self.graph, self.routine, self.plan, self.dtype = graph, routine, plan, dtype
        self._identity, self._token = identity, token
        self._desk = Desk(dtype, graph.scratch, True, plan.lanes)
        # What a lazy result's input holds may change from one computation to the next.
        self._loading_desk = replace(self._desk, resumes=isinstance(graph.scratch, Journal))
        self._makers: dict[Name, TaskRef] = {}
        self._noters: dict[str, list[TaskRef]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._refs: list[TaskRef] = []
        self._gates: tuple[str, ...] = ()
        self.root: list[TaskRef] = []
        """A step that rests on all of the input. Every later step rests on it, and so does every note."""
        graph.uses_scratch = True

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
        home: float | None = None,
    ) -> TaskRef:
        """function(bench, *args). Steps go by `turn`, from 0 to 1.

        It `notes` a part of some facts, or `renotes` them whole. If it renotes the fact that would skip it,
        it hands on the outcome of the step that noted it last.
        """
        reads, writes, renotes = [x for x in reads if x.is_stored], list(writes), list(renotes)
        cost += self.moved(x.size for x in reads) + self.moved((x.size for x in writes), written=True)
        cost += Cost(flops(self.dtype, terms), 0, NOTE_BYTES, 3)
        cost = sum((layout_of(x, "").cost(g.outline(box)) for x, box in given), cost)
        refs = [*self.root, *after, *(self._makers[x.name] for x in reads)]
        refs += [ref for kind in (*needs, *self._gates) for ref in self._noters[kind]]
        number = self._counts[label]
        self._counts[label] += 1
        carries = bool(self._gates) and self._gates[-1] in renotes
        step = _Step(f"{self._identity[:12]} {label} {number}", function, args, self._gates, carries)
        ref = self.graph.add(
            (f"{self.routine}-{label}-{self._token}", number),
            Tag(-EAGER * turn, max(memory, self.plan.task_memory), cost, home=home),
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
        assert matrix is None or not matrix.turned
        tiles = {(RESULT, *index): name for index, name in matrix.names.items()} if matrix else {}
        name, key = f"{self._identity[:12]} {label}", f"{self.routine}-seal-{token_of(self._token, label)}"
        ref = self.graph.add(key, Tag(EAGER, 0), _sealed, self._desk, name, tiles, facts, *self._refs)
        witness = key.replace("-seal-", "-digest-")
        self.graph.add(witness, Tag(EAGER, 0), operator.attrgetter("digest"), ref)
        self.graph.witnesses.append(witness)
        return Sealed(ref, self._desk, grid, 0)
