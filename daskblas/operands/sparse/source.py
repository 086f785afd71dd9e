"""`Sparse`: the base class of sparse sources. It selects rows and columns, and makes dense boxes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from daskblas.core import units as u
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Footprint
from daskblas.core.meter import holding
from daskblas.core.units import Units
from daskblas.operands.expression import Operand, Pick, SourceView
from daskblas.operands.source import Inputs, Namer
from daskblas.operands.sources.derived import Derived
from daskblas.operands.sources.gathered import PackedIndices
from daskblas.operands.sparse.csr import Csr, Numbers, held_dtype, index_dtype, nbytes_of

Selection = range | PackedIndices
"""The stored rows, or columns, that a source has."""


class Reader(Protocol):
    """Reads stored rows in a task. It keeps the chunk in which it stopped, so is quickest going forward."""

    def pieces_of(self, rows: Numbers) -> Numbers:
        """For ascending rows, the number of the piece that each lies in. A piece is read at once."""

    def read(self, rows: range) -> Csr:
        """These neighbouring rows, with all columns."""


@dataclass(frozen=True, eq=False)
class Sparse(Derived):
    """Some `rows` and `cols` of a matrix that is stored by rows, in its operands."""

    label: str = field()
    stored_shape: Shape
    shape: Shape = field()
    rows: Selection
    cols: Selection

    _SENT: ClassVar[tuple[str, ...]] = ("token", "dtype", "is_local", "order", "piece_bytes")
    fetched_size = 0
    is_sparse = True

    @abstractmethod
    def reader(self, inputs: Inputs, lanes: int) -> Reader: ...

    @abstractmethod
    def pieces_of(self, rows: Numbers) -> Numbers:
        """What `Reader.pieces_of` gives, on the client."""

    @abstractmethod
    def stored_below(self, rows: range) -> Iterable[tuple[Operand, Box]]:
        """What a reader reads for these stored rows."""

    @abstractmethod
    def stored_footprints(self) -> Iterable[Footprint]:
        """With one axis, that of the stored rows."""

    @property
    @abstractmethod
    def stored_offsets(self) -> Numbers:
        """The `indptr` of the stored matrix, on the client; an estimate, if Dask has yet to compute that."""

    @property
    @abstractmethod
    def piece_entries(self) -> int:
        """The most entries of a piece."""

    @property
    @abstractmethod
    def reader_bytes(self) -> int:
        """The memory of a reader, beside what it gives."""

    def describe(self, name_of: Namer) -> list[Any]:
        chosen = [
            [x.start, x.stop, x.step] if isinstance(x, range) else x.digest for x in (self.rows, self.cols)
        ]
        return ["sparse", [x.describe(name_of) for x in self.operands], self.stored_shape, *chosen]

    @property
    def entry_bytes(self) -> int:
        return held_dtype(self.dtype).itemsize + index_dtype(*self.stored_shape).itemsize

    @property
    def is_plain(self) -> bool:
        """Whether its rows are as a reader gives them."""
        return (
            isinstance(self.rows, range) and self.rows.step == 1 and self.cols == range(self.stored_shape[1])
        )

    @cached_property
    def offsets(self) -> Numbers:
        """At most so many entries lie before each row: it is not known which of them `cols` leaves out."""
        if self.rows == range(self.stored_shape[0]) and self.cols == range(self.stored_shape[1]):
            return self.stored_offsets
        rows, stored = _listed(self.rows), self.stored_offsets
        repeats = (
            1 if isinstance(self.cols, range) else np.unique(self.cols.values, return_counts=True)[1].max()
        )
        return np.append(0, np.cumsum(np.minimum((stored[rows + 1] - stored[rows]) * repeats, self.shape[1])))

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        across = Units.broadcast(self.shape[1])
        return [replace(f, axes=(self._selected(f.axes[0]), across)) for f in self.stored_footprints()]

    def _selected(self, units: Units) -> Units:
        if isinstance(self.rows, range) and self.rows.step == 1:
            return units.sliced(self.rows)
        # A row is put in the chunk where it begins, so that no chunk counts twice.
        bounds = np.unique(np.ceil(units.bounds)).astype(int)
        places = np.maximum(bounds.searchsorted(np.ceil(units.bounds[1:])) - 1, 0)
        runs = slice(None) if units.ids is None else units.ids
        lengths, counts = (np.bincount(places, x[runs]) for x in (units.lengths, units.counts))
        return u.taken([Units(bounds, lengths, counts)], _listed(self.rows))

    @cached_property
    def grid(self) -> Grid:
        return self.footprints[0].grid

    @cached_property
    def piece_bytes(self) -> int:
        """A piece, what is selected of it, and the row of each entry."""
        return self.reader_bytes + self.piece_entries * (2 * self.entry_bytes + 8)

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        if not len(rows := _picked(self.rows, box[0])):
            return []
        if isinstance(rows, range) and rows.step == 1:
            return self.stored_below(rows)
        rows = np.sort(_listed(rows))
        groups = np.split(rows, np.flatnonzero(np.diff(self.pieces_of(rows))) + 1)
        return [part for x in groups for part in self.stored_below(range(x[0], x[-1] + 1))]

    def selected(self, axis: int, places: range | Numbers) -> Self:
        """With only these of its rows, or of its columns."""
        name = ("rows", "cols")[axis]
        chosen = getattr(self, name)
        if isinstance(chosen, range) and isinstance(places, range):
            start, step = chosen[places.start], chosen.step * places.step
            chosen = range(start, start + step * len(places), step)
        else:
            chosen = PackedIndices(_listed(chosen)[_listed(places)])
        shape = tuple(len(places) if i == axis else n for i, n in enumerate(self.shape))
        return self._like(shape=shape, **{name: chosen})

    def with_operands(self, operands: Iterable[Operand]) -> Self:
        return self._like(operands=tuple(operands))

    def _like(self, **changes: Any) -> Self:
        """`replace`, but what has been read of the `indptr` is not read again."""
        found = replace(self, **changes)
        if "stored_offsets" in self.__dict__:
            found.__dict__["stored_offsets"] = self.stored_offsets
        return found

    def band(self, reader: Reader, box: Box) -> Csr:
        """self[box], for ascending ranges."""
        rows = _picked(self.rows, box[0])
        if self.is_plain and box[0].step == 1 and len(box[1]) == self.shape[1]:
            return reader.read(rows)  # type: ignore[arg-type]
        places, parts = zip(*self._pieces(reader, box), strict=True)
        matrix, order = stacked(parts), np.concatenate(places)
        return matrix if (np.diff(order) > 0).all() else matrix[np.argsort(order)]

    def _pieces(self, reader: Reader, box: Box) -> Iterator[tuple[Numbers, Csr]]:
        """self[box] in the stored order, some rows at a time, each with its place in the box."""
        rows, cols = _listed(_picked(self.rows, box[0])), _picked(self.cols, box[1])
        order = np.argsort(rows, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(reader.pieces_of(rows[order]))) + 1):
            wanted = rows[places]
            matrix = reader.read(range(wanted[0], wanted[-1] + 1))
            with holding(2 * nbytes_of(matrix)):
                if (np.diff(wanted) != 1).any():
                    matrix = matrix[wanted - wanted[0]]
                matrix = _columns(matrix, cols)
            yield places, matrix

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        for places, matrix in self._pieces(self.reader(inputs, lanes), box) if out.size else ():
            rows = out[places[0] : places[-1] + 1]
            if rows.flags.c_contiguous and rows.dtype == matrix.dtype and (np.diff(places) == 1).all():
                matrix.toarray(out=rows)
            else:
                out[places] = 0
                out[np.repeat(places, np.diff(matrix.indptr)), matrix.indices] = matrix.data


def is_matrix(leaf: SourceView) -> bool:
    """Whether it is a sparse matrix, rather than one row or column of such, or anything else."""
    return isinstance(leaf.source, Sparse) and len(leaf.axes) == 2


def has_sparse(*operands: Operand) -> bool:
    return any(isinstance(source, Sparse) for x in operands for source in x.sources)


def has_shuffled_rows(operand: Operand) -> bool:
    lists = (x.rows for x in operand.sources if isinstance(x, Sparse) and isinstance(x.rows, PackedIndices))
    return any((np.diff(x.values) < 0).any() for x in lists)


def without_slices(leaf: SourceView, shape: Shape) -> SourceView:
    """A sparse matrix in an operand of `shape`, with its slices moved into its source."""
    source: Any = leaf.source
    for side, (axis, start, step) in enumerate(leaf.picks):
        assert axis is not None
        if (span := range(start, start + step * shape[axis], step)) != range(source.shape[side]):
            source = source.selected(side, span)
    return SourceView(source, tuple(Pick(pick.axis) for pick in leaf.picks))


def stacked(parts: Sequence[Csr]) -> Csr:
    if len(parts) == 1:
        return parts[0]
    matrix = scipy.sparse.vstack(parts, format="csr")
    matrix.has_canonical_format = True
    return matrix


def _picked(selection: Selection, span: range) -> range | Numbers:
    if isinstance(selection, range):
        return selection[span.start : span.stop : span.step]
    return selection.at(_listed(span)) if span else span


def _listed(index: Selection | Numbers) -> Numbers:
    if isinstance(index, range):
        return np.arange(index.start, index.stop, index.step)
    return index.values if isinstance(index, PackedIndices) else index


def _columns(matrix: Csr, cols: range | Numbers) -> Csr:
    if isinstance(cols, range) and cols.step == 1:
        return matrix if len(cols) == matrix.shape[1] else matrix[:, cols.start : cols.stop]
    matrix = matrix[:, _listed(cols)]
    matrix.sort_indices()
    return matrix
