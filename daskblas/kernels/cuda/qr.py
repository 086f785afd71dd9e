"""The tree of `householder` on a GPU, where its Q and R stay. `gpu` is the `Cuda` back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskblas.kernels.backend import Array, Buffer
from daskblas.kernels.householder import BlockQr, HouseholderQr, Matrix, QrNode


class DeviceNode(QrNode):
    def __init__(self, gpu: Any, r: Array) -> None:
        self._gpu, self.r = gpu, _sent(gpu, r)

    def joined(self, bottom: QrNode, with_q: bool) -> QrNode:
        return _DeviceStackedQr(self._gpu, self, bottom, with_q)

    def without_q(self) -> QrNode:
        return DeviceNode(self._gpu, self.r)


class _DeviceQr(DeviceNode, BlockQr):
    def __init__(self, gpu: Any, a: Array, with_q: bool) -> None:
        self._q, r = reduced_qr(gpu, a, with_q)
        super().__init__(gpu, r)

    def times(self, c: Array, out: Matrix) -> None:
        c = _sent(self._gpu, c)
        if out.strides[0] < out.strides[1]:  # the host would be slow to transpose it
            self._gpu.get_into(c.T @ self._q.T, out.T)
        else:
            self._gpu.get_into(self._q @ c, out)


class _DeviceStackedQr(DeviceNode):
    """CuPy has no `tpqrt`, so the two triangles are factored as one dense block."""

    def __init__(self, gpu: Any, top: QrNode, bottom: QrNode, with_q: bool) -> None:
        self.children, self._cut = (top, bottom), len(top.r)
        stacked = gpu.cupy.empty((self._cut + len(bottom.r), top.r.shape[1]), top.r.dtype)
        stacked[: self._cut], stacked[self._cut :] = top.r, bottom.r
        del top.r, bottom.r
        self._q, r = reduced_qr(gpu, stacked, with_q)
        super().__init__(gpu, r)

    def split(self, c: Array) -> tuple[Array, Array]:
        both = self._q @ _sent(self._gpu, c)
        return both[: self._cut], both[self._cut :]


def _sent(gpu: Any, x: Array) -> Array:
    """By rows, like all that the device makes: cuBLAS may round a product otherwise in another layout."""
    return gpu.put(np.ascontiguousarray(x)) if isinstance(x, np.ndarray) else x


def geqrf(gpu: Any, pieces: Sequence[Array], space: Buffer, with_q: bool) -> BlockQr | None:
    """By cuSOLVER's Householder reflections. Its failure is raised: both passes must round alike."""
    m, n, dtype = len(pieces[0]), sum(piece.shape[1] for piece in pieces), space.host.dtype
    if not (m and n):
        return HouseholderQr(np.empty((m, n), dtype))
    a, column = gpu.cupy.empty((m, n), dtype, "F"), 0
    for piece in pieces:
        a[:, column : column + piece.shape[1]] = _sent(gpu, piece)
        column += piece.shape[1]
    # Only NaN and infinity times 0 are not 0.
    return None if (a.T * 0).any() else _DeviceQr(gpu, a, with_q)


def geqrf_spaces(gpu: Any, rows: Sequence[int], n: int, dtype: np.dtype[Any], with_q: bool) -> list[Buffer]:
    """They only carry the dtype: CuPy makes its own workspace."""
    return [Buffer(np.empty(0, dtype))] * len(rows)


def reduced_qr(gpu: Any, a: Array, with_q: bool) -> tuple[Array, Array]:
    """Q, or None, and R. Both forms run the same `geqrf`, so they give the same R."""
    with gpu.errstate(linalg="raise"):
        q, r = gpu.cupy.linalg.qr(a, mode="reduced") if with_q else (None, gpu.cupy.linalg.qr(a, mode="r"))
    return q, r.copy()  # CuPy's R is a view, which would keep a copy of all of `a` alive
