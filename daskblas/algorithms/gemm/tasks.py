"""What the tasks of a product do on a worker. Axes are ordered as in `plan.py`."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.gemm.plan import order_of_steps
from daskblas.core import grid as g
from daskblas.core.grid import Box, Edges, Grid
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.kernels.backend import Array, Backend
from daskblas.kernels.buffers import padding
from daskblas.kernels.gemm import GemmKernel, mirror_lower
from daskblas.operands.expression import Operand
from daskblas.operands.reading import borrow, memory_order, read
from daskblas.operands.source import Inputs
from daskblas.storage.lanes import prefetched


@dataclass(frozen=True, repr=False)
class GemmJob:
    """What all tasks of one product share."""

    a: Operand
    b: Operand
    c: Operand | None
    kernel: GemmKernel
    beta: Any
    hermitian: bool
    result_axes: g.Shape
    prefetch: bool
    lanes: int
    strips_ahead: int = 1


@dataclass(frozen=True)
class TileSpec:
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
    """The sum over `panels`, added to `so_far`, as a stack of matrices."""
    *_, (total, _) = _summing(job, tile, panels, inputs, add_c, so_far)
    return total


def multiply_in_parts(
    cuts: Edges, job: GemmJob, tile: TileSpec, *args: Any
) -> Iterator[tuple[Box, NDArray[Any]]]:
    """The finished tile of `multiply`, a matrix, as its rows become final. Parts end only on `cuts`."""
    [rows], given = tile.rows, 0
    with closing(_summing(job, tile, *args)) as progress:
        for total, final in progress:
            if (stop := cuts[bisect_right(cuts, rows.start + final) - 1] - rows.start) > given:
                part = replace(tile, rows=(rows[given:stop],))
                yield tuple(part.box[i] for i in job.result_axes), finish(job, part, total[:, given:stop])
                given = stop


def _summing(
    job: GemmJob, tile: TileSpec, panels: Grid, inputs: Inputs, add_c: bool, so_far: NDArray[Any] | None
) -> Generator[tuple[NDArray[Any], int], None, None]:
    """Gives the tile again and again, with the number of its rows that are final."""
    (batch, rows, cols), dtype = map(g.size_of, (tile.batch, tile.rows, tile.cols)), job.kernel.tile_dtype
    backend, add_c = job.kernel.backend(), add_c and job.c is not None
    gap = 0 if backend.is_device else padding(cols * dtype.itemsize) // dtype.itemsize
    total = np.zeros((batch, rows, cols + gap), dtype)[..., :cols]
    if so_far is not None:
        total[...] = so_far
    with holding(total.nbytes * (1 if so_far is None else 2) + held_bytes(inputs)):
        if add_c and job.c is not None:
            with phase("read"):
                read(job.c, tile.box, total.reshape(g.shape_of(tile.box)), inputs, job.lanes)
            if job.beta != 1:
                total *= job.beta
        with backend.resident(total, is_zero=so_far is None and not add_c) as sums:
            args = job, backend, tile, list(g.boxes(panels)), inputs, sums
            if tile.diagonal:
                _accumulate_lower(*args)
            else:
                with closing(_accumulate(*args)) as progress:
                    yield from ((total, final) for final in progress if not backend.is_device)
        if tile.diagonal and job.hermitian and dtype.kind == "c":
            np.fill_diagonal(total[0].imag, 0)  # as herk leaves it, which a GPU lacks
        yield total, rows


def _accumulate(
    job: GemmJob, backend: Backend, tile: TileSpec, inner: list[Box], inputs: Inputs, total: Array
) -> Generator[int, None, None]:
    """Gives the number of rows that are final, whenever it grows."""
    strips = list(g.boxes(tile.strips))
    places = g.spans((0, *itertools.accumulate(map(g.size_of, strips))))
    steps = order_of_steps(len(inner), len(strips), holds_two=job.prefetch)
    pieces = [(inner[panel], strips[strip]) for panel, strip in steps]
    a = _Panels(job, backend, job.a, tile.batch, pieces, inputs, job.strips_ahead)
    b = _Panels(job, backend, job.b, tile.batch, [(box, tile.cols) for box in inner], inputs)
    with (
        holding(a.nbytes + b.nbytes),
        prefetched(iter(a), a.ahead) as a_strips,
        prefetched(iter(b), b.ahead) as b_panels,
    ):
        held: dict[int, Array] = {}
        for panel, strip in steps:
            if panel not in held:
                held.pop(panel - 2, None)
                held[panel] = next(b_panels)
            rows = places[strip]
            job.kernel.accumulate(total[:, rows.start : rows.stop], next(a_strips), held[panel], backend)
            if panel == len(inner) - 1:
                yield rows.stop


def _accumulate_lower(
    job: GemmJob, backend: Backend, tile: TileSpec, inner: list[Box], inputs: Inputs, total: Array
) -> None:
    a = _Panels(
        job, backend, job.a, tile.batch, [(x, tile.rows) for x in inner], inputs, by_rows=job.hermitian
    )
    with holding(a.nbytes), prefetched(iter(a), a.ahead) as panels:
        for panel in panels:
            job.kernel.accumulate_lower(total[0], panel[0], job.hermitian, backend)


class _Panels:
    """The (inner, outer) pieces of an operand, as stacks of matrices on the back end, in a ring of buffers.

    A buffer has the source's own order of rows and depth, so chunks land in it without being transposed.
    """

    def __init__(
        self,
        job: GemmJob,
        backend: Backend,
        operand: Operand,
        batch: Box,
        pieces: Sequence[tuple[Box, Box]],
        inputs: Inputs,
        ahead: int = 1,
        by_rows: bool = False,
    ) -> None:
        self._operand, self._inputs, self._lanes = operand, inputs, job.lanes
        self._batch, self._pieces, self.ahead = batch, pieces, ahead * job.prefetch
        inner, outer = zip(*pieces, strict=True)
        dtype = job.kernel.panel_dtype(operand.dtype)
        is_matrix = not batch and len(operand.shape) == 2 and len(outer[0]) == 1
        self._may_borrow = is_matrix and not backend.is_device and operand.dtype == dtype
        self._is_there = backend.is_device and operand.is_view_on_device
        order, first_inner = memory_order(operand), len(batch) + len(outer[0])
        self._by_rows = by_rows or not order or order[-1] >= first_inner
        size = g.size_of(batch) * max(map(g.size_of, outer)) * max(map(g.size_of, inner))
        count = min(1 + self.ahead, len(pieces))
        self._buffers = [backend.buffer(size, dtype) for _ in range(count)]
        self.nbytes = sum(buffer.host.nbytes for buffer in self._buffers)

    def __iter__(self) -> Iterator[Array]:
        for (inner, outer), buffer in zip(self._pieces, itertools.cycle(self._buffers)):
            slow, fast = (outer, inner) if self._by_rows else (inner, outer)
            sizes = [g.size_of(box) for box in (self._batch, slow, fast)]
            size, box = math.prod(sizes), self._batch + outer + inner
            if self._may_borrow and (lent := borrow(self._operand, box, self._inputs)) is not None:
                yield lent[None]
                continue
            if self._is_there:
                with buffer.in_place(size) as flat:
                    read(self._operand, box, self._as_operand(flat, slow, fast), self._inputs)
            else:
                out = self._as_operand(buffer.host[:size], slow, fast)
                read(self._operand, box, out, self._inputs, self._lanes)
                flat = buffer.send(size)
            yield flat.reshape(sizes) if self._by_rows else flat.reshape(sizes).swapaxes(1, 2)

    def _as_operand(self, flat: Array, slow: Box, fast: Box) -> Array:
        out, nb, nk = flat.reshape(g.shape_of(self._batch + slow + fast)), len(self._batch), len(slow)
        if self._by_rows:
            return out
        return out.transpose([*range(nb), *range(nb + nk, out.ndim), *range(nb, nb + nk)])


def add_up(*parts: NDArray[Any]) -> NDArray[Any]:
    """A new array: the parts belong to Dask, and a retry needs them unchanged."""
    with holding(parts[0].nbytes * (len(parts) + 1)), phase("kernel"):
        total = np.add(*parts[:2], order="C") if len(parts) > 1 else np.array(parts[0], order="C")
        for part in parts[2:]:
            total += part
    return total


def finish(job: GemmJob, tile: TileSpec, total: NDArray[Any]) -> NDArray[Any]:
    """A finished sum, which the task owns, as a tile with the result's axes."""
    if tile.diagonal:
        mirror_lower(total[0], job.hermitian)
    return total.reshape(g.shape_of(tile.box)).transpose(job.result_axes)
