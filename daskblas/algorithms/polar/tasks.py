"""What runs on a worker: the SVD of a small factor, and the roots of singular values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskblas.algorithms.tsqr.from_r import FromR, Outputs, thin_svd
from daskblas.engine.tiles.store import StepContext
from daskblas.errors import LinAlgError
from daskblas.kernels.householder import Matrix


@dataclass(frozen=True)
class PolarFromR(FromR):
    """(C, root), where Q·C is U. For A = M or, if `transposed`, A = Mᵀ, the smaller P is root²."""

    label = "Polar"
    cubes = 13
    transposed: bool

    def __call__(self, r: Matrix, rows: int, *small: Matrix) -> Outputs:
        w, s, vh = thin_svd(r)
        if np.isinf(s[0]):
            raise LinAlgError("the norm of a is too large for float64: scale the input down")
        root = (vh.conj().T * np.sqrt(s)) @ vh
        return w @ vh, root.conj() if self.transposed else root


def take_roots(ctx: StepContext) -> None:
    ctx.record(roots=np.sqrt(ctx.vector("s")))
