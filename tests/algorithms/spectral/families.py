"""The families of test matrices of LAPACK's drivers for `syevd` and `gesdd`, and its ratios for the results.

A few that are hard for divide and conquer come on top. `ci/spectra` runs all of them in every dtype.
"""

from functools import cache

import dask
import dask.array as da
import numpy as np
import scipy.linalg

from daskblas import linalg
from tests.helpers import FLOATS, budget, values, with_spectrum

THRESHOLD = 10
"""LAPACK's own are 30 to 60."""


def _spectra(n, dtype):
    ulp = float(np.finfo(dtype).eps)
    return {
        "even": np.linspace(1, ulp, n),
        "geometric": ulp ** np.linspace(0, 1, n),
        "clustered": np.r_[1, np.full(n - 1, ulp)],
        "one-small": np.r_[np.ones(n - 1), ulp],
        "repeated": np.resize([1.0, 0, 1, 0.5], n),
        "tight": 1 + 8 * ulp * np.arange(n),
    }


def _scaled(a, name, dtype):
    limits = np.finfo(dtype)
    scales = {"large": float(limits.max) ** 0.5, "small": float(limits.tiny) ** 0.5}
    scales |= {"huge": float(limits.max) ** 0.65, "tiny": float(limits.tiny) ** 0.65}  # 1e±200 in float64
    return (a * scales.get(name.split()[-1], 1)).astype(dtype)


def _tridiagonal(d, e):
    return np.diag(d) + np.diag(e, 1) + np.diag(e, -1)


_BOTH = ["zero", "identity", "ones", "random", "random large", "random small", "random huge", "random tiny"]
_BOTH += [f"{form} {kind}" for form in ("diagonal", "rotated") for kind in _spectra(2, "f8")]
_BOTH += [f"{form} even {scale}" for form in ("diagonal", "rotated") for scale in ("large", "small")]
_BOTH += ["graded", "band", "wilkinson", "glued", "clement", "laplacian"]
HERMITIAN = [*_BOTH, "definite even", "definite geometric", "definite clustered"]
GENERAL = [*_BOTH, "bidiagonal", "shift", "kahan"]


def _special(form, shape, dtype):
    n, kind = max(shape), np.result_type(dtype, "f8")
    ulp, i = float(np.finfo(dtype).eps), np.arange(n)
    return {
        "zero": lambda: np.zeros((n, n)),
        "identity": lambda: np.eye(n),
        "ones": lambda: np.ones((n, n)),
        "random": lambda: values((n, n), kind),
        "graded": lambda: values((n, n), kind) * np.outer(ulp ** (i / n), ulp ** (i / n)),
        "band": lambda: np.triu(np.tril(values((n, n), kind), 3), -3),
        "wilkinson": lambda: _tridiagonal(abs(i - n // 2), np.ones(n - 1)),
        "glued": lambda: _tridiagonal(abs(i % 11 - 5), np.where(i[1:] % 11, 1, ulp**0.5)),
        "clement": lambda: _tridiagonal(0 * i, np.sqrt(i[1:] * (n - i[1:]))),
        "laplacian": lambda: _tridiagonal(np.full(n, 2), -np.ones(n - 1)),
        "bidiagonal": lambda: np.triu(np.tril(ulp ** np.random.default_rng(0).uniform(-2, 2, (n, n)), 1)),
        "shift": lambda: np.eye(n, k=1),
        "kahan": lambda: 0.93 ** i[:, None] * (np.eye(n) - 0.36 * np.triu(np.ones((n, n)), 1)),
    }[form]()[: shape[0], : shape[1]]


def hermitian(name, n, dtype):
    form, *rest = name.split()
    if form not in ("diagonal", "rotated", "definite"):
        a = _special(form, (n, n), dtype)
    else:
        signs = 1 if form == "definite" else np.sign(values(n))
        q = np.eye(n) if form == "diagonal" else np.linalg.qr(values((n, n), np.result_type(dtype, "f8")))[0]
        a = q * (_spectra(n, dtype)[rest[0]] * signs) @ q.conj().T
    return _scaled((a + a.conj().T) / 2, name, dtype)


def general(name, shape, dtype):
    form, *rest = name.split()
    if form not in ("diagonal", "rotated"):
        return _scaled(_special(form, shape, dtype), name, dtype)
    s = _spectra(min(shape), dtype)[rest[0]]
    if form == "rotated":
        return _scaled(with_spectrum(shape, s, np.result_type(dtype, "f8")), name, dtype)
    return _scaled(scipy.linalg.diagsvd(s * np.sign(values(len(s))), *shape), name, dtype)


def ratios(a, left, found, right, wanted):
    """The residual, the losses of orthogonality and the error of the values, in units of the order and ε."""
    unit, scale = max(a.shape) * float(np.finfo(a.dtype).eps), float(abs(a).max()) or 1
    a, left, right, found = (x.astype(np.result_type(x, "f8")) for x in (a, left, right, found))
    a, found, norm = a / scale, found / scale, np.linalg.norm(a / scale, 1) or 1
    residual = np.linalg.norm(a - left * found @ right.conj().T, 1) / norm
    losses = [np.linalg.norm(q.conj().T @ q - np.eye(len(found)), 1) for q in (left, right)]
    return np.array([residual, *losses, abs(found - wanted(a)).max() / norm]) / unit


@cache
def _memory(shape, dtype, side, workers):
    a, memory = da.zeros(shape, dtype=dtype, chunks=4), 1000 * max(shape) * np.dtype(dtype).itemsize
    while True:
        with budget(memory, workers):
            if max(linalg.svd(a)[2].chunksize) <= side:
                return memory
        memory = memory * 9 // 10


def many_tiles(shape, dtype, side=16, workers=2):
    """About the largest budget that leaves tiles no wider than `side`."""
    return budget(_memory(shape, np.dtype(dtype), side, workers), workers)


def _computed(results, n):
    assert "by a band" in results[0].dask.layers[results[0].name].algorithm
    assert 3 * max(results[-1].chunksize) <= n + 2
    return dask.compute(*results, scheduler="sync")


def eigh_ratios(name, n, dtype, **options):
    a = hermitian(name, n, dtype)
    with many_tiles(a.shape, dtype, **options):
        w, v = _computed(linalg.eigh(a), n)
    assert (w[:-1] <= w[1:]).all() and (w.dtype, v.dtype) == (a.real.dtype, a.dtype)
    return ratios(a, v, w, v, np.linalg.eigvalsh)


def svd_ratios(name, shape, dtype, **options):
    a = general(name, shape, dtype)
    with many_tiles(shape, dtype, **options):
        u, s, vh = _computed(linalg.svd(a), min(shape))
    assert (s[:-1] >= s[1:]).all() and s[-1] >= 0 and (s.dtype, u.dtype) == (a.real.dtype, a.dtype)
    return ratios(a, u, s, vh.conj().T, np.linalg.svdvals)


if __name__ == "__main__":
    for dtype in FLOATS:
        found = {"eigh": [eigh_ratios(x, 58, dtype) for x in HERMITIAN]}
        found["svd"] = [svd_ratios(x, shape, dtype) for x in GENERAL for shape in [(50, 50), (46, 90)]]
        for routine, each in found.items():
            print(routine, dtype, len(each), "matrices; worst ratios:", np.max(each, 0).round(2), flush=True)
            assert np.max(each) < THRESHOLD
