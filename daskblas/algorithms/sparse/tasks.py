"""What the tasks of a sparse product do on a worker. Axes are named as in `plan.py`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.gemm.panels import read_panels
from daskblas.algorithms.sparse.bands import add_gram, add_times_dense, add_times_sparse
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.kernels.backend import HOST
from daskblas.kernels.gemm import GemmKernel, mirror_lower
from daskblas.operands.expression import Operand
from daskblas.operands.reading import read
from daskblas.operands.source import Inputs
from daskblas.operands.sparse.form import Band, SparseForm
from daskblas.storage.lanes import prefetched

Array = NDArray[Any]


@dataclass(frozen=True, repr=False)
class SparseJob:
    """What all tasks of one product share. `c` has the axes of the tile, and `result_axes` orders those."""

    a: SparseForm
    b: SparseForm | Operand
    c: Operand | None
    kernel: GemmKernel
    beta: Any
    summed_in: np.dtype[Any]
    hermitian: bool
    result_axes: g.Shape
    lanes: int
    prefetch: bool

    @contextmanager
    def bands(
        self, form: SparseForm, edges: g.Edges, cols: range, inputs: Inputs
    ) -> Iterator[Iterator[Band]]:
        with (
            closing(form.bands(edges, inputs, self.lanes, cols)) as bands,
            prefetched(bands, self.prefetch) as ahead,
        ):
            yield ahead


class Part(NamedTuple):
    """The work of one task: `box` of C, summed over `depth`, with `a` cut at `bands` and `b` at `pieces`."""

    box: g.Box
    depth: range
    bands: g.Edges
    pieces: g.Edges
    diagonal: bool
    """Only what lies on or below the diagonal of C is needed."""


def multiply(job: SparseJob, part: Part, inputs: Inputs, so_far: Array | None) -> Array:
    """A·Bᵀ for the part, plus `so_far`: a new matrix."""
    shape = len(part.box[0]), g.size_of(part.box[1:])
    total = np.zeros(shape, job.summed_in) if so_far is None else so_far.astype(job.summed_in)
    with holding(total.nbytes + held_bytes(inputs)):
        if isinstance(job.b, Operand):
            _times_dense(job, job.b, part, inputs, total)
        elif job.a.transposed:
            _along_rows(job, job.b, part, inputs, total)
        else:
            _along_columns(job, job.b, part, inputs, total)
        with np.errstate(all="ignore"):
            return total.astype(job.kernel.tile_dtype, copy=False)


def _times_dense(job: SparseJob, b: Operand, part: Part, inputs: Inputs, total: Array) -> None:
    backend, rows, spans = job.kernel.backend(), part.box[0], g.spans(part.pieces)
    panels = [((), part.box[1:], (k,)) for k in spans]
    with read_panels(b, panels, total.dtype, inputs, HOST, job.lanes, 0) as stacks:
        if job.a.transposed:
            # C += A[band]ᵀ·Bᵀ[band]. No band lies in two panels.
            k = range(0)
            with job.bands(job.a, part.bands, rows, inputs) as bands:
                for band in bands:
                    if band.rows.start not in k:
                        k, x = spans.pop(0), next(stacks)[0].T
                    add_times_dense(total, band, x[g.within((band.rows,), (k,))], True, backend)
                    del band
            return
        for k, stack in zip(spans, stacks, strict=True):
            # C[band] += A[band, k]·Bᵀ[k]
            with job.bands(job.a, part.bands, k, inputs) as bands:
                for band in bands:
                    add_times_dense(total[g.within((band.rows,), (rows,))], band, stack[0].T, False, backend)
                    del band


def _along_rows(job: SparseJob, b: SparseForm, part: Part, inputs: Inputs, total: Array) -> None:
    """Both are stored along k, so their bands go in step."""
    backend, (rows, cols) = job.kernel.backend(), part.box
    with job.bands(b, part.pieces, cols, inputs) as pieces:
        if part.diagonal:
            for piece in pieces:
                add_gram(total, piece, job.hermitian, backend)
                del piece
            return
        with job.bands(job.a, part.pieces, rows, inputs) as bands:
            for band in bands:
                add_times_sparse(total, band, next(pieces), backend)
                del band


def _along_columns(job: SparseJob, b: SparseForm, part: Part, inputs: Inputs, total: Array) -> None:
    """Each piece of `b` is held while all bands of `a` pass. The kernel wants both with k along the rows."""
    backend, (rows, cols) = job.kernel.backend(), part.box
    for piece in b.bands(part.pieces, inputs, job.lanes, cols if b.transposed else part.depth):
        j, k = (cols, piece.rows) if b.transposed else (piece.rows, part.depth)
        with phase("kernel"):
            piece = piece if b.transposed else piece.transposed(k)
        first = max(rows.start, j.start) if part.diagonal else rows.start
        with job.bands(job.a, g.clip((part.bands,), (range(first, rows.stop),))[0], k, inputs) as bands:
            for band in bands:
                place = total[g.within((band.rows, j), part.box)]
                with phase("kernel"):
                    band = band.transposed(k)
                add_times_sparse(place, band, piece, backend)
                del band
        del piece


def one_below_the_other(*parts: Array) -> Array:
    with holding(2 * sum(part.nbytes for part in parts)):
        return np.concatenate(parts)


def finish(job: SparseJob, box: g.Box, diagonal: bool, inputs: Inputs, total: Array) -> Array:
    """α·total + β·C₀, with the result's axes. The task owns `total`."""
    if diagonal:
        if job.hermitian and total.dtype.kind == "c":
            np.fill_diagonal(total.imag, 0)
        mirror_lower(total, job.hermitian)
    tile = total.reshape(g.shape_of(box))
    with np.errstate(all="ignore"):
        if job.kernel.alpha != 1:
            tile *= job.kernel.alpha
        if job.c is not None:
            with holding(2 * tile.nbytes), phase("read"):
                read(job.c, box, addend := np.empty_like(tile), inputs, job.lanes)
            addend *= job.beta
            tile += addend
    return job.kernel.finished(tile).transpose(job.result_axes)
