"""The signs, or complex phases, that make eigenvectors and singular vectors unique."""

from __future__ import annotations

import numpy as np

from daskblas.algorithms.tsqr.from_r import joined_peaks, peaks
from daskblas.engine.tiles.dag import Read, TileDag
from daskblas.engine.tiles.matrix import TileMatrix, TileRef
from daskblas.engine.tiles.results import SIGNS
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels.householder import phases
from daskblas.kernels.rotations import double


def add_signs(dag: TileDag, a: TileMatrix, singular_values: str | None) -> None:
    """Write the vector `SIGNS` for the columns of `a`."""
    for j in a.cols:
        reads: list[Read] = [*a.column(j), *filter(None, [singular_values])]
        args = a.column(j), j, a.box(0, j)[1], singular_values
        dag.add(SIGNS, _find_signs, *args, reads=reads, writes=[SIGNS])


def _find_signs(
    ctx: StepContext, tiles: list[TileRef], j: int, span: range, singular_values: str | None
) -> None:
    """The factors that make the first largest entry of each column in `span` positive.

    With `singular_values` it is the sum that becomes positive, unless that is lost in rounding.
    """
    sums, found, eps = 0, [], float(np.finfo(ctx.dtype).eps)
    for tile in map(ctx.read, tiles):
        sums = sums + double(tile).sum(0)
        found.append(peaks(tile, ctx.dtype))
    deciding = joined_peaks(found, ctx.dtype)[1]
    if singular_values:
        s, length = ctx.vector(singular_values), sum(x.shape[0] for x in tiles)
        own = s[span.start : span.stop]
        lost = np.abs(sums) * own <= np.maximum(eps**0.5 * own, 8 * eps * length**0.5 * s[0])
        deciding = np.where(lost, deciding, sums)
    ctx.record_part((SIGNS, j), phases(deciding).conj().astype(ctx.dtype))
