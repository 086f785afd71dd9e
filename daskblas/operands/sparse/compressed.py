"""A CSR matrix as its three arrays, which are sources of their own: in zarr, in HDF5 or in memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize

from daskblas.core import grid as g
from daskblas.core.grid import Box, Shape
from daskblas.core.layout import Footprint
from daskblas.core.units import Units
from daskblas.kernels.buffers import recycled
from daskblas.operands.expression import Operand
from daskblas.operands.source import Inputs, Source
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sparse import csr
from daskblas.operands.sparse.csr import Csr, Numbers
from daskblas.operands.sparse.source import Sparse

_LONGEST_PIECE = 2**20  # entries
_LANES = 8


@dataclass(frozen=True, eq=False)
class Compressed(Sparse):
    """Its operands are `data`, `indices` and `indptr`."""

    _SENT = (*Sparse._SENT, "piece_length")

    @classmethod
    def of(cls, label: str, shape: Shape, data: Source, indices: Source, indptr: Source) -> Compressed:
        """This reads and checks `indptr`. The indices are checked whenever they are read."""
        csr.check_arrays(label, shape[0], data, indices, indptr)
        operands = tuple(map(Operand.of, (data, indices, indptr)))
        found = cls(operands, label, shape, shape, *map(range, shape))
        _ = found.stored_offsets
        return found

    @property
    def arrays(self) -> list[Source]:
        return [x.leaves[0].source for x in self.operands]

    @cached_property
    def stored_offsets(self) -> Numbers:
        data, _, indptr = self.arrays
        values = np.empty(indptr.shape, indptr.dtype)
        indptr.read(g.whole(indptr.shape), values, blocks_in_memory(indptr), _LANES)
        return csr.checked_indptr(self.label, values, data.shape[0])

    @cached_property
    def piece_length(self) -> int:
        """The rows of a piece begin within this many entries."""
        return max(1, min(_LONGEST_PIECE, *g.largest(self.arrays[0].grid)))

    @cached_property
    def piece_entries(self) -> int:
        longest = int(np.diff(self.stored_offsets).max(initial=0))
        return min(self.piece_length + longest, self.arrays[0].shape[0])

    @cached_property
    def reader_bytes(self) -> int:
        """The chunks in which it stopped. A reader of shuffled rows may also hold all of `indptr`."""
        kept = sum(x.fetched_size * x.dtype.itemsize for x in self.arrays)
        return kept + 8 * self.stored_shape[0] * (not isinstance(self.rows, range))

    def pieces_of(self, rows: Numbers) -> Numbers:
        return self.stored_offsets[rows] // self.piece_length

    def stored_below(self, rows: range) -> Iterable[tuple[Operand, Box]]:
        entries = range(*self.stored_offsets[[rows.start, rows.stop]].tolist())
        spans = entries, entries, range(rows.start, rows.stop + 1)
        return [(x, (span,)) for x, span in zip(self.operands, spans, strict=True) if span]

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        """With `indptr` in one part, as a reader takes it."""
        indptr, parts = self.operands[2], list(super().below(box))
        spans = [part[0] for x, part in parts if x is indptr]
        whole = [(indptr, (range(spans[0].start, spans[-1].stop),))] if spans else []
        return [(x, part) for x, part in parts if x is not indptr] + whole

    def stored_footprints(self) -> Iterable[Footprint]:
        offsets, rows = self.stored_offsets, self.stored_shape[0]
        for array in self.arrays[:2]:
            for f in array.footprints if offsets[-1] else ():
                # A chunk begins part of the way through a row.
                [units], starts = f.axes, f.axes[0].bounds[1:-1]
                row = offsets.searchsorted(starts, "right") - 1
                bounds = row + (starts - offsets[row]) / (offsets[row + 1] - offsets[row])
                yield replace(f, axes=(replace(units, bounds=np.concatenate([[0.0], bounds, [rows]])),))
        for f in self.arrays[2].footprints:
            [units] = f.axes
            starts = np.minimum(units.bounds[:-1], rows - 0.5)
            yield replace(f, axes=(Units(np.append(starts, rows), units.lengths, units.counts),))

    def reader(self, inputs: Inputs, lanes: int) -> _Reader:
        return _Reader(self, inputs, lanes)


class _Cursor:
    """Reads stretches of a vector. One that begins where the last ended fetches no chunk again."""

    def __init__(self, source: Source, inputs: Inputs, lanes: int) -> None:
        self._source, self._inputs, self._lanes = source, inputs, lanes
        self._span, self._chunk = range(0), np.empty(0, source.dtype)

    def take(self, start: int, stop: int) -> Numbers:
        """An array that must not be written to."""
        source, side = self._source, self._source.fetched_size
        if start < stop and (lent := source.lend((range(start, stop),), self._inputs)) is not None:
            return lent
        out = recycled((stop - start,), source.dtype)
        done = self._copy_kept(out, start, start)
        last = stop // side * side if side and stop < source.shape[0] else stop
        if done < last:
            source.read((range(done, last),), out[done - start : last - start], self._inputs, self._lanes)
        if (done := max(done, last)) < stop:
            self._span = range(last, min(last + side, source.shape[0]))
            self._chunk = recycled((len(self._span),), source.dtype)
            source.read((self._span,), self._chunk, self._inputs, 1)
            self._copy_kept(out, start, done)
        return out

    def _copy_kept(self, out: Numbers, origin: int, start: int) -> int:
        """Fill `out`, which begins at `origin`, from `start` on with what is kept. Returns where it ends."""
        if start not in self._span:
            return start
        part = self._chunk[start - self._span.start :][: origin + len(out) - start]
        out[start - origin :][: len(part)] = part
        return start + len(part)


class _Reader:
    def __init__(self, source: Compressed, inputs: Inputs, lanes: int) -> None:
        self._source, self._nnz = source, source.arrays[0].shape[0]
        self._data, self._indices, self._indptr = (_Cursor(x, inputs, lanes) for x in source.arrays)
        self._known, self._offsets = range(0), np.empty(0, np.int64)

    def _offsets_of(self, rows: range) -> Numbers:
        """Checked again, since the store may have changed."""
        if rows.start not in self._known or rows.stop not in self._known:
            self._known = range(rows.start, rows.stop + 1)
            values = self._indptr.take(rows.start, rows.stop + 1)
            self._offsets = csr.checked_indptr(self._source.label, values, self._nnz, rows.start)
        return self._offsets[rows.start - self._known.start :][: len(rows) + 1]

    def pieces_of(self, rows: Numbers) -> Numbers:
        return self._offsets_of(range(rows[0], rows[-1] + 1))[rows - rows[0]] // self._source.piece_length

    def read(self, rows: range) -> Csr:
        offsets, columns = self._offsets_of(rows), self._source.stored_shape[1]
        start, stop = int(offsets[0]), int(offsets[-1])
        csr.check_indices(self._source.label, indices := self._indices.take(start, stop), columns, start)
        return csr.csr_of(self._data.take(start, stop), indices, offsets - start, columns)


def blocks_in_memory(source: Source) -> Inputs:
    """The `Inputs` with which the client reads a source whose only blocks are those of `in_memory`."""
    return {key: block for x in Operand.of(source).blocks for key, block in (x.layer or {}).items()}


def in_memory(value: Any, label: str, block_length: int, token: str | None = None) -> tuple[Compressed, bool]:
    """A sparse matrix of SciPy or `sparse`, and whether the source is its transpose.

    Unless the caller has a `token` for a value that will not change, the arrays are copied and hashed.
    """
    matrix = csr.in_scipy(value, label)
    transposed = matrix.format == "csc"
    shape = tuple(map(int, matrix.shape[:: -1 if transposed else 1]))
    arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
    csr.check_arrays(label, shape[0], *arrays.values())
    csr.checked_indptr(label, matrix.indptr, len(matrix.data))
    csr.check_indices(label, matrix.indices, shape[1])
    if not len(matrix.data):  # a source has at least one element, so this gets an explicit zero
        arrays = {"data": np.zeros(1, matrix.dtype), "indices": np.zeros(1, np.int32)}
        arrays["indptr"] = np.minimum(np.arange(shape[0] + 1), 1)
    if token is None:
        arrays, token = {name: x.copy() for name, x in arrays.items()}, tokenize(*arrays.values())
    sources = (
        _held(x, f"sparse-{name}-{tokenize(token, block_length)}", block_length) for name, x in arrays.items()
    )
    return Compressed.of(label, shape, *sources), transposed


def _held(values: Numbers, name: str, block_length: int) -> Blocks:
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    grid = g.regular_grid(values.shape, (block_length,))
    layer = {(name, i): values[span.start : span.stop] for i, span in enumerate(g.spans(grid[0]))}
    return Blocks(name, grid, values.dtype, False, HighLevelGraph({name: layer}, {name: set()}))
