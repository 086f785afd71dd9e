"""What the steps of a substitution do on a worker."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from daskblas.algorithms.gemm.update import updated
from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.tiles.inputs import InputMatrix, Triangle, gather
from daskblas.engine.tiles.matrix import FACTOR, TileMatrix
from daskblas.engine.tiles.store import Fill, StepContext
from daskblas.errors import LinAlgError, UsageError
from daskblas.kernels import triangles
from daskblas.operands.expression import Operand
from daskblas.operands.reading import borrow, read

SOLUTION = "solution"
PROBES = 2
"""Random right-hand sides that are solved beside the given ones, to estimate the inverse's norm."""
_NOT_FINITE = "not finite"
"""The vector that marks the columns of a tile in which b has NaN or infinity, if there are any."""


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
    """What the steps of a `Solve` share. b has `k` columns, and `grid` cuts it and the probes beside it."""

    factor: InputMatrix | None
    sweeps: tuple[Sweep, ...]
    b: InputMatrix | None
    k: int
    grid: g.Grid
    exchange: str | None

    def given(self, cols: range) -> range:
        """Those of the columns that belong to b, and are no probes."""
        return range(cols.start, max(cols.start, min(cols.stop, self.k)))

    def swept(self, s: int) -> TileMatrix:
        """What sweep s leaves."""
        is_final = s + 1 == len(self.sweeps) and self.exchange != "after"
        return TileMatrix(SOLUTION if is_final else f"sweep {s}", self.grid)


def fill_permutation(order: NDArray[Any], box: g.Box, out: NDArray[Any]) -> None:
    """A box of the identity's rows in this order."""
    cols = order[box[0].start : box[0].stop] - box[1].start
    [rows] = np.nonzero((cols >= 0) & (cols < len(box[1])))
    out[...] = 0
    out[rows, cols[rows]] = 1


def read_pivots(ctx: StepContext, pivots: Operand) -> None:
    """Record the "order" in which these exchanges leave the rows."""
    swaps = np.empty(pivots.shape, np.int64)
    read(pivots, g.whole(pivots.shape), swaps, ctx.inputs)
    if len(wrong := np.flatnonzero((swaps < 0) | (swaps >= len(swaps)))):
        raise UsageError(
            f"piv[{wrong[0]}] is {swaps[wrong[0]]}, which is no row of a matrix with {len(swaps)}"
        )
    ctx.record(order=triangles.order_of(swaps, len(swaps)))


def _probe_scale(ctx: StepContext) -> float:
    """Probes of about the matrix's own size have solutions that neither overflow nor underflow."""
    return float(ctx.vector("norm").max()) ** 0.5


def fill_probes(ctx: StepContext, box: g.Box, out: NDArray[Any]) -> None:
    out[...] = np.random.default_rng([box[0].start, box[1].start]).standard_normal(out.shape) * _probe_scale(
        ctx
    )


def nonfinite_columns(x: NDArray[Any]) -> NDArray[np.bool_]:
    found = np.zeros(x.shape[1], bool)
    if math.isnan(triangles.frobenius(x)):
        for row in x:
            found |= ~np.isfinite(row)
    return found


def check_overflow(x: NDArray[Any], excused: NDArray[np.bool_]) -> None:
    """NaN and infinity pass from a column of b to that of x, as in NumPy. Those columns are `excused`."""
    if (nonfinite_columns(x) & ~excused).any():
        raise LinAlgError("the solution overflows: a is singular to working precision, or b is too large")


def _right_hand_side(ctx: StepContext, job: SweepJob, first_column: int, excused: NDArray[np.bool_]) -> Fill:
    """It marks the columns that are not finite in `excused`, which begins at `first_column`."""
    order = ctx.vector("order") if job.exchange == "before" else None

    def fill(box: g.Box, out: NDArray[Any]) -> None:
        rows, cols = box[0], job.given(box[1])
        given, probes = out[:, : len(cols)], out[:, len(cols) :]
        if probes.size:
            fill_probes(ctx, box, probes)
        if not cols:
            return
        if job.b is None:
            fill_permutation(np.arange(job.k) if order is None else order, (rows, cols), given)
        elif order is None:
            job.b.unchecked(ctx)((rows, cols), given)
        else:
            gather(job.b.unchecked(ctx), job.grid[0], order[rows.start : rows.stop], cols, given)
        excused[cols.start - first_column : cols.stop - first_column] |= nonfinite_columns(given)

    return fill


