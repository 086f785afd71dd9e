"""The SVD and `eigh` on tiles. Each result builds only the steps that it needs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from daskblas.algorithms.spectral import lanczos
from daskblas.algorithms.spectral.band_layout import Input
from daskblas.algorithms.spectral.jacobi import JacobiEigh, JacobiSvd, plan_jacobi
from daskblas.algorithms.spectral.plan import TwoStagePlan, plan_two_stage
from daskblas.algorithms.spectral.signs import add_signs
from daskblas.algorithms.spectral.two_stage import Reduction, TallSvd
from daskblas.core.layout import Layout
from daskblas.engine.tiles.blocked_plan import BlockedPlan
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.decomposition import Method, Signed
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.operations import either
from daskblas.engine.tiles.plan import StepTimes
from daskblas.engine.tiles.store import StepContext


def continues_jacobi(dag: TileDag) -> bool:
    """Whether the run began under a release that had only block Jacobi, and so ends with it."""
    return not isinstance(dag.plan, TwoStagePlan)


class TwoStageMethod(Method):
    """For a method that uses `TallSvd` on its input, or with `always_qr` a `Reduction` of that input's R."""

    always_qr: ClassVar[bool] = False

    def plan(
        self, inputs: list[Layout], dtype: np.dtype[Any], times: StepTimes, mirrored: bool
    ) -> BlockedPlan:
        return plan_two_stage(inputs, times, mirrored, self.always_qr)

    def plan_in_format_1(
        self, inputs: list[Layout], dtype: np.dtype[Any], times: StepTimes, mirrored: bool
    ) -> BlockedPlan:
        return plan_jacobi(inputs, dtype, times, mirrored)


@dataclass(frozen=True)
class TiledSvd(TwoStageMethod):
    """Its results are "u", "s" and "vh"."""

    label: ClassVar[str] = "Svd"
    signs: bool
    keep: int

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix | Signed | str:
        if continues_jacobi(dag):
            return JacobiSvd(self.signs, self.keep, polishes=False).build(dag, wanted, *inputs)
        [a] = inputs
        svd = TallSvd(dag, a.adjoint if a.is_wide else a, self.keep)
        if wanted == "s":
            return "s"
        u, v = (svd.right, svd.left) if a.is_wide else (svd.left, svd.right)
        if not self.signs:
            return u() if wanted == "u" else v().adjoint
        add_signs(dag, first := v(), "s")
        return Signed(u(after_others=True) if wanted == "u" else first.adjoint)


@dataclass(frozen=True)
class TiledEigh(TwoStageMethod):
    """Its results are "w" and "v", for the eigenpairs from `first` up to `stop`."""

    label: ClassVar[str] = "Eigh"
    first: int
    stop: int

    def plan(
        self, inputs: list[Layout], dtype: np.dtype[Any], times: StepTimes, mirrored: bool
    ) -> BlockedPlan:
        passes = lanczos.passes_worth_trying(range(self.first, self.stop), inputs[0].shape[0], times)
        return replace(plan_two_stage(inputs, times, hermitian=True), passes=passes)

    def plan_in_format_1(
        self, inputs: list[Layout], dtype: np.dtype[Any], times: StepTimes, mirrored: bool
    ) -> BlockedPlan:
        """Block Jacobi never began on a few pairs at one end."""
        is_narrow = lanczos.is_narrow(range(self.first, self.stop), inputs[0].shape[0])
        return (self.plan if is_narrow else plan_jacobi)(inputs, dtype, times, mirrored)

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> Signed | str:
        if continues_jacobi(dag):
            return JacobiEigh(self.first, self.stop, polishes=False).build(dag, wanted, *inputs)
        [a], subset = inputs, range(self.first, self.stop)

        def by_reduction() -> TileMatrix | None:
            reduction = Reduction(dag, "w", Input(a, False, True), subset, hermitian=True)
            return reduction.vectors("vectors") if wanted == "v" else None

        if not dag.plan.passes:
            if (vectors := by_reduction()) is None:
                return "w"
        else:
            found = lanczos.extreme_eigenvectors(dag, a, subset, dag.graph.machine.slots)
            with dag.unless(lanczos.FOUND):
                spare = by_reduction()
            if spare is None:
                dag.add("values", _choose_values, reads=[lanczos.FOUND, "w"], writes=["chosen"])
                return "chosen"
            vectors = either(dag, "chosen-vectors", lanczos.FOUND, found, spare)
        add_signs(dag, vectors, None)
        return Signed(vectors)


def _choose_values(ctx: StepContext) -> None:
    ctx.record(chosen=ctx.vector(lanczos.VALUES if ctx.number(lanczos.FOUND) else "w"))
