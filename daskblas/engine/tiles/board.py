"""What a step of a tiled factorisation sees on its worker: the tiles and facts of the steps before it.

A tile is never changed, and is named (sheet, row, column). A fact is a short vector, such as some pivots.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.gemm.tasks import GemmJob, TileSpec, multiply
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes, token_of
from daskblas.errors import LinAlgError
from daskblas.kernels.gemm import GemmKernel
from daskblas.operands.expression import Operand
from daskblas.operands.source import Inputs, Source
from daskblas.storage.journal import Facts, Kept, Name, forget_notes, keep, read_note, write_note
from daskblas.storage.scratch import LostScratchError, Scratch, digest_of

SHEET = "factor"
"""Where a factorisation leaves its triangles."""

Fill = Callable[[g.Box, NDArray[Any]], None]
"""out[...] = matrix[box], for some matrix."""


@dataclass(frozen=True, repr=False)
class Desk:
    """What all steps of one stage share. With no `scratch` their tiles stay in memory."""

    dtype: np.dtype[Any]
    scratch: Scratch | None
    resumes: bool
    lanes: int
    rewrites: bool = False
    """Whether steps delete the tiles that they have read, so that a lost one takes all steps again."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except LostScratchError:
            if self.rewrites and self.scratch:
                forget_notes(self.scratch)
            raise


@dataclass(frozen=True, repr=False)
class Done:
    """The value of a step. `rests_on` has the digests of the steps that it used, by their names."""

    name: str
    digest: str
    rests_on: dict[str, str]
    tiles: dict[Name, Kept]
    facts: Facts

    @property
    def nbytes(self) -> int:
        arrays = [*self.facts.values(), *(tile.home for tile in self.tiles.values())]
        return sum(getattr(array, "nbytes", 0) for array in arrays)

    def __sizeof__(self) -> int:
        return self.nbytes + 200 * (1 + len(self.rests_on) + len(self.tiles))


