"""The QR of one block of rows, by the quickest method that is as accurate as Householder's for that block.

Cholesky QR runs at the speed of GEMM, and loses orthogonality in proportion to the condition number of the
Gram matrix. So it is used only where that number is found to be small: for the block itself, or for
X = A·P⁻¹, where P is the R of a sample of the rows. Solving for X is backward stable however ill-conditioned
P is. Every other block, a rank-deficient one for instance, gets Householder reflections.

In a least-squares problem [A b], a good fit makes the block ill-conditioned even if A is not. Then P leaves
the columns of A as they are, and only takes the sample's fit out of b.

A block with many columns has too few rows for a sample to save work, so it is its own sample, and gets no P
but that of a fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskblas.kernels.buffers import padding
from daskblas.kernels.cpu.blas import PREFIXES, call, syrk
from daskblas.kernels.cpu.lapack import potrf, trsm
from daskblas.kernels.householder import MANY_COLUMNS, BlockQr, HouseholderQr, Matrix

_FEWEST_COLUMNS = 16  # narrower blocks are bound by memory either way
_MOST_CONDITION = 8.0  # of the Gram matrix
_SAMPLE_ROWS_PER_COLUMN = 8  # for rows that are alike, this gives about 4.4
_FEWEST_ROWS_PER_COLUMN = 4.5  # and this 7.7
_POWER_STEPS = 12
_COPIED_AT_ONCE = 2**14  # elements; a transposing copy is quickest in pieces that stay in cache
_STRIP = 2**17  # elements that are copied, solved and summed together


class CholeskyQr(BlockQr):
    """A = X·P and X = Q·T, so that R = T·P."""

    def __init__(self, x: Matrix, t: Matrix, p: Matrix | None) -> None:
        self._x, self._t = x, t
        self.r = np.array(t if p is None else np.triu(t @ p), x.dtype, order="F")

    def times(self, c: Matrix, out: Matrix) -> None:
        if len(c) < MANY_COLUMNS:
            c = np.linalg.solve(self._t, c).astype(c.dtype, copy=False)
        elif c.size:
            trsm(c := c.copy("C"), self._t, left=True, lower=False, unit=False)
        np.matmul(self._x, c, out=out)


def space_for(rows: int, columns: int, dtype: np.dtype[Any]) -> int:
    """The elements that `factor_block` needs."""
    return (rows + padding(rows * dtype.itemsize) // dtype.itemsize) * columns


def factor_block(pieces: Sequence[Matrix], space: Matrix) -> BlockQr | None:
    """The QR of `pieces` side by side, kept in `space`. None if they hold NaN or infinity."""
    m, n = len(pieces[0]), sum(piece.shape[1] for piece in pieces)
    if _FEWEST_COLUMNS <= n < MANY_COLUMNS and m >= 2 * _SAMPLE_ROWS_PER_COLUMN * n:
        with np.errstate(all="ignore"):
            if (block := _cholesky_qr(pieces, space[: m * n].reshape(m, n))) is not None:
                return block
    size = space_for(m, n, space.dtype)
    a = space[:size].reshape(n, size // n if n else m).T[:m]
    if not gather(pieces, slice(None), a, check=True):
        return None
    if n >= MANY_COLUMNS and m >= _FEWEST_ROWS_PER_COLUMN * n:
        with np.errstate(all="ignore"):
            if (block := _unsampled_cholesky_qr(a, pieces[0].shape[1])) is not None:
                return block
    return HouseholderQr(a)


def gather(pieces: Sequence[Matrix], rows: Any, out: Matrix, check: bool = False) -> bool:
    """Copy `rows` of `pieces` side by side into `out`. With `check`, tell whether all is finite."""
    column, finite = 0, True
    for piece in (piece[rows] for piece in pieces):
        source, target = piece, out[: len(piece), column : column + piece.shape[1]]
        column += piece.shape[1]
        if source.strides[0] == target.strides[0] == out.itemsize:  # both have contiguous columns
            source, target = source.T, target.T
            step = max(1, _COPIED_AT_ONCE // max(len(piece), 1))
        else:
            step = max(64, _COPIED_AT_ONCE // max(piece.shape[1], 1))
        for start in range(0, len(source), step):
            part = source[start : start + step]
            finite &= not check or bool(np.isfinite(part).all())
            target[start : start + step] = part
    return finite


def _cholesky_qr(pieces: Sequence[Matrix], x: Matrix) -> CholeskyQr | None:
    (m, n), p, kept = x.shape, None, 0
    count = _SAMPLE_ROWS_PER_COLUMN * n
    # One row from each of `count` stretches, at places that follow no period which the data might have.
    rows = ((np.arange(count) + np.arange(count) * 0.6180339887 % 1) * (m / count)).astype(int)
    sample = x[:count].reshape(n, count).T
    gather(pieces, rows, sample)
    squares, first = sample.conj().T @ sample, pieces[0].shape[1]
    if not _is_well_conditioned(squares, x.dtype, scaled=True):
        if 0 < first < n and _is_well_conditioned(squares[:first, :first], x.dtype, scaled=True):
            kept = first
        p = _without_the_fit(sample, squares, kept) if kept else HouseholderQr(sample).r
        lengths = np.sqrt(squares.diagonal().real) if kept else np.abs(p).max(0)
        if not (np.abs(p.diagonal()) > 4 * np.finfo(x.dtype).eps * lengths)[kept:].all():
            return None
    gram, step = np.zeros((n, n), np.result_type(x, np.float64)), max(_STRIP // n, 1)
    for start in range(0, m, step):
        strip = x[start : start + step]
        gather(pieces, slice(start, start + step), strip)
        if p is not None:
            _trsm(strip, p, kept)
        gram += strip.conj().T @ strip
    if not _is_well_conditioned(gram, x.dtype, scaled=p is None or kept > 0):
        return None
    return CholeskyQr(x, np.linalg.cholesky(gram).conj().T, p)


def _unsampled_cholesky_qr(a: Matrix, first: int) -> CholeskyQr | None:
    """It changes `a` only if it succeeds. A few columns after the `first` may be right-hand sides."""
    n, p = a.shape[1], None
    # Two cheap signs of failure: a few columns are ill-conditioned, or the rows are centred.
    few, sums = a[:, : n // 8], a[:, :first] @ np.ones(first, a.dtype)
    if not _is_well_conditioned(squares := few.conj().T @ few, a.dtype, scaled=True):
        return None
    if _MOST_CONDITION * np.vdot(sums, sums).real < first * squares.diagonal().real.min():
        return None
    gram = np.zeros((n, n), a.dtype)
    syrk(gram, a.T, hermitian=a.dtype.kind == "c")
    gram = gram.T + np.tril(gram, -1).conj()
    if not _is_well_conditioned(gram, a.dtype, scaled=True):
        if not (0 < n - first <= n // 8 and _is_well_conditioned(gram[:first, :first], a.dtype, scaled=True)):
            return None
        p = _without_the_fit(a, gram, first)
        rest = np.ascontiguousarray(a[:, first:] - a[:, :first] @ p[:first, first:])
        trsm(rest, p[first:, first:], left=False, lower=False, unit=False)
        gram[first:, :first], gram[first:, first:] = rest.conj().T @ a[:, :first], rest.conj().T @ rest
        gram[:first, first:] = gram[first:, :first].conj().T
        if not _is_well_conditioned(gram, a.dtype, scaled=True):
            return None
        a[:, first:] = rest
    potrf(gram)
    return CholeskyQr(a, np.tril(gram).conj().T, p)


def _without_the_fit(sample: Matrix, gram: Matrix, kept: int) -> Matrix:
    """P = [I Z; 0 S], where Z fits the last columns of the sample by the first, and S is the rest's R."""
    lengths = np.sqrt(gram.diagonal().real[:kept, None])
    fit = np.linalg.solve(gram[:kept, :kept] / lengths / lengths.T, gram[:kept, kept:] / lengths) / lengths
    p = np.eye(len(gram), dtype=sample.dtype, order="F")
    p[:kept, kept:] = fit
    p[kept:, kept:] = HouseholderQr(np.asfortranarray(sample[:, kept:] - sample[:, :kept] @ fit)).r
    return p


