"""The steps of Cholesky. Indices are those of L, but a tile is worked on as it is stored, to save a copy.

The names of the three public steps are their labels, under which notes are stored.
"""

from __future__ import annotations

import math

import numpy as np

from daskblas.algorithms.gemm.update import updated
from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.store import StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.kernels.householder import Matrix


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
    return updated(ctx, start, left, right.transpose((1, 0)), box, panels, diagonal=i == j)


def update(ctx: StepContext, a: InputMatrix, factor: TileMatrix, i: int, j: int, part: range) -> None:
    tile = _summed(ctx, a, factor, i, j, part)
    with holding(tile.nbytes):
        ctx.write(("sum", i, j), tile)


def potrf(ctx: StepContext, a: InputMatrix, factor: TileMatrix, i: int, j: int, part: range) -> None:
    tile = _summed(ctx, a, factor, i, j, part)
    with holding(tile.nbytes):
        lower = tile.T if factor.transposed and j == 0 else tile
        if minor := triangles.potrf(lower):
            raise not_definite(a, factor.grid[0][j] + minor)
        ctx.write(factor[j, j], lower.T if factor.transposed else lower)


def trsm(ctx: StepContext, a: InputMatrix, factor: TileMatrix, i: int, j: int, part: range) -> None:
    tile, upper = _summed(ctx, a, factor, i, j, part), factor.transposed
    diagonal = ctx.read(factor.name(j, j))
    with holding(tile.nbytes + diagonal.nbytes):
        triangles.trsm(tile, np.conjugate(diagonal, out=diagonal).T, left=upper, lower=upper)
        ctx.write(factor[i, j], tile)
