"""Matrices of square tiles in scratch, and how a step reads and replaces those tiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from daskblas.core import grid as g
from daskblas.core.meter import phase
from daskblas.engine.tiles.board import Board, Desk, Done
from daskblas.errors import LinAlgError
from daskblas.kernels.householder import Matrix
from daskblas.operands.source import Inputs
from daskblas.storage.journal import Facts, Kept, Name, keep, read_note

ZERO: Name = ("zero",)
IDENTITY: Name = ("identity",)
RESULT = "result"
"""The sheet, or the fact, that a seal keeps."""
SCALE = "scale"
"""A power of two that brings the norm of the first input near 1."""


class Place(NamedTuple):
    """A tile, cut or padded with zeros to `shape`; if `transposed`, its conjugate transpose."""

    name: Name
    shape: tuple[int, int]
    transposed: bool = False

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
    transposed: bool = False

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
        return Tiled(self.grid[::-1], {(j, i): x for (i, j), x in self.names.items()}, not self.transposed)

    def with_rows(self, edges: g.Edges) -> Tiled:
        """Cut off, or padded with zeros."""
        return replace(self, grid=(edges, self.grid[1]))

    def __getitem__(self, index: tuple[int, int]) -> Place:
        (i, j), (down, across) = index, self.grid
        return Place(
            self.names.get(index, ZERO), (down[i + 1] - down[i], across[j + 1] - across[j]), self.transposed
        )

    def column(self, j: int, rows: Iterable[int] | None = None) -> list[Place]:
        return [self[i, j] for i in (self.rows if rows is None else rows)]

    def row(self, i: int) -> list[Place]:
        return [self[i, j] for j in self.cols]


class Bench(Board):
    """A board whose tiles have objects of their own, even if two are equal, so that each can be deleted."""

    def __init__(self, desk: Desk, inputs: Inputs, steps: Sequence[Done], salt: str) -> None:
        super().__init__(desk, inputs, steps)
        self._salt = salt

    def read(self, place: Place, last: bool = False) -> Matrix:
        """A copy. With `last` no other step reads the tile, and it is deleted once this step is noted."""
        if place.name == IDENTITY:
            return np.eye(*place.shape, dtype=self.dtype)
        if place.name == ZERO:
            return np.zeros(place.shape, self.dtype)
        tile, shape = (
            np.empty(self.tiles[place.name].shape, self.dtype),
            place.shape[:: -1 if place.transposed else 1],
        )
        self.read_into(place.name, tile, last)
        if tile.shape != shape:
            tile = tile[: shape[0], : shape[1]]
            tile = np.pad(tile, [(0, want - have) for want, have in zip(shape, tile.shape, strict=True)])
        return tile.conj().T if place.transposed else tile

    def read_into(self, name: Name, out: Matrix, last: bool = False) -> None:
        with phase("read"):
            self.tiles[name].read(..., out)
        if last:
            self.spent.add(self.tiles[name].digest)

    def put(self, name: Name, tile: Matrix) -> None:
        self._check_range(tile)
        with phase("write"):
            self.tiles[name] = self.new_tiles[name] = keep(tile, self.desk.scratch, (self._salt, name))

    def noted_outcome(self, note: str) -> tuple[dict[Name, Kept], Facts] | None:
        """Its tiles are checked only when they are read, since later steps may have used them up."""
        assert self.desk.scratch is not None
        if (found := read_note(self.desk.scratch, note)) is None:
            return None
        passed_on = {tile.digest: tile for tile in self.tiles.values()}
        tiles = {name: passed_on.get(x.digest, x._replace(salt=(note, name))) for name, x in found[0].items()}
        return tiles, found[1]

    def unscaled(self, values: Matrix) -> Matrix:
        with np.errstate(over="ignore"):
            self._check_range(values := values / self.number(SCALE))
        return values

    def _check_range(self, values: Matrix) -> None:
        """Only if the input's norm is near the end of the dtype's range can anything overflow."""
        limits = np.finfo(self.dtype)
        if (SCALE, 0) in self.facts and self.number(SCALE) <= 2.0 ** (2 - limits.maxexp):
            with np.errstate(invalid="ignore"):
                if not (np.abs(values) <= limits.max).all():
                    raise LinAlgError(f"the norm of a is too large for {self.dtype}: scale the input down")

    def pass_on(self, old: Name, new: Name) -> None:
        self.new_tiles[new] = self.tiles[old]

    def state(self, **facts: Any) -> None:
        for kind, fact in facts.items():
            self.note((kind, 0), fact)

    def number(self, kind: str) -> Any:
        return self.facts[kind, 0].item()
