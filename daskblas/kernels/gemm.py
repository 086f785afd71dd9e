"""The product kernel for every dtype, on stacks of matrices: C[i] += alpha · A[i]·B[i]ᵀ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.meter import phase
from daskblas.kernels import integers
from daskblas.kernels.backend import HOST, Array, Backend
from daskblas.kernels.buffers import KERNEL_ROWS
from daskblas.kernels.cpu import blas
from daskblas.kernels.dispatch import current_backend

_FEW_TERMS = 48**3  # below this, a Python call for each matrix of a stack costs more than the product
_MIRROR_BLOCK = 128


@dataclass(frozen=True)
class ItemBytes:
    """Bytes per element of the tile and of the panels, and of the kernel's temporaries for each."""

    tile: int
    a: int
    b: int
    panel_temporary: int = 0
    tile_temporary: int = 0
    most_temporary: float = math.inf
    """Bytes in all, of a kernel that works on blocks of a bounded size."""


@dataclass(frozen=True)
class GemmKernel:
    """Sums products for a result of `dtype`."""

    dtype: np.dtype[Any]
    alpha: Any = 1

    @property
    def variant(self) -> tuple[str, ...]:
        """Tells a subclass from the plain product, in names and in stored fingerprints."""
        return ()

    @property
    def planes(self) -> int:
        """How many numbers a sum has for each element. They lie side by side, a whole row of each."""
        return 1

    @property
    def tile_dtype(self) -> np.dtype[Any]:
        """Half precision is summed in single and rounded once, as NumPy does."""
        return np.dtype(np.float32) if self.dtype == np.float16 else self.dtype

    @property
    def flops_per_term(self) -> int:
        return blas.flops_per_term(self.dtype)

    @property
    def exact(self) -> bool:
        return self.dtype.kind in "biu"

    @property
    def has_symmetric_form(self) -> bool:
        return self.exact or self.tile_dtype in blas.PREFIXES

    @property
    def terms_per_panel(self) -> int:
        """What each panel costs an element beside its product, in multiply-adds of the same time."""
        return 0

    def backend(self) -> Backend:
        """The task's, unless the dtype is one that only the host has."""
        return current_backend() if self.exact or self.tile_dtype in blas.PREFIXES else HOST

    def panel_dtype(self, operand: np.dtype[Any]) -> np.dtype[Any]:
        """Narrow integers stay narrow until the kernel has seen how large they are."""
        return operand if self.exact and np.can_cast(operand, self.dtype) else self.tile_dtype

    def item_bytes(self, a: np.dtype[Any], b: np.dtype[Any], batched: bool) -> ItemBytes:
        tile = self.tile_dtype.itemsize
        sizes = tile, self.panel_dtype(a).itemsize, self.panel_dtype(b).itemsize
        if self.exact:
            return ItemBytes(*sizes, integers.PANEL_TEMPORARY_BYTES, integers.TILE_TEMPORARY_BYTES)
        in_place = self.tile_dtype in blas.PREFIXES and not batched
        return ItemBytes(*sizes, 0, 0 if in_place else tile)

    def takes_interleaved(self, batch: int, rows: int, cols: int, backend: Backend) -> bool:
        """Whether stacks may have any strides: a product with vectors is quicker than a transposition."""
        return batch > 1 and 1 in (rows, cols) and not (self.exact or backend.is_device)

    def accumulate(self, c: Array, a: Array, b: Array, backend: Backend = HOST) -> None:
        """The arrays are those of `backend`."""
        terms = c.shape[1] * c.shape[2] * a.shape[2]
        with backend.working(self.flops_per_term * len(c) * terms):
            if self.exact:
                integers.accumulate(c, a, b, int(self.alpha))
            elif c.dtype in blas.PREFIXES and (
                len(c) == 1 or (terms > _FEW_TERMS and not _is_interleaved(a, b))
            ):
                for i in range(len(c)):
                    backend.gemm(c[i], a[i], b[i], self.alpha)
            else:
                for start in range(0, c.shape[1], KERNEL_ROWS):
                    rows = np.s_[:, start : start + KERNEL_ROWS]
                    product = stacked_product(a[rows], b)
                    if self.alpha != 1:
                        product *= self.alpha
                    c[rows] += product
                    del product

    def accumulate_lower(self, c: Array, a: Array, hermitian: bool, backend: Backend = HOST) -> None:
        """At least the lower triangle of c += alpha · a·aᵀ (or a·aᴴ), for one matrix."""
        n, depth = a.shape
        with backend.working(self.lower_flops(n, depth)):
            if self.exact:
                for start in range(0, n, 2 * KERNEL_ROWS):
                    stop = start + 2 * KERNEL_ROWS
                    integers.accumulate(c[start:stop, :stop], a[start:stop], a[:stop], int(self.alpha))
            else:
                backend.syrk(c, a, self.alpha, hermitian)

    def lower_flops(self, n: int, depth: int) -> int:
        return self.flops_per_term * n * (n + 1) // 2 * depth

    def sum_of(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Partial sums added up, in a new array."""
        total = np.add(*parts[:2], order="C") if len(parts) > 1 else np.array(parts[0], order="C")
        for part in parts[2:]:
            total += part
        return total

    def finished(self, total: NDArray[Any]) -> NDArray[Any]:
        """The values of the result, from a complete sum, which it may change."""
        return total


@dataclass(frozen=True)
class CorrelationKernel(GemmKernel):
    """For products of unit vectors, which rounding must not take beyond ±1."""

    @property
    def variant(self) -> tuple[str, ...]:
        return ("within 1",)

    def finished(self, total: NDArray[Any]) -> NDArray[Any]:
        for part in (total.real, total.imag) if total.dtype.kind == "c" else (total,):
            np.clip(part, -1, 1, out=part)
        return total


def stacked_product(a: Array, b: Array) -> Array:
    """a[i]·b[i]ᵀ for every i, in a new array."""
    return np.einsum("bik,bjk->bij", a, b) if _is_interleaved(a, b) else a @ b.swapaxes(1, 2)


def _is_interleaved(*stacks: Array) -> bool:
    """Whether the matrices of a large one lie across each other, so that BLAS cannot address them."""
    x = max(stacks, key=lambda stack: stack.size)
    return isinstance(x, np.ndarray) and len(x) > 1 and x[0].size > 1 and x.strides[0] == x.itemsize


def mirror_lower(c: NDArray[Any], hermitian: bool) -> None:
    """Overwrite the upper triangle of `c` with the mirror image of the lower."""
    side = min(_MIRROR_BLOCK, max(1, len(c) // 8))
    with phase("kernel"):
        for i in range(0, len(c), side):
            for j in range(0, i + 1, side):
                image = c[i : i + side, j : j + side].T
                image = image.conj() if hermitian else image
                upper = True if j < i else ~np.tri(len(image), dtype=bool)
                np.copyto(c[j : j + side, i : i + side], image, where=upper)
