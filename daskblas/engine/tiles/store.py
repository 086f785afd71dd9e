"""The tile store, and how a step reads from it and writes to it on a worker.

A stored tile never changes. Tiles and the parts of vectors are named by tuples, such as ("factor", 2, 0) and
("order", 2). These names are stored in the steps' notes, so changing one orphans unfinished runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.meter import phase
from daskblas.core.summary import Cost
from daskblas.engine.graph import held_bytes
from daskblas.engine.tiles.matrix import IDENTITY, ZERO, TileMatrix, TileRef
from daskblas.errors import LinAlgError
from daskblas.operands.expression import Operand
from daskblas.operands.source import Inputs, Source
from daskblas.storage.journal import Name, StoredTile, Vectors, forget_notes, store_tile
from daskblas.storage.scratch import LostScratchError, Scratch

SCALE = "scale"
"""A number that decompositions record: the power of two that brings the norm of their input near 1."""

Fill = Callable[[g.Box, NDArray[Any]], None]
"""fill(box, out) sets out[...] = matrix[box], for some matrix."""


@dataclass(frozen=True, repr=False)
class TileStore:
    """Where the steps of one stage keep their tiles: in `scratch`, or without one in Dask's memory."""

    dtype: np.dtype[Any]
    scratch: Scratch | None
    resumes: bool
    """Whether a step leaves a note in scratch, from which a later attempt takes its output."""
    lanes: int
    rewrites: bool = False
    """Whether steps may delete the tiles that they have read. Equal tiles then cannot share an object."""

    def reading_cost(self, entries: float, tiles: int) -> Cost:
        return Cost() if self.scratch is None else Cost(0, round(entries * self.dtype.itemsize), 0, tiles)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """If a tile is lost and those that it was made from are deleted, all steps must run again."""
        try:
            yield
        except LostScratchError:
            if self.rewrites and self.scratch:
                forget_notes(self.scratch)
            raise


@dataclass(frozen=True, repr=False)
class StepOutput:
    """The value of a step's task. `rests_on` has the digests of the steps that it used, by their names."""

    name: str
    digest: str
    rests_on: dict[str, str]
    tiles: dict[Name, StoredTile]
    vectors: Vectors

    @property
    def nbytes(self) -> int:
        arrays = [*self.vectors.values(), *(tile.where for tile in self.tiles.values())]
        return sum(getattr(array, "nbytes", 0) for array in arrays)

    def __sizeof__(self) -> int:
        return self.nbytes + 200 * (1 + len(self.rests_on) + len(self.tiles))


