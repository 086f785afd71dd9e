"""What the tasks of a product do on a worker. Axes are ordered as in `plan.py`."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.gemm.panels import Panel, read_panels
from daskblas.algorithms.gemm.plan import order_of_steps
from daskblas.core import grid as g
from daskblas.core.grid import Box, Edges, Grid
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.kernels.backend import Array, Backend
from daskblas.kernels.buffers import drop_spare_buffers, recycled
from daskblas.kernels.gemm import GemmKernel, mirror_lower
from daskblas.operands.expression import Operand
from daskblas.operands.reading import read
from daskblas.operands.source import Inputs


@dataclass(frozen=True, repr=False)
class GemmJob:
    """What all tasks of one product share."""

    a: Operand
    b: Operand
    c: Operand | None
    kernel: GemmKernel
    beta: Any
    hermitian: bool
    """Tiles on the diagonal are A·Aᴴ rather than A·Aᵀ."""
    result_axes: g.Shape
    prefetch: bool
    lanes: int
    strips_ahead: int = 1
    recycles: bool = False
    """Tasks start with the spare buffers of those before them, since they are planned for a GPU."""


@dataclass(frozen=True)
class TileSpec:
    """Where a tile lies in C."""

    batch: Box
    rows: Box
    cols: Box
    strips: Grid
    """`rows`, cut for streaming A."""
    diagonal: bool
    """The tile lies on the diagonal of a symmetric result: only its lower triangle is summed."""

    @property
    def box(self) -> Box:
        return self.batch + self.rows + self.cols


def multiply(
    job: GemmJob, tile: TileSpec, panels: Grid, inputs: Inputs, add_c: bool, so_far: NDArray[Any] | None
) -> NDArray[Any]:
    """α·Σ A·Bᵀ over `panels`, plus `so_far` or, with `add_c`, β·C₀: a new stack of matrices."""
    *_, (total, _) = _summing(job, tile, panels, inputs, add_c, so_far)
    return total


def multiply_in_parts(
    cuts: Edges, job: GemmJob, tile: TileSpec, *args: Any
) -> Iterator[tuple[Box, NDArray[Any]]]:
    """The finished tile of `multiply`, a matrix, as its rows become final. Parts end only on `cuts`."""
    with closing(_summing(job, tile, *args)) as progress:
        for total, rows in g.final_parts(cuts, tile.rows[0], progress):
            part, [place] = replace(tile, rows=(rows,)), g.within((rows,), tile.rows)
            yield tuple(part.box[i] for i in job.result_axes), finish(job, part, total[:, place])


def _summing(
    job: GemmJob, tile: TileSpec, panels: Grid, inputs: Inputs, add_c: bool, so_far: NDArray[Any] | None
) -> Generator[tuple[NDArray[Any], int], None, None]:
    """Gives the tile again and again, with the number of its rows that are final."""
    (batch, rows, cols), dtype = map(g.size_of, (tile.batch, tile.rows, tile.cols)), job.kernel.tile_dtype
    backend, add_c = job.kernel.backend(), add_c and job.c is not None
    cols *= job.kernel.planes
    if job.recycles and not backend.is_device:
        drop_spare_buffers()
    allocate = recycled if backend.is_device or add_c else np.zeros  # those fill it before it is read
    total = allocate((batch, rows, backend.row_length(cols, dtype)), dtype)[..., :cols]
    if so_far is not None:
        total[...] = so_far
    with holding(total.nbytes * (1 if so_far is None else 2) + held_bytes(inputs)):
        if add_c and job.c is not None:
            with phase("read"):
                read(job.c, tile.box, total.reshape(g.shape_of(tile.box)), inputs, job.lanes)
            if job.beta != 1:
                total *= job.beta
        with (
            backend.resident_by_rows(total, is_zero=so_far is None and not add_c) as (sums, finished),
            closing(_accumulate(job, backend, tile, list(g.boxes(panels)), inputs, sums)) as progress,
        ):
            yield from ((total, finished(final)) for final in progress)
        if tile.diagonal and job.hermitian and dtype.kind == "c":
            np.fill_diagonal(total[0].imag, 0)  # as herk leaves it, which a GPU lacks
        yield total, rows


def _accumulate(
    job: GemmJob, backend: Backend, tile: TileSpec, inner: list[Box], inputs: Inputs, total: Array
) -> Generator[int, None, None]:
    """total += α·Σ A·Bᵀ over the panels `inner`. Yields the number of rows that are final, as it grows."""
    batch, rows, cols = map(g.size_of, (tile.batch, tile.rows, tile.cols))
    interleaved = job.kernel.takes_interleaved(batch, rows, cols, backend)

    def reading(operand: Operand, panels: list[Panel], ahead: int = 1, by_rows: bool = False) -> Any:
        dtype = job.kernel.panel_dtype(operand.dtype)
        return read_panels(
            operand, panels, dtype, inputs, backend, job.lanes, ahead * job.prefetch, by_rows, interleaved
        )

    if tile.diagonal:
        with reading(job.a, [(tile.batch, tile.rows, k) for k in inner], by_rows=job.hermitian) as a_panels:
            for a in a_panels:
                job.kernel.accumulate_lower(total[0], a[0], job.hermitian, backend)
        return
    strips = list(g.boxes(tile.strips))
    places = g.spans((0, *itertools.accumulate(map(g.size_of, strips))))
    steps = order_of_steps(len(inner), len(strips), holds_two=job.prefetch)
    with (
        reading(job.a, [(tile.batch, strips[i], inner[k]) for k, i in steps], job.strips_ahead) as a_strips,
        reading(job.b, [(tile.batch, tile.cols, k) for k in inner]) as b_panels,
    ):
        b: dict[int, Array] = {}
        for k, i in steps:
            if k not in b:
                b.pop(k - 2, None)
                b[k] = next(b_panels)
            # C[strip i] += α·A[strip i, k]·B[k]ᵀ
            job.kernel.accumulate(total[:, places[i].start : places[i].stop], next(a_strips), b[k], backend)
            if k == len(inner) - 1:
                yield places[i].stop


def add_up(kernel: GemmKernel, *parts: NDArray[Any]) -> NDArray[Any]:
    """A new array: the parts belong to Dask, and a retry needs them unchanged."""
    with holding(parts[0].nbytes * (len(parts) + 1)), phase("kernel"):
        return kernel.sum_of(parts)


def finish(job: GemmJob, tile: TileSpec, total: NDArray[Any]) -> NDArray[Any]:
    """A finished sum, which the task owns, as a tile with the result's axes."""
    if tile.diagonal:
        mirror_lower(total[0], job.hermitian)
    return job.kernel.finished(total).reshape(g.shape_of(tile.box)).transpose(job.result_axes)
