"""The rank of a tiled triangle S, and the shortest y that brings S·y closest to c.

The rank is judged on B = S·D⁻¹, for a diagonal D. Usually a few random vectors show that it is full, and
y = S⁻¹·c. Only otherwise does block Jacobi find B = U·Σ·Vᴴ; then y is the shortest solution of
(D·V)ᴴ·y = Σ⁻¹·Uᴴ·c over the values that count.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgWarning

from daskblas.algorithms.qr.graph import TiledQr
from daskblas.algorithms.spectral.block_jacobi import diagonalised
from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.engine.tiles.blocked import PROBES
from daskblas.engine.tiles.tiled import SCALE, Bench, Place, Tiled
from daskblas.engine.tiles.tiled_algebra import column_lengths, divided, either, product, rescaled
from daskblas.engine.tiles.tiled_work import Work
from daskblas.errors import LinAlgError
from daskblas.kernels import triangles
from daskblas.kernels.householder import Matrix
from daskblas.kernels.least_squares import INVOLVED, rank_warning
from daskblas.kernels.reflectors import add_product

RANK, FULL, MISSED = "rank", "full", "missed"
"""Facts. `MISSED` has the lengths of the columns of c − S·y, unless the rank is `FULL`."""
_SHARES = "shares"  # for each column of B, the length of its part in the directions that are kept
_MOST_POWERS = 16
_LEAST_SHARE = 0.02  # the probes have less than this along a given direction once in 10¹⁶ times
_REFINEMENTS = 2


@dataclass(frozen=True)
class Cutoff:
    """Singular values up to `atol` + `rtol` times the largest count as 0; if `scaled`, of unit columns."""

    atol: float
    rtol: float
    scaled: bool = False


class Shortest:
    """`s` is an upper triangle, or the adjoint of one if it is not to be scaled. It notes the `RANK`."""

    def __init__(self, work: Work, s: Tiled, c: Tiled | None, cutoff: Cutoff) -> None:
        self._work, self._s, self._c, self._cutoff, n = work, s, c, cutoff, s.grid[0][-1]
        needs = [column_lengths(work, "lengths", s)] if cutoff.scaled else []
        work.add("units", _choose_units, cutoff.scaled, needs=needs, notes=["units", "per_unit"])
        b = rescaled(work, "scaled", s, right="per_unit")
        upper = b.adjoint if s.transposed else b
        places = [upper[index] for index in upper.names]
        cost = work.moved([x.size for x in places] * (2 * _MOST_POWERS - 1))
        terms = _MOST_POWERS * PROBES * sum(x.size for x in places) * 2
        work.add("probe", _probe, upper, cutoff, reads=places, notes=["certain"], cost=cost, terms=terms)
        with work.unless("certain"):
            stack = [b.adjoint] if c is None else [b.adjoint, c.adjoint]
            self._rotated, values = diagonalised(work, "rank", stack, hermitian=False)
        notes = [RANK, FULL, "short", "order", "kept", "dropped"]
        work.add("rank", _count, values, n, cutoff, needs=["certain", values], notes=notes)

    def solution(self) -> Tiled:
        work, (w, seen) = self._work, self._rotated
        assert self._c is not None
        with work.unless("short"):
            unique = divided(work, "unique", self._s, self._c)
        with work.unless(FULL):
            column_lengths(work, _SHARES, rescaled(work, "directions", w, None, "kept", "order").adjoint)
            work.add("weigh", _weigh, needs=[_SHARES, "units"], notes=["weights", "per_weight"])
            m = rescaled(work, "rows", w, "weights", "kept", "order")
            z = rescaled(work, "wanted", seen, None, "kept", "order").adjoint
            qr = TiledQr(work, "shortest", m)
            y, rest = Tiled(z.grid, {}), z
            # Householder QR is careless of short rows, and D may make some very short.
            for i in range(1 + _REFINEMENTS * self._cutoff.scaled):
                change = qr.times(f"change-{i}", divided(work, f"share-{i}", qr.r.adjoint, rest))
                y = product(work, f"sum-{i}", Tiled.identity(z.grid[0]), change, y) if i else change
                rest = product(work, f"rest-{i}", m.adjoint, y, z, -1)
            lengths = [
                column_lengths(work, "rest", rest),
                column_lengths(work, "target", z),
                column_lengths(work, "reach", y, "weights"),
            ]
            work.add("check", _check, needs=lengths, notes=["unmet"])
            with work.unless("unmet"):
                y = rescaled(work, "shortest", y, "per_weight")
        return either(work, "solution", FULL, unique, y)

    def warn_unless_full(self, what: str) -> None:
        """After `solution`. It names the columns of S that take part in dropped directions, or all rows."""
        with self._work.unless(FULL):
            self._work.add("warn", _warn, what, needs=[_SHARES, RANK])

    def note_missed(self) -> None:
        with self._work.unless(FULL):
            column_lengths(self._work, MISSED, self._rotated[1].adjoint, "dropped")


def _choose_units(bench: Bench, scaled: bool) -> None:
    if not scaled:
        bench.state(units=1 / bench.number(SCALE), per_unit=bench.number(SCALE))
        return
    lengths = bench.noted("lengths")
    used = lengths > 0
    if (lengths[used] < np.finfo(bench.dtype).tiny).any():
        raise LinAlgError(f"a has columns that are too short for {bench.dtype}: scale it up")
    bench.state(units=lengths * used, per_unit=used / np.where(used, lengths, 1))


def _powers(bench: Bench, upper: Tiled, inverse: bool) -> Iterator[float]:
    """Ever better bounds from above on the norm of a triangle, or of its inverse."""
    spans = [slice(s.start, s.stop) for s in g.spans(upper.grid[0])]
    x = np.random.default_rng(0).standard_normal((upper.grid[0][-1], PROBES)).astype(bench.dtype)
    growth = -math.log(_LEAST_SHARE)
    for power, t in enumerate([upper, upper.adjoint] * (_MOST_POWERS // 2), 1):
        lower = power % 2 == 0
        for i in t.rows[:: 1 if lower == inverse else -1]:
            _advance(bench, t.row(i), spans, i, x, lower, inverse)
        if not 0 < (norm := triangles.frobenius(x)) < math.inf:
            return
        growth += math.log(norm)
        x /= norm
        yield math.exp(min(growth / power, 700))


def _advance(
    bench: Bench, row: list[Place], spans: list[slice], i: int, x: Matrix, lower: bool, inverse: bool
) -> None:
    """One row of tiles of x ← T·x, or of x ← T⁻¹·x."""
    total = x[spans[i]].copy() if inverse else np.zeros_like(x[spans[i]])
    for k in range(i + (not inverse)) if lower else range(i + inverse, len(row)):
        add_product(total, bench.read(row[k]), x[spans[k]], -1 if inverse else 1)
    if inverse:
        triangles.trsm(total, bench.read(row[i]), left=True, lower=lower)
    x[spans[i]] = total


def _absolute(bench: Bench, cutoff: Cutoff) -> float:
    return float(cutoff.atol * bench.number(SCALE))


def _probe(bench: Bench, upper: Tiled, cutoff: Cutoff) -> None:
    """Is the smallest singular value certainly above the cut-off?"""
    certain = False
    if all(bench.read(upper[i, i]).diagonal().all() for i in upper.rows):
        bounds = zip(_powers(bench, upper, False), _powers(bench, upper, True), strict=False)
        certain = any(
            (_absolute(bench, cutoff) + cutoff.rtol * norm) * inverse < 1 for norm, inverse in bounds
        )
    bench.state(certain=certain)


def _count(bench: Bench, values: str, n: int, cutoff: Cutoff) -> None:
    if bench.number("certain"):
        bench.state(rank=n, full=True, short=False)
        return
    s = bench.noted(values)
    order, counts = np.argsort(-s, kind="stable"), s > _absolute(bench, cutoff) + cutoff.rtol * s.max()
    kept = (counts / np.where(counts, s, 1))[order]
    bench.state(rank=counts.sum(), full=counts.all(), short=not counts.all())
    bench.state(order=order, kept=kept, dropped=~counts)


def _weigh(bench: Bench) -> None:
    """A column that is independent of the rest has one coefficient in all solutions, whatever it weighs.

    Long ones would stand in for a very short one by way of their rounding errors, so it counts as long.
    """
    units, per_unit = bench.noted("units"), bench.noted("per_unit")
    if len(units) > 1:
        is_dependent = 1 - bench.noted(_SHARES) ** 2 > INVOLVED
        units = np.where(is_dependent, units, units[is_dependent].max(initial=0) or units.max())
    bench.state(weights=units, per_weight=units * per_unit)


def _warn(bench: Bench, what: str) -> None:
    shares = 1 - bench.noted(_SHARES) ** 2 if what == "column" else np.ones(len(bench.noted(_SHARES)))
    warn_user(rank_warning(bench.number(RANK), shares, what), LinAlgWarning)


def _check(bench: Bench) -> None:
    eps, target = np.finfo(bench.dtype).eps, bench.noted("target")
    # Huge coefficients that cancel would spoil the fit.
    reach = bench.noted("reach")
    allowed = eps**0.75 * 8 * (target + reach)
    if not ((bench.noted("rest") <= allowed) & (reach * eps**0.5 <= target)).all():
        raise LinAlgError(
            "a lacks full rank, and its shortest solution cannot be found accurately: "
            "scale its columns to similar lengths, or give a larger cut-off"
        )
    bench.state(unmet=False)
