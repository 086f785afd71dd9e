"""The polar decomposition on tiles, where the small factor does not fit a task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from daskblas.algorithms.gemm.update import product
from daskblas.algorithms.polar import tasks
from daskblas.algorithms.spectral.graph import TwoStageMethod
from daskblas.algorithms.spectral.two_stage import TallSvd
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.operations import rescaled


@dataclass(frozen=True)
class TiledPolar(TwoStageMethod):
    """Its results are "u", and "root", where the smaller P is root². If `transposed`, Aᴴ is factored."""

    label: ClassVar[str] = "Polar"
    transposed: bool

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix:
        [a] = inputs
        svd = TallSvd(dag, a.adjoint if self.transposed else a, min(a.shape))
        v = svd.right()
        if wanted == "root":
            dag.add("roots", tasks.take_roots, reads=["s"], writes=["roots"])
            return product(dag, "root", rescaled(dag, "weighted", v, right="roots"), v.adjoint)
        # A = W·S·Vᴴ, and U = W·Vᴴ
        u = product(dag, "u", svd.left(after_others=True), v.adjoint)
        return u.adjoint if self.transposed else u
