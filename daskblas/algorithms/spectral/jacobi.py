"""The SVD and `eigh` by block Jacobi, for method="jacobi"."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from daskblas.algorithms.gemm.update import product
from daskblas.algorithms.qr.graph import QrFactors
from daskblas.algorithms.spectral.block_jacobi import diagonalised, most_sweeps
from daskblas.algorithms.spectral.signs import add_signs
from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.limits import check_tasks
from daskblas.engine.tiles.blocked_plan import BlockedPlan, check_qr_tasks, plan_blocked
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.decomposition import Method, Signed
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.operations import rescaled
from daskblas.engine.tiles.plan import StepTimes
from daskblas.engine.tiles.store import SCALE, StepContext

_ROTATION_TILES = 48  # twelve matrices of two blocks' width, in double precision


def plan_jacobi(inputs: list[Layout], dtype: np.dtype[Any], times: StepTimes, mirrored: bool) -> BlockedPlan:
    per_entry = _ROTATION_TILES * np.result_type(dtype, np.float64).itemsize
    plan = plan_blocked(inputs, dtype.itemsize, times.machine, mirrored, per_entry, shares_rows=False)
    blocks = g.ceil_div(min(inputs[0].shape), plan.side)
    check_tasks(most_sweeps(blocks) * blocks * (blocks - 1) / 2)
    check_qr_tasks(plan, inputs[0].shape)
    return plan


def add_singular_values(dag: TileDag, r: TileMatrix, polishes: bool = False) -> TileMatrix:
    """Write the vectors "s" and "s_order". In that order, the columns that are returned are those of V·S."""
    [w], values = diagonalised(dag, "jacobi", [rescaled(dag, "unit", r.adjoint, SCALE)], False, polishes)
    dag.add("sort", _sort_singular_values, values, reads=[values], writes=["s", "s_order"])
    return w


@dataclass(frozen=True)
class JacobiSvd(Method):
    """Its results are "u", "s" and "vh". The vectors come out of QRs, so are orthonormal at any rank."""

    label: ClassVar[str] = "JacobiSvd"
    signs: bool
    keep: int
    polishes: bool = True

    plan = staticmethod(plan_jacobi)

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix | Signed | str:
        [a] = inputs
        tall = a.adjoint if a.is_wide else a
        # tall = Q·R, and block Jacobi turns Rᴴ into V·S
        w = add_singular_values(dag, QrFactors(dag, "qr", tall).r, self.polishes)
        if wanted == "s":
            return "s"
        w = rescaled(dag, "sorted", w, order="s_order", width=self.keep)
        u = v = short = QrFactors(dag, "short", w).q("short-q")
        if wanted == "u" or a.is_wide:
            # tall·V = U·S
            long = QrFactors(dag, "long", product(dag, "image", tall, short)).q("long-q")
            u, v = (short, long) if a.is_wide else (long, short)
        result = u if wanted == "u" else v.adjoint
        if not self.signs:
            return result
        add_signs(dag, v, "s")
        return Signed(result)


@dataclass(frozen=True)
class JacobiEigh(Method):
    """Its results are "w" and "v", for the eigenpairs from `first` up to `stop`."""

    label: ClassVar[str] = "JacobiEigh"
    first: int
    stop: int
    polishes: bool = True

    plan = staticmethod(plan_jacobi)

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> Signed | str:
        [a], subset = inputs, slice(self.first, self.stop)
        # [I; A]·V = [V; V·diag(w)]
        stack = [TileMatrix.identity(a.grid[0]), rescaled(dag, "unit", a, SCALE)]
        [v, _], values = diagonalised(dag, "jacobi", stack, True, self.polishes)
        dag.add("sort", _sort_eigenvalues, values, subset, reads=[values], writes=["w", "w_order"])
        if wanted == "w":
            return "w"
        add_signs(dag, v := rescaled(dag, "sorted", v, order="w_order", width=self.stop - self.first), None)
        return Signed(v)


def _sort_singular_values(ctx: StepContext, values: str) -> None:
    order = np.argsort(-ctx.vector(values), kind="stable")
    ctx.record(s=ctx.unscaled(ctx.vector(values)[order]), s_order=order)


def _sort_eigenvalues(ctx: StepContext, values: str, subset: slice) -> None:
    order = np.argsort(ctx.vector(values), kind="stable")[subset]
    ctx.record(w=ctx.unscaled(ctx.vector(values)[order]), w_order=order)