def substitute(
    ctx: StepContext, job: SweepJob, s: int, i: int, c: int, met: range, first: bool, last: bool
) -> None:
    """Subtract T[i, met]·X[met, c] from the tile's sum, and if that is the `last` part solve with T[i, i]."""
    sweep, edges, x = job.sweeps[s], job.grid[0], job.swept(s)
    box = x.box(i, c)
    stored = stored_triangle(ctx, job.factor, sweep, edges)
    triangle = ctx.operand(stored, (edges[-1],) * 2).transpose((1, 0) if sweep.transposed else (0, 1))
    triangle = triangle.conjugate() if sweep.conjugated else triangle
    excused = np.zeros(len(job.given(box[1])), bool)
    for marks in (marks for name, marks in ctx.vectors.items() if name[0] == _NOT_FINITE):
        excused |= marks
    if first and s == 0:
        start = _right_hand_side(ctx, job, box[1].start, excused)
    else:
        start = ctx.tile_fill(job.swept(s - 1).label if first else "sum", i, c)
    tile = updated(ctx, start, triangle, ctx.matrix(x), box, edges[met.start : met.stop + 1])
    with holding(tile.nbytes):
        if excused.any():
            ctx.record_part((_NOT_FINITE, s, i, c, int(last)), excused)
        if last:
            with holding(len(tile) ** 2 * ctx.dtype.itemsize):
                with phase("read"):
                    block = block_of(ctx, sweep, stored, box[0], box[0])
                divide_by(block, sweep, box[0], tile)
                del block
            given = len(excused)
            check_overflow(tile[:, :given], excused)
            if s + 1 == len(job.sweeps) and given < len(box[1]):
                ctx.record_part(("probe", i, c), triangles.frobenius(tile[:, given:]))
        ctx.write(x[i, c] if last else ("sum", i, c), tile)


def stored_triangle(ctx: StepContext, factor: InputMatrix | None, sweep: Sweep, edges: g.Edges) -> Fill:
    """Reads the user's `factor`, or without one the tiles of the factorisation before."""
    if factor is None:
        return ctx.fill(TileMatrix(FACTOR, (edges, edges)))
    return replace(factor, triangle=Triangle(sweep.lower, unit=sweep.unit)).fill(ctx)


def block_of(ctx: StepContext, sweep: Sweep, stored: Fill, rows: range, cols: range) -> NDArray[Any]:
    """T[rows, cols] for the triangle T with which `sweep` solves. It must not be changed."""
    box, conjugated = (
        (cols, rows) if sweep.transposed else (rows, cols),
        sweep.conjugated and ctx.dtype.kind == "c",
    )
    if conjugated or (block := borrow(ctx.operand(stored, (box[0].stop, box[1].stop)), box, {})) is None:
        stored(box, block := np.empty(g.shape_of(box), ctx.dtype))
    if conjugated:
        np.conjugate(block, out=block)
    return block.T if sweep.transposed else block


def divide_by(block: NDArray[Any], sweep: Sweep, rows: range, tile: NDArray[Any]) -> None:
    """Overwrite `tile` with block⁻¹·tile, where `block` is T[rows, rows]."""
    if not sweep.unit and not block.diagonal().all():
        place = rows[np.abs(block.diagonal()).argmin()]
        raise LinAlgError(f"a is singular: entry {place} on the diagonal of its triangle is zero")
    triangles.trsm(tile, block, left=True, lower=sweep.forward, unit=sweep.unit)


def exchange(ctx: StepContext, job: SweepJob, i: int, c: int) -> None:
    """Undo the order of the pivots."""
    rows, cols = g.part(job.grid, (i, c))
    tile, places = np.empty((len(rows), len(cols)), ctx.dtype), np.argsort(ctx.vector("order"))
    with holding(tile.nbytes):
        swept = ctx.fill(job.swept(len(job.sweeps) - 1))
        gather(swept, job.grid[0], places[rows.start : rows.stop], cols, tile)
        ctx.write((SOLUTION, i, c), tile)


def solve_column(
    ctx: StepContext, t: TileMatrix, b: TileMatrix, x: TileMatrix, j: int, sums: list[tuple[int, range]]
) -> None:
    for i, met in sums:
        panels = t.grid[1][met.start : met.stop + 1]
        tile = updated(ctx, ctx.fill(b), ctx.matrix(t), ctx.matrix(x), x.box(i, j), panels)
        block = ctx.read(t[i, i])
        np.fill_diagonal(block, np.where(block.diagonal() == 0, 1, block.diagonal()))
        triangles.trsm(tile, block, left=True, lower=t.transposed)
        if math.isnan(triangles.frobenius(tile)):
            raise LinAlgError("the solution overflows: scale a up, or give a larger cut-off")
        ctx.write(x[i, j], tile)


def warn_if_inaccurate(ctx: StepContext) -> None:
    """The mean of ‖A⁻¹·r‖² over Gaussian r is the square of the inverse's Frobenius norm."""
    scale = _probe_scale(ctx)
    norm = math.hypot(*(ctx.vector("norm") / scale))
    condition = norm * math.hypot(*ctx.vector("probe")) / math.sqrt(PROBES)
    eps = float(np.finfo(ctx.dtype).eps)
    pivot = float(np.abs(ctx.vector("diagonal")).max()) if ("diagonal", 0) in ctx.vectors else 0.0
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
