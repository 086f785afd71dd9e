"""The one interface to every kernel. `Backend` is also its form on the host; `cuda.backend.Cuda` is a GPU's.

To add a kernel:

1. Write it for NumPy arrays in `cpu/`, and list it in `Backend` under its BLAS or LAPACK name.
2. In a task, call it on `dispatch.current_backend()`, inside `with backend.working(flops)`.
   It now runs everywhere: a GPU that lacks a kernel inherits the host's.
3. To run it on a GPU, give `Cuda` a method of the same name under `@or_on_host`. Where that method cannot
   do the work, it returns `NotImplemented` with its arguments unchanged, and the host takes over.

Transfers have ended when they return, and so has all work in a `working` block when it is left. The two
overlap because different threads ask for them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.meter import current_meter, phase
from daskblas.kernels.buffers import padded_length, recycled
from daskblas.kernels.cpu import blas, chase, lapack, qr, secular, sparse, stencil, tridiagonal
from daskblas.kernels.householder import BlockQr, Matrix

Array = Any
"""An array of the back end: NumPy's on the host, CuPy's on a GPU."""


class Buffer:
    """A flat array that a reader fills at `host`, again and again."""

    def __init__(self, host: NDArray[Any]) -> None:
        self.host = host

    def send(self, size: int) -> Array:
        """The first `size` elements on the back end. They are valid until `host` is filled again."""
        return self.host[:size]

    @contextmanager
    def in_place(self, size: int) -> Iterator[Array]:
        """What `send` gives, to be filled from arrays that are on the back end already."""
        yield self.host[:size]


class Backend:
    is_device = False
    """Whether it has memory of its own. That decides where data is placed, never which kernel is called."""

    # Moving data.

    def buffer(self, size: int, dtype: np.dtype[Any]) -> Buffer:
        return Buffer(np.empty(size, dtype))

    def row_length(self, length: int, dtype: np.dtype[Any]) -> int:
        """The elements to allocate for each row of a matrix that `gemm` adds to."""
        return padded_length(length, dtype)

    def put(self, values: NDArray[Any]) -> Array:
        """`values` on the back end, for reading."""
        return values

    def get(self, array: Array) -> NDArray[Any]:
        return array

    @contextmanager
    def resident(self, tile: NDArray[Any], is_zero: bool = False) -> Iterator[Array]:
        """`tile` on the back end, for changing. `tile` itself has the changes once the block is left."""
        yield tile

    @contextmanager
    def resident_by_rows(
        self, tile: NDArray[Any], is_zero: bool = False
    ) -> Iterator[tuple[Array, Callable[[int], int]]]:
        """`resident` for a stack of matrices, whose rows become final from the top.

        It also gives a function to call with the number of final rows. That says how many `tile` has by now.
        """
        yield tile, lambda final: final

    @contextmanager
    def working(self, flops: int) -> Iterator[None]:
        """Meters the arithmetic in the block."""
        with phase("kernel"):
            yield
        current_meter().add(flops=flops)

    # Kernels on arrays of the back end, so that a sum can stay there. Every back end must have these.

    def gemm(self, c: Array, a: Array, b: Array, alpha: complex = 1) -> None:
        """c += alpha · a·bᵀ, in one of the four dtypes of BLAS."""
        blas.gemm(c, a, b, alpha=alpha)

    def syrk(self, c: Array, a: Array, alpha: complex = 1, hermitian: bool = False) -> None:
        """At least the lower triangle of c += alpha · a·aᵀ, or of a·aᴴ with a real alpha."""
        blas.syrk(c, a, alpha, hermitian)

    def laswp(self, rows: Array, moved: NDArray[Any], spare: NDArray[Any]) -> None:
        """rows[sorted(moved)] = rows[moved], for a contiguous matrix. `spare` is flat, and as large."""
        taken = spare[: len(moved) * rows.shape[1]].reshape(len(moved), rows.shape[1])
        rows[np.sort(moved)] = np.take(rows, moved, axis=0, out=taken, mode="clip")  # "raise" copies twice

    # Kernels on arrays of the host. A GPU may leave out any of these.

    potrf = staticmethod(lapack.potrf)
    trsm = staticmethod(lapack.trsm)
    getrf = staticmethod(lapack.getrf)
    geqrt = staticmethod(lapack.geqrt)
    chase = staticmethod(chase.chase)
    sterf = staticmethod(tridiagonal.sterf)
    lasq1 = staticmethod(tridiagonal.lasq1)
    stedc = staticmethod(tridiagonal.stedc)
    bdsdc = staticmethod(tridiagonal.bdsdc)
    merge_tridiagonal = staticmethod(secular.merge_tridiagonal)
    merge_bidiagonal = staticmethod(secular.merge_bidiagonal)
    csrmm = staticmethod(sparse.csrmm)
    csrgram = staticmethod(sparse.csrgram)
    sweep = staticmethod(stencil.advance)
    """Many steps of a stencil. It meters itself, to show its progress, so it needs no `working` block."""

    def geqrf(self, pieces: Sequence[Matrix], space: Buffer, with_q: bool) -> BlockQr | None:
        """The QR of `pieces` side by side. None if they hold NaN or infinity."""
        return qr.factor_block(pieces, space.host)

    def geqrf_spaces(self, rows: Sequence[int], n: int, dtype: np.dtype[Any], with_q: bool) -> list[Buffer]:
        """The workspace of `geqrf` for each of some blocks with `n` columns. All lie within the first.

        The host keeps each Q in its workspace, so the blocks share one only if no Q is wanted.
        """
        sizes = [qr.space_for(m, n, dtype) for m in rows]
        space = recycled((sum(sizes) if with_q else max(sizes),), dtype)
        return [Buffer(space[start * with_q :]) for start in itertools.accumulate(sizes[:-1], initial=0)]


HOST = Backend()
