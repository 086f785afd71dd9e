"""What the steps of an LU in several bands do on a worker.

Sheet "factor" holds L and U, packed, in pivoted order. Tile ("below", i, j) is column j of L for the rows of
band i that are left after it. Fact ("order", j) lists the winners of column j.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.board import SHEET, Board
from daskblas.engine.tiles.given import Given, copy_rows, gather
from daskblas.errors import LinAlgError
from daskblas.kernels import tournament, triangles
from daskblas.operands.expression import Operand

_LARGEST_MULTIPLIER = 1000  # partial pivoting keeps them within 1, and tournaments within about 10

Rows = NDArray[np.intp]
Node = tuple[int, int]


@dataclass(frozen=True, repr=False)
class LuJob:
    a: Given
    bands: g.Edges
    cols: g.Edges

    def column(self, j: int) -> range:
        return range(self.cols[j], self.cols[j + 1])


class _Band:
    """Which rows of a band are left when each column up to `stop` begins."""

    def __init__(self, board: Board, job: LuJob, i: int, stop: int) -> None:
        self._first = job.bands[i]
        self._won_at = np.full(job.bands[i + 1] - self._first, stop)
        for j in range(stop):
            rows = board.facts["order", j] - self._first
            self._won_at[rows[(rows >= 0) & (rows < len(self._won_at))]] = j

    def left_at(self, j: int) -> Rows:
        return self._first + np.flatnonzero(self._won_at >= j)


def _factor(board: Board, job: LuJob) -> Operand:
    return board.operand(board.sheet(SHEET, (job.cols, job.cols)), (job.cols[-1],) * 2)


def _pick(board: Board, name: tuple[Any, ...], held: Rows, wanted: Rows, out: NDArray[Any]) -> None:
    """Copy into `out`, which is for the rows `wanted`, those of them that a tile of the rows `held` has."""
    _, places, rows = np.intersect1d(wanted, held, assume_unique=True, return_indices=True)
    if np.array_equal(held, wanted):
        board.tiles[name].read(..., out)
    elif len(rows):
        tile = board.tiles[name].whole()
        with holding(tile.nbytes):
            copy_rows(tile, rows, out, places)


def given_rows(board: Board, job: LuJob, rows: Rows, name: tuple[Any, ...]) -> Any:
    def fill(box: g.Box, out: NDArray[Any]) -> None:
        gather(job.a.unchecked(board), job.bands, rows, box[1], out)
        if np.isnan(norm := triangles.frobenius(out)):
            gather(job.a.fill(board), job.bands, rows, box[1], out)  # which says where
        board.note(("norm", *name), norm)

    return fill


def finite(tile: NDArray[Any]) -> NDArray[Any]:
    if np.isnan(triangles.frobenius(tile)):
        raise LinAlgError("the factors of a overflow: scale it down")
    return tile


def update(board: Board, job: LuJob, i: int, j: int, part: range) -> None:
    """A[rows, j] − L[rows, part]·U[part, j] for the rows of band i that are left; then the best of them."""
    band, cols = _Band(board, job, i, part.stop), job.column(j)
    rows = band.left_at(part.stop)

    def below(box: g.Box, out: NDArray[Any]) -> None:
        k = job.cols.index(box[1].start)
        _pick(board, ("below", i, k), band.left_at(k + 1), rows, out)

    def so_far(box: g.Box, out: NDArray[Any]) -> None:
        _pick(board, ("sum", i, j), band.left_at(part.start), rows, out)

    sides = board.operand(below, (len(rows), job.cols[-1])), _factor(board, job).transpose((1, 0))
    start = so_far if part.start else given_rows(board, job, rows, (0, i, j))
    panels = job.cols[part.start : part.stop + 1] if len(rows) else ()
    tile = board.subtract(start, *sides, (range(len(rows)), cols), panels)
    with holding(tile.nbytes):
        if part.stop < j:
            board.put(("sum", i, j), tile)
            return
        board.put(("updated", i, j), tile)
        if len(rows) > len(cols):
            _enter(board, j, (0, i), rows, tile)
        else:
            board.new_tiles["entry", j, 0, i] = board.new_tiles["updated", i, j]
            board.note(("entry", j, 0, i), rows)


def _enter(board: Board, j: int, node: Node, rows: Rows, tile: NDArray[Any]) -> None:
    best = tournament.play(tile)[0] if len(tile) > tile.shape[1] else slice(None)
    board.put(("entry", j, *node), tile[best])
    board.note(("entry", j, *node), rows[best])


def crown(board: Board, j: int, rows: Rows, factors: NDArray[Any]) -> None:
    board.put((SHEET, j, j), finite(factors))
    board.note(("order", j), rows)
    board.note(("diagonal", j), factors.diagonal())


def play(board: Board, job: LuJob, j: int, players: list[Node], node: Node | None) -> None:
    """One round of the tournament; the final, if it has no `node`."""
    rows = np.concatenate([board.facts["entry", j, *player] for player in players])
    tile = np.concatenate([board.get("entry", j, *player) for player in players])
    with holding(tile.nbytes):
        if node is not None:
            _enter(board, j, node, rows, tile)
        else:
            best, factors = tournament.play(tile)
            crown(board, j, rows[best], factors)


def divide(board: Board, job: LuJob, i: int, j: int) -> None:
    """L[rows, j] for the rows of band i that did not win."""
    band = _Band(board, job, i, j + 1)
    rows = band.left_at(j + 1)
    tile = np.empty((len(rows), len(job.column(j))), board.dtype)
    with holding(tile.nbytes):
        _pick(board, ("updated", i, j), band.left_at(j), rows, tile)
        if len(rows) and not tournament.multipliers(tile, board.get(SHEET, j, j)) <= _LARGEST_MULTIPLIER:
            raise LinAlgError(
                f"a is singular to working precision in columns {job.cols[j]} to {job.cols[j + 1] - 1}, "
                "or too small there, and no stable pivots were found"
            )
        board.put(("below", i, j), tile)


def gather_left(board: Board, job: LuJob, j: int, k: int) -> None:
    """L[j, k]: what the winners of column j had in column k."""
    rows = board.facts["order", j]
    tile = np.empty((len(rows), len(job.column(k))), board.dtype)
    with holding(tile.nbytes):
        for i in range(len(job.bands) - 1):
            _pick(board, ("below", i, k), _Band(board, job, i, k + 1).left_at(k + 1), rows, tile)
        board.put((SHEET, j, k), tile)


def row(board: Board, job: LuJob, j: int, k: int) -> None:
    """U[j, k] = L[j, j]⁻¹·(A[winners, k] − L[j, :j]·U[:j, k])."""
    factor, start = _factor(board, job), given_rows(board, job, board.facts["order", j], (1, j, k))
    box = job.column(j), job.column(k)
    tile = board.subtract(start, factor, factor.transpose((1, 0)), box, job.cols[: j + 1])
    diagonal = board.get(SHEET, j, j)
    with holding(tile.nbytes + diagonal.nbytes):
        triangles.trsm(tile, diagonal, left=True, lower=True, unit=True)
        board.put((SHEET, j, k), finite(tile))
