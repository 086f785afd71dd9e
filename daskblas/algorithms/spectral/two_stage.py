"""A = Q·T·Qᴴ or A = Q·B·Pᴴ in two stages, with T tridiagonal or B bidiagonal, and the spectrum from that."""

from __future__ import annotations

from collections.abc import Sequence

from daskblas.algorithms.qr.graph import QrFactors
from daskblas.algorithms.spectral.band import add_reduction, band_factors
from daskblas.algorithms.spectral.band_layout import BandJob, Input
from daskblas.algorithms.spectral.chase import add_chase
from daskblas.algorithms.spectral.conquer import Tree, add_tree, tree_factors
from daskblas.algorithms.spectral.plan import starts_with_qr
from daskblas.algorithms.spectral.vectors import back_transformed
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels.backend import HOST
from daskblas.kernels.dispatch import current_backend
from daskblas.storage.journal import Name


class Reduction:
    """Adds the steps that reduce `a`, which is Hermitian or not wide, and write the vector `label`.

    That has the values with the numbers `subset`: eigenvalues ascending, or singular values descending.
    The DAG's plan must be a `TwoStagePlan`.
    """

    def __init__(self, dag: TileDag, label: str, a: Input, subset: range, hermitian: bool = False) -> None:
        plan, self._dag, self._subset, self._has_tree = dag.plan, dag, subset, False
        self._job = job = BandJob(label, a.tiles.shape, plan.side, plan.band, plan.classes, hermitian)
        diagonals, self._sweeps = add_chase(dag, job, add_reduction(dag, job, a))
        self._tree = Tree(label, job.shape[1], hermitian, diagonals, plan.lapack_size, plan.height)
        args = label, diagonals.name, subset, hermitian, a.is_scaled
        dag.add(f"{label}-values", _find_values, *args, reads=[diagonals], writes=[label])

    def vectors(self, label: str, right: bool = False, after: Sequence[str] = ()) -> TileMatrix:
        """The eigenvectors, or the left or `right` singular vectors. Each can be asked for once."""
        dag, job, tree = self._dag, self._job, self._tree
        if not self._has_tree:
            add_tree(dag, tree)
            self._has_tree = True
        own = tree_factors(dag, tree, self._subset.start, left=not (right or job.hermitian))
        factors = [*own, *self._sweeps[right], *band_factors(job, right)]
        return back_transformed(dag, label, (job.shape[right], len(self._subset)), factors, after)


def _find_values(
    ctx: StepContext, label: str, diagonals: Name, subset: range, hermitian: bool, is_scaled: bool
) -> None:
    (d, e), backend = ctx.lend(diagonals), current_backend()
    with HOST.working(0):
        values = (backend.sterf if hermitian else backend.lasq1)(d, e)[subset.start : subset.stop]
    ctx.record_part((label, 0), values if is_scaled else ctx.unscaled(values))


class TallSvd:
    """The `keep` leading singular triplets of an input that is not wide, which it uses up. It writes "s"."""

    def __init__(self, dag: TileDag, a: TileMatrix, keep: int) -> None:
        self._qr = QrFactors(dag, "qr", a) if starts_with_qr(*a.shape) else None
        self._reduction = Reduction(dag, "s", Input(self._qr.r if self._qr else a, False, True), range(keep))

    def right(self, after_others: bool = False) -> TileMatrix:
        """With `after_others` it waits for the other side's reflectors to go, and takes their room."""
        return self._reduction.vectors("right", right=True, after=["left"] * after_others)

    def left(self, after_others: bool = False) -> TileMatrix:
        u = self._reduction.vectors("left", after=["right"] * after_others)
        return self._qr.times("long", u) if self._qr else u
