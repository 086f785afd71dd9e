"""The eigenpairs at one end of a Hermitian matrix's spectrum, by restarted block Lanczos.

Each pass multiplies the matrix by a narrow block. One task then keeps the best vectors and their last change,
as LOBPCG does, and tests their residuals. The passes after convergence do nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from daskblas.cluster.calls import report_residual_of_task
from daskblas.core import grid as g
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.tiles.dag import Read, TileDag, Written
from daskblas.engine.tiles.matrix import TileGroup, TileMatrix, TileRef
from daskblas.engine.tiles.plan import StepTimes
from daskblas.engine.tiles.store import SCALE, StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels import rotations
from daskblas.kernels.reflectors import add_product
from daskblas.kernels.triangles import flops
from daskblas.storage.journal import Name

MOST_PASSES = 300
_FEWEST_PASSES = 16
_NARROWEST_PASS = 128  # with fewer columns, a pass takes as long, since it must read the matrix
FOUND, VALUES = "lanczos found", "lanczos values"
_BLOCK = ("lanczos", "block")
_BLOCKS_IN_A_STEP = 24
_TOLERANCE, _LOOSEST = 16, 48  # times ε and the norm


def lanczos_bytes(n: int, width: int, item_bytes: int) -> int:
    return _BLOCKS_IN_A_STEP * (n + 8 * width) * width * item_bytes


def block_width(count: int) -> int:
    return count + max(16, count // 2)


def width_for(subset: range, n: int) -> int:
    return block_width(min(subset.stop, n - subset.start))


def is_narrow(subset: range, n: int) -> bool:
    """Whether these pairs lie so near an end that the iteration is worth while."""
    return 8 * width_for(subset, n) <= n


def passes_worth_trying(subset: range, n: int, times: StepTimes) -> int:
    """For a dense matrix: as many as take the time of a reduction, which then takes over; or none."""
    width = width_for(subset, n)
    passes = min(MOST_PASSES, 2 * n // (3 * max(width, _NARROWEST_PASS)))
    fits = lanczos_bytes(n, width, times.item_bytes) <= times.machine.memory
    return passes if fits and is_narrow(subset, n) and passes >= _FEWEST_PASSES else 0


def part_name(number: int) -> Name:
    return "lanczos", "part", number


@dataclass(frozen=True, repr=False)
class LanczosJob:
    """`wanted` counts from the largest eigenvalue of `sign` times the matrix, in the order of the result."""

    vectors: TileMatrix
    wanted: range
    sign: int
    parts: int
    adds_parts: bool
    """Whether the parts of a product are terms of a sum, rather than bands of rows."""

    @property
    def count(self) -> int:
        return max(self.wanted) + 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.vectors.grid[0][-1], block_width(self.count)

    @property
    def terms(self) -> int:
        """Of one Ritz step."""
        return 40 * self.shape[0] * self.shape[1] ** 2

    @property
    def results(self) -> list[Written]:
        return [VALUES, *(tile.name for tile in self.vectors.nonzero().values())]


def job_for(dag: TileDag, n: int, subset: range, parts: int, adds_parts: bool = False) -> LanczosJob:
    out = TileMatrix("lanczos vectors", (dag.plan.edges(n), dag.plan.edges(len(subset))))
    if subset.stop < n - subset.start:
        return LanczosJob(out, subset, -1, parts, adds_parts)
    return LanczosJob(out, range(n - 1 - subset.start, n - 1 - subset.stop, -1), 1, parts, adds_parts)


def extreme_eigenvectors(dag: TileDag, a: TileMatrix, subset: range, tasks: int) -> TileMatrix:
    """They exist, and so does the vector `VALUES`, only if the number `FOUND` is true."""
    n = a.grid[0][-1]
    bands = g.spans(g.coarsen(tuple(range(len(a.rows) + 1)), g.ceil_div(len(a.rows), tasks)))
    job = job_for(dag, n, subset, len(bands))
    memory = lanczos_bytes(*job.shape, dag.dtype.itemsize)
    rows = [[a.row(i) for i in band] for band in bands]
    of_a = [dag.access(*itertools.chain(*band)) for band in rows]
    heights = [a.grid[0][band.stop] - a.grid[0][band.start] for band in bands]
    parts = [TileRef(part_name(i), (height, job.shape[1])) for i, height in enumerate(heights)]

    def add_products(block: TileRef) -> list[TileRef]:
        for i, part in enumerate(parts):
            # Y[band] = A[band, :]·X
            reads: list[Read] = [block, of_a[i]]
            options = dict[str, Any](terms=part.size * n, memory=memory, affinity=(i + 0.5) / len(parts))
            dag.add("lanczos-product", _multiply, job, i, rows[i], reads=reads, writes=[part], **options)
        return parts

    add_passes(dag, job, add_products, dag.plan.passes)
    return job.vectors


def add_passes(
    dag: TileDag, job: LanczosJob, add_products: Callable[[TileRef], list[TileRef]], passes: int | None = None
) -> None:
    """`add_products` adds the steps that multiply a block, and gives the parts that they write.

    With no number of `passes` it takes the most, and raises if they are too few.
    """
    block, memory = TileRef(_BLOCK, job.shape), lanczos_bytes(*job.shape, dag.dtype.itemsize)
    dag.add("lanczos-start", _start, job, writes=[block], memory=memory)
    # The state is the block, a basis of two blocks and its image. Reading the parts adds one more block.
    old_state, new_state = (TileGroup(_BLOCK, count * block.size, count) for count in (6, 5))
    for number in dag.rounds(passes or MOST_PASSES, until=FOUND):
        parts = add_products(block)
        # The Ritz vectors in the span of the basis and X; the next X spans their residuals.
        step = _improve, job, not passes and number + 1 == MOST_PASSES
        reads: list[Read] = [old_state, *(part.name for part in parts)]
        writes = [new_state, FOUND, *job.results]
        dag.add("lanczos-ritz", *step, reads=reads, writes=writes, terms=job.terms, memory=memory)


def first_block(job: LanczosJob, dtype: np.dtype[Any]) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(0).standard_normal(job.shape))[0].astype(dtype)


def _start(ctx: StepContext, job: LanczosJob) -> None:
    ctx.write(_BLOCK, first_block(job, ctx.dtype))


def _multiply(ctx: StepContext, job: LanczosJob, number: int, rows: list[list[TileRef]]) -> None:
    block, parts = ctx.read(_BLOCK), []
    with holding(3 * block.nbytes + rows[0][0].size * block.itemsize):
        for row in rows:
            parts.append(np.zeros((row[0].shape[0], job.shape[1]), ctx.dtype))
            for place, span in zip(row, g.spans(job.vectors.grid[0]), strict=True):
                add_product(parts[-1], ctx.read(place), block[span.start : span.stop])
        ctx.write(part_name(number), np.vstack(parts) * (job.sign * ctx.number(SCALE)))


class Ritz(NamedTuple):
    """The Ritz vectors are the first columns of `basis`, and `image` is the matrix times that."""

    values: np.ndarray
    basis: np.ndarray
    image: np.ndarray
    residuals: np.ndarray
    limits: tuple[float, float]
    """The norm of the matrix, as far as it is known, and that of the residuals over ε times it."""
    is_found: bool


def ritz_step(job: LanczosJob, basis: np.ndarray, image: np.ndarray, limits: Any) -> Ritz:
    (norm, before), width = limits, job.shape[1]
    with holding(4 * basis.nbytes), phase("kernel"):
        values, coefficients = rotations.ritz_restart(basis, image, width)
        basis, image = basis @ coefficients, image @ coefficients
        # What rounding leaves of the residuals inside the basis, no further pass can remove.
        residuals = image[:, :width] - basis @ (basis.conj().T @ image[:, :width])
        norm = max(norm, float(np.abs(values).max()))
        error = float(np.linalg.norm(rotations.double(residuals[:, : job.count]), 2))
        error /= float(np.finfo(basis.dtype).eps) * norm or 1
    current_meter().add(flops=flops(basis.dtype, job.terms))
    unit = float(np.finfo(basis.dtype).eps)
    report_residual_of_task(error * unit, _LOOSEST * unit)  # relative to the matrix's norm
    return Ritz(
        values, basis, image, residuals, (norm, error), error <= _TOLERANCE or before <= error <= _LOOSEST
    )


def write_results(ctx: StepContext, job: LanczosJob, ritz: Ritz) -> None:
    ctx.record_part((VALUES, 0), ctx.unscaled(job.sign * ritz.values[job.wanted]))
    vectors = ritz.basis[:, job.wanted]
    for index, tile in job.vectors.nonzero().items():
        ctx.write(tile, vectors[g.within(job.vectors.box(*index), g.whole(vectors.shape))])


def not_converged(job: LanczosJob) -> LinAlgError:
    return LinAlgError(
        f"the {job.count} eigenpairs did not converge in {MOST_PASSES} passes: their neighbours lie too "
        "close, so ask for more of them, or for all"
    )


def _improve(ctx: StepContext, job: LanczosJob, must_converge: bool) -> None:
    def taken(*name: object) -> np.ndarray:
        return ctx.read(("lanczos", *name), last=True)

    basis, parts = taken("block"), (taken("part", i) for i in range(job.parts))
    image = reduce(np.add, parts) if job.adds_parts else np.vstack(list(parts))
    if ("lanczos", "basis") in ctx.tiles:
        basis, image = np.hstack([taken("basis"), basis]), np.hstack([taken("image"), image])
    ritz = ritz_step(job, basis, image, ctx.vectors.get(("lanczos limits", 0), (0.0, math.inf)))
    del basis, image
    ctx.record_part((FOUND, 0), ritz.is_found)
    ctx.record_part(("lanczos limits", 0), ritz.limits)
    if ritz.is_found:
        write_results(ctx, job, ritz)
    elif must_converge:
        raise not_converged(job)
    else:
        ctx.write(("lanczos", "basis"), ritz.basis)
        ctx.write(("lanczos", "image"), ritz.image)
        with phase("kernel"):
            block = rotations.extension(ritz.basis, ritz.residuals)
        ctx.write(_BLOCK, block)
