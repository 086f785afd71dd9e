"""Where a kernel computes. This is the interface, and its form on the host; `cuda` has that for a GPU.

Tasks take and give host arrays. In between, a tile is `resident` on the back end while panels reach it
through `Buffer`s. Transfers have ended when they return, and so has all work in a `working` block when it
is left; the two overlap because different threads ask for them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.meter import current_meter, phase
from daskblas.kernels.cpu import blas

Array = Any
"""An array of the back end."""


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

    def buffer(self, size: int, dtype: np.dtype[Any]) -> Buffer:
        return Buffer(np.empty(size, dtype))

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
    def working(self, flops: int) -> Iterator[None]:
        """Meters the arithmetic in the block."""
        with phase("kernel"):
            yield
        current_meter().add(flops=flops)

    def gemm(self, c: Array, a: Array, b: Array, alpha: complex = 1) -> None:
        """c += alpha · a·bᵀ, in one of the four dtypes of BLAS."""
        blas.gemm(c, a, b, alpha=alpha)

    def syrk(self, c: Array, a: Array, alpha: complex = 1, hermitian: bool = False) -> None:
        """At least the lower triangle of c += alpha · a·aᵀ, or of a·aᴴ with a real alpha."""
        blas.syrk(c, a, alpha, hermitian)


HOST = Backend()
