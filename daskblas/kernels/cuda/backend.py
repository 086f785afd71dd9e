"""The back end on a GPU, through CuPy, which is imported only when one is made.

Arithmetic is queued on the thread's current stream, where Dask's own tasks made any CuPy blocks. Panels and
finished rows travel on other streams. Each side waits for its own before it hands an array to the other.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.meter import current_meter, phase
from daskblas.kernels.backend import HOST, Array, Backend, Buffer
from daskblas.kernels.buffers import Pool, keep_spare_buffers
from daskblas.kernels.cuda import lapack, qr, sparse, stencil

_HERMITIAN_STRIPS = 8


def is_device_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def on_host(value: Any) -> Any:
    """A NumPy copy of a CuPy array; anything else as it is."""
    if not is_device_array(value):
        return value
    with phase("device"):
        return value.get(order="A")


def on_device(values: NDArray[Any]) -> Array:
    """A CuPy copy that any stream may use at once."""
    cupy = importlib.import_module("cupy")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    transposed = values.flags.f_contiguous and not values.flags.c_contiguous
    with phase("device"):
        array = cupy.empty(values.shape, values.dtype, "F" if transposed else "C")
        if values.size:
            # `set` would give a scalar an axis, and let go of a contiguous copy before the transfer ends.
            flat = np.ascontiguousarray(values.T if transposed else values).reshape(-1)
            (array.T if transposed else array).reshape(-1).set(flat)
            cupy.cuda.get_current_stream().synchronize()
    return array


def _pinned(cupy: Any, nbytes: int) -> NDArray[np.uint8]:
    """CuPy's own pool of pinned memory would round up to a power of two, and keep it for ever."""
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0), np.uint8)


class _PinnedBuffer(Buffer):
    """One that is only filled in place takes no memory of the host."""

    def __init__(self, cupy: Any, pool: Pool, size: int, dtype: np.dtype[Any]) -> None:
        self._cupy, self._pool = cupy, pool
        self._array, self._stream = cupy.empty((size,), dtype), cupy.cuda.Stream(non_blocking=True)
        # The pool hands out memory that queued work may still use, which is safe only on that work's stream.
        cupy.cuda.get_current_stream().synchronize()

    @functools.cached_property
    def host(self) -> NDArray[Any]:  # type: ignore[override]
        return self._pool.empty(self._array.size, self._array.dtype)

    def send(self, size: int) -> Array:
        part = self._array[:size]
        with phase("device"):
            part.set(self.host[:size], stream=self._stream)
            self._stream.synchronize()
        keep_spare_buffers()
        return part

    @contextmanager
    def in_place(self, size: int) -> Iterator[Array]:
        yield self._array[:size]
        self._cupy.cuda.get_current_stream().synchronize()


def or_on_host(kernel: Callable[..., Any]) -> Any:
    """Where a kernel of the GPU returns `NotImplemented`, the host's of the same name does the work."""

    @functools.wraps(kernel)
    def method(gpu: Cuda, *args: Any, **kwargs: Any) -> Any:
        result = kernel(gpu, *args, **kwargs)
        return getattr(HOST, kernel.__name__)(*args, **kwargs) if result is NotImplemented else result

    return method


