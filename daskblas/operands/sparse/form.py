"""`SparseForm`: an operand as a sparse matrix plus rank-one terms, for plans and for tasks."""

from __future__ import annotations

import math
import sys
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Edges, Shape
from daskblas.core.layout import SLAB, Layout
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.errors import BudgetError
from daskblas.kernels.buffers import recycled
from daskblas.operands.expression import Expression, Operand, SourceView
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import values_of
from daskblas.operands.source import Inputs
from daskblas.operands.sparse.csr import Csr, Numbers, held_dtype, nbytes_of, with_data
from daskblas.operands.sparse.source import Sparse, has_shuffled_rows, is_matrix, without_slices
from daskblas.operands.sparse.terms import Term, evaluated, is_plain, keeping_zeros, split

_SAMPLED_ROWS = 32
_CANCELLING = 64  # how many times larger the squares of the sparse part may be than those of the values
_NEARLY_FULL = 15 / 16
_FILLING_BYTES = 24  # for each entry

Vectors = dict[SourceView, NDArray[Any]]


class Band(NamedTuple):
    """Some rows of an operand, as matrix + left·rightᵀ. Nothing in it may be written to."""

    rows: range
    matrix: Csr
    left: NDArray[Any]
    right: NDArray[Any]

    @property
    def nbytes(self) -> int:
        return nbytes_of(self.matrix) + self.left.nbytes + self.right.nbytes

    def dense(self) -> NDArray[Any]:
        values = self.matrix.toarray()
        return values + self.left @ self.right.T if self.left.size else values

    def transposed(self, rows: range) -> Band:
        """The transpose, by rows again. `rows` are this band's columns."""
        return Band(rows, self.matrix.T.tocsr(), self.right, self.left)


