"""Bands of a sparse M: as they are stored, or gathered from a matrix that is stored the other way."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from daskblas.algorithms.pca.bands import BAND_BYTES, Band, Bands, DenseBands
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.engine.graph import held_bytes
from daskblas.kernels.cpu.sparse import WORKSPACE
from daskblas.operands.expression import Operand
from daskblas.operands.source import Inputs
from daskblas.operands.sparse import form as forms
from daskblas.operands.sparse.csr import nbytes_of
from daskblas.storage.lanes import prefetched

_BAND_SHARE = 16  # of a task's memory
_GATHERED_SHARE = 5
_COPIES = 3  # of a band, while it is cast, shifted and scaled


def bands_of(m: Operand, machine: Machine) -> list[Bands]:
    """The ways to read M that are worth pricing."""
    form = forms.sparse_form(m)
    if form is None:
        return DenseBands.choices(m, machine)
    lanes = machine.lanes(4 * form.layout.buffer_bytes)
    if not form.transposed:
        return [SparseBands(m, machine.memory, form, n) for n in dict.fromkeys([lanes, 1])]
    gathered = [] if form.rank else [GatheredBands(m, machine.memory, form, 1)]
    return [*gathered, *DenseBands.choices(m, machine)]


@dataclass(frozen=True, repr=False)
class SparseBands(Bands):
    form: forms.SparseForm
    lanes: int
    edges: g.Edges = ()
    """Of a task's bands. To find them itself, it would have to read and hold all of the `indptr`."""

    is_sparse = True

    @property
    def _band_bytes(self) -> int:
        return min(2 * BAND_BYTES, self.budget // _BAND_SHARE)

    def for_task(self, rows: range) -> Bands:
        return replace(self, edges=self.cuts(rows))

    def entries(self, rows: range) -> int:
        return self.form.nnz(rows)

    def split(self, count: int) -> g.Edges:
        return self.form.split(range(self.shape[0]), count)

    def cuts(self, rows: range) -> g.Edges:
        return self.form.cut(rows, self._band_bytes)

    def memory(self, rows: range) -> int:
        return self._memory_for(rows, 1 + _COPIES)

    def _memory_for(self, stored_rows: range, copies: int) -> int:
        form, edges = self.form, self.form.cut(stored_rows, self._band_bytes)
        largest = int(form.bytes_of(np.diff(form.offsets[list(edges)]), np.diff(edges)).max())
        # The kernels make dense only what is at least a ninth full.
        workspace = min(WORKSPACE, 5 * self._band_bytes, 16 * self.operand.size)
        return (
            copies * largest
            + form.reading_bytes(largest, self.lanes)
            + form.held_bytes(stored_rows)
            + workspace
        )

    def cost(self, rows: range) -> Cost:
        return self.form.cost(rows)

    def _stored(self, rows: range, inputs: Inputs) -> Iterator[forms.Band]:
        return map(self.form.reader(inputs, self.lanes), g.spans(self.edges))

    def read(self, rows: range, inputs: Inputs, transposed: bool, method: str) -> Iterator[Band]:
        with holding(held_bytes(inputs)), prefetched(self._stored(rows, inputs)) as bands:
            for band in bands:
                with holding(2 * band.nbytes):
                    yield from self._parts(band, transposed, method)

    def _parts(self, band: forms.Band, transposed: bool, method: str) -> Iterator[Band]:
        """It stays sparse if its rank-one terms are the same for all samples, as in `x - mean`."""
        by_sample, by_feature = (band.right, band.left) if transposed else (band.left, band.right)
        with np.errstate(all="ignore"):
            offset = by_feature @ by_sample[0].astype(np.result_type(by_sample, np.float64))
        if method != "tsqr" and (by_sample == by_sample[0]).all() and np.isfinite(offset).all():
            yield Band.of(band.matrix, band.rows.start, transposed, offset)
            return
        for start in range(0, len(band.rows), step := self.slab_rows(method)):
            rows = slice(start, start + step)
            with np.errstate(all="ignore"):
                values = forms.Band(band.rows[rows], band.matrix[rows], band.left[rows], band.right).dense()
            yield Band.of(values, band.rows.start + start, transposed)


@dataclass(frozen=True, repr=False)
class GatheredBands(SparseBands):
    """M is stored by columns. A task goes through all of them for as many rows as it can hold.

    The plan takes the rows to be alike. A task that finds more entries than that takes fewer rows.
    """

    @property
    def _columns(self) -> range:
        return range(self.shape[1])

    @property
    def _row_bytes_stored(self) -> float:
        return self.form.nnz(self._columns) * self.form.source.entry_bytes / self.shape[0] + 8

    def entries(self, rows: range) -> int:
        return self.form.nnz(self._columns) * len(rows) // self.shape[0]

    def split(self, count: int) -> g.Edges:
        return g.regular_grid(self.shape[:1], (g.ceil_div(self.shape[0], count),))[0]

    def _every(self, rows: range, nbytes: float) -> g.Edges:
        step = max(1, int(nbytes / self._row_bytes_stored))
        return (*rows[:: g.ceil_div(len(rows), g.ceil_div(len(rows), step))], rows.stop)

    def cuts(self, rows: range) -> g.Edges:
        return self._every(rows, self._band_bytes / 2)

    def _scans(self, rows: range) -> list[range]:
        return g.spans(self._every(rows, 0.9 * self.budget / _GATHERED_SHARE))

    def memory(self, rows: range) -> int:
        gathered = min(self.budget // _GATHERED_SHARE, round(self.shape[0] * self._row_bytes_stored))
        return 2 * gathered + self._memory_for(self._columns, _COPIES)

    def cost(self, rows: range) -> Cost:
        return sum([self.form.cost(self._columns)] * len(self._scans(rows)), Cost())

    def _stored(self, rows: range, inputs: Inputs) -> Iterator[forms.Band]:
        for scan in self._scans(rows):
            while scan:
                matrix = self._gathered(scan, inputs)
                edges = forms.cut_by(
                    matrix.indptr * float(self.form.source.entry_bytes), 0, self._band_bytes // 2
                )
                with holding(nbytes_of(matrix)):
                    for start, stop in itertools.pairwise(edges):
                        none = (np.empty((n, 0), matrix.dtype) for n in (stop - start, self.shape[1]))
                        yield forms.Band(scan[start:stop], matrix[start:stop], *none)
                scan = scan[matrix.shape[0] :]
                del matrix

    def _gathered(self, rows: range, inputs: Inputs) -> Any:
        """As many of the first of `rows` as fit, as CSR."""
        pieces, count = [], len(rows)
        for band in self.form.bands(self.form.cut(self._columns, self._band_bytes), inputs, cols=rows):
            pieces.append(band.matrix[:, :count])
            while count > 1 and sum(map(nbytes_of, pieces)) * _GATHERED_SHARE > self.budget:
                count //= 2
                pieces = [x[:, :count] for x in pieces]
        with phase("read"):
            whole = scipy.sparse.vstack(pieces, "csr")
            del pieces
            return whole.T.tocsr()