class Cuda(Backend):
    """The current device of this process. Making one raises if that cannot be used."""

    is_device = True

    def __init__(self) -> None:
        self.cupy = importlib.import_module("cupy")
        self._cublas = importlib.import_module("cupy.cublas")
        self.errstate = importlib.import_module("cupyx").errstate
        self.memory: int = self.cupy.cuda.runtime.memGetInfo()[1]
        self._pinned = Pool(functools.partial(_pinned, self.cupy))
        self._try_out()

    def _try_out(self) -> None:
        """CuPy loads cuBLAS, cuSOLVER and its compiler on first use, and any of them may be missing."""
        a, gram = np.array([[3.0, 1.0], [4.0, 2.0], [0.0, 5.0]]), np.zeros((2, 2))
        q, r = qr.reduced_qr(self, self.put(a), with_q=True)
        with self.resident(gram, is_zero=True) as c:
            self.gemm(c, r.T, r.T)
        if not (np.allclose(self.get(q @ r), a) and np.allclose(gram, a.T @ a)):
            raise RuntimeError("the QR of a 3 x 2 matrix came out wrong")

    def buffer(self, size: int, dtype: np.dtype[Any]) -> Buffer:
        return _PinnedBuffer(self.cupy, self._pinned, size, dtype)

    def row_length(self, length: int, dtype: np.dtype[Any]) -> int:
        return length

    def put(self, values: NDArray[Any]) -> Array:
        return on_device(values)

    def get(self, array: Array) -> NDArray[Any]:
        return on_host(array)

    def get_into(self, array: Array, out: NDArray[Any]) -> None:
        with phase("device"):
            if out.size and out.flags.c_contiguous:
                array.get(out=out)
            elif out.size:
                out[...] = array.get()

    @contextmanager
    def resident(self, tile: NDArray[Any], is_zero: bool = False) -> Iterator[Array]:
        yield (array := self._starting(tile, is_zero))
        self.get_into(array, tile)

    @contextmanager
    def resident_by_rows(
        self, tile: NDArray[Any], is_zero: bool = False
    ) -> Iterator[tuple[Array, Callable[[int], int]]]:
        """A thread copies the final rows of a single matrix, while the device works on the others."""
        array, stream = self._starting(tile, is_zero), self.cupy.cuda.Stream(non_blocking=True)
        copies: list[Future[int]] = []
        sent = 0

        def copy(start: int, stop: int) -> int:
            with phase("device"):
                array[0, start:stop].get(stream=stream, out=tile[0, start:stop])
            return stop

        def arrived() -> int:
            with phase("device"):
                return copies.pop().result() if copies else sent

        def finished(final: int) -> int:
            nonlocal sent
            present = arrived()
            if len(tile) == 1 and tile.flags.c_contiguous and final > sent:
                copies.append(thread.submit(copy_context().run, copy, sent, final))
                sent = final
            return present

        with ThreadPoolExecutor(1, thread_name_prefix="daskblas-device") as thread:
            yield array, finished
            arrived()
        self.get_into(array[:, sent:], tile[:, sent:])

    def _starting(self, tile: NDArray[Any], is_zero: bool) -> Array:
        return self.cupy.zeros(tile.shape, tile.dtype) if is_zero else self.put(tile)

    @contextmanager
    def working(self, flops: int) -> Iterator[None]:
        with phase("kernel"):
            try:
                yield
            finally:
                self.cupy.cuda.get_current_stream().synchronize()
        current_meter().add(flops=flops, gpu_flops=flops)

    def gemm(self, c: Array, a: Array, b: Array, alpha: complex = 1) -> None:
        """CuPy copies any matrix that is not contiguous."""
        if c.size and a.size:
            self._cublas.gemm("N", "T", a, b, out=c, alpha=alpha, beta=1)

    def syrk(self, c: Array, a: Array, alpha: complex = 1, hermitian: bool = False) -> None:
        if not (c.size and a.size):
            return
        if not hermitian:
            self._cublas.syrk("N", a, out=c, alpha=alpha, beta=1, lower=True)
            return
        # CuPy has no herk. The strips end on the diagonal, so little of the upper triangle is computed.
        n, conjugate = len(c), a.conj()
        rows = -(-n // _HERMITIAN_STRIPS)
        for start in range(0, n, rows):
            stop = min(start + rows, n)
            product = self._cublas.gemm("N", "T", a[start:stop], conjugate[:stop], alpha=alpha)
            c[start:stop, :stop] += product
            del product

    def laswp(self, rows: Array, moved: NDArray[Any], spare: NDArray[Any]) -> None:
        if len(moved):
            rows[self.put(np.sort(moved))] = rows[self.put(moved)]

    potrf = or_on_host(lapack.potrf)
    trsm = or_on_host(lapack.trsm)
    getrf = or_on_host(lapack.getrf)
    geqrf = or_on_host(qr.geqrf)
    geqrf_spaces = qr.geqrf_spaces
    sweep = or_on_host(stencil.sweep)
    csrmm = or_on_host(sparse.csrmm)
    csrgram = or_on_host(sparse.csrgram)
