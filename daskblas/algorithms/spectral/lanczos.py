"""The eigenpairs at one end of a Hermitian matrix's spectrum, by restarted block Lanczos.

Each pass multiplies the matrix by a narrow block. One task then keeps the best vectors and their last change,
as LOBPCG does, and tests their residuals. The passes after convergence do nothing.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskblas.cluster.calls import report_residual_of_task
from daskblas.core import grid as g
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.tiles.dag import Read, TileDag, Written
from daskblas.engine.tiles.matrix import TileGroup, TileMatrix, TileRef
from daskblas.engine.tiles.store import SCALE, StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels import rotations
from daskblas.kernels.reflectors import add_product
from daskblas.kernels.triangles import flops

MOST_PASSES = 300
FOUND, VALUES = "lanczos found", "lanczos values"
_BLOCK = ("lanczos", "block")
_BLOCKS_IN_A_STEP = 24
_TOLERANCE, _LOOSEST = 16, 48  # times ε and the norm


def lanczos_bytes(n: int, width: int, item_bytes: int) -> int:
    return _BLOCKS_IN_A_STEP * (n + 8 * width) * width * item_bytes


def block_width(count: int) -> int:
    return count + max(16, count // 2)


@dataclass(frozen=True, repr=False)
class _LanczosJob:
    """`wanted` counts from the largest eigenvalue of `sign` times the matrix, in the order of the result."""

    vectors: TileMatrix
    wanted: range
    sign: int
    bands: int

    @property
    def count(self) -> int:
        return max(self.wanted) + 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.vectors.grid[0][-1], block_width(self.count)


def extreme_eigenvectors(
    dag: TileDag, a: TileMatrix, subset: range, tasks: int, must_converge: bool
) -> TileMatrix:
    """They exist, and so does the vector `VALUES`, only if the number `FOUND` is true."""
    n = a.grid[0][-1]
    bands = g.spans(g.coarsen(tuple(range(len(a.rows) + 1)), g.ceil_div(len(a.rows), tasks)))
    out = TileMatrix("lanczos vectors", (a.grid[0], dag.plan.edges(len(subset))))
    if subset.stop < n - subset.start:
        job = _LanczosJob(out, subset, -1, len(bands))
    else:
        job = _LanczosJob(out, range(n - 1 - subset.start, n - 1 - subset.stop, -1), 1, len(bands))
    block, width = TileRef(_BLOCK, job.shape), job.shape[1]
    memory = lanczos_bytes(n, width, dag.dtype.itemsize)
    dag.add("lanczos-start", _start, job, writes=[block], memory=memory)
    rows = [[a.row(i) for i in band] for band in bands]
    of_a = [dag.access(*itertools.chain(*band)) for band in rows]
    heights = [a.grid[0][band.stop] - a.grid[0][band.start] for band in bands]
    parts = [TileRef(("lanczos", "part", i), (height, width)) for i, height in enumerate(heights)]
    # The state is the block, a basis of two blocks and its image. Reading the parts adds one more block.
    old_state, new_state = (TileGroup(_BLOCK, count * block.size, count) for count in (6, 5))
    found: list[Written] = [FOUND, VALUES, *(tile.name for tile in out.nonzero().values())]
    for number in dag.rounds(MOST_PASSES, until=FOUND):
        for i, part in enumerate(parts):
            # Y[band] = A[band, :]·X
            reads: list[Read] = [block, of_a[i]]
            options = dict[str, Any](terms=part.size * n, memory=memory, affinity=(i + 0.5) / len(parts))
            dag.add("lanczos-product", _multiply, job, i, rows[i], reads=reads, writes=[part], **options)
        # The Ritz vectors in the span of the basis and X; the next X spans their residuals.
        step = _improve, job, must_converge and number + 1 == MOST_PASSES
        reads, writes = [old_state, *(part.name for part in parts)], [new_state, *found]
        dag.add("lanczos-ritz", *step, reads=reads, writes=writes, terms=_terms(job), memory=memory)
    return out


def _terms(job: _LanczosJob) -> int:
    return 40 * job.shape[0] * job.shape[1] ** 2


def _start(ctx: StepContext, job: _LanczosJob) -> None:
    random = np.random.default_rng(0).standard_normal(job.shape)
    ctx.write(_BLOCK, np.linalg.qr(random)[0].astype(ctx.dtype))


def _multiply(ctx: StepContext, job: _LanczosJob, number: int, rows: list[list[TileRef]]) -> None:
    block, parts = ctx.read(_BLOCK), []
    with holding(3 * block.nbytes + rows[0][0].size * block.itemsize):
        for row in rows:
            parts.append(np.zeros((row[0].shape[0], job.shape[1]), ctx.dtype))
            for place, span in zip(row, g.spans(job.vectors.grid[0]), strict=True):
                add_product(parts[-1], ctx.read(place), block[span.start : span.stop])
        ctx.write(("lanczos", "part", number), np.vstack(parts) * (job.sign * ctx.number(SCALE)))


def _improve(ctx: StepContext, job: _LanczosJob, must_converge: bool) -> None:
    def taken(*name: object) -> np.ndarray:
        return ctx.read(("lanczos", *name), last=True)

    count, width = job.count, job.shape[1]
    basis, image = taken("block"), np.vstack([taken("part", i) for i in range(job.bands)])
    if ("lanczos", "basis") in ctx.tiles:
        basis, image = np.hstack([taken("basis"), basis]), np.hstack([taken("image"), image])
    norm, before = ctx.vectors.get(("lanczos limits", 0), (0.0, math.inf))
    with holding(4 * basis.nbytes), phase("kernel"):
        values, coefficients = rotations.ritz_restart(basis, image, width)
        basis, image = basis @ coefficients, image @ coefficients
        # What rounding leaves of the residuals inside the basis, no further pass can remove.
        residuals = image[:, :width] - basis @ (basis.conj().T @ image[:, :width])
        norm = max(norm, float(np.abs(values).max()))
        error = float(np.linalg.norm(rotations.double(residuals[:, :count]), 2))
        error /= float(np.finfo(ctx.dtype).eps) * norm or 1
    current_meter().add(flops=flops(ctx.dtype, _terms(job)))
    unit = float(np.finfo(ctx.dtype).eps)
    report_residual_of_task(error * unit, _LOOSEST * unit)  # relative to the matrix's norm
    found = error <= _TOLERANCE or before <= error <= _LOOSEST
    ctx.record_part((FOUND, 0), found)
    ctx.record_part(("lanczos limits", 0), [norm, error])
    if found:
        ctx.record_part((VALUES, 0), ctx.unscaled(job.sign * values[job.wanted]))
        vectors = basis[:, job.wanted]
        for index, tile in job.vectors.nonzero().items():
            ctx.write(tile, vectors[g.within(job.vectors.box(*index), g.whole(vectors.shape))])
    elif must_converge:
        raise LinAlgError(
            f"the {count} eigenpairs did not converge in {MOST_PASSES} passes: their neighbours lie too "
            "close, so ask for more of them, or for all"
        )
    else:
        ctx.write(("lanczos", "basis"), basis)
        ctx.write(("lanczos", "image"), image)
        with phase("kernel"):
            block = rotations.extension(basis, residuals)
        ctx.write(_BLOCK, block)
