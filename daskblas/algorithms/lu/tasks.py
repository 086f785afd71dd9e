"""The steps of an LU in several bands of rows, and what both forms of LU share.

The matrix `FACTOR` holds L and U, packed, in pivoted order. Tile ("below", i, j) is column j of L for the
rows of band i that are left after it. Vector ("order", j) lists the pivot rows of column j. The tile and the
vector ("entry", j, *node) are the candidates for those at a node of the tournament: their values and rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.gemm.update import updated
from daskblas.algorithms.lu import tournament
from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.inputs import InputMatrix, copy_rows, gather
from daskblas.engine.tiles.matrix import FACTOR, TileMatrix
from daskblas.engine.tiles.store import Fill, StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles

_LARGEST_MULTIPLIER = 1000  # partial pivoting keeps them within 1, and tournaments within about 10

Rows = NDArray[np.intp]
Node = tuple[int, int]


@dataclass(frozen=True, repr=False)
class LuJob:
    a: InputMatrix
    bands: g.Edges
    cols: g.Edges

    @cached_property
    def factor(self) -> TileMatrix:
        return TileMatrix(FACTOR, (self.cols, self.cols))

    def column(self, j: int) -> range:
        return range(self.cols[j], self.cols[j + 1])


class _Band:
    """Which rows of a band are left when each column up to `stop` begins."""

    def __init__(self, ctx: StepContext, job: LuJob, i: int, stop: int) -> None:
        self._first = job.bands[i]
        self._won_at = np.full(job.bands[i + 1] - self._first, stop)
        for j in range(stop):
            rows = ctx.vectors["order", j] - self._first
            self._won_at[rows[(rows >= 0) & (rows < len(self._won_at))]] = j

    def left_at(self, j: int) -> Rows:
        return self._first + np.flatnonzero(self._won_at >= j)


def _pick(ctx: StepContext, name: tuple[Any, ...], held: Rows, wanted: Rows, out: NDArray[Any]) -> None:
    """Copy into `out`, which is for the rows `wanted`, those of them that a tile of the rows `held` has."""
    _, places, rows = np.intersect1d(wanted, held, assume_unique=True, return_indices=True)
    if np.array_equal(held, wanted):
        ctx.tiles[name].read(..., out)
    elif len(rows):
        tile = ctx.tiles[name].whole()
        with holding(tile.nbytes):
            copy_rows(tile, rows, out, places)


def given_rows(ctx: StepContext, job: LuJob, rows: Rows, name: tuple[Any, ...]) -> Fill:
    """Reads these rows of the input, whatever the rows of the box, and records their norm under `name`."""

    def fill(box: g.Box, out: NDArray[Any]) -> None:
        gather(job.a.unchecked(ctx), job.bands, rows, box[1], out)
        if np.isnan(norm := triangles.frobenius(out)):
            gather(job.a.fill(ctx), job.bands, rows, box[1], out)  # which says where
        ctx.record_part(("norm", *name), norm)

    return fill


def finite(tile: NDArray[Any]) -> NDArray[Any]:
    if np.isnan(triangles.frobenius(tile)):
        raise LinAlgError("the factors of a overflow: scale it down")
    return tile


def update(ctx: StepContext, job: LuJob, i: int, j: int, part: range) -> None:
    """A[rows, j] − L[rows, part]·U[part, j] for the rows of band i that are left; then the best of them."""
    band, cols = _Band(ctx, job, i, part.stop), job.column(j)
    rows = band.left_at(part.stop)

    def below(box: g.Box, out: NDArray[Any]) -> None:
        k = job.cols.index(box[1].start)
        _pick(ctx, ("below", i, k), band.left_at(k + 1), rows, out)

    def so_far(box: g.Box, out: NDArray[Any]) -> None:
        _pick(ctx, ("sum", i, j), band.left_at(part.start), rows, out)

    sides = ctx.operand(below, (len(rows), job.cols[-1])), ctx.matrix(job.factor)
    start = so_far if part.start else given_rows(ctx, job, rows, (0, i, j))
    panels = job.cols[part.start : part.stop + 1] if len(rows) else ()
    tile = updated(ctx, start, *sides, (range(len(rows)), cols), panels)
    with holding(tile.nbytes):
        if part.stop < j:
            ctx.write(("sum", i, j), tile)
            return
        ctx.write(("updated", i, j), tile)
        if len(rows) > len(cols):
            _write_candidates(ctx, j, (0, i), rows, tile)
        else:
            ctx.hand_on(("updated", i, j), ("entry", j, 0, i))
            ctx.record_part(("entry", j, 0, i), rows)


def _write_candidates(ctx: StepContext, j: int, node: Node, rows: Rows, tile: NDArray[Any]) -> None:
    best = tournament.choose_pivots(tile)[0] if len(tile) > tile.shape[1] else slice(None)
    ctx.write(("entry", j, *node), tile[best])
    ctx.record_part(("entry", j, *node), rows[best])


def write_diagonal(ctx: StepContext, j: int, rows: Rows, factors: NDArray[Any]) -> None:
    """Write the pivot `rows` of column j, and their packed L and U."""
    ctx.write((FACTOR, j, j), finite(factors))
    ctx.record_part(("order", j), rows)
    ctx.record_part(("diagonal", j), factors.diagonal())


def merge_candidates(ctx: StepContext, job: LuJob, j: int, children: list[Node], node: Node | None) -> None:
    """One round of the tournament; the final, if it has no `node`."""
    rows = np.concatenate([ctx.vectors["entry", j, *child] for child in children])
    tile = np.concatenate([ctx.read(("entry", j, *child)) for child in children])
    with holding(tile.nbytes):
        if node is not None:
            _write_candidates(ctx, j, node, rows, tile)
        else:
            best, factors = tournament.choose_pivots(tile)
            write_diagonal(ctx, j, rows[best], factors)


def lower_panel(ctx: StepContext, job: LuJob, i: int, j: int) -> None:
    """L[rows, j] for the rows of band i that are no pivots yet."""
    band = _Band(ctx, job, i, j + 1)
    rows = band.left_at(j + 1)
    tile = np.empty((len(rows), len(job.column(j))), ctx.dtype)
    with holding(tile.nbytes):
        _pick(ctx, ("updated", i, j), band.left_at(j), rows, tile)
        if len(rows) and not tournament.multipliers(tile, ctx.read((FACTOR, j, j))) <= _LARGEST_MULTIPLIER:
            raise LinAlgError(
                f"a is singular to working precision in columns {job.cols[j]} to {job.cols[j + 1] - 1}, "
                "or too small there, and no stable pivots were found"
            )
        ctx.write(("below", i, j), tile)


def gather_left(ctx: StepContext, job: LuJob, j: int, k: int) -> None:
    """L[j, k]: what the pivot rows of column j had in column k."""
    rows = ctx.vectors["order", j]
    tile = np.empty((len(rows), len(job.column(k))), ctx.dtype)
    with holding(tile.nbytes):
        for i in range(len(job.bands) - 1):
            _pick(ctx, ("below", i, k), _Band(ctx, job, i, k + 1).left_at(k + 1), rows, tile)
        ctx.write((FACTOR, j, k), tile)


def upper_tile(ctx: StepContext, job: LuJob, j: int, k: int) -> None:
    """U[j, k] = L[j, j]⁻¹·(A[pivot rows, k] − L[j, :j]·U[:j, k])."""
    factor, start = ctx.matrix(job.factor), given_rows(ctx, job, ctx.vectors["order", j], (1, j, k))
    box = job.column(j), job.column(k)
    tile = updated(ctx, start, factor, factor, box, job.cols[: j + 1])
    diagonal = ctx.read((FACTOR, j, j))
    with holding(tile.nbytes + diagonal.nbytes):
        triangles.trsm(tile, diagonal, left=True, lower=True, unit=True)
        ctx.write((FACTOR, j, k), finite(tile))