@dataclass(frozen=True, eq=False)
class _Filled(Source):
    """A source that exists only inside one task."""

    grid: g.Grid
    dtype: np.dtype[Any]
    fill: Fill = field(repr=False)

    label = "the tiles of earlier steps"

    @property
    def token(self) -> str:
        return str(id(self))

    def read(self, box: g.Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        self.fill(box, out)

    def lend(self, box: g.Box, inputs: Inputs) -> NDArray[Any] | None:
        return self.fill.lend(box, self.dtype) if isinstance(self.fill, _Sheet) else None


@dataclass(frozen=True, eq=False)
class _Sheet:
    tiles: dict[Name, Kept]
    name: str
    grid: g.Grid

    def __call__(self, box: g.Box, out: NDArray[Any]) -> None:
        for index, inside, place in g.overlaps(self.grid, box):
            self.tiles[self.name, *index].read(inside, out[place])

    def lend(self, box: g.Box, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        (index, _, _), *others = g.overlaps(self.grid, box)
        tile = self.tiles[self.name, *index]
        return None if others or (tile.shape, tile.dtype) != (g.shape_of(box), dtype.str) else tile.lend()


class Board:
    def __init__(self, desk: Desk, inputs: Inputs, steps: Sequence[Done]) -> None:
        self.desk, self.dtype, self.inputs = desk, desk.dtype, inputs
        self.tiles = {name: tile for step in steps for name, tile in step.tiles.items()}
        self.facts = {name: fact for step in steps for name, fact in step.facts.items()}
        self.new_tiles: dict[Name, Kept] = {}
        self.new_facts: Facts = {}
        self.spent: set[str] = set()
        """Objects in scratch to delete once the step is noted."""
        self.nbytes = held_bytes(inputs) + sum(step.nbytes for step in steps)

    def get(self, *name: Any) -> NDArray[Any]:
        """A copy of a tile."""
        out = np.empty(self.tiles[name].shape, self.dtype)
        with phase("read"):
            self.tiles[name].read(..., out)
        return out

    def put(self, name: Name, tile: NDArray[Any]) -> None:
        """Leave `tile`, which must not change afterwards, for later steps."""
        with phase("write"):
            self.new_tiles[name] = keep(tile, self.desk.scratch)

    def noted_outcome(self, note: str) -> tuple[dict[Name, Kept], Facts] | None:
        """What an earlier attempt at this step left, if all of it is as it was."""
        assert self.desk.scratch is not None
        found = read_note(self.desk.scratch, note)
        try:
            with phase("read"):
                for tile in found[0].values() if found else ():
                    tile.whole()
        except LostScratchError:
            return None
        return found

    def note(self, name: Name, fact: Any) -> None:
        self.facts[name] = self.new_facts[name] = np.array(fact, ndmin=1)

    def noted(self, kind: str) -> NDArray[Any]:
        """All facts of one kind, joined in the order of their names."""
        return np.concatenate([self.facts[name] for name in sorted(x for x in self.facts if x[0] == kind)])

    def sheet(self, sheet: str, grid: g.Grid) -> Fill:
        return _Sheet(self.tiles, sheet, grid)

    def tile(self, *name: Any) -> Fill:
        """One tile, whichever box it is asked for."""
        return lambda _, out: self.tiles[name].read(..., out)

    def operand(self, fill: Fill, shape: g.Shape) -> Operand:
        return Operand.of(_Filled(g.outline(g.whole(shape)), self.dtype, fill))

    def subtract(
        self, start: Fill, left: Operand, right: Operand, box: g.Box, panels: g.Edges, diagonal: bool = False
    ) -> NDArray[Any]:
        """start[box] − left[rows, panels]·right[columns, panels]ᵀ, streamed one panel at a time.

        With `diagonal`, `right` is the conjugate of `left` and only the lower triangle is summed.
        """
        rows, cols = box
        if len(panels) < 2:
            total = np.empty(g.shape_of(box), self.dtype)
            with phase("read"):
                start(box, total)
            return total
        c, hermitian = self.operand(start, (rows.stop, cols.stop)), diagonal and self.dtype.kind == "c"
        job = GemmJob(left, right, c, GemmKernel(self.dtype, -1), 1, hermitian, (0, 1), True, self.desk.lanes)
        spec = TileSpec((), (rows,), (cols,), g.outline((rows,)), diagonal)
        return multiply(job, spec, (panels,), {}, True, None)[0]


def _agreed(steps: Sequence[Done]) -> dict[str, str]:
    """A lost step is computed again. If that gave other values, what rests on the two must not be mixed."""
    seen = {step.name: step.digest for step in steps}
    for step in steps:
        if any(seen.setdefault(name, digest) != digest for name, digest in step.rests_on.items()):
            raise LinAlgError(
                "a step of the factorisation was repeated and gave other values, on a worker that rounds "
                "differently or from an input that changed: run it again"
            )
    return {step.name: step.digest for step in steps}


def digest_of_all(tiles: dict[Name, Kept], facts: Facts, *salt: str) -> str:
    return token_of(*salt, [tile.digest for tile in tiles.values()], list(map(digest_of, facts.values())))


def outcome_of(
    board: Board, note: str, step: Callable[..., None], args: tuple[Any, ...]
) -> tuple[dict[Name, Kept], Facts]:
    """What step(board, *args) leaves. If the desk resumes, later attempts take that from the `note`."""
    scratch = board.desk.scratch
    journal = scratch if board.desk.resumes else None
    if journal and (found := board.noted_outcome(note)):
        return found
    if scratch:
        scratch.check_visible()
    with board.desk.reading():
        try:
            with holding(board.nbytes):
                step(board, *args)
        except LostScratchError:  # another attempt may have finished meanwhile, and deleted what it read
            if journal and (found := board.noted_outcome(note)):
                return found
            raise
    if journal:
        write_note(journal, note, board.new_tiles, board.new_facts)
    if scratch and board.spent:
        scratch.discard(board.spent)
    return board.new_tiles, board.new_facts


def perform(
    desk: Desk,
    name: str,
    step: Callable[..., None],
    args: tuple[Any, ...],
    inputs: Inputs,
    *given: Done | list[Done],
) -> Done:
    before = [done for x in given for done in (x if isinstance(x, list) else [x])]
    rests_on = _agreed(before)
    found = outcome_of(Board(desk, inputs, before), token_of(name, rests_on), step, args)
    return Done(name, digest_of_all(*found), rests_on, *found)


def collected(*steps: Done) -> list[Done]:
    """For the many steps that use all of these. The seal still compares what they rest on."""
    _agreed(steps)
    return [replace(step, rests_on={}) for step in steps]


def seal(
    desk: Desk, name: str, sheets: Collection[str], judge: Callable[[Board], None] | None, *steps: Done
) -> Done:
    """The tiles of `sheets` and all facts, once the steps are known to fit together."""
    _agreed(steps)
    board = Board(desk, {}, steps)
    if judge is not None:
        judge(board)
    tiles = {name: tile for name, tile in board.tiles.items() if name[0] in sheets}
    return Done(name, digest_of_all(tiles, board.facts), {}, tiles, board.facts)
