"""The steps that judge the rank of a tiled triangle, and that check a shortest solution. See graph.py."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgWarning

from daskblas.algorithms.tsqr.from_r import pinv_warning
from daskblas.algorithms.tsqr.least_squares import INVOLVED, rank_warning
from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.engine.tiles.blocked_plan import PROBES
from daskblas.engine.tiles.matrix import TileMatrix, TileRef
from daskblas.engine.tiles.store import SCALE, StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.kernels.householder import Matrix
from daskblas.kernels.reflectors import add_product

RANK, FULL, MISSED = "rank", "full", "missed"
"""Vectors. `MISSED` has the lengths of the columns of c − S·y, unless the rank is `FULL`."""
SHARES = "shares"  # for each column of B, the length of its part in the directions that are kept
MOST_POWERS = 16
_ALIKE = 100  # columns whose lengths differ by less than this factor
_LEAST_SHARE = 0.02  # the probes have less than this along a given direction once in 10¹⁶ times


@dataclass(frozen=True)
class Cutoff:
    """Singular values up to `atol` + `rtol` times the largest count as 0; if `scaled`, of unit columns."""

    atol: float
    rtol: float
    scaled: bool = False


def choose_units(ctx: StepContext, scaled: bool) -> None:
    if not scaled:
        ctx.record(units=1 / ctx.number(SCALE), per_unit=ctx.number(SCALE))
        return
    lengths = ctx.vector("lengths")
    used = lengths > 0
    if (lengths[used] < np.finfo(ctx.dtype).tiny).any():
        raise LinAlgError(f"a has columns that are too short for {ctx.dtype}: scale it up")
    ctx.record(units=lengths * used, per_unit=used / np.where(used, lengths, 1))


def _powers(ctx: StepContext, upper: TileMatrix, inverse: bool) -> Iterator[float]:
    """Ever better bounds from above on the norm of a triangle, or of its inverse."""
    spans = [slice(s.start, s.stop) for s in g.spans(upper.grid[0])]
    x = np.random.default_rng(0).standard_normal((upper.grid[0][-1], PROBES)).astype(ctx.dtype)
    growth = -math.log(_LEAST_SHARE)
    for power, t in enumerate([upper, upper.adjoint] * (MOST_POWERS // 2), 1):
        lower = power % 2 == 0
        for i in t.rows[:: 1 if lower == inverse else -1]:
            _advance(ctx, t.row(i), spans, i, x, lower, inverse)
        if not 0 < (norm := triangles.frobenius(x)) < math.inf:
            return
        growth += math.log(norm)
        x /= norm
        yield math.exp(min(growth / power, 700))


def _advance(
    ctx: StepContext, row: list[TileRef], spans: list[slice], i: int, x: Matrix, lower: bool, inverse: bool
) -> None:
    """One row of tiles of x ← T·x, or of x ← T⁻¹·x."""
    total = x[spans[i]].copy() if inverse else np.zeros_like(x[spans[i]])
    for k in range(i + (not inverse)) if lower else range(i + inverse, len(row)):
        add_product(total, ctx.read(row[k]), x[spans[k]], -1 if inverse else 1)
    if inverse:
        triangles.trsm(total, ctx.read(row[i]), left=True, lower=lower)
    x[spans[i]] = total


def _absolute(ctx: StepContext, cutoff: Cutoff) -> float:
    return float(cutoff.atol * ctx.number(SCALE))


def probe(ctx: StepContext, upper: TileMatrix, cutoff: Cutoff) -> None:
    """Is the smallest singular value certainly above the cut-off?"""
    certain = False
    if all(ctx.read(upper[i, i]).diagonal().all() for i in upper.rows):
        bounds = zip(_powers(ctx, upper, False), _powers(ctx, upper, True), strict=False)
        certain = any((_absolute(ctx, cutoff) + cutoff.rtol * norm) * inverse < 1 for norm, inverse in bounds)
    ctx.record(certain=certain)


def count_rank(ctx: StepContext, values: str, n: int, cutoff: Cutoff) -> None:
    if ctx.number("certain"):
        ctx.record(rank=n, full=True, short=False)
        return
    s = ctx.vector(values)
    order, counts = np.argsort(-s, kind="stable"), s > _absolute(ctx, cutoff) + cutoff.rtol * s.max()
    kept = (counts / np.where(counts, s, 1))[order]
    ctx.record(rank=counts.sum(), full=counts.all(), short=not counts.all())
    ctx.record(order=order, kept=kept, dropped=~counts)


def weigh(ctx: StepContext) -> None:
    """A column that is independent of the rest has one coefficient in all solutions, whatever it weighs.

    Long ones would stand in for a very short one by way of their rounding errors, so it counts as long.
    The others keep their weights, as a column that seems independent may have a small share.
    """
    units, per_unit = ctx.vector("units"), ctx.vector("per_unit")
    if len(units) > 1:
        is_dependent = 1 - ctx.vector(SHARES) ** 2 > INVOLVED
        longest = units[is_dependent].max(initial=0) or units.max()
        is_alike = (units >= longest / _ALIKE) & (units / _ALIKE <= longest)
        units = np.where(is_dependent | is_alike, units, longest)
    units = units / (units.max() or 1)
    ctx.record(weights=units, per_weight=units * per_unit)


def warn(ctx: StepContext, what: str) -> None:
    shares = 1 - ctx.vector(SHARES) ** 2 if what == "column" else np.ones(len(ctx.vector(SHARES)))
    warn_user(rank_warning(ctx.number(RANK), shares, what), LinAlgWarning)


def warn_of_pinv(ctx: StepContext, full: int) -> None:
    warn_user(pinv_warning(ctx.number(RANK), full), LinAlgWarning)


def check(ctx: StepContext) -> None:
    eps, target = np.finfo(ctx.dtype).eps, ctx.vector("target")
    # Huge coefficients that cancel would spoil the fit.
    reach = ctx.vector("reach")
    allowed = eps**0.75 * 8 * (target + reach)
    if not ((ctx.vector("rest") <= allowed) & (reach * eps**0.5 <= target)).all():
        raise LinAlgError(
            "a lacks full rank, and its shortest solution cannot be found accurately: "
            "scale its columns to similar lengths, or give a larger cut-off"
        )
    ctx.record(unmet=False)


def add_residuals(ctx: StepContext) -> None:
    missed = 0 if ctx.number(FULL) else ctx.vector(MISSED)
    ctx.record(residuals=ctx.vector("outside") ** 2 + missed**2)
