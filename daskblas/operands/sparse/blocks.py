"""A dask array whose blocks are sparse arrays of SciPy or of `sparse`."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Shape
from daskblas.core.layout import Footprint
from daskblas.core.units import Units
from daskblas.errors import DtypeError, ShapeError
from daskblas.operands.expression import Operand
from daskblas.operands.source import Inputs
from daskblas.operands.sources.blocks import Blocks, checked_block
from daskblas.operands.sparse import csr
from daskblas.operands.sparse.csr import Csr, Numbers
from daskblas.operands.sparse.source import Sparse, stacked
from daskblas.storage.scratch import digest_of

_USUAL_DENSITY = 0.1
_MOST_ENTRIES = 2**22
"""What plans assume of a block that is not computed yet."""


@dataclass(frozen=True, eq=False)
class SparseBlocks(Blocks):
    """They stay sparse in scratch too. With `by_columns`, those of a matrix are used transposed."""

    by_columns: bool = False

    @cached_property
    def entries(self) -> Numbers:
        """How many each block has: counted if the graph holds the blocks, and otherwise guessed."""
        sizes = math.prod(np.ix_(*map(np.diff, self.grid)), start=np.ones(()))
        if type(self.layer).__name__ == "MaterializedLayer":
            blocks = [self.layer.get((self.token, *index)) for index in g.indices(self.grid)]
            if all(map(csr.is_sparse, blocks)):
                return np.reshape([x.nnz for x in blocks], sizes.shape).astype(float)
        return np.minimum(sizes * _USUAL_DENSITY, _MOST_ENTRIES)

    @property
    def entry_bytes(self) -> int:
        return self.dtype.itemsize + 8

    @property
    def nbytes(self) -> int:
        return math.ceil(self.entries.sum() * self.entry_bytes)

    @property
    def block_bytes(self) -> int:
        return math.ceil(self.entries.max() * self.entry_bytes)

    def bytes_of(self, index: Shape) -> int:
        return math.ceil(self.entries[index] * self.entry_bytes)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        [dense] = super().footprints
        return [replace(dense, item_bytes=self.block_bytes / max(1, math.prod(g.largest(self.grid))))]

    def lend(self, box: Box, inputs: Inputs) -> None:
        return None

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        for index, inside, place in g.overlaps(self.grid, box):
            values = self.matrix(index, inputs).toarray()
            values = values.T if self.by_columns else values.reshape(self.block_shape(index))
            out[g.as_view(place)] = values[g.as_view(inside)]

    def matrix(self, index: Shape, inputs: Inputs) -> Csr:
        """A block, checked. One that is no matrix comes as a single row."""
        if self.staged_as is None:
            return self._checked(index, inputs[self.token, *index])
        scratch, name, digest = inputs[self.staged_as][index]
        if (packed := scratch.folder.get(name)) is None:
            raise scratch.loss(name, "missing")
        if digest_of(np.frombuffer(packed, np.uint8)) != digest:
            raise scratch.loss(name)
        stream = io.BytesIO(packed)
        data, indices, indptr, columns = (np.load(stream) for _ in range(4))
        return csr.csr_of(data, indices, indptr, int(columns))

    def storable(self, index: Shape, block: Any) -> NDArray[Any]:
        """The bytes of four `.npy` files: data, indices, indptr and the number of columns."""
        matrix, stream = self._checked(index, block), io.BytesIO()
        for part in (matrix.data, matrix.indices, matrix.indptr, matrix.shape[1]):
            np.save(stream, part)
        return np.frombuffer(stream.getbuffer(), np.uint8)

    def _checked(self, index: Shape, block: Any) -> Csr:
        key, shape, dtype = (self.token, *index), self.block_shape(index), csr.held_dtype(self.dtype)
        if len(shape) != 2 or not csr.is_sparse(block) or getattr(block, "fill_value", 0) != 0:
            values = checked_block(block, key, self.dtype, shape)
            block = scipy.sparse.csr_array(
                (values if len(shape) == 2 else values.reshape(1, -1)).astype(dtype)
            )
        elif block.shape != shape:
            raise ShapeError(f"block {key} has shape {block.shape}, but its array claims {shape}")
        elif not np.can_cast(block.dtype, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
            raise DtypeError(f"block {key} has dtype {block.dtype}, but its array claims {self.dtype}")
        matrix = csr.checked(block, f"block {key}", self.by_columns)
        return matrix if matrix.dtype == dtype else csr.with_data(matrix, matrix.data.astype(dtype))


@dataclass(frozen=True, eq=False)
class BlockRows(Sparse):
    """Its operand is `SparseBlocks`, or their transpose. A piece is a row of blocks."""

    @cached_property
    def blocks(self) -> SparseBlocks:
        [source] = self.operand.sources
        assert isinstance(source, SparseBlocks)
        return source

    @property
    def _step(self) -> int:
        return -1 if self.blocks.by_columns else 1

    @cached_property
    def _edges(self) -> Numbers:
        return np.array(self.blocks.grid[self.blocks.by_columns])

    @cached_property
    def _entries(self) -> Numbers:
        """Of each row of blocks."""
        return self.blocks.entries.sum(int(not self.blocks.by_columns))

    @cached_property
    def stored_offsets(self) -> Numbers:
        before = np.append(0, np.cumsum(self._entries))
        return np.ceil(np.interp(np.arange(self._edges[-1] + 1), self._edges, before)).astype(np.int64)

    @property
    def piece_entries(self) -> int:
        return math.ceil(self._entries.max())

    @property
    def reader_bytes(self) -> int:
        return self.piece_entries * self.entry_bytes

    def pieces_of(self, rows: Numbers) -> Numbers:
        return self._edges.searchsorted(rows, "right") - 1

    def stored_below(self, rows: range) -> Iterable[tuple[Operand, Box]]:
        return [(self.operand, (rows, range(self.stored_shape[1])))]

    def stored_footprints(self) -> Iterable[Footprint]:
        [f], is_used = self.blocks.footprints, np.diff(self._edges) > 0
        requests = np.full(is_used.sum(), self.blocks.entries.size / len(self._entries))
        units = Units(np.unique(self._edges), self._entries[is_used], requests)
        return [replace(f, axes=(units,), item_bytes=self.blocks.entry_bytes)]

    def row_of_blocks(self, number: int, inputs: Inputs) -> Csr:
        across = g.spans(self.blocks.grid[not self.blocks.by_columns])
        parts = [
            self.blocks.matrix((number, j)[:: self._step], inputs) for j, span in enumerate(across) if span
        ]
        return parts[0] if len(parts) == 1 else scipy.sparse.hstack(parts, format="csr")

    def reader(self, inputs: Inputs, lanes: int) -> _Reader:
        return _Reader(self, inputs)


class _Reader:
    def __init__(self, source: BlockRows, inputs: Inputs) -> None:
        self._source, self._inputs, self.pieces_of = source, inputs, source.pieces_of
        self._kept: dict[int, Csr] = {}

    def read(self, rows: range) -> Csr:
        blocks, parts = self._source.blocks, []
        for number, inside, _ in g.axis_overlaps(blocks.grid[blocks.by_columns], rows):
            if number not in self._kept:
                self._kept.clear()
                self._kept[number] = self._source.row_of_blocks(number, self._inputs)
            matrix = self._kept[number]
            parts.append(matrix if inside.stop - inside.start == matrix.shape[0] else matrix[inside])
        return stacked(parts)


def sparse_blocks(dense: Blocks, chunk_type: str) -> Operand:
    """The operand of a dask array with blocks of this type, in place of one that takes them for dense."""
    blocks = SparseBlocks(dense.token, dense.grid, dense.dtype, dense.lazy, dense.graph)
    if len(blocks.shape) != 2 or min(blocks.shape) < 2:
        return Operand.of(blocks)
    # A task reads whole rows of blocks, so the axis with more blocks becomes that of the rows.
    down, across = (len(edges) for edges in blocks.grid)
    axes = (1, 0) if across > down or (across == down and "csc" in chunk_type) else (0, 1)
    stored = Operand.of(replace(blocks, by_columns=axes == (1, 0))).transpose(axes)
    source = BlockRows((stored,), dense.label, stored.shape, stored.shape, *map(range, stored.shape))
    return Operand.of(source).transpose(axes)
