"""Products inside the steps of a tile DAG. They run through the same code as the tasks of `matmul`."""

from __future__ import annotations

import itertools

from daskblas.algorithms.gemm.tasks import GemmJob, TileSpec, multiply
from daskblas.core import grid as g
from daskblas.core.meter import phase
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.matrix import ZERO, TileMatrix
from daskblas.engine.tiles.store import Fill, StepContext
from daskblas.kernels.buffers import recycled
from daskblas.kernels.gemm import GemmKernel
from daskblas.kernels.householder import Matrix
from daskblas.operands.expression import Operand


def updated(
    ctx: StepContext,
    start: Fill | None,
    left: Operand,
    right: Operand,
    box: g.Box,
    panels: g.Edges,
    alpha: float = -1,
    diagonal: bool = False,
) -> Matrix:
    """start[box] + alpha · left[rows, panels]·right[panels, columns], streamed one panel at a time.

    With no `start`, the sum begins at zero. With `diagonal`, `right` is the adjoint of `left` and only the
    lower triangle is summed.
    """
    rows, cols = box
    if start and len(panels) < 2:
        total = recycled(g.shape_of(box), ctx.dtype)
        with phase("read"):
            start(box, total)
        return total
    c = ctx.operand(start, (rows.stop, cols.stop)) if start else None
    hermitian = diagonal and ctx.dtype.kind == "c"
    kernel, right = GemmKernel(ctx.dtype, alpha), right.transpose((1, 0))
    job = GemmJob(left, right, c, kernel, 1, hermitian, (0, 1), True, ctx.store.lanes)
    spec = TileSpec((), (rows,), (cols,), g.outline((rows,)), diagonal)
    return multiply(job, spec, (panels,), {}, True, None)[0]


def product(
    dag: TileDag, label: str, a: TileMatrix, b: TileMatrix, start: TileMatrix | None = None, alpha: float = 1
) -> TileMatrix:
    """Add the steps for start + alpha · a·b. Tiles of zeros at either end of a sum are left out."""
    out = TileMatrix(label, (a.grid[0], b.grid[1]))
    start = start or TileMatrix.zeros(out.grid)
    for rows, j in itertools.product(dag.plan.groups(len(a.rows)), out.cols):
        reads, terms = [], 0
        for i in rows:
            # out[i, j] = start[i, j] + alpha · Σ a[i, k]·b[k, j]
            pairs = [(a[i, k], b[k, j]) for k in _nonzero_terms(a, b, i, j)]
            reads += [start[i, j], *itertools.chain(*pairs)]
            terms += sum(x.size * y.shape[1] for x, y in pairs)
        args = a, b, start, out, rows, j, alpha
        dag.add(label, _multiply, *args, reads=reads, writes=out.column(j, rows), terms=terms)
    return out


def _nonzero_terms(a: TileMatrix, b: TileMatrix, i: int, j: int) -> range:
    found = [k for k in a.cols if ZERO not in (a.name(i, k), b.name(k, j))]
    return range(found[0], found[-1] + 1) if found else range(0)


def _multiply(
    ctx: StepContext,
    a: TileMatrix,
    b: TileMatrix,
    start: TileMatrix,
    out: TileMatrix,
    rows: range,
    j: int,
    alpha: float,
) -> None:
    for i in rows:
        part = _nonzero_terms(a, b, i, j)
        panels = a.grid[1][part.start : part.stop + 1]
        tile = updated(ctx, ctx.fill(start), ctx.matrix(a), ctx.matrix(b), out.box(i, j), panels, alpha)
        ctx.write(out[i, j], tile)
