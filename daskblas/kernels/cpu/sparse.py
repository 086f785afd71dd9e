"""Products of a SciPy CSR matrix on the host, with the GIL released: by `sparse_loops`, or by BLAS if dense.

Indices may be unsorted or repeated, but must have been checked: each is used as an address. Operands are cast
to the dtype of the result, and are never changed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from daskblas.kernels.cpu import blas

Csr = Any
"""A `csr_array` or `csr_matrix`."""

WORKSPACE = 2**24
"""The most bytes of temporaries, besides a copy of the sparse operand and of 64 columns of the dense ones."""

_LINE = 64
_MOST_LINES = 4  # of a row in registers: AVX2 and NEON have room for twice that
_CACHED = 2**19  # bytes of a block that stay in the second-level cache
_RUN = 16  # entries of a row that pay for loading and storing its sum
_GRAM_ENTRIES = 2**19

# What one step takes, in multiply-adds of BLAS.
_PER_LANE = 4
_PER_ENTRY = 120
_PER_PAIR = 75
_PER_DENSE_ELEMENT = 30


def csrmm_terms(nnz: int, shape: tuple[int, int], width: int) -> int:
    """The time of `csrmm`, in multiply-adds of BLAS."""
    return min(_csrmm_by_loops(nnz, width), _by_blas(nnz, shape, width))


def csrgram_terms(nnz: int, shape: tuple[int, int]) -> int:
    """The time of `csrgram` for one matrix with even rows, in multiply-adds of BLAS."""
    return min(_PER_PAIR * nnz * (nnz // max(shape[0], 1) + 8) // 2, _by_blas(nnz, shape, shape[1] // 2))


def _csrmm_by_loops(nnz: int, width: int) -> int:
    return nnz * (_PER_LANE * width + _PER_ENTRY)


def _by_blas(nnz: int, shape: tuple[int, int], width: int) -> int:
    return shape[0] * shape[1] * (width + _PER_DENSE_ELEMENT) + _PER_ENTRY * nnz


def csrmm(out: NDArray[Any], a: Csr, dense: NDArray[Any], transpose: bool = False) -> None:
    """out += a·dense, or aᵀ·dense."""
    from daskblas.kernels.cpu import sparse_loops as loops  # Numba is slow to import

    width = out.shape[1]
    if ((len(dense), len(out)) if transpose else (len(out), len(dense))) != a.shape or dense.shape[
        1
    ] != width:
        raise ValueError(f"the shapes {a.shape} and {dense.shape} do not give {out.shape}")
    if a.nnz == 0 or width == 0:
        return
    dense = dense.astype(out.dtype, copy=False)
    # BLAS would multiply NaN and infinity by the zeros, which SciPy skips.
    is_quicker = _by_blas(a.nnz, a.shape, width) < _csrmm_by_loops(a.nnz, width)
    if is_quicker and _suits_blas(out, a) and np.isfinite(dense.sum()):
        for rows, (block,) in _dense_bands([a], out.dtype):
            blas.gemm(*((out, block.T, dense[rows].T) if transpose else (out[rows], block, dense.T)))
    elif width == 1:
        loop = loops.scatter_one if transpose else loops.gather_one
        loop(out[:, 0], *_arrays(a, out.dtype), np.ascontiguousarray(dense[:, 0]))
    elif out.dtype.char in "fd":
        _in_registers(loops.scatter if transpose else loops.gather, out, a, dense)
    else:
        loops.multiply(out, *_arrays(a, out.dtype), np.ascontiguousarray(dense), transpose)


def _in_registers(loop: Any, out: NDArray[Any], a: Csr, dense: NDArray[Any]) -> None:
    indptr, indices, data = _arrays(a, out.dtype)
    (m, n), per_line, done = a.shape, _LINE // out.itemsize, 0
    while done < out.shape[1]:
        needed = -(-(out.shape[1] - done) // per_line)
        lines = min(_MOST_LINES, 1 << (needed - 1).bit_length())
        strip = np.s_[:, done : done + lines * per_line]
        x, y = _packed(dense[strip], lines * per_line), _packed(out[strip], lines * per_line)
        parts = max(1, min(-(-n * lines * _LINE // _CACHED), a.nnz // (m * _RUN)))
        starts = indptr[:-1].copy()
        for part in range(1, parts + 1):
            loop(y, starts, indptr[1:], indices, data, x, np.uint64(n * part // parts), (0,) * lines)
        if not np.may_share_memory(y, out):
            out[strip] = y[:, : out.shape[1] - done]
        done += lines * per_line


def aligned_zeros(rows: int, width: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A block that starts on a cache line. With rows of one, two or four lines, `csrmm` need not copy it."""
    memory = np.zeros(rows * width * dtype.itemsize + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][: len(memory) - _LINE].view(dtype).reshape(rows, width)


def _packed(block: NDArray[Any], width: int) -> NDArray[Any]:
    if block.shape[1] == width and block.flags.c_contiguous and block.ctypes.data % _LINE == 0:
        return block
    packed = aligned_zeros(len(block), width, block.dtype)
    packed[:, : block.shape[1]] = block
    return packed


