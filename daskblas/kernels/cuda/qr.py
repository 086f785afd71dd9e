"""The QR of blocks of rows on a GPU. Each function takes the `Cuda` back end first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskblas.kernels.backend import Array, Buffer
from daskblas.kernels.cpu.qr import gather, space_for
from daskblas.kernels.householder import BlockQr, Matrix


class _DeviceQr(BlockQr):
    """Q stays on the device. R joins the others on the host."""

    def __init__(self, gpu: Any, q: Array, r: Array) -> None:
        self._gpu, self._q, self.r = gpu, q, np.asfortranarray(gpu.get(r))

    def times(self, c: Matrix, out: Matrix) -> None:
        coefficients = self._gpu.put(np.ascontiguousarray(c, self._q.dtype))
        self._gpu.get_into(self._q @ coefficients, out)


def geqrf(gpu: Any, pieces: Sequence[Matrix], space: Buffer, with_q: bool) -> BlockQr | None:
    """By cuSOLVER's Householder reflections. Its failure is raised: both passes must round alike."""
    m, n = len(pieces[0]), sum(piece.shape[1] for piece in pieces)
    if not (m and n):
        return NotImplemented
    if not gather(pieces, slice(None), space.host[: m * n].reshape(m, n), check=True):
        return None
    return _DeviceQr(gpu, *reduced_qr(gpu, space.send(m * n).reshape(m, n), with_q))


def geqrf_spaces(gpu: Any, rows: Sequence[int], n: int, dtype: np.dtype[Any], with_q: bool) -> list[Buffer]:
    """Each Q stays on the device, so all blocks travel through one buffer."""
    return [gpu.buffer(max(space_for(m, n, dtype) for m in rows), dtype)] * len(rows)


def reduced_qr(gpu: Any, a: Array, with_q: bool) -> tuple[Array, Array]:
    """Q, or None, and R. Both forms run the same `geqrf`, so they give the same R."""
    with gpu.errstate(linalg="raise"):
        if with_q:
            return gpu.cupy.linalg.qr(a, mode="reduced")
        return None, gpu.cupy.linalg.qr(a, mode="r")
