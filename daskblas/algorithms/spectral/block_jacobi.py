"""One-sided block Jacobi: a task rotates two blocks of columns, and a sweep has a task for each pair.

For an SVD the columns of X are made orthogonal. For eigenvectors the columns of V and of A·V are rotated
together until Vᴴ·A·V is diagonal, which is two-sided Jacobi without its updates of rows.

A pair that is already uncoupled is left alone, and a sweep that rotates nothing is the proof of convergence.
That test is relative to the norm. So for the sake of small values, one more sweep may then rotate all pairs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskblas.core import grid as g
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.matrix import TileGroup, TileMatrix, TileRef
from daskblas.engine.tiles.store import StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels import rotations
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import Matrix
from daskblas.kernels.reflectors import add_product
from daskblas.kernels.triangles import flops
from daskblas.storage.journal import Name

_FIRST_TOLERANCE = 8  # times ε and the norm
_ROTATION_TERMS = 8  # times the cube of the order: about what LAPACK and the polishing take


@dataclass(frozen=True, repr=False)
class _JacobiJob:
    """The matrices are stacked. A tile is named by its version, its block of columns and its row.

    A version is ("start",), the (sweep, number) of the pair that rotated the block, or ("end",) of a sweep.
    """

    label: str
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    hermitian: bool
    polishes: bool

    def vector(self, word: str) -> str:
        return f"{self.label} {word}"

    def tile(self, version: Name, block: int, row: int) -> Name:
        return self.label, *version, block, row

    def block(self, version: Name, block: int, rows: int | None = None) -> TileGroup:
        """All its tiles, or the first `rows` of them."""
        heights = self.heights[:rows]
        return TileGroup((self.label, *version, block), sum(heights) * self.widths[block], len(heights))


def most_sweeps(blocks: int) -> int:
    """About twice what the slowest spectra that were tried took."""
    return 14 + 3 * (blocks - 1).bit_length()


def diagonalised(
    dag: TileDag, label: str, stack: Sequence[TileMatrix], hermitian: bool, polishes: bool = False
) -> tuple[list[TileMatrix], str]:
    """The `stack` times a unitary matrix, and the vector that has the values of its columns, in no order.

    If `hermitian` the stack is [I, A]. Otherwise the columns of its first matrix become orthogonal.
    That matrix, or A, must be square and have a norm that is not far from 1.
    """
    heights = tuple(len(span) for x in stack for span in g.spans(x.grid[0]))
    job = _JacobiJob(label, heights, tuple(map(len, g.spans(stack[0].grid[1]))), hermitian, polishes)
    blocks, slots = stack[0].cols, dag.graph.machine.slots
    done, values = job.vector("done"), job.vector("values")
    versions: dict[int, Name] = dict.fromkeys(blocks, ("start",))
    for j in blocks:
        sources = [tile for x in stack for tile in x.column(j)]
        dag.add(f"{label}-start", _start, job, sources, j, reads=sources, writes=[job.block(versions[j], j)])
    # Each block meets its partners in the order of the row-cyclic method; pairs of one sum can run at once.
    pairs = sorted(itertools.combinations(blocks, min(2, len(blocks))), key=sum)
    sweeps, measured_rows = most_sweeps(len(blocks)) + 2 * polishes, len(blocks) * (1 + hermitian)
    terms_per_entry = sum(job.widths) / (2 - hermitian) + sum(heights)
    # A sweep ends by handing on all tiles, as whole blocks for the next sweep and singly for the results.
    ends = [(label, "end", j, *row) for j in blocks for row in [(), *np.ndindex(len(heights))]]
    for sweep in dag.rounds(sweeps, until=done):
        visits = [(job.vector("visit"), sweep, number) for number in range(len(pairs))]
        for number, pair in enumerate(pairs):
            # [X[:, i], X[:, j]] ← [X[:, i], X[:, j]]·J, where J diagonalises their Gram matrix, or Vᴴ·A·V
            old, new, order = [versions[j] for j in pair], (sweep, number), sum(job.widths[j] for j in pair)
            dag.add(
                f"{label}-rotate",
                *(_rotate, job, pair, old, new),
                reads=[job.block(versions[j], j, rows) for j in pair for rows in (measured_rows, None)],
                writes=[*(job.block(new, j) for j in pair), visits[number]],
                terms=order**2 * (terms_per_entry + _ROTATION_TERMS * order),
                turn=number / len(pairs),
                affinity=(number % slots + 0.5) / slots,  # Dask would keep all where the last sweep ended
            )
            versions |= dict.fromkeys(pair, new)
        args = job, list(versions.values()), sweeps if sweep + 1 == sweeps else 0
        dag.add(f"{label}-judge", _end_sweep, *args, reads=visits, writes=[done, values, *ends])
        versions = dict.fromkeys(blocks, ("end",))
    results, first = [], 0
    for x in stack:
        names = {(i, j): job.tile(("end",), j, first + i) for i in x.rows for j in blocks}
        results.append(TileMatrix(f"{label} {first}", x.grid, names))
        first += len(x.rows)
    return results, values


def _start(ctx: StepContext, job: _JacobiJob, sources: list[TileRef], block: int) -> None:
    for row, source in enumerate(sources):
        ctx.write(job.tile(("start",), block, row), ctx.read(source))


def _limits(ctx: StepContext, job: _JacobiJob) -> tuple[float, float, float]:
    """From the last sweep: the norm, the tolerance and the worst coupling, the two in units of ε times it."""
    norm, tolerance, worst = ctx.vectors.get((job.vector("limits"), 0), (0.0, _FIRST_TOLERANCE, math.inf))
    return norm, tolerance, worst


def _times_converged(ctx: StepContext, job: _JacobiJob) -> int:
    """It is 1 during the sweep that polishes, and 2 afterwards."""
    return int(ctx.vectors.get((job.vector("converged"), 0), [0])[0])


def _rotate(
    ctx: StepContext, job: _JacobiJob, pair: tuple[int, ...], versions: list[Name], version: Name
) -> None:
    cuts, count = [0, *itertools.accumulate(job.widths[j] for j in pair)], len(job.widths)
    h, backend = np.zeros((cuts[-1], cuts[-1]), ctx.dtype), current_backend()
    spaces = np.empty((2, max(job.heights), cuts[-1]), ctx.dtype)

    def band(row: int, space: int = 0, last: bool = False) -> Matrix:
        out = spaces[space, : job.heights[row]]
        for old, j, span in zip(versions, pair, g.spans(tuple(cuts)), strict=True):
            ctx.read_into(job.tile(old, j, row), out[:, span.start : span.stop], last)
        return out

    with holding(10 * h.nbytes):
        for row in range(count):
            if job.hermitian:
                add_product(h, band(row).conj().T, band(count + row, space=1))
                continue
            columns = backend.put(band(row).conj().T)
            with backend.resident(h) as total, backend.working(flops(h.dtype, columns.size * len(h) / 2)):
                backend.syrk(total, columns, hermitian=h.dtype.kind == "c")
            del columns, total
        with phase("kernel"):
            h = rotations.double(h)
            h = (h + h.conj().T) / 2 if job.hermitian else np.tril(h) + np.tril(h, -1).conj().T
            values, off = rotations.coupling(h, gram=not job.hermitian)
        norm, tolerance, _ = _limits(ctx, job)
        norm = max(norm, off / 2, float(np.abs(values).max()))
        rotates = off > tolerance * float(np.finfo(ctx.dtype).eps) * norm * (_times_converged(ctx, job) != 1)
        ctx.record_part((job.vector("visit"), *version), [off, norm, rotates])
        for j, span in zip(pair, g.spans(tuple(cuts)), strict=True):
            ctx.record_part((job.vector("seen"), *version, j), values[span.start : span.stop])
        if not rotates:
            for (old, j), row in itertools.product(zip(versions, pair, strict=True), range(len(job.heights))):
                ctx.hand_on(job.tile(old, j, row), job.tile(version, j, row))
            return
        with phase("kernel"):
            if job.hermitian:
                rotation = rotations.hermitian_rotation(h, ctx.dtype)
            else:
                rotation = rotations.column_rotation(h, values, off, norm, ctx.dtype)
        current_meter().add(flops=flops(ctx.dtype, _ROTATION_TERMS * len(h) ** 3))
        del h
        for row, height in enumerate(job.heights):
            columns = band(row, last=True)
            for j, span in zip(pair, g.spans(tuple(cuts)), strict=True):
                tile = spaces[1].reshape(-1)[: height * len(span)].reshape(height, -1)
                tile[...] = 0
                add_product(tile, columns, rotation[:, span.start : span.stop])
                ctx.write(job.tile(version, j, row), tile)


def _end_sweep(ctx: StepContext, job: _JacobiJob, versions: list[Name], last_sweep: int) -> None:
    """End a sweep. Where couplings have stopped falling at the level of rounding, that is the tolerance."""
    off, norms, rotated = ctx.vector(job.vector("visit")).reshape(-1, 3).T
    (_, tolerance, before), norm = _limits(ctx, job), float(norms.max())
    worst = off.max() / (float(np.finfo(ctx.dtype).eps) * norm or 1)
    loosest = 128 + 3 * math.sqrt(2 * job.widths[0])  # LAPACK's SVD itself neglects up to 50 ε
    if worst <= loosest and (worst > before / 2 or worst < 3 * _FIRST_TOLERANCE):
        tolerance = max(tolerance, min(1.25 * worst, 1.5 * tolerance + 18, loosest))
    if last_sweep and rotated.any():
        raise LinAlgError(
            f"block Jacobi did not converge in {last_sweep} sweeps: raise daskblas.memory for wider blocks"
        )
    values = [ctx.vectors[job.vector("seen"), *version, j] for j, version in enumerate(versions)]
    ctx.record_part((job.vector("limits"), 0), [norm, tolerance, worst])
    times = _times_converged(ctx, job)
    if job.polishes:
        ctx.record_part((job.vector("converged"), 0), 2 if times else not rotated.any())
    ctx.record_part(
        (job.vector("done"), 0), not rotated.any() and bool(times or last_sweep or not job.polishes)
    )
    ctx.record_part((job.vector("values"), 0), np.concatenate(values))
    for (j, version), row in itertools.product(enumerate(versions), range(len(job.heights))):
        ctx.hand_on(job.tile(version, j, row), job.tile(("end",), j, row))
