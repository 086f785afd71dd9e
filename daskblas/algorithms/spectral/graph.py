"""The SVD and `eigh` on tiles. Each result builds only the steps that it needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from daskblas.algorithms.gemm.update import product
from daskblas.algorithms.qr.graph import QrFactors
from daskblas.algorithms.spectral import lanczos, tasks
from daskblas.algorithms.spectral.block_jacobi import diagonalised
from daskblas.engine.tiles.dag import Read, TileDag
from daskblas.engine.tiles.decomposition import Method, Signed
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.operations import either, rescaled
from daskblas.engine.tiles.results import SIGNS
from daskblas.engine.tiles.store import SCALE

_MOST_SPARE_BLOCKS = 16  # with more, sweeps that stand by for a failed Lanczos would swamp the graph


def add_singular_values(dag: TileDag, r: TileMatrix) -> TileMatrix:
    """Write the vectors "s" and "s_order". In that order, the columns that are returned are those of V·S."""
    [w], values = diagonalised(dag, "jacobi", [rescaled(dag, "unit", r.adjoint, SCALE)], hermitian=False)
    dag.add("sort", tasks.sort_singular_values, values, reads=[values], writes=["s", "s_order"])
    return w


def add_signs(dag: TileDag, a: TileMatrix, singular_values: str | None) -> None:
    """Write the vector `SIGNS` for the columns of `a`."""
    for j in a.cols:
        reads: list[Read] = [*a.column(j), *filter(None, [singular_values])]
        args = a.column(j), j, a.box(0, j)[1], singular_values
        dag.add(SIGNS, tasks.find_signs, *args, reads=reads, writes=[SIGNS])


@dataclass(frozen=True)
class TiledSvd(Method):
    """Its results are "u", "s" and "vh". The vectors come out of QRs, so are orthonormal at any rank."""

    label: ClassVar[str] = "Svd"
    signs: bool
    keep: int

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix | Signed | str:
        [a] = inputs
        tall = a.adjoint if a.is_wide else a
        # tall = Q·R, and block Jacobi turns Rᴴ into V·S
        w = add_singular_values(dag, QrFactors(dag, "qr", tall).r)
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
class TiledEigh(Method):
    """Its results are "w" and "v", for the eigenpairs from `first` up to `stop`."""

    label: ClassVar[str] = "Eigh"
    first: int
    stop: int

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> Signed | str:
        [a], subset, machine = inputs, range(self.first, self.stop), dag.graph.machine
        n, has_spare = a.shape[0], len(a.rows) <= _MOST_SPARE_BLOCKS
        nbytes = lanczos.lanczos_bytes(n, lanczos.width_for(subset, n), dag.dtype.itemsize)
        if not lanczos.is_narrow(subset, n) or nbytes > machine.memory:
            values, vectors = "w", self._by_jacobi(dag, a, wanted)
        else:
            values = lanczos.VALUES
            vectors = lanczos.extreme_eigenvectors(dag, a, subset, machine.slots, must_converge=not has_spare)
            if has_spare:
                with dag.unless(lanczos.FOUND):
                    spare = self._by_jacobi(dag, a, wanted)
                if wanted == "w":
                    dag.add("values", tasks.choose_values, reads=[lanczos.FOUND, "w"], writes=["chosen"])
                    return "chosen"
                vectors = either(dag, "vectors", lanczos.FOUND, vectors, spare)
        if wanted == "w":
            return values
        add_signs(dag, vectors, None)
        return Signed(vectors)

    def _by_jacobi(self, dag: TileDag, a: TileMatrix, wanted: str) -> TileMatrix:
        # [I; A]·V = [V; V·diag(w)]
        stack = [TileMatrix.identity(a.grid[0]), rescaled(dag, "unit", a, SCALE)]
        [v, _], values = diagonalised(dag, "jacobi", stack, hermitian=True)
        subset = slice(self.first, self.stop)
        dag.add("sort", tasks.sort_eigenvalues, values, subset, reads=[values], writes=["w", "w_order"])
        width = self.stop - self.first
        return v if wanted == "w" else rescaled(dag, "sorted", v, order="w_order", width=width)
