"""What the tasks of repeated products do on a worker."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.gemm.panels import read_panels
from daskblas.algorithms.matvec.plan import TileReading
from daskblas.algorithms.matvec.products import add_product, copy_diagonal_blocks, diagonal_rows, kept_on
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.kernels.backend import HOST, Array, Backend
from daskblas.kernels.cuda.backend import on_host
from daskblas.kernels.dispatch import current_backend
from daskblas.operands.expression import Operand
from daskblas.operands.reading import empty_for, memory_order, read
from daskblas.operands.source import Inputs

Loaded = tuple[NDArray[Any], int]
"""A tile in memory, and its checksum."""
TileSource = Loaded | Inputs
"""What a task gets its tile from: the tile itself, or the inputs with which to read it."""


@dataclass(frozen=True, repr=False)
class TileJob:
    """One tile of the matrix, and how to read it."""

    operand: Operand
    chunks: g.Grid
    """The tile, cut at the edges of chunks."""
    reading: TileReading
    computed: tuple[Any, ...]
    """The keys of inputs that Dask would compute again if their worker were lost."""

    @property
    def box(self) -> g.Box:
        return tuple(range(edges[0], edges[-1]) for edges in self.chunks)

    @property
    def panels(self) -> g.Grid:
        """Chunks are joined along the slow axis, so that each lands in one run of a buffer."""
        step = -1 if memory_order(self.operand) == [0, 1] else 1
        return g.group(self.chunks[::step], self.reading.panel_chunks)[::step]

    def diagonal_chunks(self, block_size: int) -> list[g.Box]:
        """The chunks that meet a diagonal block."""
        met = [(diagonal_rows((self.box[0], cols), block_size), cols) for cols in g.spans(self.chunks[1])]
        return [g.part(self.chunks, index) for box in met for index, _, _ in g.overlaps(self.chunks, box)]

    def load(self, dtype: np.dtype[Any], inputs: Inputs) -> Loaded:
        tile = empty_for(self.operand, g.shape_of(self.box), dtype)
        with holding(tile.nbytes + held_bytes(inputs)), phase("read"):
            for box in g.boxes(self.panels):
                read(self.operand, box, tile[g.within(box, self.box)], inputs, self.reading.lanes)
        return tile, _checksum([tile.ravel(order="K")])

    def multiply(self, source: TileSource, x: NDArray[Any], transposed: bool) -> tuple[NDArray[Any], int]:
        """tile · x, or tileᵀ · x if `transposed`; and a checksum of what the tile came from."""
        step = -1 if transposed else 1
        total = np.zeros((len(self.box[transposed]), x.shape[1]), x.dtype)
        backend = current_backend()
        with holding(total.nbytes + x.nbytes), backend.resident(total, is_zero=True) as sums:
            vectors = backend.put(x)
            for box, values in _pieces(self, source, list(g.boxes(self.panels)), backend):
                rows, cols = g.within(box, self.box)[::step]
                a = values.T if transposed else values
                add_product(sums[rows], a, vectors[cols], self.reading.slab, backend)
        return total, _checksum_of_tile(self, source)

    def diagonal(self, source: TileSource, block_size: int) -> tuple[NDArray[Any], int]:
        """The tile's `diagonal_rows` of the diagonal blocks, with zeros for what other tiles hold."""
        rows = diagonal_rows(self.box, block_size)
        dtype = source[0].dtype if isinstance(source, tuple) else self.operand.dtype
        band = np.zeros((len(rows), block_size), dtype)
        with holding(band.nbytes):
            for box, values in _pieces(self, source, self.diagonal_chunks(block_size)):
                copy_diagonal_blocks(band, rows, values, box)
        return band, _checksum_of_tile(self, source)


def _pieces(
    job: TileJob, source: TileSource, boxes: list[g.Box], backend: Backend = HOST
) -> Iterator[tuple[g.Box, Array]]:
    """Parts of the tile that cover `boxes`. Each is valid until the next is asked for."""
    if isinstance(source, tuple):
        with holding(source[0].nbytes):
            yield job.box, kept_on(backend, source[0])
        return
    a, ahead = job.operand, job.reading.prefetch and len(boxes) > 1
    panels = [((), box[:1], box[1:]) for box in boxes]
    with (
        holding(held_bytes(source)),
        read_panels(a, panels, a.dtype, source, backend, job.reading.lanes, ahead) as stacks,
    ):
        yield from ((box, stack[0]) for box, stack in zip(boxes, stacks, strict=True))


def _checksum_of_tile(job: TileJob, source: TileSource) -> int:
    return source[1] if isinstance(source, tuple) else _checksum(source[key] for key in job.computed)


def _checksum(values: Iterable[Any]) -> int:
    """Of blocks, and of the lists of staged blocks, by their digests."""
    total = 0
    for value in values:
        block = [x.digest for x in value.values()] if isinstance(value, dict) else on_host(value)
        total = zlib.crc32(np.ravel(block).view(np.uint8).data, total)
    return total