@dataclass(frozen=True, repr=False)
class SparseForm:
    """`operand` has the orientation in which the matrix is stored: by rows.

    If it is `transposed`, the operand that was asked about is the transpose of all that is here.
    """

    operand: Operand
    transposed: bool
    leaf: SourceView
    sparse: Expression
    terms: tuple[Term, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseForm, (self.operand, self.transposed, self.leaf, self.sparse, self.terms)

    @property
    def source(self) -> Sparse:
        assert isinstance(self.leaf.source, Sparse)
        return self.leaf.source

    @property
    def shape(self) -> Shape:
        return self.operand.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the bands."""
        return held_dtype(self.operand.dtype)

    @property
    def rank(self) -> int:
        return len(self.terms)

    # For planners.

    @property
    def offsets(self) -> Numbers:
        """For each row, and for the end: the entries before it, at most."""
        return self.source.offsets

    def nnz(self, rows: range) -> int:
        return int(self.offsets[rows.stop] - self.offsets[rows.start])

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.operand, self.source.label)

    @cached_property
    def is_shuffled(self) -> bool:
        return has_shuffled_rows(Operand.of(self.source))

    def cost(self, rows: range | Edges) -> Cost:
        """Of reading these rows once, or these bands. The cuts matter only if the rows are shuffled."""
        edges = (rows.start, rows.stop) if isinstance(rows, range) else rows
        cuts = edges if self.is_shuffled else (edges[0], edges[-1]), (0, self.shape[1])
        made = self.layout.temporary_item_bytes * self.nnz(range(edges[0], edges[-1]))
        return sum((f.cost(cuts) for f in self.layout.footprints), Cost(bytes_evaluated=made))

    def held_bytes(self, rows: range | Edges) -> int:
        """Of the blocks that Dask brings to a task for these rows, or for any part between these edges."""
        edges = (rows.start, rows.stop) if isinstance(rows, range) else rows
        return math.ceil(self.layout.held_bytes((edges, (0, self.shape[1]))))

    @cached_property
    def _entry_bytes(self) -> int:
        """While a band is made: as read, as put in order or joined, and as computed."""
        computed = (self.sparse != self.leaf) * self.dtype.itemsize
        return 2 * self.source.entry_bytes + computed + _FILLING_BYTES * bool(self.terms)

    @cached_property
    def _line_bytes(self) -> tuple[int, ...]:
        """For each row of a band, and for each column."""
        vectors = (sum(x.dtype.itemsize for x in self.operand.leaves if x.axes == [axis]) for axis in (0, 1))
        terms = self.rank * (self.dtype.itemsize + 16)
        is_listed = not isinstance(self.source.cols, range) or self.source.cols.step != 1
        return next(vectors) + terms + 48, next(vectors) + terms + 16 * is_listed

    def bytes_of(self, entries: Any, rows: Any) -> Any:
        """The memory for making a band of this size."""
        return entries * self._entry_bytes + rows * self._line_bytes[0]

    def bytes_before(self, rows: range, row_bytes: int = 0) -> Numbers:
        """For each of `rows`, and for their end: the memory that a band would need for the rows before it."""
        entries = self.offsets[rows.start : rows.stop + 1] - self.offsets[rows.start]
        counts = np.arange(len(entries))
        return self.bytes_of(entries, counts) + counts * row_bytes

    def cut(self, rows: range, nbytes: int, row_bytes: int = 0) -> Edges:
        """Bands of at most `nbytes`, or of one row, if the caller needs `row_bytes` more for each row."""
        return cut_by(self.bytes_before(rows, row_bytes), rows.start, nbytes)

    def split(self, rows: range, count: int) -> Edges:
        """At most `count` parts with about the same work. They end with chunks, if there are many."""
        work = self.offsets[rows.start : rows.stop + 1] + np.arange(len(rows) + 1)
        [chunks] = np.array(g.clip(self.source.grid[:1], (rows,))) - rows.start
        places = chunks if len(chunks) > 4 * count or self.held_bytes(rows) else np.arange(len(work))
        wanted = np.linspace(work[0], work[-1], count + 1)
        nearest = np.interp(wanted, work[places], np.arange(len(places))).round().astype(int)
        return tuple((rows.start + np.unique(places[nearest])).tolist())

    def band_bytes(self, edges: Edges, lanes: int = 1) -> int:
        """The most memory for reading these bands, one at a time."""
        nbytes = int(self.bytes_of(np.diff(self.offsets[list(edges)]), np.diff(edges)).max(initial=0))
        return nbytes + self.reading_bytes(nbytes, lanes)

    def reading_bytes(self, nbytes: int, lanes: int = 1) -> int:
        """What `band_bytes` counts beside a band of `nbytes`."""
        source, buffers = self.source, max(f.buffer_bytes for f in self.layout.footprints)
        slab = min(SLAB, nbytes // self._entry_bytes) * self.layout.temporary_item_bytes
        reader = source.reader_bytes + 2 * source.piece_entries * source.entry_bytes
        return reader + lanes * buffers + slab + self.shape[1] * self._line_bytes[1]

    # For tasks.

    def bands(
        self, edges: Edges, inputs: Inputs, lanes: int = 1, cols: range | None = None
    ) -> Generator[Band, None, None]:
        """The rows between `edges`, with all columns or just `cols`."""
        read = self.reader(inputs, lanes, cols)
        for rows in g.spans(edges):
            with phase("read"):
                band = read(rows)
            with holding(band.nbytes):
                yield band
            del band

    def reader(self, inputs: Inputs, lanes: int = 1, cols: range | None = None) -> Any:
        """A function from a range of rows to their band."""
        cols = range(self.shape[1]) if cols is None else cols
        stored = self.source.reader(inputs, lanes)
        by_column = self._vectors((range(1), cols), False, inputs)
        right = self._factors(1, len(cols), by_column)

        def read(rows: range) -> Band:
            matrix = self.source.band(stored, (rows, cols))
            vectors = by_column | self._vectors((rows, range(1)), True, inputs)
            with np.errstate(all="ignore"):
                return self._band(Band(rows, matrix, self._factors(0, len(rows), vectors), right), vectors)

        return read

    def _vectors(self, box: g.Box, by_row: bool, inputs: Inputs) -> Vectors:
        leaves = [x for x in self.operand.leaves if x != self.leaf and (x.axes == [0]) == by_row]
        boxes = {x: box if x.axes else (range(1), range(1)) for x in leaves}
        return {x: values_of(Operand(x, self.shape, x.dtype), boxes[x], inputs).ravel() for x in leaves}

    def _factors(self, side: int, length: int, vectors: Vectors) -> NDArray[Any]:
        found = np.empty((length, self.rank), self.dtype)
        with np.errstate(all="ignore"):
            for i, term in enumerate(self.terms):
                found[:, i] = evaluated(term[side], vectors)
        return found

    def _band(self, stored: Band, vectors: Vectors) -> Band:
        """From the entries as they are stored.

        In a row or column with hardly any zeros, the terms may be far larger than the values, and cancel
        against the sparse part. Such a line is filled in, and its values are computed whole.
        """
        rows, matrix, left, right = stored
        if self.terms:
            full_rows = np.flatnonzero(np.diff(matrix.indptr) >= _NEARLY_FULL * matrix.shape[1])
            full_cols = self._cancelling(matrix, vectors) if len(full_rows) < len(rows) else full_rows[:0]
            if len(full_rows) or len(full_cols):
                matrix, is_whole = _filled(matrix, full_rows, full_cols)
                data = self._values(self.sparse, matrix, vectors)
                np.copyto(data, self._values(self.operand.root, matrix, vectors), where=is_whole)
                left, right = left.copy(), right.copy()
                left[full_rows], right[full_cols] = 0, 0
                return Band(rows, with_data(matrix, data), left, right)
        if self.sparse != self.leaf:
            matrix = with_data(matrix, self._values(self.sparse, matrix, vectors))
        return Band(rows, matrix, left, right)

    def _cancelling(self, matrix: Csr, vectors: Vectors) -> Numbers:
        """The columns that cancel in a sample of rows. One that does not can hardly cancel in all of them."""
        m, n = matrix.shape
        rows = np.unique(np.linspace(0, m - 1, _SAMPLED_ROWS).astype(int))
        sample, own = matrix[rows], {x: v[rows] if x.axes == [0] else v for x, v in vectors.items()}
        cols, places, counts = np.unique(sample.indices, return_inverse=True, return_counts=True)
        if not (is_full := counts == len(rows)).any():
            return cols[:0]
        part, whole = (
            np.bincount(places, np.abs(self._values(node, sample, own)).astype(float) ** 2)
            for node in (self.sparse, self.operand.root)
        )
        cols = cols[is_full & ~(part <= _CANCELLING * whole)]
        return cols[2 * np.bincount(matrix.indices, minlength=n)[cols] >= m] if len(cols) else cols

    def _values(self, node: Expression, matrix: Csr, vectors: Vectors) -> NDArray[Any]:
        """`node` at the entries of `matrix`, a slab at a time so that it works in the cache."""
        out, indptr = recycled(matrix.data.shape, self.dtype), matrix.indptr
        used = [x for x in Operand(node, self.shape, self.dtype).leaves if x != self.leaf]
        for start in range(0, len(out), SLAB):
            slab = slice(start, min(start + SLAB, len(out)))
            values = {self.leaf: matrix.data[slab].astype(self.leaf.dtype, copy=False)}
            for x in used:
                if x.axes == [0]:
                    first, stop = indptr.searchsorted(np.array([start, slab.stop - 1], indptr.dtype), "right")
                    counts = np.diff(np.clip(indptr[first - 1 : stop + 1], start, slab.stop))
                    values[x] = np.repeat(vectors[x][first - 1 : stop], counts)
                else:
                    values[x] = vectors[x].take(matrix.indices[slab], mode="clip") if x.axes else vectors[x]
            out[slab] = evaluated(node, values)
        return out


def _filled(matrix: Csr, rows: Numbers, cols: Numbers) -> tuple[Csr, NDArray[np.bool_]]:
    """With explicit zeros in all gaps of these rows and columns; and which entries lie in them."""
    m, n = matrix.shape
    marks = [(np.repeat(rows, n), np.tile(np.arange(n), len(rows)))]
    marks += [(np.repeat(np.arange(m), len(cols)), np.tile(cols, m))]
    coords = tuple(np.concatenate(x).astype(matrix.indices.dtype) for x in zip(*marks, strict=True))
    lines = scipy.sparse.csr_array((np.ones(len(coords[0]), bool), coords), matrix.shape)
    # SciPy drops the zeros of a sum, so this adds marks to the places of the entries, not to their values.
    union = with_data(matrix, np.arange(2, 2 * matrix.nnz + 1, 2)) + lines
    data = np.append(matrix.data.dtype.type(0), matrix.data)[union.data >> 1]
    return with_data(union, data), (union.data & 1).astype(bool)


def cut_by(before: Numbers, start: int, most: int) -> Edges:
    """Edges from `start` on, for parts that weigh about the same and at most `most`, or have one row."""
    even = before[-1] / max(1, math.ceil(before[-1] / max(most, 1)))
    most, edges = min(most, math.ceil(1.01 * even)), [0]
    while edges[-1] < len(before) - 1:
        edges.append(max(edges[-1] + 1, int(before.searchsorted(before[edges[-1]] + most, "right")) - 1))
    return tuple(start + edge for edge in edges)


def sparse_form(operand: Operand) -> SparseForm | None:
    """None unless the operand is one sparse matrix under element-wise work with scalars, rows and columns."""
    whole = [leaf for leaf in operand.leaves if len(leaf.axes) > 1]
    if len(operand.shape) != 2 or len(whole) != 1 or not is_matrix(whole[0]) or not operand.size:
        return None
    if not is_plain(operand):
        return None
    if "sparse_form" not in operand.__dict__:
        transposed = whole[0].axes == [1, 0]
        stored = operand.transpose((1, 0)) if transposed else operand
        [leaf] = filter(is_matrix, stored.leaves)
        plain = without_slices(leaf, stored.shape)
        stored = keeping_zeros(stored.with_leaves(lambda x: plain if x == leaf else x))
        parts = split(stored.root, plain)
        found = parts and parts.sparse and SparseForm(stored, transposed, plain, parts.sparse, parts.terms)
        operand.__dict__["sparse_form"] = found
    return operand.__dict__["sparse_form"]


def required_form(operand: Operand) -> SparseForm:
    """For a planner, which may be tried on rewritten operands that are not sparse. It refuses those."""
    if (form := sparse_form(operand)) is None:
        raise BudgetError("in this form the operand is not sparse", sys.maxsize)
    return form
