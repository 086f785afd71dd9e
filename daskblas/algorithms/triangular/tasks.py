"""What the steps of a substitution do on a worker."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.tiles.board import SHEET, Board, Fill
from daskblas.engine.tiles.given import Given, Shaped, gather
from daskblas.engine.tiles.views import fill_permutation
from daskblas.errors import LinAlgError, UsageError
from daskblas.kernels import triangles
from daskblas.operands.expression import Operand
from daskblas.operands.reading import borrow, read

SOLUTION = "solution"
PROBES = 2
"""Random right-hand sides that are solved beside the given ones, to estimate the inverse's norm."""


class Sweep(NamedTuple):
    """A solve with the `lower` or upper triangle of the factor, first `transposed` and conjugated."""

    lower: bool
    transposed: bool = False
    conjugated: bool = False
    unit: bool = False

    @property
    def forward(self) -> bool:
        return self.lower != self.transposed


@dataclass(frozen=True, repr=False)
class SweepJob:
    factor: Given | None
    sweeps: tuple[Sweep, ...]
    b: Given | None
    k: int
    grid: g.Grid
    exchange: str | None

    def given(self, cols: range) -> range:
        """Those that are no probes."""
        return range(cols.start, max(cols.start, min(cols.stop, self.k)))

    def sheet(self, s: int) -> str:
        return SOLUTION if s + 1 == len(self.sweeps) and self.exchange != "after" else f"sweep {s}"

    def box(self, i: int, c: int) -> g.Box:
        return tuple(range(edges[x], edges[x + 1]) for edges, x in zip(self.grid, (i, c), strict=True))


def read_pivots(board: Board, pivots: Operand) -> None:
    swaps = np.empty(pivots.shape, np.int64)
    read(pivots, g.whole(pivots.shape), swaps, board.inputs)
    if len(wrong := np.flatnonzero((swaps < 0) | (swaps >= len(swaps)))):
        raise UsageError(
            f"piv[{wrong[0]}] is {swaps[wrong[0]]}, which is no row of a matrix with {len(swaps)}"
        )
    board.note(("order", 0), triangles.order_of(swaps, len(swaps)))


def _probe_scale(board: Board) -> float:
    """Probes of about the matrix's own size have solutions that neither overflow nor underflow."""
    return float(board.noted("norm").max()) ** 0.5


def _right_hand_side(board: Board, job: SweepJob) -> Fill:
    order = board.noted("order") if job.exchange == "before" else None

    def fill(box: g.Box, out: NDArray[Any]) -> None:
        rows, cols = box[0], job.given(box[1])
        given, probes = out[:, : len(cols)], out[:, len(cols) :]
        if probes.size:
            random = np.random.default_rng([rows.start, box[1].start])
            probes[...] = random.standard_normal(probes.shape) * _probe_scale(board)
        if not cols:
            return
        if job.b is None:
            fill_permutation(np.arange(job.k) if order is None else order, (rows, cols), given)
        elif order is None:
            job.b.fill(board)((rows, cols), given)
        else:
            gather(job.b.fill(board), job.grid[0], order[rows.start : rows.stop], cols, given)

    return fill


def substitute(
    board: Board, job: SweepJob, s: int, i: int, c: int, met: range, first: bool, last: bool
) -> None:
    """Subtract T[i, met]·X[met, c] from the tile's sum, and if that is the `last` part divide by T[i, i]."""
    sweep, (edges, cols), box = job.sweeps[s], job.grid, job.box(i, c)
    if job.factor is None:
        stored = board.sheet(SHEET, (edges, edges))
    else:
        stored = replace(job.factor, shaped=Shaped(sweep.lower, unit=sweep.unit)).fill(board)
    triangle = board.operand(stored, (edges[-1],) * 2).transpose((1, 0) if sweep.transposed else (0, 1))
    triangle = triangle.conjugate() if sweep.conjugated else triangle
    solved = board.operand(board.sheet(job.sheet(s), job.grid), (edges[-1], cols[-1]))
    if first and s == 0:
        start = _right_hand_side(board, job)
    else:
        start = board.tile(job.sheet(s - 1) if first else "sum", i, c)
    tile = board.subtract(start, triangle, solved.transpose((1, 0)), box, edges[met.start : met.stop + 1])
    with holding(tile.nbytes):
        if last:
            _divide(board, sweep, stored, box[0], tile)
            given = len(job.given(box[1]))
            if math.isnan(triangles.frobenius(tile[:, :given])):
                raise LinAlgError(
                    "the solution overflows: a is singular to working precision, or b is too large"
                )
            if s + 1 == len(job.sweeps) and given < len(box[1]):
                board.note(("probe", i, c), triangles.frobenius(tile[:, given:]))
        board.put((job.sheet(s) if last else "sum", i, c), tile)


def _divide(board: Board, sweep: Sweep, stored: Fill, rows: range, tile: NDArray[Any]) -> None:
    box, conjugated = (rows, rows), sweep.conjugated and board.dtype.kind == "c"
    with holding(len(rows) ** 2 * board.dtype.itemsize):
        with phase("read"):
            if conjugated or (block := borrow(board.operand(stored, (rows.stop,) * 2), box, {})) is None:
                stored(box, block := np.empty(g.shape_of(box), board.dtype))
        if not sweep.unit and not block.diagonal().all():
            place = rows[np.abs(block.diagonal()).argmin()]
            raise LinAlgError(f"a is singular: entry {place} on the diagonal of its triangle is zero")
        if conjugated:
            np.conjugate(block, out=block)
        triangles.trsm(
            tile, block.T if sweep.transposed else block, left=True, lower=sweep.forward, unit=sweep.unit
        )


def exchange(board: Board, job: SweepJob, i: int, c: int) -> None:
    """Undo the order of the pivots."""
    rows, cols = job.box(i, c)
    tile, places = np.empty((len(rows), len(cols)), board.dtype), np.argsort(board.noted("order"))
    with holding(tile.nbytes):
        swept = board.sheet(job.sheet(len(job.sweeps) - 1), job.grid)
        gather(swept, job.grid[0], places[rows.start : rows.stop], cols, tile)
        board.put((SOLUTION, i, c), tile)


def judge(job: SweepJob, board: Board) -> None:
    """The mean of ‖A⁻¹·r‖² over Gaussian r is the square of the inverse's Frobenius norm."""
    scale = _probe_scale(board)
    norm = math.hypot(*(board.noted("norm") / scale))
    condition = norm * math.hypot(*board.noted("probe")) / math.sqrt(PROBES)
    eps = float(np.finfo(board.dtype).eps)
    pivot = float(np.abs(board.noted("diagonal")).max()) if ("diagonal", 0) in board.facts else 0.0
    if (growth := pivot / scale / norm) > eps**-0.5:
        warn_user(
            f"the pivots of a grew to {growth:.0e} times its norm, so few digits may be right: "
            "use lstsq, which does not eliminate",
            LinAlgWarning,
        )
    elif not condition * eps < 1:
        estimate = f"about {condition:.0e}" if math.isfinite(condition) else "too large to estimate"
        warn_user(
            f"a is singular to working precision (its condition number is {estimate}), "
            "so the result may have no correct digit",
            LinAlgWarning,
        )
