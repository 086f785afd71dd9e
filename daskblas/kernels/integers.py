"""Integer and boolean products through floating-point BLAS, exactly.

A float holds every integer up to 2^24 (single) or 2^53 (double). While depth · max|a| · max|b| stays
within that, so does every partial sum in any order, and nothing is rounded. Larger values are cut into
16-bit digits, whose products are shifted and added modulo 2^64: the wrap-around that NumPy has.
The arrays may also be CuPy's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.buffers import KERNEL_ROWS

_DIGIT_BITS = 16
_DEEPEST = 2 ** (53 - 2 * _DIGIT_BITS)

# Bytes per element: a 64-bit copy, a digit and its float; a float product and its integer.
PANEL_TEMPORARY_BYTES = 24
TILE_TEMPORARY_BYTES = 16


def accumulate(c: NDArray[Any], a: NDArray[Any], b: NDArray[Any], alpha: int = 1) -> None:
    """c += alpha · a·bᵀ over stacks of matrices, modulo the range of c's dtype (`or` for booleans)."""
    for start in range(0, a.shape[-1], _DEEPEST):
        a_part, b_part = (_reducible(x[..., start : start + _DEEPEST]) for x in (a, b))
        bound = a_part.shape[-1] * _magnitude(a_part) * _magnitude(b_part)
        if bound == 0:
            continue
        if bound <= 2**53:
            # CuPy can be set to multiply single precision with fewer digits.
            exact = np.float32 if bound <= 2**24 and isinstance(c, np.ndarray) else np.float64
            _add_product(c, a_part.astype(exact), b_part.astype(exact), alpha)
            continue
        bits = 8 * c.itemsize
        for a_shift, a_digit in _digits(a_part, bits):
            for b_shift, b_digit in _digits(b_part, bits - a_shift):
                _add_product(c, a_digit, b_digit, alpha << (a_shift + b_shift))
                del b_digit
            del a_digit


def _reducible(x: NDArray[Any]) -> NDArray[Any]:
    """CuPy reduces an array that is not contiguous in a single block of threads."""
    return x if isinstance(x, np.ndarray) or x.flags.forc else x.copy()


def _magnitude(x: NDArray[Any]) -> int:
    return max(-int(x.min()), int(x.max())) if x.size else 0


def _digits(x: NDArray[Any], bits: int) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """The low `bits` bits of x in two's complement, as (shift, digit) pairs."""
    rest = x.astype(np.uint64)
    for shift in range(0, bits, _DIGIT_BITS):
        yield shift, rest.astype(np.uint16).astype(np.float64)
        rest >>= np.uint64(_DIGIT_BITS)
        if not rest.any():
            return


def _add_product(c: NDArray[Any], a: NDArray[Any], b: NDArray[Any], factor: int) -> None:
    for start in range(0, c.shape[-2], KERNEL_ROWS):
        rows = np.s_[..., start : start + KERNEL_ROWS, :]
        product = (a[rows] @ b.swapaxes(-1, -2)).astype(np.int64).view(np.uint64)
        if factor != 1:
            product *= np.uint64(factor % 2**64)
        c[rows] += product.astype(c.dtype)
        del product
