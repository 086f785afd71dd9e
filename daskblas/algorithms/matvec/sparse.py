"""The plan and the tasks of repeated products with a sparse matrix. A tile is some of its stored rows."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.matvec.plan import KEPT_SHARE, WIDEST_ITEM, MatvecPlan, TileReading
from daskblas.algorithms.matvec.products import diagonal_rows
from daskblas.algorithms.sparse.bands import add_times_dense
from daskblas.core import grid as g
from daskblas.core.layout import Target, cheapest
from daskblas.core.machine import Machine
from daskblas.core.meter import holding
from daskblas.kernels.dispatch import current_backend
from daskblas.operands.source import Inputs
from daskblas.operands.sparse.csr import with_data
from daskblas.operands.sparse.form import Band, SparseForm

_BAND_BYTES = 2**26
_WORTH_A_TASK = 2**19  # entries, which take about as long to multiply as a task to schedule

Loaded = tuple[list[Band], int]
"""The bands of a tile in memory, and their checksum."""


def plan_sparse_matvec(a: SparseForm, working_bytes: int, machine: Machine) -> MatvecPlan:
    """Keep the entries in memory, at `working_bytes` each, if they fit. The plan's `chunks` are the bands."""
    rows, step = range(a.shape[0]), -1 if a.transposed else 1
    lanes = 1 if a.source.is_local else machine.lanes(a.layout.buffer_bytes)

    def plan(count: int, share: int, kept: int) -> MatvecPlan:
        tiles, nbytes = a.split(rows, count), min(machine.memory // share, _BAND_BYTES)
        bands = tuple(sorted({edge for span in g.spans(tiles) for edge in a.cut(span, nbytes)}))
        chunks, cuts = ((edges, (0, a.shape[1]))[::step] for edges in (bands, tiles))
        reading = TileReading(1, lanes if share < 64 else 1, False, 0)
        casting = WIDEST_ITEM * int(np.diff(a.offsets[list(bands)]).max())
        fetching = a.held_bytes(tiles) + a.band_bytes(bands, reading.lanes) + casting
        if not kept:
            return MatvecPlan(chunks, cuts, reading, 0, 0, fetching, machine.memory - fetching)
        entries, heights = np.diff(a.offsets[list(tiles)]), np.diff(tiles)
        tile = int((entries * (kept + 4) + heights * (4 + a.rank * kept)).max())
        held = g.ceil_div(len(tiles) - 1, machine.slots) * tile
        fits = held <= KEPT_SHARE * machine.memory and held + fetching <= machine.memory
        spare = machine.memory - held - casting if fits else 0
        return MatvecPlan(chunks, cuts, reading, kept, tile + fetching, tile + casting, spare)

    def groups() -> Iterator[list[MatvecPlan]]:
        least = min(machine.slots, g.ceil_div(a.nnz(rows) + len(rows), _WORTH_A_TASK))
        for kept in (working_bytes, 0):
            for count in (least, machine.slots, 4 * machine.slots, 64 * machine.slots):
                for share in (8, 64):
                    found = plan(count, share, kept)
                    yield [found] if not kept or found.columns(WIDEST_ITEM) >= 1 else []

    return cheapest(groups(), lambda _: 0, machine, Target(()), a.layout)


@dataclass(frozen=True, repr=False)
class SparseTileJob:
    """One tile of the matrix. Its methods are those of `TileJob`."""

    form: SparseForm
    edges: g.Edges
    """Of its bands."""
    lanes: int
    is_computed: bool
    """Whether Dask would compute some input again if its worker were lost."""

    @property
    def rows(self) -> range:
        return range(self.edges[0], self.edges[-1])

    @property
    def box(self) -> g.Box:
        return (self.rows, range(self.form.shape[1]))[:: -1 if self.form.transposed else 1]

    def load(self, dtype: np.dtype[Any], inputs: Inputs) -> Loaded:
        def kept(band: Band) -> Band:
            return band._replace(matrix=with_data(band.matrix, band.matrix.data.astype(dtype, copy=False)))

        bands = list(map(kept, self.form.bands(self.edges, inputs, self.lanes)))
        return bands, zlib.crc32(np.array(list(map(_checksum, bands))).data)

    def multiply(
        self, source: Loaded | Inputs, x: NDArray[Any], transposed: bool
    ) -> tuple[NDArray[Any], int]:
        total, sums = np.zeros((len(self.box[transposed]), x.shape[1]), x.dtype), list[int]()
        backend, sums_bands = current_backend(), transposed != self.form.transposed
        with holding(total.nbytes + x.nbytes):
            for band in self._bands(source, sums):
                rows = g.within((band.rows,), (self.rows,))
                out, vectors = (total, x[rows]) if sums_bands else (total[rows], x)
                add_times_dense(out, band, vectors, sums_bands, backend)
        return total, zlib.crc32(np.array(sums).data)

    def diagonal(self, source: Loaded | Inputs, size: int) -> tuple[NDArray[Any], int]:
        rows, sums = diagonal_rows(self.box, size), list[int]()
        blocks = np.zeros((len(rows), size), np.result_type(self.form.dtype, float))
        with holding(blocks.nbytes):
            for band in self._bands(source, sums):
                for i, j, values in _near_diagonal(band, size):
                    i, j = (j, i) if self.form.transposed else (i, j)
                    blocks[i - rows.start, j % size] += values
        return blocks, zlib.crc32(np.array(sums).data)

    def _bands(self, source: Loaded | Inputs, sums: list[int]) -> Iterator[Band]:
        """It adds the checksums of what they came from to `sums`."""
        if isinstance(source, tuple):
            sums.append(source[1])
            with holding(sum(band.nbytes for band in source[0])):
                yield from source[0]
            return
        for band in self.form.bands(self.edges, source, self.lanes):
            sums += [_checksum(band)] if self.is_computed else []
            yield band


def _near_diagonal(band: Band, size: int) -> Iterable[tuple[Any, Any, Any]]:
    """The rows, columns and values of what the entries, and then the terms, put in the diagonal blocks."""
    matrix, rows = band.matrix, np.arange(band.rows.start, band.rows.stop)
    i = np.repeat(rows, np.diff(matrix.indptr))
    inside = i // size == matrix.indices // size
    yield i[inside], matrix.indices[inside], matrix.data[inside]
    for offset in range(size if band.left.size else 0):
        inside = (j := rows // size * size + offset) < matrix.shape[1]
        yield rows[inside], j[inside], (band.left[inside] * band.right[j[inside]]).sum(1)


def _checksum(band: Band) -> int:
    total = 0
    for x in (band.matrix.data, band.matrix.indices, band.matrix.indptr, band.left, band.right):
        total = zlib.crc32(np.ravel(x).view(np.uint8).data, total)
    return total
