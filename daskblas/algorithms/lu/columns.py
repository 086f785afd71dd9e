"""Left-looking LU with partial pivoting, for when a step can hold a whole column of tiles.

A column is read once. It goes through the row exchanges and the elimination of each earlier one, which
leaves its tiles of U, and LAPACK factors the rest. All eliminations but the last can run ahead.

Tile ("below", k) is L under the diagonal, with its rows as column k left them: later columns use it as it
is, and it is sorted at the end. Vector ("moved", k) lists the rows that column k moved, in their new order.
"""

from __future__ import annotations

import itertools
import math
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
from daskblas.kernels.buffers import padded_length, recycled
from daskblas.kernels.dispatch import current_backend
from daskblas.storage.journal import Name
from daskblas.storage.lanes import prefetched


def lu_by_columns(dag: TileDag, job: LuJob) -> None:
    factor, n = job.factor, job.cols[-1]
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
            dag.add(*step, reads=reads, writes=writes, terms=terms, index=(j, link), turn=turn, recycles=True)
    for k in factor.cols[:-1]:
        # All but the last tile of L[k + 1 :, k] can be sorted while one worker ends the last column.
        unsorted, later = below[k], factor.rows[k + 1 :]
        for link, part in enumerate(split_sum(len(later), dag.plan.lookahead[:1])):
            rows = later[part.start : part.stop]
            rest = TileRef(("unsorted", k), (n - job.cols[rows.stop], unsorted.shape[1]))
            writes = [TileGroup(("L", k), factor[rows, k].size, len(rows)), rest]
            sort, reads = ("sort", _sort, job, k, unsorted.name, rows), [unsorted, *moved[k : rows.stop]]
            dag.add(*sort, reads=reads, writes=writes, index=(k, *[link] * (rows != later)), turn=1)
            unsorted = rest


def _order(ctx: StepContext, job: LuJob, part: range) -> NDArray[np.intp]:
    """Where each row stood before the exchanges of these columns."""
    order = np.arange(job.cols[-1])
    for k in part:
        rows, moved = order[job.cols[k] :], ctx.vectors["moved", k]
        rows[np.sort(moved)] = rows[moved]
    return order


def _advance(ctx: StepContext, job: LuJob, j: int, part: range) -> None:
    """Take column j through the eliminations of `part`, and factor it if they are its last."""
    n, cols, first = job.cols[-1], job.column(j), job.cols[part.start]
    # Every step asks for the same size, so that it gets the memory of the one before.
    width, [widest] = current_backend().row_length(len(cols), ctx.dtype), g.largest((job.cols,))
    space, spare = recycled((2, n * max(width, padded_length(widest, ctx.dtype))), ctx.dtype)
    padded = _shaped(space, (n - first, width))
    with holding(2 * padded.nbytes):
        with phase("read"):
            start = ctx.tile_fill("sum", j) if first else given_rows(ctx, job, np.arange(n), (j,))
            start((range(first, n), cols), padded[:, : len(cols)])
        if part:
            _eliminate(ctx, job, part, padded, len(cols), spare)
        for k in part:
            upper = padded[job.cols[k] - first : job.cols[k + 1] - first, : len(cols)]
            ctx.write((FACTOR, k, j), finite(_compact(ctx, upper, spare)))
        rest = padded[job.cols[part.stop] - first :, : len(cols)]
        if part.stop < j:
            ctx.write(("sum", j), _compact(ctx, rest, spare))
            return
        packed, order = triangles.getrf(rest)
        with holding(packed.nbytes):
            ctx.record_part(("moved", j), order[order != np.arange(len(order))].astype(np.int32))
            pivots = _order(ctx, job, range(j + 1))[cols.start : cols.stop]
            write_diagonal(ctx, j, pivots, _compact(ctx, packed[: len(cols)], spare))
            ctx.write(("below", j), _compact(ctx, packed[len(cols) :], spare))


def _shaped(flat: NDArray[Any], shape: g.Shape) -> NDArray[Any]:
    return flat[: math.prod(shape)].reshape(shape)


def _compact(ctx: StepContext, values: NDArray[Any], spare: NDArray[Any]) -> NDArray[Any]:
    """A copy in C order, to be written: in `spare`, unless the store would keep it."""
    copy = _shaped(spare, values.shape) if ctx.store.scratch else np.empty(values.shape, values.dtype)
    copy[...] = values
    return copy


def _eliminate(
    ctx: StepContext, job: LuJob, part: range, padded: NDArray[Any], width: int, spare: NDArray[Any]
) -> None:
    """The column stays on the back end, while the earlier ones stream past."""
    backend, first = current_backend(), job.cols[part.start]
    stored = ((ctx.tiles[FACTOR, k, k].whole(), ctx.tiles["below", k].whole()) for k in part)
    with prefetched(stored) as multipliers, backend.resident(padded) as column:
        for k in part:
            (diagonal, below), rows = next(multipliers), column[job.cols[k] - first :]
            upper, lower = rows[: len(diagonal), :width], rows[len(diagonal) :, :width]
            with holding(2 * (diagonal.nbytes + below.nbytes)):  # the next ones are on their way
                backend.laswp(rows, ctx.vectors["moved", k], spare)
                triangles.trsm(upper, diagonal, left=True, lower=True, unit=True)
                with backend.working(triangles.flops(ctx.dtype, lower.size * len(upper))):
                    backend.gemm(lower, backend.put(below), upper.T, -1)
            del diagonal, below


def _sort(ctx: StepContext, job: LuJob, k: int, name: Name, later: range) -> None:
    """L[later, k], and what lies under it: the tile `name`, with the exchanges of those columns."""
    places, unsorted = _order(ctx, job, later) - job.cols[later.start], ctx.lend(name)
    with holding(2 * unsorted.nbytes):
        for j in later:
            ctx.write((FACTOR, j, k), unsorted[places[job.cols[j] : job.cols[j + 1]]])
        ctx.write(("unsorted", k), unsorted[places[job.cols[later.stop] :]])
