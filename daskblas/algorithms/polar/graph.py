"""The polar decomposition on tiles, where the small factor does not fit a task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from daskblas.algorithms.gemm.update import product
from daskblas.algorithms.polar import tasks
from daskblas.algorithms.qr.graph import QrFactors
from daskblas.algorithms.spectral.graph import add_singular_values
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.decomposition import Method
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.operations import rescaled


@dataclass(frozen=True)
class TiledPolar(Method):
    """Its results are "u", and "root", where the smaller P is root². If `transposed`, Aᴴ is factored.

    W and V come out of QRs, so U is orthonormal at any rank.
    """

    label: ClassVar[str] = "Polar"
    transposed: bool

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix:
        [a] = inputs
        tall = a.adjoint if self.transposed else a
        # tall = Q·R, and block Jacobi turns Rᴴ into V·S
        vs = add_singular_values(dag, QrFactors(dag, "qr", tall).r)
        v = QrFactors(dag, "short", rescaled(dag, "sorted", vs, order="s_order")).q("v")
        if wanted == "root":
            dag.add("roots", tasks.take_roots, reads=["s"], writes=["roots"])
            return product(dag, "root", rescaled(dag, "weighted", v, right="roots"), v.adjoint)
        # tall·V = W·S, and U = W·Vᴴ
        u = QrFactors(dag, "long", product(dag, "image", tall, v)).times("u", v.adjoint)
        return u.adjoint if self.transposed else u
