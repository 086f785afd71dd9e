"""One-sided block Jacobi: a task rotates two blocks of columns, and a sweep has a task for each pair.

For an SVD the columns of X are made orthogonal. For eigenvectors the columns of V and of A·V are rotated
together until Vᴴ·A·V is diagonal, which is two-sided Jacobi without its updates of rows.

A pair that is already uncoupled is left alone, and a sweep that rotates nothing is the proof of convergence.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from daskblas.core import grid as g
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.tiles import blocked
from daskblas.engine.tiles.tiled import Bench, Place, Tiled
from daskblas.engine.tiles.tiled_work import Work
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
class _Job:
    """The matrices are stacked. A block's tiles are named by where it stands, its number and their row."""

    label: str
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    hermitian: bool

    def kind(self, word: str) -> str:
        return f"{self.label} {word}"

    def place(self, stand: Name, block: int, row: int) -> Place:
        return Place((self.label, *stand, block, row), (self.heights[row], self.widths[block]))


def diagonalised(work: Work, label: str, stack: Sequence[Tiled], hermitian: bool) -> tuple[list[Tiled], str]:
    """The `stack` times a unitary matrix, and the fact that has the values of its columns, in no order.

    If `hermitian` the stack is [I, A]. Otherwise the columns of its first matrix become orthogonal.
    That matrix, or A, must be square and have a norm that is not far from 1.
    """
    heights = tuple(len(span) for x in stack for span in g.spans(x.grid[0]))
    job = _Job(label, heights, tuple(map(len, g.spans(stack[0].grid[1]))), hermitian)
    blocks, n = range(len(job.widths)), sum(job.widths)
    stands: dict[int, Name] = dict.fromkeys(blocks, ("start",))
    makers = {}
    for j in blocks:
        sources = [place for x in stack for place in x.column(j)]
        writes = [job.place(stands[j], j, row) for row in range(len(heights))]
        makers[j] = work.add(f"{label}-start", _start, sources, writes, reads=sources, writes=writes)
    # Each block meets its partners in the order of the row-cyclic method; pairs of one sum can run at once.
    pairs = sorted(itertools.combinations(blocks, min(2, len(blocks))), key=sum)
    slots = work.graph.machine.slots
    sweeps, facts = blocked.most_sweeps(len(blocks)), [job.kind("done"), job.kind("values")]
    costs = {}
    for widths in {tuple(job.widths[j] for j in pair) for pair in pairs}:
        sizes, order = [m * width for m in heights for width in widths], sum(widths)
        measured = sizes[: len(widths) * len(blocks) * (1 + hermitian)]
        terms = order**2 * (n / (2 - hermitian) + sum(heights) + _ROTATION_TERMS * order)
        costs[widths] = terms, work.moved(sizes + measured) + work.moved(sizes, written=True)
    for sweep in range(sweeps):
        with work.unless(facts[0]) if sweep else nullcontext():
            steps: list[TaskRef] = []
            for number, pair in enumerate(pairs):
                terms, cost = costs[tuple(job.widths[j] for j in pair)]
                args = job, pair, [stands[j] for j in pair], (sweep, number)
                options: dict[str, Any] = {"terms": terms, "cost": cost, "turn": number / len(pairs)}
                # Dask would keep them all where the last sweep ended.
                options["affinity"] = (number % slots + 0.5) / slots
                after = [makers[j] for j in pair]
                steps.append(work.add(f"{label}-rotate", _rotate, *args, after=after, **options))
                for j in pair:
                    stands[j], makers[j] = args[-1], steps[-1]
            args = job, list(stands.values()), sweeps if sweep + 1 == sweeps else 0  # type: ignore[assignment]
            judge = work.add(f"{label}-judge", _judge, *args, after=steps, renotes=facts)
        stands, makers = dict.fromkeys(blocks, ("end",)), dict.fromkeys(blocks, judge)
    results, first = [], 0
    for x in stack:
        names = {(i, j): job.place(("end",), j, first + i).name for i in x.rows for j in blocks}
        work.made(names.values(), judge)
        results.append(Tiled(x.grid, names))
        first += len(x.rows)
    return results, facts[1]


