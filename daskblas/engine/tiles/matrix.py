"""What a step can declare that it reads or writes. These are names and sizes, and hold no values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, overload

from dask.task_spec import TaskRef

from daskblas.core import grid as g
from daskblas.core.summary import Cost
from daskblas.operands.expression import Operand
from daskblas.storage.journal import Name

ZERO: Name = ("zero",)
IDENTITY: Name = ("identity",)
"""With `ZERO`, the names of tiles that no step writes and that cost nothing to read."""
FACTOR, RESULT = "factor", "result"
"""The labels under which Cholesky and LU, and the decompositions, leave their matrix."""


class TileRef(NamedTuple):
    """A tile, cut or padded with zeros to `shape`; if `transposed`, its conjugate transpose."""

    name: Name
    shape: tuple[int, int]
    transposed: bool = False

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


class TileGroup(NamedTuple):
    """Tiles that one step writes, under one name. `size`, their entries in all, may be an estimate."""

    name: Name
    size: float
    tiles: int = 1


class TileRun(NamedTuple):
    """The tiles name(k) for k in `part`, along one `line`. However many, they add few edges to the graph.

    No step may write them again.
    """

    line: Hashable
    name: Callable[[int], Name]
    part: range
    size: float = 0


class Access(NamedTuple):
    """Reads that are already worked out: the steps to wait for, the cost, and the boxes of inputs."""

    steps: Sequence[TaskRef] = ()
    cost: Cost = Cost()
    regions: Sequence[tuple[Operand, g.Box]] = ()


@dataclass(frozen=True)
class TileMatrix:
    """A matrix that `grid` cuts into tiles. `a[i, j]` is a tile, and `a[i, range(j)]` a run of stored ones.

    >>> a = TileMatrix("a", ((0, 4, 6), (0, 3)))
    >>> a.adjoint[0, 1]
    TileRef(name=('a', 1, 0), shape=(3, 2), transposed=True)
    """

    label: str
    grid: g.Grid
    names: Mapping[tuple[int, int], Name] | None = None
    """The tiles that are not zero, by their index before any transposition. By default (label, i, j)."""
    transposed: bool = False
    upper: bool = False
    """Whether the tiles below the diagonal are zero, before any transposition."""

    @classmethod
    def identity(cls, edges: g.Edges) -> TileMatrix:
        return cls("identity", (edges, edges), {(i, i): IDENTITY for i in range(len(edges) - 1)})

    @classmethod
    def zeros(cls, grid: g.Grid) -> TileMatrix:
        return cls("zero", grid, {})

    @property
    def shape(self) -> g.Shape:
        return g.lengths(self.grid)

    @property
    def is_wide(self) -> bool:
        return self.shape[0] < self.shape[1]

    @property
    def rows(self) -> range:
        return range(len(self.grid[0]) - 1)

    @property
    def cols(self) -> range:
        return range(len(self.grid[1]) - 1)

    @property
    def adjoint(self) -> TileMatrix:
        return replace(self, grid=self.grid[::-1], transposed=not self.transposed)

    @property
    def as_stored(self) -> TileMatrix:
        return self.adjoint if self.transposed else self

    def with_rows(self, edges: g.Edges) -> TileMatrix:
        """Cut off, or padded with zeros."""
        names = self.names or {(i, j): tile.name for (i, j), tile in self.nonzero().items()}
        return replace(self, grid=(edges, self.grid[1]), names=names)

    def box(self, i: int, j: int) -> g.Box:
        return g.part(self.grid, (i, j))

    def name(self, i: int, j: int) -> Name:
        index = (j, i) if self.transposed else (i, j)
        if self.names is not None:
            return self.names.get(index, ZERO)
        return ZERO if self.upper and index[0] > index[1] else (self.label, *index)

    @overload
    def __getitem__(self, index: tuple[int, int]) -> TileRef: ...
    @overload
    def __getitem__(self, index: tuple[int, range] | tuple[range, int]) -> TileRun: ...
    def __getitem__(self, index: Any) -> TileRef | TileRun:
        (i, j), (down, across) = index, self.grid
        if isinstance(i, range):
            size = (down[i.stop] - down[i.start]) * (across[j + 1] - across[j])
            return TileRun((self.label, not self.transposed, j), lambda k: self.name(k, j), i, size)
        if isinstance(j, range):
            size = (down[i + 1] - down[i]) * (across[j.stop] - across[j.start])
            return TileRun((self.label, self.transposed, i), partial(self.name, i), j, size)
        return TileRef(self.name(i, j), (down[i + 1] - down[i], across[j + 1] - across[j]), self.transposed)

    def row(self, i: int) -> list[TileRef]:
        return [self[i, j] for j in self.cols]

    def column(self, j: int, rows: Iterable[int] | None = None) -> list[TileRef]:
        return [self[i, j] for i in (self.rows if rows is None else rows)]

    def nonzero(self) -> dict[tuple[int, ...], TileRef]:
        """The tiles that are not zero, as they are stored."""
        stored = self.as_stored
        indices = g.indices(stored.grid) if self.names is None else self.names
        return {(i, j): tile for i, j in indices if (tile := stored[i, j]).name != ZERO}
