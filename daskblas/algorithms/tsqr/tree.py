"""The order in which TSQR combines the rows of a matrix.

Rounding makes the factors of an ill-conditioned matrix depend on that order, so it follows from the matrix
and its chunks alone. Tasks are subtrees: any cluster then gets the same bits, and Q fits R even when they
are computed apart.

Rows are cut into *bands* of whole chunks, and bands into *blocks* of at most 16 MB or so, or of up to nine
rows for each of many columns; for GPUs, of up to 270 MB. A block's address is its band's number followed by
the bits of its place in the band. At level l, blocks whose addresses agree but for the last l bits form one
node.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from daskblas.core.grid import Edges, ceil_div
from daskblas.kernels.householder import MANY_COLUMNS

# Stored fingerprints hash the tree, so a change to these stops unfinished results from resuming.
_SMALL_ELEMENTS = 2**18
_MOST_ELEMENTS = 2**21
_MOST_ROWS = 16384
_ROWS_PER_COLUMN = 9  # half of this makes the joins a small part of the work, and allows Cholesky QR
_FEWEST_BLOCKS = 4
_MOST_ELEMENTS_ON_GPU = 2**25
_MOST_ROWS_ON_GPU = 2**18


@dataclass(frozen=True, repr=False)
class ReductionTree:
    bands: Edges
    block_rows: int
    """The most rows of a block."""

    @cached_property
    def _pieces(self) -> list[int]:
        return [
            1 << (ceil_div(max(n, 1), self.block_rows) - 1).bit_length() for n in np.diff(self.bands).tolist()
        ]

    @cached_property
    def _places(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each block: its band, and its place there."""
        band = np.repeat(np.arange(len(self._pieces)), self._pieces)
        return band, np.arange(len(band)) - np.cumsum([0, *self._pieces])[band]

    @cached_property
    def addresses(self) -> NDArray[np.int64]:
        band, place = self._places
        return band * max(self._pieces) + place

    @cached_property
    def edges(self) -> NDArray[np.int64]:
        (band, place), bands = self._places, np.array(self.bands)
        starts = bands[band] + np.diff(bands)[band] * place // np.array(self._pieces)[band]
        return np.append(starts, self.bands[-1])

    @property
    def height(self) -> int:
        return int(self.addresses[-1]).bit_length()

    def nodes(self, level: int) -> NDArray[np.int64]:
        """The first block of each node at `level`, and the number of blocks."""
        changes = np.flatnonzero(np.diff(self.addresses >> level)) + 1
        return np.concatenate([[0], changes, [len(self.addresses)]])

    def rows(self, level: int) -> Edges:
        return tuple(self.edges[self.nodes(level)].tolist())

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(np.append(self.edges, self.addresses).astype("<i8").tobytes()).hexdigest()


def trees(
    chunks: Edges, columns: int, may_be_tall: bool = True, on_gpu: bool = False
) -> Iterator[ReductionTree]:
    """The tree for rows chunked at `chunks`; then ones of smaller blocks, for budgets that cannot hold those.

    >>> next(trees((0, 100, 200, 20_000, 20_100), 128)).edges.tolist()
    [0, 10050, 20100]
    """
    n = max(columns, 1)
    most = max(2 * n, min(_MOST_ROWS, _MOST_ELEMENTS // n))
    least = max(n, 512 // n, min(4 * n, _SMALL_ELEMENTS // n))
    tall = min(max(_ROWS_PER_COLUMN * n, _MOST_ROWS // 2), chunks[-1] // _FEWEST_BLOCKS)
    if may_be_tall and n >= MANY_COLUMNS and tall > most:
        most = least = tall
    if may_be_tall and on_gpu:
        large = min(_MOST_ROWS_ON_GPU, _MOST_ELEMENTS_ON_GPU // n, chunks[-1] // _FEWEST_BLOCKS)
        most = least = max(most, large)
    while True:
        yield ReductionTree(_bands(chunks, min(least, most // 2)), most)
        if most == 2 * n:
            return
        most = max(2 * n, most // 2)


def _bands(chunks: Edges, least: int) -> Edges:
    edges = [0]
    for edge in chunks:
        if min(edge - edges[-1], chunks[-1] - edge) >= least:
            edges.append(edge)
    return (*edges, chunks[-1])
