"""The compiled loops of bulge chasing. See chase.py for the layout of the band and of the reflectors.

A block of the band has `rows` and `cols`. It starts at `at`, and its columns lie `step` apart.
A reflector is H = I − τ·v·vᴴ with v[0] = 1, as in LAPACK.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import uint64

from daskblas.kernels.cpu.jit import compiled

_loop = compiled(fastmath={"reassoc", "contract", "nsz"})
_NEGLIGIBLE = 2.0**-900  # in a matrix whose norm is near 1
_SWEEPS_AT_ONCE = 4  # they follow each other one block apart, so that the blocks stay in cache


@_loop
def _times(a: Any, at: int, step: int, rows: int, cols: int, v: Any, y: Any) -> None:
    """y = B·v."""
    for i in range(uint64(rows)):
        y[i] = 0
    for j in range(0, cols - 3, 4):
        p, q, r, s = (
            a[at + j * step :],
            a[at + (j + 1) * step :],
            a[at + (j + 2) * step :],
            a[at + (j + 3) * step :],
        )
        v0, v1, v2, v3 = v[j], v[j + 1], v[j + 2], v[j + 3]
        for i in range(uint64(rows)):
            y[i] += p[i] * v0 + q[i] * v1 + r[i] * v2 + s[i] * v3
    for j in range(cols - cols % 4, cols):
        p, v0 = a[at + j * step :], v[j]
        for i in range(uint64(rows)):
            y[i] += p[i] * v0


@_loop
def _adjoint_times(a: Any, at: int, step: int, rows: int, cols: int, u: Any, w: Any) -> None:
    """w = Bᴴ·u."""
    for j in range(0, cols - 3, 4):
        p, q, r, s = (
            a[at + j * step :],
            a[at + (j + 1) * step :],
            a[at + (j + 2) * step :],
            a[at + (j + 3) * step :],
        )
        w0 = w1 = w2 = w3 = 0 * u[0]
        for i in range(uint64(rows)):
            w0 += np.conj(p[i]) * u[i]
            w1 += np.conj(q[i]) * u[i]
            w2 += np.conj(r[i]) * u[i]
            w3 += np.conj(s[i]) * u[i]
        w[j], w[j + 1], w[j + 2], w[j + 3] = w0, w1, w2, w3
    for j in range(cols - cols % 4, cols):
        w[j] = _dot(a[at + j * step :], u, rows)


@_loop
def _dot(x: Any, y: Any, length: int) -> Any:
    total = 0 * y[0]
    for i in range(uint64(length)):
        total += np.conj(x[i]) * y[i]
    return total


@_loop
def _subtract(a: Any, at: int, step: int, rows: int, cols: int, y: Any, v: Any, u: Any, w: Any) -> None:
    """B −= y·vᴴ + u·wᴴ."""
    for j in range(cols):
        p, vj, wj = a[at + j * step :], np.conj(v[j]), np.conj(w[j])
        for i in range(uint64(rows)):
            p[i] -= y[i] * vj + u[i] * wj


@_loop
def _reflector(x: Any, length: int) -> Any:
    """Overwrite `x` with v. Returns τ and the real β, where Hᴴ·x = β·e₁."""
    alpha, largest = x[0], abs(x[0].imag)
    for i in range(1, length):
        largest = max(largest, abs(x[i].real), abs(x[i].imag))
    if largest < _NEGLIGIBLE:
        x[:length], x[0] = 0, 1
        return 0 * alpha, alpha.real
    largest, squares = max(largest, abs(alpha.real)), 0.0
    unit = 1 / largest
    for i in range(uint64(length)):
        squares += (x[i].real * unit) ** 2 + (x[i].imag * unit) ** 2
    beta = -np.copysign(largest * np.sqrt(squares), alpha.real)
    factor = 1 / (alpha - beta)
    for i in range(uint64(length)):
        x[i] *= factor
    x[0] = 1
    return (beta - alpha) / beta, beta


@_loop
def _pass_on(a: Any, at: int, step: int, old: Any, new: Any, by_row: bool, work: Any) -> None:
    """C ← H(new)ᴴ·C·H(old), where C is the block, or its adjoint if `by_row`.

    `new` is found here, and clears the first column of C. Both reflectors have τ in the place of their 1.
    """
    length, count, tau = len(new), len(old), old[0]
    rows, cols = (count, length) if by_row else (length, count)
    y, w, along = work[0], work[1], step if by_row else 1
    old[0] = 1
    if by_row:
        _adjoint_times(a, at, step, rows, cols, old, y)
    else:
        _times(a, at, step, rows, cols, old, y)
    for i in range(length):
        y[i] *= tau
        new[i] = (np.conj(a[at + i * along]) if by_row else a[at + i]) - y[i]
    sigma, beta = _reflector(new, length)
    if by_row:
        _times(a, at, step, rows, cols, new, w)
    else:
        _adjoint_times(a, at, step, rows, cols, new, w)
    overlap = _dot(y, new, length)
    for j in range(count):
        w[j] = sigma * (w[j] - old[j] * overlap)
    if by_row:
        _subtract(a, at, step, rows, cols, old, y, w, new)
    else:
        _subtract(a, at, step, rows, cols, y, old, new, w)
    for i in range(length):
        a[at + i * along] = 0
    a[at], old[0], new[0] = beta, tau, sigma


@_loop
def _both_sides(a: Any, at: int, step: int, v: Any, y: Any) -> None:
    """B ← Hᴴ·B·H, for a Hermitian block of which the lower triangle is stored."""
    n, tau = len(v), v[0]
    v[0], y[:n] = 1, 0
    for j in range(n):
        below, rest, out, vj = a[at + j * step + j + 1 :], v[j + 1 :], y[j + 1 :], v[j]
        total = a[at + j * step + j].real * vj
        for i in range(uint64(n - j - 1)):
            out[i] += below[i] * vj
            total += np.conj(below[i]) * rest[i]
        y[j] = tau * (y[j] + total)
    half = np.conj(tau) * _dot(v, y, n) / 2
    for i in range(uint64(n)):
        y[i] -= half * v[i]
    for j in range(n):
        _subtract(a, at + j * step + j, step, n - j, 1, y[j:], v[j:], v[j:], y[j:])
    v[0] = tau


@_loop
def sweeps(a: Any, step: int, n: int, b: int, first: int, left: Any, right: Any, work: Any) -> None:
    """Take a sweep for each row of `left`. With no rows in `right`, the band is Hermitian."""
    none = work[2, :1]
    for group in range(0, len(left), _SWEEPS_AT_ONCE):
        for time in range((n - first) // b + _SWEEPS_AT_ONCE):
            for row in range(group, min(group + _SWEEPS_AT_ONCE, len(left))):
                k = time - (row - group)
                place = row + k * b
                top = first + 1 + place
                if k < 0 or top >= n:
                    continue
                stop, before, corner = place + min(b, n - top), b if k else 1, top * (step + 1)
                old, new = left[row, place - b : place] if k else none, left[row, place:stop]
                if len(right):
                    _pass_on(a, corner - before, step, old, right[row, place:stop], True, work)
                    _pass_on(a, corner, step, right[row, place:stop], new, False, work)
                else:
                    _pass_on(a, corner - before * step, step, old, new, False, work)
                    _both_sides(a, corner, step, new, work[0])
