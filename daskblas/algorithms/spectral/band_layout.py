"""Where the reduction to a band keeps what: its panels, its classes of tiles, and their pieces.

Whatever has a row for each of the matrix's is stored in *pieces*, one for each class of tiles.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskblas.core import grid as g
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.store import SCALE, StepContext
from daskblas.kernels.householder import Matrix
from daskblas.storage.journal import Name

Share = tuple[tuple[int, int], ...]
"""The pairs of classes, of row and of column, whose tiles one task has."""


class Panel(NamedTuple):
    rows: range
    """Of its strip."""
    width: int
    below: range
    """The rows of the strip that are factored, and of V."""

    @property
    def reflectors(self) -> int:
        return min(self.width, len(self.below))


@dataclass(frozen=True, repr=False)
class BandJob:
    """The matrix is Hermitian, or else not wide. Then even panels are of columns, and odd ones of rows."""

    label: str
    shape: g.Shape
    side: int
    b: int
    classes: int
    hermitian: bool

    @property
    def panels(self) -> int:
        blocks = g.ceil_div(self.shape[1], self.b)
        return blocks if self.hermitian else 2 * blocks - 1

    def panel(self, h: int) -> Panel:
        (m, n), b = self.shape, self.b
        if self.hermitian:
            return Panel(range(h * b, n), min(b, n - h * b), range(min(n, (h + 1) * b), n))
        rows = range((h + 1) // 2 * b, n if h % 2 else m)
        return Panel(rows, b if h % 2 else min(b, n - rows.start), rows)

    def is_flipped(self, h: int) -> bool:
        """Whether the M of pass h is the adjoint of the stored tiles."""
        return not self.hermitian and h % 2 == 0

    def name(self, word: str, *numbers: int) -> Name:
        return f"{self.label} {word}", *numbers

    def kind_of(self, row: int) -> int:
        return row // self.side % self.classes

    def span(self, rows: range, i: int) -> range:
        """Those of `rows` that are in tile i."""
        return range(max(rows.start, i * self.side), min(rows.stop, (i + 1) * self.side))

    def spans(self, rows: range, kind: int) -> dict[int, range]:
        """By tile, those of `rows` that are in a class."""
        first, side = rows.start // self.side, self.side
        tiles = range(first + (kind - first) % self.classes, g.ceil_div(rows.stop, side), self.classes)
        return {i: self.span(rows, i) for i in tiles if rows}

    def places(self, rows: range, kind: int) -> dict[int, slice]:
        """By tile, where those rows are in a piece. They count from its end, as a piece may begin earlier."""
        spans = self.spans(rows, kind)
        edges = [0, *itertools.accumulate(map(len, spans.values()))]
        return {
            i: slice(x - edges[-1], y - edges[-1] or None)
            for i, x, y in zip(spans, edges, edges[1:], strict=False)
        }

    def kinds(self, rows: range) -> list[int]:
        """The classes that have any of `rows`."""
        tiles = range(rows.start // self.side, g.ceil_div(rows.stop, self.side))
        return sorted(i % self.classes for i in tiles[: self.classes] if rows)


class Input(NamedTuple):
    """The matrix before the first pass. It is to be multiplied by `SCALE` unless it `is_scaled`."""

    tiles: TileMatrix
    is_scaled: bool
    is_used_up: bool

    def read(self, ctx: StepContext, i: int, j: int, last: bool) -> Matrix:
        tile = np.ascontiguousarray(ctx.read(self.tiles[i, j], last and self.is_used_up))
        return tile if self.is_scaled else np.multiply(tile, ctx.number(SCALE), out=tile)


def rows_of(job: BandJob, rows: range, kind: int) -> Iterator[tuple[slice, slice]]:
    """For each tile of a class, its place among `rows` and in a piece."""
    for span, place in zip(job.spans(rows, kind).values(), job.places(rows, kind).values(), strict=True):
        yield slice(span.start - rows.start, span.stop - rows.start), place


def joined(ctx: StepContext, job: BandJob, word: str, h: int, rows: range, last: bool = False) -> Matrix:
    """The pieces of one name, as a matrix with these rows."""
    whole = None
    for kind in job.kinds(rows):
        piece = ctx.lend(job.name(word, h, kind), last)
        whole = np.empty((len(rows), piece.shape[1]), ctx.dtype) if whole is None else whole
        for own, place in rows_of(job, rows, kind):
            whole[own] = piece[place]
    assert whole is not None
    return whole


def write_pieces(ctx: StepContext, job: BandJob, word: str, h: int, rows: range, whole: Matrix) -> None:
    for kind in job.kinds(rows):
        parts = [whole[own] for own, _ in rows_of(job, rows, kind)]
        ctx.write(
            job.name(word, h, kind),
            np.concatenate(parts, out=np.empty((sum(map(len, parts)), whole.shape[1]), ctx.dtype)),
        )
