"""Stage two: bulge chasing. The band fits one task, and a chain of steps takes its sweeps."""

from __future__ import annotations

import itertools
import math
from functools import partial

import numpy as np

from daskblas.algorithms.spectral.band_layout import BandJob
from daskblas.algorithms.spectral.plan import CHASE_SLOWNESS
from daskblas.algorithms.spectral.vectors import Factor
from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.matrix import TileGroup
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels import two_stage
from daskblas.kernels.backend import HOST, Array
from daskblas.kernels.cpu.chase import as_matrix, band_shape
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import Matrix
from daskblas.kernels.triangles import flops


def doubles(dag: TileDag, count: float) -> float:
    """So many real numbers in double precision, as entries of the DAG's dtype."""
    return count * 8 / dag.dtype.itemsize


def add_chase(dag: TileDag, job: BandJob, band: list[TileGroup]) -> tuple[TileGroup, list[list[Factor]]]:
    """Returns the tile whose rows are d and e, and the factors of the left vectors and of any right ones."""
    n, reads, sides = job.shape[1], band, range(2 - job.hermitian)
    groups = g.spans(g.regular_grid((n - 1,), (dag.plan.sweeps,))[0]) if n > 1 else []
    done = itertools.accumulate(_terms(job, sweeps) * CHASE_SLOWNESS for sweeps in groups)
    turns = itertools.groupby(zip(done, groups, strict=True), lambda x: x[0] // dag.plan.step_terms)
    links = [[sweeps for _, sweeps in run] for _, run in turns] or [[]]
    size = math.prod(band_shape(n, job.b, job.hermitian)) * (1 + (dag.dtype.kind == "c"))
    factors: list[list[Factor]] = [[] for _ in sides]
    for link, part in enumerate(links):
        is_last, stored = link + 1 == len(links), []
        for sweeps, side in itertools.product(part, sides):
            length, name = n - 1 - sweeps.start, job.name("sweeps", sweeps.start, side)
            stored.append(TileGroup(name, len(sweeps) * length))
            terms = 0 if dag.is_sketch else two_stage.sweep_terms(len(sweeps), length, job.b)
            factors[side].append(Factor(partial(_reflect, job, sweeps, side), stored[-1], [name], terms))
        out = TileGroup(
            job.name("diagonals" if is_last else "bulges", link), doubles(dag, 2 * n if is_last else size)
        )
        step, terms = (_chase, job, link, part, is_last), sum(_terms(job, sweeps) for sweeps in part)
        dag.add(f"{job.label}-chase", *step, reads=reads, writes=[out, *stored], terms=terms, reuses=True)
        reads = [out]
    return reads[0], [x[::-1] for x in factors]


def _terms(job: BandJob, sweeps: range) -> int:
    return (
        (6 if job.hermitian else 8)
        * job.b
        * len(sweeps)
        * (2 * job.shape[1] - sweeps.start - sweeps.stop)
        // 2
    )


def _chase(ctx: StepContext, job: BandJob, link: int, groups: list[range], is_last: bool) -> None:
    n, backend = job.shape[1], current_backend()
    band = np.zeros(band_shape(n, job.b, job.hermitian), np.result_type(ctx.dtype, np.float64))
    matrix = as_matrix(band, n, job.b, job.hermitian)
    with holding(3 * band.nbytes // 2):
        if link:
            ctx.read_into(job.name("bulges", link - 1), band, last=True)
        else:
            _gather(ctx, job, matrix)
        for sweeps in groups:
            with HOST.working(flops(band.dtype, _terms(job, sweeps))):
                reflectors = backend.chase(band, n, job.b, job.hermitian, sweeps)
            for side, values in enumerate(reflectors):
                ctx.write(job.name("sweeps", sweeps.start, side), values.astype(ctx.dtype, copy=False))
        if is_last:
            beside = np.append(matrix.diagonal(-1 if job.hermitian else 1), 0)
            ctx.write(job.name("diagonals", link), np.array([matrix.diagonal().real, beside.real]))
        else:
            ctx.write(job.name("bulges", link), band)


def _gather(ctx: StepContext, job: BandJob, matrix: Matrix) -> None:
    """Each panel has left a triangle, or if Hermitian a block on the diagonal and a triangle below it."""
    for h in range(job.panels):
        part, top = ctx.lend(job.name("band", h), last=True), job.panel(h).rows.start
        if job.hermitian:
            np.copyto(
                matrix[top : top + len(part), top : top + part.shape[1]],
                part,
                where=np.tri(len(part), part.shape[1], dtype=bool),
            )
        elif h % 2:
            matrix[top - job.b : top, top : top + len(part)] = part.conj().T
        else:
            matrix[top : top + len(part), top : top + len(part)] = part


def _reflect(job: BandJob, sweeps: range, side: int, ctx: StepContext, x: Array, _: range) -> None:
    reflectors = ctx.lend(job.name("sweeps", sweeps.start, side))
    two_stage.apply_sweeps(current_backend(), x[sweeps.start + 1 : job.shape[1]], reflectors, job.b)
