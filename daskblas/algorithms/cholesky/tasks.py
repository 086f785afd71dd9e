"""The steps of Cholesky. Indices are those of L, but a tile is worked on as it is stored, to save a copy.

The names of the three public steps are their labels, under which notes are stored.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from daskblas.algorithms.gemm.update import updated
from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import TileMatrix, TileRef
from daskblas.engine.tiles.store import StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.kernels.buffers import recycled
from daskblas.kernels.householder import Matrix
from daskblas.storage.journal import Name
from daskblas.storage.lanes import prefetched


def stored_box(factor: TileMatrix, i: int, j: int) -> g.Box:
    return factor.box(j, i) if factor.transposed else factor.box(i, j)


def not_definite(a: InputMatrix, order: int) -> LinAlgError:
    return LinAlgError(f"{a.name} is not positive definite: its leading minor of order {order} is not")


def _summed(ctx: StepContext, a: InputMatrix, factor: TileMatrix, i: int, j: int, part: range) -> Matrix:
    """The sum so far, or A[i, j], less L[i, part]·L[j, part]ᴴ.

    On the diagonal only a lower triangle is summed, so an upper one is transposed, unless j is 0.
    """

    def given(box: g.Box, out: Matrix) -> None:
        a.fill(ctx)(box, out.T if factor.transposed and i == j > 0 else out)
        ctx.record_part(("norm", i, j), math.sqrt(2) * triangles.frobenius(out))

    stored = ctx.matrix(factor.as_stored)
    rows = stored.transpose((1, 0)) if factor.transposed else stored
    left, right = (rows.conjugate(), rows) if factor.transposed and i > j else (rows, rows.conjugate())
    start = ctx.tile_fill("sum", i, j) if part.start else given
    box, panels = stored_box(factor, i, j), factor.grid[1][part.start : part.stop + 1]
    sum_from = partial(
        updated, ctx, left=left, right=right.transpose((1, 0)), box=box, panels=panels, diagonal=i == j
    )
    if part.start or not part or all(x.is_local for x in a.operand.sources):
        return sum_from(start)

    def arriving() -> Iterator[Matrix]:
        given(box, tile := recycled(g.shape_of(box), ctx.dtype))
        yield tile

    # A[i, j] crosses a link while the products are summed.
    with holding(g.size_of(box) * ctx.dtype.itemsize), prefetched(arriving()) as tiles:
        total = sum_from(None)
        total += next(tiles)
    return total


def _write(ctx: StepContext, name: TileRef | Name, tile: Matrix) -> None:
    """The store would make its copy in C order in fresh memory."""
    if not tile.flags.c_contiguous:
        np.copyto(copy := recycled(tile.shape, tile.dtype), tile)
        tile = copy
    ctx.write(name, tile)


def update(ctx: StepContext, a: InputMatrix, factor: TileMatrix, i: int, j: int, part: range) -> None:
    tile = _summed(ctx, a, factor, i, j, part)
    with holding(tile.nbytes):
        _write(ctx, ("sum", i, j), tile)


def potrf(ctx: StepContext, a: InputMatrix, factor: TileMatrix, i: int, j: int, part: range) -> None:
    tile = _summed(ctx, a, factor, i, j, part)
    with holding(tile.nbytes):
        lower = tile.T if factor.transposed and j == 0 else tile
        if minor := triangles.potrf(lower):
            raise not_definite(a, factor.grid[0][j] + minor)
        _write(ctx, factor[j, j], lower.T if factor.transposed else lower)


def trsm(ctx: StepContext, a: InputMatrix, factor: TileMatrix, i: int, j: int, part: range) -> None:
    tile, upper = _summed(ctx, a, factor, i, j, part), factor.transposed
    diagonal = ctx.lend(factor.name(j, j))
    with holding(tile.nbytes + diagonal.nbytes):
        triangles.trsm(tile, diagonal.conj().T, left=upper, lower=upper)
        _write(ctx, factor[i, j], tile)