def csrgram(out: NDArray[Any], a: Csr, b: Csr | None = None, hermitian: bool = False) -> None:
    """out += aᵀ·b, or aᴴ·b. Without `b`, at least the lower triangle of that with b = a."""
    from daskblas.kernels.cpu import sparse_loops as loops

    lower, hermitian = b is None, hermitian and out.dtype.kind == "c"
    if b is None:
        a = b = canonical(a, out.dtype)
    if a.shape[0] != b.shape[0] or out.shape != (a.shape[1], b.shape[1]):
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not give {out.shape}")
    pairs = float(np.diff(a.indptr).astype(float) @ np.diff(b.indptr)) / (1 + lower)
    is_quicker = _by_blas(a.nnz, a.shape, b.shape[1] // (1 + lower)) < _PER_PAIR * pairs
    if is_quicker and _suits_blas(out, a, b) and np.isfinite(a.data.sum() + b.data.sum()):
        for _, blocks in _dense_bands([a] if lower else [a, b], out.dtype):
            across = blocks[0].conj().T if hermitian else blocks[0].T
            if lower:
                blas.syrk(out, across, hermitian=hermitian)
            else:
                blas.gemm(out, across, blocks[1].T)
        return
    left = _arrays(a, out.dtype)
    right = left if lower else _arrays(b, out.dtype)
    factors = left[2].conj() if hermitian else left[2]
    for rows in _bands(left[0] if lower else left[0] + right[0], _GRAM_ENTRIES):
        edges = slice(rows.start, rows.stop + 1)
        work = np.empty((int(left[0][rows.stop] - left[0][rows.start]), 3), np.uint32)
        operands = (left[0][edges], left[1], factors), (right[0][edges], *right[1:])
        loops.gram(out, *operands, lower, np.zeros(a.shape[1] + 1, np.uint64), work)


def column_moments(a: Csr) -> tuple[NDArray[Any], NDArray[np.float64], NDArray[np.int64]]:
    """For each column, zeros included: the mean, the sum of squared deviations from it, and the count of NaN.

    They are in double precision, and a large mean does not cancel: a constant column gives exactly zero.
    `a` may be CSC as well.
    """
    from daskblas.kernels.cpu import sparse_loops as loops

    a = canonical(a, a.dtype)
    (m, n), (_, indices, data) = a.shape, _arrays(a, np.result_type(a.dtype, np.float32))
    if a.format == "csc":
        indices = np.repeat(np.arange(n, dtype=indices.dtype), np.diff(a.indptr))
    means, squares = [], np.zeros(n)
    with np.errstate(invalid="ignore", over="ignore"):
        for part in (data.real, data.imag) if data.dtype.kind == "c" else (data,):
            sums = aligned_zeros(n, 4, np.dtype(float))
            loops.moments(indices[: a.nnz], np.ascontiguousarray(part[: a.nnz]), sums)
            first, count, offsets, offsets_squared = sums.T
            offset, share = offsets / np.maximum(count, 1), count / max(m, 1)
            # The stored entries and the zeros are two samples, which are joined.
            squares += np.maximum(offsets_squared - offsets * offset, 0)
            squares += (first + offset) ** 2 * (share * (m - count))
            means.append((first + offset) * share)
        mean = means[0] if len(means) == 1 else means[0] + 1j * means[1]
    nans = indices[: a.nnz][np.isnan(data[: a.nnz])] if np.isnan(mean).any() else indices[:0]
    return mean, squares, np.bincount(nans.astype(np.intp), minlength=n)


def canonical(a: Csr, dtype: np.dtype[Any]) -> Csr:
    """`a`, or if its indices are unsorted or repeated, a copy in `dtype` whose indices are not."""
    if a.has_canonical_format:
        return a
    a = type(a)((a.data.astype(dtype), a.indices.copy(), a.indptr.copy()), a.shape)
    a.sum_duplicates()
    return a


def _arrays(a: Csr, dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    indices = np.ascontiguousarray(a.indices)
    return (
        a.indptr.astype(np.uint64),
        indices.view(f"u{indices.itemsize}"),
        np.ascontiguousarray(a.data, dtype),
    )


def _suits_blas(out: NDArray[Any], *operands: Csr) -> bool:
    has_rows = out.flags.aligned and out.strides[1] == out.itemsize <= out.strides[0] // max(out.shape[1], 1)
    row_bytes = sum(a.shape[1] for a in operands) * out.itemsize
    return out.dtype in blas.PREFIXES and has_rows and 64 * row_bytes <= WORKSPACE


def _bands(indptr: NDArray[Any], entries: int) -> Iterator[slice]:
    """Runs of rows with at most so many entries, or single rows with more."""
    start = 0
    while start < len(indptr) - 1:
        stop = max(start + 1, int(np.searchsorted(indptr, int(indptr[start]) + entries, "right")) - 1)
        yield slice(start, stop)
        start = stop


def _dense_bands(operands: list[Csr], dtype: np.dtype[Any]) -> Iterator[tuple[slice, list[NDArray[Any]]]]:
    m, columns = operands[0].shape[0], sum(a.shape[1] for a in operands)
    step = max(1, WORKSPACE // (4 * columns * dtype.itemsize))
    for start in range(0, m, step):
        rows = slice(start, min(start + step, m))
        yield rows, [_dense_rows(a, rows, dtype) for a in operands]


def _dense_rows(a: Csr, rows: slice, dtype: np.dtype[Any]) -> NDArray[Any]:
    indptr = a.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    arrays = a.data[entries].astype(dtype, copy=False), a.indices[entries], indptr - indptr[0]
    return scipy.sparse.csr_array(arrays, (len(indptr) - 1, a.shape[1])).toarray()