def _trsm(strip: Matrix, p: Matrix, kept: int) -> None:
    """strip·P⁻¹ in place, if the first `kept` columns of P are the identity's."""
    (rows, n), one = strip.shape, np.ones((), p.dtype)
    rest, corner = strip[:, kept:], p[kept:, kept:]
    if kept:
        rest -= strip[:, :kept] @ p[:kept, kept:]
    # Fortran sees the strip's transpose.
    call(PREFIXES[p.dtype] + "trsm", b"L", b"U", b"T", b"N", n - kept, rows, one, corner, n, rest, n)


def _is_well_conditioned(gram: Matrix, dtype: np.dtype[Any], scaled: bool) -> bool:
    """Also that nothing overflowed or underflowed. `scaled` forgives columns of different lengths."""
    squares, limits = gram.diagonal().real, np.finfo(dtype)
    if not (np.isfinite(gram).all() and squares.min() > limits.tiny / limits.eps**2):
        return False
    lengths = np.sqrt(squares) if scaled else np.sqrt(squares.max(keepdims=True))
    gram = gram / lengths
    gram /= lengths[:, None]
    if len(gram) < MANY_COLUMNS:
        values = np.linalg.eigvalsh(gram)
        return bool(values[-1] <= _MOST_CONDITION * values[0])
    # The power method finds the largest eigenvalue roughly, and a shifted Cholesky bounds the smallest.
    x = np.random.default_rng(0).standard_normal(len(gram)).astype(gram.dtype)
    for _ in range(_POWER_STEPS):
        x = gram @ (x / np.linalg.norm(x))
    np.fill_diagonal(gram, gram.diagonal() - np.linalg.norm(x) / _MOST_CONDITION)
    return not potrf(gram)
