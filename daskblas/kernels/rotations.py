"""The small problems of block Jacobi and block Lanczos. They are solved in double precision.

Any unitary rotation is stable, so these need only be unitary to the last digits, and good enough to converge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.linalg

from daskblas.kernels.householder import Matrix

_EPS = float(np.finfo(float).eps)


def double(x: Matrix) -> Matrix:
    return x.astype(np.result_type(x, np.float64), copy=False)


def _spectral_norm(hermitian: Matrix) -> float:
    """An estimate from below, by a few power iterations."""
    x, norm = np.random.default_rng(0).standard_normal((len(hermitian), 4)).astype(hermitian.dtype), 0.0
    for _ in range(6):
        x = hermitian @ x
        if not (norm := float(np.linalg.norm(x, axis=0).max())):
            break
        x /= norm
    return norm


def coupling(h: Matrix, gram: bool) -> tuple[Matrix, float]:
    """The values that a Hermitian `h` would have if it were diagonal, and the error of saying so.

    They are eigenvalues, or the singular values of the columns whose `gram` matrix it is.
    """
    values, off = h.diagonal().real.copy(), h.copy()
    np.fill_diagonal(off, 0)
    if gram:
        values = np.sqrt(values)
        off /= np.maximum(np.maximum.outer(values, values), _EPS**2)
    return values, _spectral_norm(off)


def _polished(rotation: Matrix, dtype: np.dtype[Any]) -> Matrix:
    """A step of Newton and Schulz. A column meets a hundred rotations, whose errors add up."""
    if rotation.dtype != dtype:
        return rotation.astype(dtype, order="C")
    rotation = np.array(rotation, order="C")
    error = rotation.conj().T @ rotation
    error[np.diag_indices(len(error))] -= 1
    error /= 2
    rotation -= rotation @ error
    return rotation


def hermitian_rotation(h: Matrix, dtype: np.dtype[Any]) -> Matrix:
    """Eigenvectors. Jacobi is quickest with large eigenvalues first, and with equal ones side by side."""
    w, vectors = np.linalg.eigh(h)
    size = np.floor(np.log2(np.maximum(np.abs(w), _EPS**2)) / 2 + 0.37)
    return _polished(vectors[:, np.lexsort((w, -size))], dtype)


def _scaled_choleskys(gram: Matrix, lengths: Matrix, eps: float) -> Iterator[Matrix]:
    scaled = gram / np.outer(lengths, lengths)
    for shift in eps * 16.0 ** np.arange(1, 18):
        np.fill_diagonal(scaled, 1 + shift)
        try:
            yield np.linalg.cholesky(scaled) * lengths[:, None]
        except np.linalg.LinAlgError:
            continue


def column_rotation(gram: Matrix, lengths: Matrix, off: float, norm: float, dtype: np.dtype[Any]) -> Matrix:
    """Right singular vectors of the columns behind `gram`, largest first.

    `off` is from `coupling`, and `norm` is that of the whole matrix.

    Eigenvectors of a Gram matrix are blind to short columns. Its Cholesky factor is not: it errs in each
    column by a share of that column's own length.
    """
    eps = float(np.finfo(dtype).eps)
    lengths = np.maximum(lengths, eps**2)
    longest, shortest = float(lengths.max()), float(lengths.min())
    if _EPS * longest**2 < max(1e-7 * off, 4 * eps * norm) * shortest:
        return _polished(np.linalg.eigh(gram)[1][:, ::-1], dtype)
    lower = next(_scaled_choleskys(gram, lengths, eps))
    try:
        vectors = np.linalg.svd(lower)[0]
    except np.linalg.LinAlgError:  # divide and conquer fails now and then where QR iteration does not
        vectors = scipy.linalg.svd(lower, lapack_driver="gesvd")[0]
    return _polished(vectors, dtype)


def ritz_restart(basis: Matrix, image: Matrix, width: int) -> tuple[Matrix, Matrix]:
    """The `width` largest Ritz values, descending, and the coefficients of a basis to go on with.

    Its first columns are their Ritz vectors, and the rest make it span the first `width` of `basis` too.
    """
    h, gram = (double(basis.conj().T @ x) for x in (image, basis))
    straight = 1.5 * np.eye(len(gram)) - gram / 2  # undoes the drift from orthogonality
    w, vectors = np.linalg.eigh(straight @ (h + h.conj().T) @ straight / 2)
    vectors = _polished(vectors[:, ::-1], vectors.dtype)
    rest = vectors[:, width:]
    if rest.size:
        vectors = np.hstack([vectors[:, :width], rest @ np.linalg.qr(rest[:width].conj().T)[0]])
    return w[::-1], (straight @ vectors).astype(basis.dtype)


def _q_of(x: Matrix) -> Matrix:
    return np.linalg.qr(x)[0]


def extension(basis: Matrix, directions: Matrix, q_of: Callable[[Matrix], Matrix] = _q_of) -> Matrix:
    """Orthonormal columns that are orthogonal to `basis`, and with it span `directions`."""
    for _ in range(2):
        block = q_of(directions - basis @ (basis.conj().T @ directions))
        if np.linalg.norm(overlap := basis.conj().T @ block) < np.finfo(basis.dtype).eps ** 0.5 / 8:
            return block - basis @ overlap
        directions = block
    return np.linalg.qr(np.hstack([basis, directions]))[0][:, basis.shape[1] :]
