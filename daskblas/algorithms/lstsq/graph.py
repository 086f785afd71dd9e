"""Least squares and the pseudo-inverse on tiles. A QR leaves a triangle S, and y must bring S·y closest to c.

The rank is judged on B = S·D⁻¹, for a diagonal D. Usually a few random vectors show that it is full, and
y = S⁻¹·c. Only otherwise does an SVD find B = U·Σ·Vᴴ; then y is the shortest solution of
(D·V)ᴴ·y = Σ⁻¹·Uᴴ·c over the values that count.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from daskblas.algorithms.gemm.update import product
from daskblas.algorithms.lstsq import tasks
from daskblas.algorithms.lstsq.tasks import FULL, MISSED, MOST_POWERS, RANK, SHARES, Cutoff
from daskblas.algorithms.qr.graph import QrFactors
from daskblas.algorithms.spectral.band_layout import Input
from daskblas.algorithms.spectral.block_jacobi import diagonalised
from daskblas.algorithms.spectral.graph import TwoStageMethod, continues_jacobi
from daskblas.algorithms.spectral.jacobi import add_singular_values
from daskblas.algorithms.spectral.two_stage import Reduction
from daskblas.algorithms.triangular.graph import solved
from daskblas.engine.tiles.blocked_plan import PROBES
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.operations import column_lengths, either, rescaled

_REFINEMENTS = 2


@dataclass(frozen=True)
class TiledLstsq(TwoStageMethod):
    """Its results are "x", "residuals", "rank" and "s"."""

    label: ClassVar[str] = "Lstsq"
    always_qr: ClassVar[bool] = True
    by_column: ClassVar[tuple[str, ...]] = "x", "residuals"
    cutoff: Cutoff

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix | str:
        a, b = inputs
        qr = QrFactors(dag, "qr", a.adjoint if a.is_wide else a)
        if wanted == "s":
            if continues_jacobi(dag):
                add_singular_values(dag, qr.r)
            else:
                Reduction(dag, "s", Input(qr.r, is_scaled=False, is_used_up=False), range(min(a.shape)))
            return "s"
        # Tall: R·x ≈ Qᴴ·b. Wide: Rᴴ·y ≈ b, and x = Q·y.
        s, c = (qr.r.adjoint, b) if a.is_wide else (qr.r, qr.adjoint_times("reflect", b))
        top = c.with_rows(s.grid[0])
        rotated = _add_rank(dag, s, top, self.cutoff)
        if wanted == "rank":
            return RANK
        if wanted == "x":
            y = _shortest_solution(dag, s, top, rotated, self.cutoff)
            with dag.unless(FULL):
                dag.add("warn", tasks.warn, "row" if a.is_wide else "column", reads=[SHARES, RANK])
            return qr.times("x", y) if a.is_wide else y
        with dag.unless(FULL):
            column_lengths(dag, MISSED, rotated[1].adjoint, "dropped")
        outside = column_lengths(dag, "outside", c, first_row=s.shape[0])
        dag.add("residuals", tasks.add_residuals, reads=[outside, MISSED, FULL], writes=["residuals"])
        return "residuals"


@dataclass(frozen=True)
class TiledPinv(TwoStageMethod):
    """Its results are "rank" and, if it `inverts`, "x"."""

    label: ClassVar[str] = "Pinv"
    always_qr: ClassVar[bool] = True
    cutoff: Cutoff
    inverts: bool

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix | str:
        [a] = inputs
        qr = QrFactors(dag, "qr", a.adjoint if a.is_wide else a)
        s, identity = qr.r.adjoint, TileMatrix.identity(qr.r.grid[0])
        rotated = _add_rank(dag, s, identity if self.inverts else None, self.cutoff)
        if wanted == "rank":
            return RANK
        # pinv(Rᴴ·Qᴴ) = Q·pinv(Rᴴ)
        x = qr.times("x", _shortest_solution(dag, s, identity, rotated, self.cutoff))
        return x if a.is_wide else x.adjoint


class TiledPinvWithWarning(TiledPinv):
    """For the default cut-off. It has the same values, and so the same fingerprint."""

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix | str:
        result = super().build(dag, wanted, *inputs)
        with dag.unless(FULL):
            dag.add("warn", tasks.warn_of_pinv, min(inputs[0].shape), reads=[RANK])
        return result


def _add_rank(dag: TileDag, s: TileMatrix, c: TileMatrix | None, cutoff: Cutoff) -> list[TileMatrix]:
    """Write the `RANK` of `s`: an upper triangle or, if it is not to be scaled, the adjoint of one.

    Returns V·Σ and cᴴ·U, which exist unless the probes have shown that the rank is full.
    """
    reads = [column_lengths(dag, "lengths", s)] if cutoff.scaled else []
    dag.add("units", tasks.choose_units, cutoff.scaled, reads=reads, writes=["units", "per_unit"])
    b = rescaled(dag, "scaled", s, right="per_unit")
    upper, powers = b.adjoint if s.transposed else b, [*b.nonzero().values()] * 2 * MOST_POWERS
    terms = PROBES * sum(x.size for x in powers)
    dag.add("probe", tasks.probe, upper, cutoff, reads=powers, writes=["certain"], terms=terms)
    with dag.unless("certain"):
        rotated, values = _svd(dag, b, c)
    writes = [RANK, FULL, "short", "order", "kept", "dropped"]
    dag.add("rank", tasks.count_rank, values, s.shape[0], cutoff, reads=["certain", values], writes=writes)
    return rotated


def _svd(dag: TileDag, b: TileMatrix, c: TileMatrix | None) -> tuple[list[TileMatrix], str]:
    """V·Σ and cᴴ·U, if there is a `c`; and the label of Σ."""
    if continues_jacobi(dag):
        return diagonalised(
            dag, "rank", [b.adjoint] if c is None else [b.adjoint, c.adjoint], hermitian=False
        )
    svd = Reduction(dag, "sigma", Input(b, is_scaled=True, is_used_up=True), range(b.shape[0]))
    if c is None:
        return [], "sigma"
    vs = rescaled(dag, "stretched", svd.vectors("right", right=True), right="sigma")
    return [vs, product(dag, "seen", c.adjoint, svd.vectors("left"))], "sigma"


def _shortest_solution(
    dag: TileDag, s: TileMatrix, c: TileMatrix, rotated: list[TileMatrix], cutoff: Cutoff
) -> TileMatrix:
    w, seen = rotated
    with dag.unless("short"):
        unique = solved(dag, "unique", s, c)
    with dag.unless(FULL):
        column_lengths(dag, SHARES, rescaled(dag, "directions", w, None, "kept", "order").adjoint)
        dag.add("weigh", tasks.weigh, reads=[SHARES, "units"], writes=["weights", "per_weight"])
        # M = D·V and z = Σ⁻¹·Uᴴ·c. With M = Q·R, the shortest y with Mᴴ·y = z is Q·R⁻ᴴ·z.
        m = rescaled(dag, "rows", w, "weights", "kept", "order")
        z = rescaled(dag, "wanted", seen, None, "kept", "order").adjoint
        qr = QrFactors(dag, "shortest", m)
        y, rest = TileMatrix.zeros(z.grid), z
        # Householder QR is careless of short rows, and D may make some very short.
        for i in range(1 + _REFINEMENTS * cutoff.scaled):
            change = qr.times(f"change-{i}", solved(dag, f"share-{i}", qr.r.adjoint, rest))
            y = product(dag, f"sum-{i}", TileMatrix.identity(z.grid[0]), change, y) if i else change
            rest = product(dag, f"rest-{i}", m.adjoint, y, z, -1)
        lengths = [
            column_lengths(dag, "rest", rest),
            column_lengths(dag, "target", z),
            column_lengths(dag, "reach", y, "weights"),
        ]
        dag.add("check", tasks.check, reads=lengths, writes=["unmet"])
        with dag.unless("unmet"):
            y = rescaled(dag, "shortest", y, "per_weight")
    return either(dag, "solution", FULL, unique, y)
