"""Scaling, choosing and measuring matrices of tiles. Each adds its steps to a `TileDag`, under `label`.

Products are in algorithms/gemm/update.py, and triangular solves in algorithms/triangular/graph.py.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from daskblas.engine.tiles.dag import Read, TileDag
from daskblas.engine.tiles.matrix import ZERO, TileMatrix
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels.householder import Matrix
from daskblas.kernels.rotations import double
from daskblas.storage.journal import Name


def rescaled(
    dag: TileDag,
    label: str,
    a: TileMatrix,
    left: str | None = None,
    right: str | None = None,
    order: str | None = None,
    width: int | None = None,
) -> TileMatrix:
    """diag(left)·a[:, order]·diag(right), for the vectors with these labels. `width` is that of `order`."""
    out = TileMatrix(label, (a.grid[0], a.grid[1] if width is None else dag.plan.edges(width)))
    if order is None:
        indices = itertools.product(a.rows, a.cols)
        out = replace(out, names={ij: out.name(*ij) for ij in indices if a.name(*ij) != ZERO})
    for group, j in itertools.product(dag.plan.groups(len(a.rows)), out.cols):
        if rows := [i for i in group if out.name(i, j) != ZERO]:
            tiles = [x for i in rows for x in (a.row(i) if order else [a[i, j]])]
            reads = [*tiles, *filter(None, (left, right, order))]
            args = a, out, rows, j, left, right, order
            dag.add(label, _rescale, *args, reads=reads, writes=out.column(j, rows))
    return out


def _rescale(
    ctx: StepContext,
    a: TileMatrix,
    out: TileMatrix,
    rows: list[int],
    j: int,
    left: str,
    right: str,
    order: str,
) -> None:
    for i in rows:
        down, across = out.box(i, j)
        tile = _columns(ctx, a, i, _part(ctx, order, across)) if order else ctx.read(a[i, j])
        if left:
            tile *= _part(ctx, left, down)[:, None]
        if right:
            tile *= _part(ctx, right, across)
        ctx.write(out[i, j], tile)


def _columns(ctx: StepContext, a: TileMatrix, i: int, wanted: Matrix) -> Matrix:
    """These columns of row i of the tiles."""
    tile = np.empty((a[i, 0].shape[0], len(wanted)), ctx.dtype)
    for k, (start, stop) in enumerate(itertools.pairwise(a.grid[1])):
        if (here := (wanted >= start) & (wanted < stop)).any():
            tile[:, here] = ctx.read(a[i, k])[:, wanted[here] - start]
    return tile


def _part(ctx: StepContext, label: str, span: range) -> Matrix:
    """Of a vector; a number stands for all entries."""
    vector = ctx.vector(label)
    return vector if len(vector) == 1 else vector[span.start : span.stop]


def either(dag: TileDag, label: str, flag: str, if_true: TileMatrix, if_false: TileMatrix) -> TileMatrix:
    """One of two matrices whose tiles are all stored, by the number `flag`. The other need not exist."""
    out = TileMatrix(label, if_true.grid)
    new, first, second = ([x.name(*ij) for ij in out.nonzero()] for x in (out, if_true, if_false))
    dag.add(label, _choose, flag, new, first, second, reads=[*first, *second, flag], writes=new)
    return out


def _choose(ctx: StepContext, flag: str, new: list[Name], if_true: list[Name], if_false: list[Name]) -> None:
    for old, name in zip(if_true if ctx.number(flag) else if_false, new, strict=True):
        ctx.hand_on(old, name)


def column_lengths(dag: TileDag, label: str, a: TileMatrix, weights: str = "", first_row: int = 0) -> str:
    """Write the vector `label`: the lengths of the columns of diag(weights)·a, from `first_row` down."""
    for j in a.cols:
        rows = [i for i in a.rows if a.grid[0][i + 1] > first_row and a.name(i, j) != ZERO]
        reads: list[Read] = [*a.column(j, rows), *filter(None, [weights])]
        dag.add(label, _measure, label, a, rows, j, weights, first_row, reads=reads, writes=[label])
    return label


def _measure(
    ctx: StepContext, label: str, a: TileMatrix, rows: list[int], j: int, weights: str, first_row: int
) -> None:
    lengths = np.zeros(a[0, j].shape[1])
    for i in rows:
        sizes, span = double(np.abs(ctx.read(a[i, j]))), a.box(i, j)[0]
        if weights:
            sizes *= _part(ctx, weights, span)[:, None]
        sizes = sizes[max(0, first_row - span.start) :]
        largest = sizes.max(0)
        sizes /= np.where(largest, largest, 1)
        lengths = np.hypot(lengths, largest * np.linalg.norm(sizes, axis=0))
    ctx.record_part((label, j), lengths)
