"""How a task reads its rows of M: in bands that span all columns, dense or sparse."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskblas.algorithms.gemm.panels import read_panels
from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.machine import Machine
from daskblas.core.meter import holding
from daskblas.core.summary import Cost
from daskblas.engine.graph import held_bytes
from daskblas.engine.tiers.choice import Reads
from daskblas.kernels.backend import HOST
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Inputs

BAND_BYTES = 2**24
_CACHED_ELEMENTS = 2**17
_ROWS_FOR_BLAS = 256
_ROWS_PER_COLUMN_FOR_QR = 20
_SLAB_SHARE = 24  # of a task's memory


class Band(NamedTuple):
    """A part of a, as `values` + `offset`, with samples down and features across."""

    values: Any
    first_sample: int
    first_feature: int
    offset: Any = 0
    """One for each feature, beside sparse values."""

    @classmethod
    def of(cls, rows: Any, first: int, transposed: bool, offset: Any = 0) -> Band:
        """From rows of M."""
        return cls(rows.T, 0, first, offset) if transposed else cls(rows, first, 0, offset)


@dataclass(frozen=True, repr=False)
class Bands(ABC):
    operand: Operand
    """M."""
    budget: int
    """A task's memory."""

    is_sparse = False

    @property
    def shape(self) -> g.Shape:
        return self.operand.shape

    def box(self, rows: range) -> g.Box:
        return rows, range(self.shape[1])

    def slab_rows(self, method: str) -> int:
        """How many dense rows are worked on at once."""
        n = self.shape[1]
        wanted = max(_CACHED_ELEMENTS // n, _ROWS_PER_COLUMN_FOR_QR * n * (method == "tsqr"), _ROWS_FOR_BLAS)
        return max(1, min(wanted, self.shape[0], self.budget // _SLAB_SHARE // self._row_bytes))

    @property
    def _row_bytes(self) -> int:
        return self.shape[1] * np.result_type(self.operand.dtype, np.float64).itemsize

    def slab_bytes(self, method: str) -> int:
        return 4 * self.slab_rows(method) * self._row_bytes

    def entries(self, rows: range) -> int:
        return len(rows) * self.shape[1]

    @property
    def is_held(self) -> bool:
        """Whether it is made of Dask's blocks, which a task holds all at once."""
        return any(f.held for f in self.operand.footprints)

    def affinity(self, number: int, count: int) -> float | None:
        """Dask would send all tasks to the worker that has their one small dependency."""
        return None if self.is_held else (number + 0.5) / count

    def for_task(self, rows: range) -> Bands:
        """What a task is given, to read just these rows."""
        return self

    def reads(self, tasks: g.Edges, times: int) -> Reads:
        across = 0, self.shape[1]
        cuts = (
            tasks
            if self.is_sparse
            else tuple(sorted({x for rows in g.spans(tasks) for x in self.cuts(rows)}))
        )
        return Reads((cuts, across), times, (tasks, across), is_sparse=self.is_sparse)

    @abstractmethod
    def split(self, count: int) -> g.Edges:
        """The rows, for about `count` tasks."""

    @abstractmethod
    def cuts(self, rows: range) -> g.Edges:
        """The edges of the bands in which `rows` are read."""

    @abstractmethod
    def memory(self, rows: range) -> int:
        """What reading `rows` takes, beside `slab_bytes`."""

    @abstractmethod
    def cost(self, rows: range) -> Cost: ...

    @abstractmethod
    def read(self, rows: range, inputs: Inputs, transposed: bool, method: str) -> Iterator[Band]:
        """Each band is valid until the next is asked for."""


@dataclass(frozen=True, repr=False)
class DenseBands(Bands):
    most_rows: int
    lanes: int
    ahead: int

    @classmethod
    def choices(cls, operand: Operand, machine: Machine) -> list[Bands]:
        """Bands of whole chunks, then leaner ones, which cut the chunks and so fetch them more than once."""
        layout, row_bytes = layout_of(operand, "a", operand.dtype), operand.shape[1] * operand.dtype.itemsize
        [tallest] = g.largest(layout.grids[0][:1])
        usual = max(tallest, min(BAND_BYTES, machine.memory // 16) // row_bytes)
        cut = (max(1, machine.memory // share // row_bytes) for share in (2, 4, 16, 64))
        lean = dict.fromkeys([usual, tallest, *(rows for rows in cut if rows < tallest)])
        lanes = machine.lanes(layout.buffer_bytes)
        return [cls(operand, machine.memory, *x) for x in [(usual, lanes, 1), *((n, 1, 0) for n in lean)]]

    @cached_property
    def _layout(self) -> Layout:
        return layout_of(self.operand, "a", self.operand.dtype)

    @cached_property
    def _edges(self) -> g.Edges:
        """Of the chunks, or of their parts."""
        edges = self._layout.grids[0][:1]
        return edges[0] if g.largest(edges)[0] <= self.most_rows else g.refine(edges, self.most_rows)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return DenseBands, (self.operand, self.budget, self.most_rows, self.lanes, self.ahead)

    def split(self, count: int) -> g.Edges:
        return g.coarsen(self._edges, g.ceil_div(len(self._edges) - 1, count))

    def cuts(self, rows: range) -> g.Edges:
        grid = g.clip((self._edges,), (rows,))
        return g.coarsen(grid[0], self.most_rows // g.largest(grid)[0])

    def memory(self, rows: range) -> int:
        elements = g.largest((self.cuts(rows),))[0] * self.shape[1]
        reading = self._layout.reading_bytes(elements, self.lanes)
        held = self._layout.held_bytes(g.outline(self.box(rows)))
        return math.ceil((1 + self.ahead) * elements * self.operand.dtype.itemsize + reading + held)

    def cost(self, rows: range) -> Cost:
        return self._layout.cost((self.cuts(rows), (0, self.shape[1])))

    def read(self, rows: range, inputs: Inputs, transposed: bool, method: str) -> Iterator[Band]:
        a, spans, step = self.operand, g.spans(self.cuts(rows)), self.slab_rows(method)
        panels = [((), (span,), (range(a.shape[1]),)) for span in spans]
        with (
            holding(held_bytes(inputs) + self.slab_bytes(method) // 2),
            read_panels(a, panels, a.dtype, inputs, HOST, self.lanes, self.ahead) as stacks,
        ):
            for span, stack in zip(spans, stacks, strict=True):
                for start, stop in itertools.pairwise(g.refine(((0, len(span)),), step)[0]):
                    yield Band.of(stack[0, start:stop], span.start + start, transposed)
