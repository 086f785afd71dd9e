"""What follows from the pivots and the diagonal of an LU. Each function fills a box of a `VectorView`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from daskblas.algorithms.triangular.tasks import fill_permutation
from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels.triangles import swaps_of


def permutation(ctx: StepContext, box: g.Box, out: NDArray[Any]) -> None:
    fill_permutation(ctx.vector("order"), box[::-1], out.T)


def pivots(ctx: StepContext, box: g.Box, out: NDArray[Any]) -> None:
    out[...] = swaps_of(ctx.vector("order"))[box[0].start : box[0].stop]
    if box[0].start == 0 and not (diagonal := ctx.vector("diagonal")).all():
        warn_user(f"a is singular: pivot {np.abs(diagonal).argmin()} is exactly zero", LinAlgWarning)


def determinant_sign(ctx: StepContext, box: g.Box, out: NDArray[Any]) -> None:
    diagonal, swaps = ctx.vector("diagonal"), swaps_of(ctx.vector("order"))
    exchanges = np.count_nonzero(swaps != np.arange(len(swaps)))
    sign = (-1) ** exchanges * np.prod(np.sign(diagonal.astype(np.result_type(diagonal, np.float64))))
    out[...] = sign / abs(sign) if diagonal.all() else 0


def log_determinant(ctx: StepContext, box: g.Box, out: NDArray[Any]) -> None:
    with np.errstate(divide="ignore"):
        out[...] = np.log(np.abs(ctx.vector("diagonal")), dtype=np.float64).sum()
