"""Right-looking QR on tiles. Each panel is a TSQR: a task folds a group of tiles into the first of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.tiled import ZERO, Bench, Place, Tiled
from daskblas.engine.tiles.tiled_work import Work
from daskblas.kernels import reflectors
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import phases


class _Group(NamedTuple):
    """Rows of tiles, and their reflectors. A panel's last group has the signs of R's diagonal."""

    rows: list[int]
    packed: list[Place]
    signs: Place | None


class _Column:
    """A column of tiles that steps rewrite."""

    def __init__(self, label: str, places: list[Place]) -> None:
        self.label, self.places, self._version = label, places, 0

    def rewrite(self, rows: list[int]) -> tuple[list[tuple[Place, bool]], list[Place]]:
        """The tiles as they are, each with whether it is this column's own; and as they will be."""
        old = [(self.places[i], self.places[i].name[0] == self.label) for i in rows]
        self._version += 1
        for i in rows:
            self.places[i] = Place((self.label, self._version, i), self.places[i].shape)
        return old, [self.places[i] for i in rows]


def _joined(grid: g.Grid, columns: list[_Column], upper: bool = False) -> Tiled:
    names = {
        (i, j): column.places[i].name
        for j, column in enumerate(columns)
        for i in range(len(grid[0]) - 1)
        if i <= j or not upper
    }
    return Tiled(grid, names)


class TiledQr:
    """a = Q·`r`, with a diagonal that is not negative."""

    def __init__(self, work: Work, label: str, a: Tiled) -> None:
        self._work, self._edges, self._groups = work, a.grid[0], list[_Group]()
        columns = [_Column(f"{label} {j}", a.column(j)) for j in a.cols]
        self._panels = min(len(a.rows), len(a.cols))
        for k in range(self._panels):
            heads = list(a.rows[k:])
            while heads:
                parts = g.spans(g.coarsen(tuple(range(len(heads) + 1)), work.plan.leaf))
                for part in parts:
                    group = self._factor(label, columns[k], k, heads[part.start : part.stop], len(parts) == 1)
                    for j in a.cols[k + 1 :]:
                        # Looking ahead: the next panel's updates go before the rest.
                        self._apply(f"{label}-update", group, columns[j], True, j / len(a.cols))
                heads = [heads[part.start] for part in parts] if len(parts) > 1 else []
        self.r = _joined((min(a.grid, key=lambda edges: edges[-1]), a.grid[1]), columns, upper=True)

    def _factor(self, label: str, column: _Column, k: int, rows: list[int], last: bool) -> _Group:
        old, _ = column.rewrite(rows)
        (height, width), number = old[0][0].shape, len(self._groups)
        count = min(height, width)
        r = column.places[rows[0]] = column.places[rows[0]]._replace(shape=(count, width))
        packed = [
            Place((f"{label} reflectors", number, i), reflectors.packed_shape(x.shape[0], count))
            for i, (x, _) in enumerate(old)
        ]
        signs = Place((f"{label} signs", k), (count, 1)) if last else None
        terms = sum(reflectors.terms(x.shape[0], count, width, i == 0) for i, (x, _) in enumerate(old)) / 2
        reads, writes = [x for x, _ in old], [r, *packed, *([signs] if signs else [])]
        self._work.add(
            f"{label}-panel", _factor, old, r, packed, signs, reads=reads, writes=writes, terms=terms
        )
        self._groups.append(_Group(rows, packed, signs))
        return self._groups[-1]

    def _apply(self, label: str, group: _Group, column: _Column, adjoint: bool, turn: float) -> None:
        old, new = column.rewrite(group.rows)
        count, width = group.packed[0].shape[0], new[0].shape[1]
        heights = [x.shape[1] - reflectors.block_width(count) for x in group.packed]
        terms = sum(reflectors.terms(height, count, width, i == 0) for i, height in enumerate(heights))
        reads = [*group.packed, *(x for x, _ in old), *([group.signs] if group.signs else [])]
        self._work.add(
            label, _apply, group, old, new, adjoint, reads=reads, writes=new, terms=terms, turn=turn
        )

    def adjoint_times(self, label: str, b: Tiled) -> Tiled:
        """Qᴴ·b, for the square Q."""
        columns = [_Column(f"{label} {j}", b.column(j)) for j in b.cols]
        for group in self._groups:
            for column in columns:
                self._apply(label, group, column, True, 1)
        return _joined(b.grid, columns)

    def times(self, label: str, c: Tiled) -> Tiled:
        """Q·c, for the thin Q."""
        c = c.with_rows(self._edges)
        columns = [_Column(f"{label} {j}", c.column(j)) for j in c.cols]
        for j, column in enumerate(columns):
            for group in reversed(self._groups):
                if any(column.places[i].name != ZERO for i in group.rows):
                    self._apply(label, group, column, False, 1 - j / len(columns))
        return _joined(c.grid, columns)

    def q(self, label: str) -> Tiled:
        return self.times(label, Tiled.identity(self.r.grid[0]))


def _factor(
    bench: Bench, old: list[tuple[Place, bool]], out: Place, packed: list[Place], signs: Place | None
) -> None:
    with holding(4 * old[0][0].size * bench.dtype.itemsize):
        r, head = reflectors.factor_head(bench.read(*old[0]))
        bench.put(packed[0].name, head)
        del head
        for source, place in zip(old[1:], packed[1:], strict=True):
            bench.put(place.name, reflectors.factor_below(r, bench.read(*source)))
        if signs is not None:
            turns = phases(r.diagonal())[:, None]
            bench.put(signs.name, turns)
            r = np.triu(r * turns.conj())
            np.fill_diagonal(r, np.abs(r.diagonal()))
        bench.put(out.name, r)


def _apply(
    bench: Bench, group: _Group, old: list[tuple[Place, bool]], new: list[Place], adjoint: bool
) -> None:
    backend, top = current_backend(), np.ascontiguousarray(bench.read(*old[0]))
    signs = bench.read(group.signs) if group.signs else np.ones((0, 1))
    if not adjoint:
        top[: len(signs)] *= signs
    nbytes = 2 * top.nbytes + group.packed[0].size * top.itemsize
    with holding(nbytes), backend.resident(top) as head:
        for i in range(len(old))[:: 1 if adjoint else -1]:
            if i == 0:
                reflectors.reflect(backend, bench.read(group.packed[0]), head, None, adjoint)
                continue
            tile = np.ascontiguousarray(bench.read(*old[i]))
            with backend.resident(tile) as below:
                reflectors.reflect(backend, bench.read(group.packed[i]), head, below, adjoint)
            bench.put(new[i].name, tile)
    if adjoint:
        top[: len(signs)] *= signs.conj()
    bench.put(new[0].name, top)