def _start(bench: Bench, sources: list[Place], places: list[Place]) -> None:
    for source, place in zip(sources, places, strict=True):
        bench.put(place.name, bench.read(source))


def _limits(bench: Bench, job: _Job) -> tuple[float, float, float]:
    """From the last sweep: the norm, the tolerance and the worst coupling, the two in units of ε times it."""
    norm, tolerance, worst = bench.facts.get((job.kind("limits"), 0), (0.0, _FIRST_TOLERANCE, math.inf))
    return norm, tolerance, worst


def _rotate(bench: Bench, job: _Job, pair: tuple[int, ...], stands: list[Name], stand: Name) -> None:
    cuts, count = [0, *itertools.accumulate(job.widths[j] for j in pair)], len(job.widths)
    h, backend = np.zeros((cuts[-1], cuts[-1]), bench.dtype), current_backend()
    spaces = np.empty((2, max(job.heights), cuts[-1]), bench.dtype)

    def band(row: int, space: int = 0, last: bool = False) -> Matrix:
        out = spaces[space, : job.heights[row]]
        for old, j, span in zip(stands, pair, g.spans(tuple(cuts)), strict=True):
            bench.read_into(job.place(old, j, row).name, out[:, span.start : span.stop], last)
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
        norm, tolerance, _ = _limits(bench, job)
        norm = max(norm, off / 2, float(np.abs(values).max()))
        rotates = off > tolerance * float(np.finfo(bench.dtype).eps) * norm
        bench.note((job.kind("visit"), *stand), [off, norm, rotates])
        for j, span in zip(pair, g.spans(tuple(cuts)), strict=True):
            bench.note((job.kind("seen"), *stand, j), values[span.start : span.stop])
        if not rotates:
            for (old, j), row in itertools.product(zip(stands, pair, strict=True), range(len(job.heights))):
                bench.pass_on(job.place(old, j, row).name, job.place(stand, j, row).name)
            return
        with phase("kernel"):
            if job.hermitian:
                rotation = rotations.hermitian_rotation(h, bench.dtype)
            else:
                rotation = rotations.column_rotation(h, values, off, norm, bench.dtype)
        current_meter().add(flops=flops(bench.dtype, _ROTATION_TERMS * len(h) ** 3))
        del h
        for row, height in enumerate(job.heights):
            columns = band(row, last=True)
            for j, span in zip(pair, g.spans(tuple(cuts)), strict=True):
                tile = spaces[1].reshape(-1)[: height * len(span)].reshape(height, -1)
                tile[...] = 0
                add_product(tile, columns, rotation[:, span.start : span.stop])
                bench.put(job.place(stand, j, row).name, tile)


def _judge(bench: Bench, job: _Job, stands: list[Name], last_sweep: int) -> None:
    """End a sweep. Where couplings have stopped falling at the level of rounding, that is the tolerance."""
    off, norms, rotated = bench.noted(job.kind("visit")).reshape(-1, 3).T
    (_, tolerance, before), norm = _limits(bench, job), float(norms.max())
    worst = off.max() / (float(np.finfo(bench.dtype).eps) * norm or 1)
    loosest = 128 + 3 * math.sqrt(2 * job.widths[0])  # LAPACK's SVD itself neglects up to 50 ε
    if worst <= loosest and (worst > before / 2 or worst < 3 * _FIRST_TOLERANCE):
        tolerance = max(tolerance, min(1.25 * worst, 1.5 * tolerance + 18, loosest))
    if last_sweep and rotated.any():
        raise LinAlgError(
            f"block Jacobi did not converge in {last_sweep} sweeps: raise daskblas.memory for wider blocks"
        )
    values = [bench.facts[job.kind("seen"), *stand, j] for j, stand in enumerate(stands)]
    bench.note((job.kind("limits"), 0), [norm, tolerance, worst])
    bench.note((job.kind("done"), 0), not rotated.any())
    bench.note((job.kind("values"), 0), np.concatenate(values))
    for (j, stand), row in itertools.product(enumerate(stands), range(len(job.heights))):
        bench.pass_on(job.place(stand, j, row).name, job.place(("end",), j, row).name)