class StepContext:
    """The first argument of a step. It offers what the steps `before` it wrote, and takes what it writes."""

    def __init__(
        self, store: TileStore, inputs: Inputs, before: Sequence[StepOutput], note: str = ""
    ) -> None:
        self.store, self.dtype, self.inputs, self.note = store, store.dtype, inputs, note
        self.tiles = {name: tile for step in before for name, tile in step.tiles.items()}
        self.vectors = {name: vector for step in before for name, vector in step.vectors.items()}
        self.new_tiles: dict[Name, StoredTile] = {}
        self.new_vectors: Vectors = {}
        self.used_up: set[str] = set()
        """The objects in scratch to delete once the step has its note."""
        self.nbytes = held_bytes(inputs) + sum(step.nbytes for step in before)

    def read(self, tile: TileRef | Name, last: bool = False) -> NDArray[Any]:
        """A copy of a tile. With `last` no other step reads it, so it is deleted after this one."""
        name, shape, transposed = tile if isinstance(tile, TileRef) else (tile, self.tiles[tile].shape, False)
        if name in (ZERO, IDENTITY):
            return np.zeros(shape, self.dtype) if name == ZERO else np.eye(*shape, dtype=self.dtype)
        values, shape = np.empty(self.tiles[name].shape, self.dtype), shape[::-1] if transposed else shape
        self.read_into(name, values, last)
        if values.shape != shape:
            values = values[: shape[0], : shape[1]]
            values = np.pad(
                values, [(0, want - have) for want, have in zip(shape, values.shape, strict=True)]
            )
        return values.conj().T if transposed else values

    def read_into(self, name: Name, out: NDArray[Any], last: bool = False) -> None:
        with phase("read"):
            self.tiles[name].read(..., out)
        if last:
            self.discard(name)

    def lend(self, name: Name, last: bool = False) -> NDArray[Any]:
        """A tile in the dtype in which it was written. It must not be changed."""
        if last:
            self.discard(name)
        with phase("read"):
            return self.tiles[name].whole()

    def discard(self, name: Name) -> None:
        """Delete a tile after this step. No other step may read it from now on."""
        self.used_up.add(self.tiles[name].digest)

    def write(self, tile: TileRef | Name, values: NDArray[Any]) -> None:
        """Leave `values` for later steps. A store in memory keeps the array itself, so do not change it."""
        name = tile.name if isinstance(tile, TileRef) else tile
        self._check_range(values)
        with phase("write"):
            stored = store_tile(values, self.store.scratch, self.salt_for(name))
        self.tiles[name] = self.new_tiles[name] = stored

    def salt_for(self, name: Name) -> tuple[Any, ...]:
        """What sets the object of a tile that this step writes apart from those of equal tiles."""
        return (self.note, name) if self.store.rewrites else ()

    def hand_on(self, old: Name, new: Name) -> None:
        """Give later steps a tile under a new name, without reading it."""
        self.new_tiles[new] = self.tiles[old]

    def record(self, **vectors: Any) -> None:
        """Leave whole vectors, or numbers, for later steps."""
        for label, values in vectors.items():
            self.record_part((label, 0), values)

    def record_part(self, name: Name, values: Any) -> None:
        """Leave one part of the vector name[0]. The rest of `name` says where the part belongs."""
        self.vectors[name] = self.new_vectors[name] = np.array(values, ndmin=1)

    def vector(self, label: str) -> NDArray[Any]:
        """All its parts, joined in the order of their names."""
        return np.concatenate([self.vectors[x] for x in sorted(x for x in self.vectors if x[0] == label)])

    def number(self, label: str) -> Any:
        return self.vectors[label, 0].item()

    def tile_fill(self, *name: Any) -> Fill:
        """One whole tile, whichever box it is asked for."""
        return lambda _, out: self.tiles[name].read(..., out)

    def fill(self, matrix: TileMatrix) -> Fill:
        return _MatrixFill(self, matrix)

    def operand(self, fill: Fill, shape: g.Shape) -> Operand:
        """For code that reads operands, such as GEMM's."""
        return Operand.of(_FillSource(g.outline(g.whole(shape)), self.dtype, fill))

    def matrix(self, matrix: TileMatrix) -> Operand:
        """An operand that lends its tiles without a copy where it can."""
        stored = self.operand(self.fill(matrix.as_stored), matrix.as_stored.shape)
        return stored.transpose((1, 0)).conjugate() if matrix.transposed else stored

    def unscaled(self, values: NDArray[Any]) -> NDArray[Any]:
        """`values` divided by `SCALE`."""
        with np.errstate(over="ignore"):
            self._check_range(values := values / self.number(SCALE))
        return values

    def _check_range(self, values: NDArray[Any]) -> None:
        """Only if the input's norm is near the end of the dtype's range can anything overflow."""
        limits = np.finfo(self.dtype)
        if (SCALE, 0) in self.vectors and self.number(SCALE) <= 2.0 ** (2 - limits.maxexp):
            with np.errstate(invalid="ignore"):
                if not (np.abs(values) <= limits.max).all():
                    raise LinAlgError(f"the norm of a is too large for {self.dtype}: scale the input down")


@dataclass(frozen=True, eq=False)
class _MatrixFill:
    ctx: StepContext
    matrix: TileMatrix

    def __call__(self, box: g.Box, out: NDArray[Any]) -> None:
        for (i, j), inside, place in g.overlaps(self.matrix.grid, box):
            if stored := self._stored_as_it_is(tile := self.matrix[i, j]):
                stored.read(inside, out[place])
            else:
                out[place] = 0 if tile.name == ZERO else self.ctx.read(tile)[inside]

    def _stored_as_it_is(self, tile: TileRef) -> StoredTile | None:
        stored = None if tile.name in (ZERO, IDENTITY) or tile.transposed else self.ctx.tiles[tile.name]
        return stored if stored and stored.shape == tile.shape else None

    def lend(self, box: g.Box) -> NDArray[Any] | None:
        ((i, j), _, _), *others = g.overlaps(self.matrix.grid, box)
        stored = None if others else self._stored_as_it_is(self.matrix[i, j])
        is_whole = stored and (stored.shape, stored.dtype) == (g.shape_of(box), self.ctx.dtype.str)
        return stored.lend() if stored and is_whole else None


@dataclass(frozen=True, eq=False)
class _FillSource(Source):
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
        return self.fill.lend(box) if isinstance(self.fill, _MatrixFill) else None
