"""Sparse matrices one below the other."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from daskblas.core import grid as g
from daskblas.core import units as u
from daskblas.core.grid import Box
from daskblas.core.layout import Footprint
from daskblas.operands.expression import Operand
from daskblas.operands.source import Inputs
from daskblas.operands.sparse.csr import Csr, Numbers
from daskblas.operands.sparse.form import SparseForm, sparse_form
from daskblas.operands.sparse.source import Sparse, stacked


@dataclass(frozen=True, eq=False)
class Stacked(Sparse):
    """Each operand has a sparse form by rows, with no terms. All have one dtype."""

    _SENT = (*Sparse._SENT, "piece_edges")

    @cached_property
    def edges(self) -> g.Edges:
        return (0, *itertools.accumulate(x.shape[0] for x in self.operands))

    def form(self, number: int) -> SparseForm:
        found = sparse_form(self.operands[number])
        assert found is not None
        return found

    @property
    def _forms(self) -> list[SparseForm]:
        return list(map(self.form, range(len(self.operands))))

    @cached_property
    def stored_offsets(self) -> Numbers:
        return np.append(0, np.cumsum(np.concatenate([np.diff(x.offsets) for x in self._forms])))

    @cached_property
    def piece_edges(self) -> Numbers:
        """The rows at which pieces begin."""
        cuts = [
            start
            + np.array(
                x.split(range(x.shape[0]), g.ceil_div(x.offsets[-1] + 1, max(1, x.source.piece_entries)))
            )
            for start, x in zip(self.edges, self._forms, strict=False)
        ]
        return np.unique(np.concatenate(cuts))

    @property
    def piece_entries(self) -> int:
        return int(np.diff(self.stored_offsets[self.piece_edges]).max())

    @property
    def reader_bytes(self) -> int:
        return max(x.reading_bytes(x.bytes_of(self.piece_entries, 0)) for x in self._forms)

    def pieces_of(self, rows: Numbers) -> Numbers:
        return self.piece_edges.searchsorted(rows, "right")

    def stored_below(self, rows: range) -> Iterable[tuple[Operand, Box]]:
        for number, inside, _ in g.axis_overlaps(self.edges, rows):
            yield self.operands[number], (range(inside.start, inside.stop), range(self.stored_shape[1]))

    def stored_footprints(self) -> Iterable[Footprint]:
        for rows, form in zip(g.spans(self.edges), self._forms, strict=True):
            before, after = ([u.unread((0, n))] * (n > 0) for n in (rows.start, self.edges[-1] - rows.stop))
            for f in form.layout.footprints:
                [count], [length] = f.axes[1].along((0, form.shape[1]))
                axis = u.joined([*before, f.axes[0], *after])
                yield replace(f, axes=(axis,), item_bytes=f.item_bytes * length, requests=f.requests * count)

    @cached_property
    def grid(self) -> g.Grid:
        return self._selected(u.Units.of(tuple(self.piece_edges))).edges, (0, self.shape[1])

    def reader(self, inputs: Inputs, lanes: int) -> _Reader:
        return _Reader(self, inputs, lanes)


class _Reader:
    def __init__(self, source: Stacked, inputs: Inputs, lanes: int) -> None:
        self._source, self._inputs, self._lanes, self.pieces_of = source, inputs, lanes, source.pieces_of
        self._open: dict[int, Any] = {}

    def read(self, rows: range) -> Csr:
        parts = []
        for number, inside, _ in g.axis_overlaps(self._source.edges, rows):
            if number not in self._open:
                self._open = {number: self._source.form(number).reader(self._inputs, self._lanes)}
            parts.append(self._open[number](range(inside.start, inside.stop)).matrix)
        return stacked(parts)
