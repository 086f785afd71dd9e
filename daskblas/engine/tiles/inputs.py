"""The input matrices of a stage: read by the triangle that counts, and checked for NaN."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.core.summary import Cost
from daskblas.engine.sinks import Mirror
from daskblas.engine.tiles.matrix import Access
from daskblas.engine.tiles.store import Fill, StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels.gemm import mirror_lower
from daskblas.kernels.triangles import clear_upper, frobenius
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import read
from daskblas.operands.source import Namer


@dataclass(frozen=True)
class Triangle:
    """Which part of a matrix counts: the `lower` triangle, the upper, or with None all of it.

    The other triangle is zero, or the `mirror` image. With `unit` the diagonal is 1.
    """

    lower: bool | None = None
    mirror: Mirror = Mirror.NONE
    unit: bool = False

    def _parts(self, box: g.Box, edges: g.Edges) -> Iterator[tuple[g.Box, bool]]:
        """Boxes on one side of the diagonal, or square on it between two `edges`; and if they are stored."""
        if self.lower is None:
            yield box, True
            return
        for rows, cols in g.boxes(g.clip(g.outline(box[::-1]), box)):
            if rows != cols:
                yield (rows, cols), (rows.start > cols.start) == self.lower
                continue
            for span in g.spans(*g.clip((edges,), (rows,))):
                yield (span, span), True
                if before := range(rows.start, span.start):
                    yield (span, before), self.lower
                    yield (before, span), not self.lower

    def reads(self, box: g.Box, edges: g.Edges) -> list[g.Box]:
        """The stored boxes behind `box`. Of a matrix cut at `edges`, no tile of the other triangle is met."""
        mirrored, parts = self.mirror is not Mirror.NONE, self._parts(box, edges)
        return [part if stored else part[::-1] for part, stored in parts if stored or mirrored]

    def over(self, fill: Fill, edges: g.Edges) -> Fill:
        """The whole matrix, from a `fill` that is asked only for the part that counts."""

        def whole_matrix(box: g.Box, out: NDArray[Any]) -> None:
            for part, stored in self._parts(box, edges):
                place = out[g.within(part, box)]
                if stored:
                    fill(part, place)
                    if self.lower is not None and part[0] == part[1]:
                        self._complete(place if self.lower else place.T)
                elif self.mirror is Mirror.NONE:
                    place[...] = 0
                else:
                    fill(part[::-1], place.T)
                    if self.mirror is Mirror.CONJUGATE:
                        np.conjugate(place, out=place)

        return whole_matrix

    def _complete(self, block: NDArray[Any]) -> None:
        if self.mirror is Mirror.NONE:
            clear_upper(block)
        else:
            mirror_lower(block, self.mirror is Mirror.CONJUGATE)
        if self.unit or self.mirror is Mirror.CONJUGATE:
            np.fill_diagonal(block, 1 if self.unit else block.diagonal().real.copy())

    def describe(self) -> list[Any]:
        return [self.lower, self.mirror.value, self.unit]


WHOLE = Triangle()


@dataclass(frozen=True)
class InputMatrix:
    """An argument of the user's, which errors call `name`. Steps declare its `region`s, and `fill` them."""

    operand: Operand
    name: str
    triangle: Triangle = WHOLE
    passes_nan: bool = False
    """For a `Method`: NaN or infinity is no error, and makes that column of the results `by_column` NaN."""

    @cached_property
    def _edges(self) -> g.Edges:
        """Where chunks begin along both axes."""
        return g.common([(edges,) for edges in layout_of(self.operand, self.name).grids[0]])[0]

    def __getstate__(self) -> dict[str, Any]:
        """A task cannot work the edges out: it is not sent all that the planner knows of a source."""
        return self.__dict__ | {"_edges": self._edges}

    def with_operand(self, operand: Operand) -> InputMatrix:
        return replace(self, operand=operand)

    def describe(self, name_of: Namer) -> list[Any]:
        return [self.operand.describe(name_of), *self.triangle.describe()]

    def region(self, *boxes: g.Box) -> Access:
        """What a step that reads these boxes declares."""
        parts = [part for box in boxes for part in self.triangle.reads(box, self._edges)]
        layout = layout_of(self.operand, "")
        cost = sum((layout.cost(g.outline(part)) for part in parts), Cost())
        return Access((), cost, [(self.operand, part) for part in parts])

    def unchecked(self, ctx: StepContext) -> Fill:
        lanes = ctx.store.lanes
        return self.triangle.over(
            lambda box, out: read(self.operand, box, out, ctx.inputs, lanes), self._edges
        )

    def fill(self, ctx: StepContext) -> Fill:
        """Reads boxes of the matrix, and raises at NaN or infinity."""
        whole_matrix = self.unchecked(ctx)

        def checked(box: g.Box, out: NDArray[Any]) -> None:
            whole_matrix(box, out)
            if math.isnan(frobenius(out)):
                i, j = next(
                    (i, int(j)) for i, row in enumerate(out) for j in np.flatnonzero(~np.isfinite(row))
                )
                i, j = box[0][i], box[1][j]
                i, j = (i, j) if self.triangle.lower in (None, i >= j) else (j, i)
                where = f"row {i}" + f", column {j}" * (self.operand.shape[1] > 1)
                raise LinAlgError(f"{self.name} has NaN or infinity at {where}")

        return checked


def gather(fill: Fill, edges: g.Edges, rows: NDArray[Any], cols: range, out: NDArray[Any]) -> None:
    """out[...] = matrix[rows, cols], reading the bands between `edges` that hold any of those rows."""
    for band in g.spans(edges):
        [places] = np.nonzero((rows >= band.start) & (rows < band.stop))
        if len(places) == len(band) == len(rows) and (np.diff(rows) == 1).all():
            fill((band, cols), out)
        elif len(places):
            whole = np.empty((len(band), len(cols)), out.dtype)
            with holding(whole.nbytes):
                fill((band, cols), whole)
                copy_rows(whole, rows[places] - band.start, out, places)
            del whole


def copy_rows(source: NDArray[Any], rows: NDArray[Any], out: NDArray[Any], places: NDArray[Any]) -> None:
    """out[places] = source[rows], through a temporary that stays in cache."""
    if len(places) == len(out) and out.flags.c_contiguous and out.dtype == source.dtype:
        np.take(source, rows[np.argsort(places)], axis=0, out=out, mode="clip")  # "raise" would copy twice
        return
    step = max(1, min(2**15 // max(1, source.shape[1]), len(source) // 8))
    for start in range(0, len(rows), step):
        out[places[start : start + step]] = source[rows[start : start + step]]
