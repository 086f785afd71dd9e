"""Cholesky for GPUs: a step keeps a whole block of tiles on the device, while earlier columns stream past.

So a tile of the input crosses the bus once each way, and the host only copies. Indices are those of L, and a
tile is worked on as it is stored.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from daskblas.algorithms.cholesky.plan import BlockPlan
from daskblas.algorithms.cholesky.tasks import not_definite, stored_box
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.tiles.dag import Read, TileDag
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels import triangles
from daskblas.kernels.backend import Array
from daskblas.kernels.dispatch import current_backend
from daskblas.operands.rings import ring_for
from daskblas.storage.lanes import prefetched


def cholesky_in_blocks(dag: TileDag, plan: BlockPlan, a: InputMatrix, factor: TileMatrix) -> None:
    blocks, edges = g.spans(plan.blocks), plan.cols
    for (across, cols), (down, rows) in itertools.combinations_with_replacement(enumerate(blocks), 2):
        # L[rows, cols]·L[cols, cols]ᴴ = A[rows, cols] − L[rows, :cols]·L[cols, :cols]ᴴ
        own = _lower(rows, cols)
        reads: list[Read] = [a.region(*(stored_box(factor, i, j) for i, j in own))]
        reads += [factor[i, range(cols.start)] for i in {*rows, *cols}]
        reads += [factor[ij] for ij in _lower(cols, cols) if rows != cols]
        terms = sum(
            factor[i, j].size * (edges[j] + (edges[j + 1] - edges[j]) / (6 if i == j else 2)) for i, j in own
        )
        turn = (across * len(blocks) + down) / len(blocks) ** 2
        step = "block", _factor_block, a, factor, rows, cols
        dag.add(
            *step,
            reads=reads,
            writes=[factor[ij] for ij in own],
            terms=terms,
            index=(down, across),
            turn=turn,
        )


def _lower(rows: range, cols: range) -> list[tuple[int, int]]:
    return [(i, j) for j in cols for i in rows if i >= j]


def _factor_block(ctx: StepContext, a: InputMatrix, factor: TileMatrix, rows: range, cols: range) -> None:
    backend, upper, own = current_backend(), factor.transposed, _lower(rows, cols)

    def earlier(k: int) -> list[int]:
        """The tiles of column k that the block needs and does not make. Those beside `cols` come first."""
        return (
            list(dict.fromkeys([*cols, *rows]))
            if k < cols.start
            else [j for j in cols[k - cols.start :] if rows != cols]
        )

    def subtract(i: int, left: Array, right: dict[int, Array]) -> None:
        """A[i, j] −= L[i, k]·L[j, k]ᴴ, for each j in `right`."""
        for j in (j for j in right if j <= i):
            x, y = (right[j].conj().T, left.T) if upper else (left, right[j].conj())
            with backend.working(triangles.flops(ctx.dtype, tiles[i, j].size * x.shape[1])):
                backend.gemm(tiles[i, j], x, y, -1)

    arriving = (ctx.tiles[factor.name(i, k)].whole() for k in range(cols.stop) for i in earlier(k))
    nbytes = (4 + (len(own) + len(cols)) * (not backend.is_device)) * factor[0, 0].size * ctx.dtype.itemsize
    with holding(nbytes):
        tiles = dict(_loaded(ctx, a, factor, own))
    with holding(nbytes), prefetched(arriving) as on_host:
        stream = map(backend.put, on_host)
        norms = [_norm(ctx, a, factor, ij, tile) for ij, tile in tiles.items()]
        ctx.record_part(("norm", *own[0]), math.sqrt(2) * math.hypot(*norms))
        for _ in range(cols.start):
            right = {j: next(stream) for j in cols}
            for i in rows:
                subtract(i, right[i] if i in right else next(stream), right)
        for k in cols:
            column = {j: next(stream) for j in earlier(k)}
            for i in (i for i in rows if i >= k):
                column[i] = tile = tiles.pop((i, k))
                if i > k:
                    triangles.trsm(tile, column[k].conj().T, left=upper, lower=upper)
                    subtract(i, tile, {j: column[j] for j in cols if k < j <= i})
                elif minor := triangles.potrf(tile.T if upper else tile):
                    raise not_definite(a, factor.grid[0][k] + minor)
                ctx.write(factor[i, k], backend.get(tile))
                if i not in cols:
                    del column[i]


def _loaded(
    ctx: StepContext, a: InputMatrix, factor: TileMatrix, own: list[tuple[int, int]]
) -> Iterator[tuple[tuple[int, int], Array]]:
    """The input's tiles on the back end, which evaluates all but the triangles on the diagonal."""
    backend, boxes = current_backend(), {(i, j): stored_box(factor, i, j) for i, j in own}
    ring = ring_for(a.operand, list(boxes.values()), ctx.dtype, 2, backend)

    def read(box: g.Box) -> Array:
        if box[0] != box[1]:
            return ring.read(box, ctx.inputs, ctx.store.lanes)
        a.unchecked(ctx)(box, triangle := np.empty(g.shape_of(box), ctx.dtype))
        return triangle

    with prefetched(map(read, boxes.values())) as arriving:
        for i, j in own:
            with backend.working(0):  # the copy must have ended before its buffer's next turn
                tile = backend.put(next(arriving)) if i == j else next(arriving).copy()
            yield (i, j), tile


def _norm(ctx: StepContext, a: InputMatrix, factor: TileMatrix, index: tuple[int, int], tile: Array) -> float:
    """The host looks only at NaN, or where squares overflow, or vanish on the diagonal."""
    backend, flat = current_backend(), tile.reshape(1, -1)
    with backend.working(0), np.errstate(all="ignore"):
        norm = math.sqrt(abs(backend.get(flat.conj() @ flat.T).item()))
    is_small = norm < float(np.finfo(ctx.dtype).tiny) ** 0.25
    if (is_small and index[0] == index[1]) or not math.isfinite(norm):
        with phase("read"):
            a.fill(ctx)(stored_box(factor, *index), values := np.empty(tile.shape, ctx.dtype))
        return triangles.frobenius(values)
    return norm
