"""What a task does with a band of columns: it holds all n rows, while the tiles of the factor stream past."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.triangular import tasks
from daskblas.algorithms.triangular.tasks import PROBES, Sweep
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.store import StepContext, StepOutput, TileStore
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import Matrix
from daskblas.operands.expression import Operand
from daskblas.operands.source import Inputs
from daskblas.storage.lanes import prefetched


@dataclass(frozen=True, repr=False)
class BandJob:
    """What the tasks of a `Solve` by bands share. Without a `b` it solves for the identity."""

    store: TileStore
    factor: InputMatrix | None
    edges: g.Edges
    sweeps: tuple[Sweep, ...]
    b: InputMatrix | None
    exchange: str | None
    pivots: Operand | None

    def reach(self, s: int, cols: range | None) -> range:
        """The rows that sweep s works on for these columns, or with None for the probes."""
        if s == 0 and cols and self.b is None and self.exchange != "before":
            # Columns of the identity stay zero until the sweep reaches their ones.
            return range(cols.start, self.edges[-1]) if self.sweeps[0].forward else range(cols.stop)
        return range(self.edges[-1])

    def blocks(self, s: int, reach: range) -> list[g.Box]:
        """The tiles of the triangle that it meets, in order."""
        spans = [x for x in g.spans(self.edges) if _shared(x, reach)][:: 1 if self.sweeps[s].forward else -1]
        return [(rows, met) for i, rows in enumerate(spans) for met in spans[: i + 1]]


def _shared(x: range, y: range) -> range:
    return range(max(x.start, y.start), min(x.stop, y.stop))


def _context(job: BandJob, inputs: Inputs, below: StepOutput | None) -> StepContext:
    ctx = StepContext(job.store, inputs, [below] if below else [])
    if job.pivots is not None:
        tasks.read_pivots(ctx, job.pivots)
    return ctx


def substitute(ctx: StepContext, job: BandJob, x: Matrix, cols: range | None) -> None:
    """Overwrite `x` with the solution for it."""

    def blocks() -> Iterator[tuple[Sweep, range, range, Matrix]]:
        for s, sweep in enumerate(job.sweeps):
            stored = tasks.stored_triangle(ctx, job.factor, sweep, job.edges)
            for box in job.blocks(s, reach := job.reach(s, cols)):
                rows, met = (_shared(span, reach) for span in box)
                yield sweep, rows, met, tasks.block_of(ctx, sweep, stored, *box)[g.within((rows, met), box)]

    swaps = list(enumerate(triangles.swaps_of(ctx.vector("order")))) if job.exchange else []
    if job.exchange == "before":
        _exchange(x, swaps)
    backend, [side], ahead = current_backend(), g.largest((job.edges,)), len(job.edges) > 2
    with (
        holding((1 + ahead) * side**2 * x.itemsize),
        job.store.reading(),
        prefetched(blocks(), ahead) as arriving,
    ):
        for sweep, rows, met, block in arriving:
            # T[i, i]·X[i] = B[i] − Σ T[i, k]·X[k]
            tile = x[rows.start : rows.stop]
            if met == rows:
                tasks.divide_by(block, sweep, rows, tile)
                continue
            with (
                backend.resident(tile) as total,
                backend.working(triangles.flops(x.dtype, tile.size * len(met))),
            ):
                backend.gemm(total, backend.put(block), backend.put(x[met.start : met.stop].T), -1)
    if job.exchange == "after":
        _exchange(x, swaps[::-1])


def _exchange(x: Matrix, swaps: list[tuple[int, Any]]) -> None:
    with phase("kernel"):
        for i, j in swaps:
            if i != j:
                x[i], x[j] = x[j], x[i].copy()


def solve_band(
    job: BandJob, cols: range, inputs: Inputs, below: StepOutput | None, *_checked: None
) -> Matrix:
    """x[:, cols]."""
    ctx, n = _context(job, inputs, below), job.edges[-1]
    x = (np.zeros if job.b is None else np.empty)((n, len(cols)), ctx.dtype)
    with holding(ctx.nbytes + x.nbytes):
        with phase("read"):
            if job.b is None:
                np.fill_diagonal(x[cols.start :], 1)
            else:
                job.b.unchecked(ctx)((range(n), cols), x)
            excused = tasks.nonfinite_columns(x)
        substitute(ctx, job, x, cols)
        tasks.check_overflow(x, excused)
    return x


def diagonal_of_band(job: BandJob, cols: range, *given: Any) -> NDArray[Any]:
    """The part of the diagonal that lies in x[:, cols]."""
    return solve_band(job, cols, *given)[cols.start : cols.stop].diagonal().copy()


def squares_of_band(job: BandJob, cols: range, *given: Any) -> NDArray[Any]:
    """The squared lengths of x[:, cols]."""
    x = solve_band(job, cols, *given)
    with np.errstate(over="ignore"), phase("kernel"):
        parts = (x.real, x.imag) if x.dtype.kind == "c" else (x,)
        squares = sum(np.einsum("ij,ij->j", part, part, dtype=np.float64) for part in parts)
        squares = np.asarray(squares, x.dtype)
    if not np.isfinite(squares).all():
        raise LinAlgError("the inverse overflows: a is singular to working precision, or too small")
    return squares


def check_accuracy(job: BandJob, inputs: Inputs, below: StepOutput) -> None:
    """Solve for the probes, and warn as the tile DAG does."""
    ctx, shape = _context(job, inputs, below), (job.edges[-1], PROBES)
    with holding(ctx.nbytes):
        tasks.fill_probes(ctx, g.whole(shape), x := np.empty(shape, ctx.dtype))
        substitute(ctx, replace(job, exchange=None), x, None)
    ctx.record(probe=triangles.frobenius(x))
    tasks.warn_if_inaccurate(ctx)
