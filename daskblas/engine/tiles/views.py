"""The results that can be taken from a sealed stage. The first word of a description names their tasks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.engine.tiles.board import Board
from daskblas.engine.tiles.given import WHOLE, Shaped
from daskblas.kernels.triangles import swaps_of


@dataclass(frozen=True)
class Sheet:
    """The tiles of one sheet, or a triangle of them. A vector is their first column."""

    label: str
    sheet: str
    shaped: Shaped = WHOLE

    def describe(self) -> list[Any]:
        return [self.label, *self.shaped.describe()]

    def reads(self, grid: g.Grid, box: g.Box) -> list[g.Box]:
        return self.shaped.reads((*box, range(1))[:2], grid[0])

    def fill(self, board: Board, grid: g.Grid, box: g.Box, out: NDArray[Any]) -> None:
        fill = self.shaped.over(board.sheet(self.sheet, grid), grid[0])
        fill((*box, range(1))[:2], out if out.ndim == 2 else out[:, None])


@dataclass(frozen=True)
class _OfFacts:
    label: str

    def describe(self) -> list[Any]:
        return [self.label]

    def reads(self, grid: g.Grid, box: g.Box) -> list[g.Box]:
        return []


def fill_permutation(order: NDArray[Any], box: g.Box, out: NDArray[Any]) -> None:
    """A box of the identity's rows in this order."""
    cols = order[box[0].start : box[0].stop] - box[1].start
    [rows] = np.nonzero((cols >= 0) & (cols < len(box[1])))
    out[...] = 0
    out[rows, cols[rows]] = 1


class Permutation(_OfFacts):
    def fill(self, board: Board, grid: g.Grid, box: g.Box, out: NDArray[Any]) -> None:
        fill_permutation(board.noted("order"), box[::-1], out.T)


class Pivots(_OfFacts):
    def fill(self, board: Board, grid: g.Grid, box: g.Box, out: NDArray[Any]) -> None:
        out[...] = swaps_of(board.noted("order"))[box[0].start : box[0].stop]
        if box[0].start == 0 and not (diagonal := board.noted("diagonal")).all():
            warn_user(f"a is singular: pivot {np.abs(diagonal).argmin()} is exactly zero", LinAlgWarning)


class Sign(_OfFacts):
    def fill(self, board: Board, grid: g.Grid, box: g.Box, out: NDArray[Any]) -> None:
        diagonal, swaps = board.noted("diagonal"), swaps_of(board.noted("order"))
        if not diagonal.all():
            out[...] = 0
            return
        exchanges = np.count_nonzero(swaps != np.arange(len(swaps)))
        sign = (-1) ** exchanges * np.prod(np.sign(diagonal.astype(np.result_type(diagonal, np.float64))))
        out[...] = sign / abs(sign)


class LogDeterminant(_OfFacts):
    def fill(self, board: Board, grid: g.Grid, box: g.Box, out: NDArray[Any]) -> None:
        with np.errstate(divide="ignore"):
            out[...] = np.log(np.abs(board.noted("diagonal")), dtype=np.float64).sum()
