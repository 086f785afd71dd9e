"""The steps of iterative refinement. Random right-hand sides are refined beside b's.

Those estimate the condition number. They also keep a singular matrix from passing because b is in its range.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from daskblas.algorithms.triangular import band_tasks, tasks
from daskblas.algorithms.triangular.band_tasks import BandJob
from daskblas.algorithms.triangular.tasks import PROBES, SOLUTION
from daskblas.core import grid as g
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.steps import FAILED
from daskblas.engine.tiles.store import StepContext, StepOutput
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.kernels.backend import HOST
from daskblas.kernels.householder import Matrix
from daskblas.storage.journal import store_tile
from daskblas.storage.lanes import prefetched

MOST_ROUNDS = 12
"""With more, a factorisation in double precision would be about as quick."""
ENDED, REFINED = "ended", "refined"
ITERATE, _RIGHT = ("iterate",), ("right-hand sides",)
_IN_CACHE = 2**16  # elements


@dataclass(frozen=True, repr=False)
class RefinementJob:
    a: InputMatrix
    b: InputMatrix
    factors: BandJob
    parts: int


def start(ctx: StepContext, job: RefinementJob) -> None:
    if (FAILED, 0) in ctx.vectors:
        ctx.record(ended=True)
        return
    n, k = job.b.operand.shape
    b = np.empty((n, k + PROBES), ctx.dtype)
    with phase("read"):
        job.b.unchecked(ctx)(g.whole((n, k)), b[:, :k])
    tasks.fill_probes(ctx, g.whole((n, PROBES)), b[:, k:])
    ctx.write(_RIGHT, b)
    _go_on(ctx, job, np.zeros_like(b), b)


def _go_on(ctx: StepContext, job: RefinementJob, x: Matrix, residuals: Matrix) -> None:
    """Solve in single precision, with each column scaled into its range."""
    single = copy.copy(ctx)
    single.dtype = job.factors.store.dtype
    with holding(3 * x.nbytes), np.errstate(all="ignore"):
        scales = np.ldexp(1.0, np.frexp(np.abs(residuals).max(0))[1])
        rows = ctx.vector("order") if ("order", 0) in ctx.vectors else slice(None)
        change = (residuals[rows] / scales).astype(single.dtype)
        try:
            band_tasks.substitute(single, job.factors, change, None)
        except LinAlgError:  # a pivot is zero
            change[...] = np.nan
        x += change * scales
    ctx.write(ITERATE, x)
    ctx.record(ended=not np.isfinite(x).all())


def has_image(job: RefinementJob, box: g.Box) -> bool:
    """Whether it also stands for the box across the diagonal."""
    return job.a.triangle.lower is not None and box[0] != box[1]


def multiply(ctx: StepContext, job: RefinementJob, number: int, boxes: list[g.Box]) -> None:
    """It is bound by memory, so it stays on the host."""
    x, fill = ctx.lend(ITERATE), job.a.unchecked(ctx)
    products, bounds, sizes = np.zeros_like(x), np.zeros(x.shape), np.abs(x)
    spaces = np.empty((2, max(map(g.size_of, boxes), default=0)), ctx.dtype)
    room = np.empty(
        min(spaces.shape[1], max(_IN_CACHE, len(x)))
    )  # fresh memory would take longer than the sums

    def blocks() -> Iterator[Matrix]:
        for box, space in zip(boxes, itertools.cycle(spaces), strict=False):
            fill(box, block := space[: g.size_of(box)].reshape(g.shape_of(box)))
            yield block

    with holding(4 * x.nbytes + spaces.nbytes), prefetched(blocks()) as arriving, np.errstate(all="ignore"):
        for box, block in zip(boxes, arriving, strict=True):
            cols, height = slice(box[1].start, box[1].stop), max(1, _IN_CACHE // len(box[1]))
            with HOST.working(
                triangles.flops(x.dtype, 2 * block.size * x.shape[1] * (1 + has_image(job, box)))
            ):
                for top in range(0, len(block), height):
                    strip, first = block[top : top + height], box[0].start + top
                    rows = slice(first, first + len(strip))
                    magnitudes = np.abs(strip, out=room[: strip.size].reshape(strip.shape))
                    products[rows] += strip @ x[cols]
                    bounds[rows] += magnitudes @ sizes[cols]
                    if has_image(job, box):
                        image = strip.conj() if job.a.triangle.mirror is Mirror.CONJUGATE else strip
                        products[cols] += image.T @ x[rows]
                        bounds[cols] += magnitudes.T @ sizes[rows]
    ctx.write(("products", number), products)
    ctx.write(("bounds", number), bounds)


def correct(ctx: StepContext, job: RefinementJob, is_last: bool) -> None:
    """The backward error is taken entry by entry, as in LAPACK's `gerfs`, so no scaling can hide one."""
    x, b, limits = ctx.read(ITERATE), ctx.lend(_RIGHT), np.finfo(ctx.dtype)
    residuals, bounds = b.copy(), np.abs(b)
    with np.errstate(all="ignore"):
        for i in range(job.parts):
            residuals -= ctx.lend(("products", i))
            bounds += ctx.lend(("bounds", i))
        error = float((np.abs(residuals) / np.where(bounds, bounds, 1)).max()) / float(limits.eps)
    error = error if np.isfinite(bounds).all() else math.inf
    is_stuck = is_last or not error < ctx.vectors.get(("backward error", 0), [math.inf])[0] / 2
    allowed = max(4, math.sqrt(len(x)) / 2)  # `dsgesv` allows as much, against the norm
    if error <= allowed / 2 or is_stuck:
        ctx.record(ended=True, refined=error <= allowed)
        ctx.write((SOLUTION, 0, 0), x[:, :-PROBES])
        ctx.record(probe=triangles.frobenius(x[:, -PROBES:]))
        return
    ctx.record_part(("backward error", 0), error)
    ctx.hand_on(_RIGHT, _RIGHT)
    _go_on(ctx, job, x, residuals)


def warn_if_inaccurate(ctx: StepContext) -> None:
    if np.any(ctx.vectors.get((REFINED, 0))):
        ctx.vectors.pop(("diagonal", 0), None)  # growth of the pivots has done no harm
        tasks.warn_if_inaccurate(ctx)


def choose(matrix: TileMatrix, refined: StepOutput, spare: StepOutput) -> StepOutput:
    """The solution, in the tiles of the `spare` one."""
    if not np.any(refined.vectors.get((REFINED, 0))):
        current_meter().add(solves_in_double=1)
        return spare
    x = np.pad(refined.tiles[SOLUTION, 0, 0].whole(), ((0, 0), (0, PROBES)))
    places = {ij: g.within(matrix.box(*ij), g.whole(x.shape)) for ij in matrix.nonzero()}
    return replace(refined, tiles={matrix.name(*ij): store_tile(x[at], None) for ij, at in places.items()})
