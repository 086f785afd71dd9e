"""Left-looking LU with partial pivoting, for when a step can hold a whole column of tiles.

A column is read once. It goes through the row exchanges and the elimination of each earlier one, which
leaves its tiles of U, and LAPACK factors the rest. All eliminations but the last can run ahead.

Tile ("below", k) is L under the diagonal, with its rows as column k left them: later columns use it as it
is, and it is sorted at the end. Fact ("moved", k) lists the rows that column k moved, in their new order.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from dask.task_spec import TaskRef
from numpy.typing import NDArray

from daskblas.algorithms.lu.tasks import LuJob, crown, finite, given_rows
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.tiles.board import SHEET, Board
from daskblas.engine.tiles.plan import links
from daskblas.engine.tiles.stages import Steps
from daskblas.kernels import triangles
from daskblas.kernels.buffers import padding
from daskblas.storage.lanes import prefetched


def add_columns(steps: Steps, job: LuJob) -> None:
    panels: list[TaskRef] = []
    for j in range(len(job.cols) - 1):
        so_far: list[TaskRef] = []
        for link, part in enumerate(links(j, steps.plan.lookahead)):
            so_far = [_add_part(steps, job, j, link, part, [*so_far, *panels[: part.stop]])]
        panels += so_far
    n, widths = job.cols[-1], list(map(len, g.spans(job.cols)))
    for k, width in enumerate(widths[:-1]):
        cost = steps.moved([(n - job.cols[k + 1], width)])
        cost += steps.moved(((height, width) for height in widths[k + 1 :]), written=True)
        steps.add("sort", (k,), 1, cost, _sort, job, k, after=panels[k:])


def _add_part(steps: Steps, job: LuJob, j: int, link: int, part: range, after: list[TaskRef]) -> TaskRef:
    n, width, rest = job.cols[-1], len(job.column(j)), job.cols[-1] - job.cols[part.stop]
    earlier = [(n - job.cols[k + 1], len(job.column(k))) for k in part]
    cost = steps.work(sum((rows + depth / 2) * depth * width for rows, depth in earlier))
    cost += steps.moved([*earlier, *((depth, depth) for _, depth in earlier)])
    cost += steps.moved([(n - job.cols[part.start], width)] * bool(link))
    cost += steps.moved(((depth, width) for _, depth in earlier), written=True)
    if last := part.stop == j:
        cost += steps.work(triangles.lu_terms(rest, width))
    cost += steps.moved([(width, width), (rest - width, width)] if last else [(rest, width)], written=True)
    reads = () if link else job.a.reads((range(n), job.column(j)))
    label, turn = "column" if last else "eliminate", j / len(job.cols)
    return steps.add(label, (j, link), turn, cost, _advance, job, j, part, after=after, reads=reads)


def _exchange(rows: NDArray[Any], moved: NDArray[Any]) -> None:
    rows[np.sort(moved)] = rows[moved]


def _order(board: Board, job: LuJob, part: range) -> NDArray[np.intp]:
    """Where each row stood before the exchanges of these columns."""
    order = np.arange(job.cols[-1])
    for k in part:
        _exchange(order[job.cols[k] :], board.facts["moved", k])
    return order


def _advance(board: Board, job: LuJob, j: int, part: range) -> None:
    """Take column j through the eliminations of `part`, and factor it if they are its last."""
    n, cols, first, item = job.cols[-1], job.column(j), job.cols[part.start], board.dtype.itemsize
    tile = np.empty((n - first, len(cols) + padding(len(cols) * item) // item), board.dtype)[:, : len(cols)]
    with holding(tile.nbytes):
        with phase("read"):
            start = board.tile("sum", j) if first else given_rows(board, job, np.arange(n), (j,))
            start((range(first, n), cols), tile)
        with prefetched(_multipliers(board, part)) as multipliers:
            for k in part:
                _eliminate(board, k, j, tile[job.cols[k] - first :], *next(multipliers))
        rest = tile[job.cols[part.stop] - first :]
        if part.stop < j:
            board.put(("sum", j), rest.copy())
            return
        packed, order = triangles.getrf(rest)
    del tile, rest
    with holding(2 * packed.nbytes):
        board.note(("moved", j), order[order != np.arange(len(order))].astype(np.int32))
        crown(board, j, _order(board, job, range(j + 1))[cols.start : cols.stop], packed[: len(cols)])
        board.put(("below", j), packed[len(cols) :])


def _multipliers(board: Board, part: range) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    for k in part:
        yield board.tiles[SHEET, k, k].whole(), board.tiles["below", k].whole()


def _eliminate(
    board: Board, k: int, j: int, rows: NDArray[Any], diagonal: NDArray[Any], below: NDArray[Any]
) -> None:
    """U[k, j] = L[k, k]⁻¹·A[k, j], and A[k + 1 :, j] −= L[k + 1 :, k]·U[k, j]."""
    upper, lower = rows[: len(diagonal)], rows[len(diagonal) :]
    with holding(2 * (diagonal.nbytes + below.nbytes + upper.nbytes)):  # the next ones are on their way
        _exchange(rows, board.facts["moved", k])
        triangles.trsm(upper, diagonal, left=True, lower=True, unit=True)
        board.put((SHEET, k, j), finite(upper.copy()))  # a view would keep the whole column alive
        triangles.subtract(lower, below, upper)


def _sort(board: Board, job: LuJob, k: int) -> None:
    """L[k + 1 :, k], with the exchanges of the later columns."""
    later = range(k + 1, len(job.cols) - 1)
    places = _order(board, job, later) - job.cols[k + 1]
    with phase("read"):
        below = board.tiles["below", k].whole()
    with holding(2 * below.nbytes):
        for j in later:
            board.put((SHEET, j, k), below[places[job.cols[j] : job.cols[j + 1]]])
