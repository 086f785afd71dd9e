"""Left-looking LU with partial pivoting, for when a step can hold a whole column of tiles.

A column is read once. It goes through the row exchanges and the elimination of each earlier one, which
leaves its tiles of U, and LAPACK factors the rest. All eliminations but the last can run ahead.

Tile ("below", k) is L under the diagonal, with its rows as column k left them: later columns use it as it
is, and it is sorted at the end. Vector ("moved", k) lists the rows that column k moved, in their new order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.lu.tasks import LuJob, finite, given_rows, write_diagonal
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.tiles.dag import Read, TileDag, Written
from daskblas.engine.tiles.matrix import FACTOR, Access, TileGroup, TileRef
from daskblas.engine.tiles.plan import split_sum
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels import triangles
from daskblas.kernels.buffers import padding
from daskblas.kernels.reflectors import add_product
from daskblas.storage.lanes import prefetched


def lu_by_columns(dag: TileDag, job: LuJob) -> None:
    factor, n, count = job.factor, job.cols[-1], len(job.cols) - 1
    below = [TileRef(("below", k), (n - job.cols[k + 1], len(job.column(k)))) for k in factor.cols]
    moved = [("moved", k) for k in factor.cols]
    # The entries of L in the first columns of tiles, with their whole diagonal tiles.
    entries = [0, *itertools.accumulate((n - x.start) * len(x) for x in g.spans(job.cols))]
    for j in factor.cols:
        width, turn = len(job.column(j)), j / len(job.cols)
        column: Read = job.a.region((range(n), job.column(j)))
        for link, part in enumerate(split_sum(j, dag.plan.lookahead)):
            # U[k, j] = L[k, k]⁻¹·A[k, j], and A[k + 1 :, j] −= L[k + 1 :, k]·U[k, j]
            lower = dag.store.reading_cost(entries[part.stop] - entries[part.start], 2 * len(part))
            upper = TileGroup(("U", j), factor[part, j].size, len(part))
            reads = [column, *moved[: part.stop], Access(cost=lower)]
            terms = upper.size * (n - (job.cols[part.start] + job.cols[part.stop]) / 2)
            column = rest = TileRef(("sum", j), (n - job.cols[part.stop], width))
            label, writes = "eliminate", list[Written]([upper, rest])
            if part.stop == j:
                # P·A[j:, j] = L[j:, j]·U[j, j]
                label, writes = "column", [upper, factor[j, j], below[j], moved[j]]
                terms += triangles.lu_terms(*rest.shape)
            step = label, _advance, job, j, part
            dag.add(*step, reads=reads, writes=writes, terms=terms, index=(j, link), turn=turn)
    for k in factor.cols[:-1]:
        tiles = TileGroup(("L", k), below[k].size, count - k - 1)
        dag.add("sort", _sort, job, k, reads=[below[k], *moved[k:]], writes=[tiles], index=(k,), turn=1)


def _exchange(rows: NDArray[Any], moved: NDArray[Any]) -> None:
    rows[np.sort(moved)] = rows[moved]


def _order(ctx: StepContext, job: LuJob, part: range) -> NDArray[np.intp]:
    """Where each row stood before the exchanges of these columns."""
    order = np.arange(job.cols[-1])
    for k in part:
        _exchange(order[job.cols[k] :], ctx.vectors["moved", k])
    return order


def _advance(ctx: StepContext, job: LuJob, j: int, part: range) -> None:
    """Take column j through the eliminations of `part`, and factor it if they are its last."""
    n, cols, first, item = job.cols[-1], job.column(j), job.cols[part.start], ctx.dtype.itemsize
    tile = np.empty((n - first, len(cols) + padding(len(cols) * item) // item), ctx.dtype)[:, : len(cols)]
    with holding(tile.nbytes):
        with phase("read"):
            start = ctx.tile_fill("sum", j) if first else given_rows(ctx, job, np.arange(n), (j,))
            start((range(first, n), cols), tile)
        with prefetched(_multipliers(ctx, part)) as multipliers:
            for k in part:
                _eliminate(ctx, k, j, tile[job.cols[k] - first :], *next(multipliers))
        rest = tile[job.cols[part.stop] - first :]
        if part.stop < j:
            ctx.write(("sum", j), rest.copy())
            return
        packed, order = triangles.getrf(rest)
    del tile, rest
    with holding(2 * packed.nbytes):
        ctx.record_part(("moved", j), order[order != np.arange(len(order))].astype(np.int32))
        write_diagonal(ctx, j, _order(ctx, job, range(j + 1))[cols.start : cols.stop], packed[: len(cols)])
        ctx.write(("below", j), packed[len(cols) :])


def _multipliers(ctx: StepContext, part: range) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    for k in part:
        yield ctx.tiles[FACTOR, k, k].whole(), ctx.tiles["below", k].whole()


def _eliminate(
    ctx: StepContext, k: int, j: int, rows: NDArray[Any], diagonal: NDArray[Any], below: NDArray[Any]
) -> None:
    upper, lower = rows[: len(diagonal)], rows[len(diagonal) :]
    with holding(2 * (diagonal.nbytes + below.nbytes + upper.nbytes)):  # the next ones are on their way
        _exchange(rows, ctx.vectors["moved", k])
        triangles.trsm(upper, diagonal, left=True, lower=True, unit=True)
        ctx.write((FACTOR, k, j), finite(upper.copy()))  # a view would keep the whole column alive
        add_product(lower, below, upper, -1)


def _sort(ctx: StepContext, job: LuJob, k: int) -> None:
    """L[k + 1 :, k], with the exchanges of the later columns."""
    later = range(k + 1, len(job.cols) - 1)
    places = _order(ctx, job, later) - job.cols[k + 1]
    with phase("read"):
        below = ctx.tiles["below", k].whole()
    with holding(2 * below.nbytes):
        for j in later:
            ctx.write((FACTOR, j, k), below[places[job.cols[j] : job.cols[j + 1]]])
