"""The QR of one block of rows on a GPU, by cuSOLVER's Householder reflections."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from daskblas.kernels.backend import Array, Buffer
from daskblas.kernels.blocks import gather
from daskblas.kernels.cuda.backend import Cuda
from daskblas.kernels.householder import Matrix, Node


class DeviceBlock(Node):
    """Q stays on the device. R joins the others on the host."""

    def __init__(self, gpu: Cuda, q: Array, r: Matrix) -> None:
        self._gpu, self._q, self.r = gpu, q, r

    def times(self, c: Matrix, out: Matrix) -> None:
        coefficients = self._gpu.put(np.ascontiguousarray(c, self._q.dtype))
        self._gpu.get_into(self._q @ coefficients, out)


def factor_on_device(
    gpu: Cuda, pieces: Sequence[Matrix], buffer: Buffer, with_q: bool, flops: int
) -> DeviceBlock | None:
    """As `factor_block`, for a block that has entries."""
    m, n = len(pieces[0]), sum(piece.shape[1] for piece in pieces)
    if not gather(pieces, slice(None), buffer.host[: m * n].reshape(m, n), check=True):
        return None
    block = buffer.send(m * n).reshape(m, n)
    with gpu.working(flops):
        q, r = gpu.qr(block, with_q)
    return DeviceBlock(gpu, q, np.asfortranarray(gpu.get(r)))
