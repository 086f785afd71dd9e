"""The answers of the whole jobs by other routes than the jobs take, a panel at a time.

The checks are like those of `checks`.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from scipy.spatial.distance import cdist

from daskblas.bench.checks import Check, below, distance, probe
from daskblas.bench.job_inputs import MONTHS, latitudes

_SINGLE, _DOUBLE = (100 * float(np.finfo(x).eps) for x in ("f4", "f8"))
_PANEL_ROWS = 128


def _spans(lengths: tuple[int, ...]) -> list[slice]:
    return [slice(end - length, end) for length, end in zip(lengths, np.cumsum(lengths), strict=True)]


def kinship(calls: da.Array, kept: Any) -> Check:
    """K·x against Σ Zᵀ·(Z·x) over panels of rows, in double precision."""
    x = np.random.default_rng(0).standard_normal(calls.shape[1])
    wanted = np.zeros_like(x)
    for rows in _spans(calls.chunks[0]):
        panel = calls[rows].compute()[kept[rows]]
        z = np.add(panel[..., 0], panel[..., 1], dtype="f8")
        z -= z.mean(1, keepdims=True)
        wanted += (z @ x / np.einsum("ij,ij->i", z, z) * len(x)) @ z
    return lambda k: below(_SINGLE, distance((k @ x).compute(), wanted))


def weighted_anomalies(panel: Any, degrees_north: Any) -> Any:
    """Of all months of some cells, in double precision."""
    x = panel.astype("f8")
    for month in range(MONTHS):
        x[month::MONTHS] -= x[month::MONTHS].mean(0)
    x *= np.sqrt(np.cos(np.deg2rad(degrees_north)))[:, None]
    return x


def eofs(field: da.Array) -> Check:
    """Every singular value against the eigenvalues of A·Aᵀ in double precision."""
    north, gram = latitudes(field.shape[1]), np.zeros((len(field), len(field)))
    for rows in _spans(field.chunks[1]):
        for columns in _spans(field.chunks[2]):
            a = weighted_anomalies(field[:, rows, columns].compute(), north[rows]).reshape(len(field), -1)
            a = a.compress(~np.isnan(a[0]), axis=1)
            gram += a @ a.T
    wanted = np.sqrt(np.linalg.eigvalsh(gram)[::-1].clip(0))
    return lambda s: below(_SINGLE, np.abs(s.compute() - wanted[: len(s)]) / wanted[0])


def regression(x: da.Array, y: da.Array) -> Check:
    """The normal equations with an intercept, with columns scaled to one length."""
    sums = np.zeros((x.shape[1] + 2,) * 2)
    for rows in _spans(x.chunks[0]):
        panel = np.column_stack([x[rows].compute(), np.ones(rows.stop - rows.start), y[rows].compute()])
        sums += panel.T @ panel
    gram, wanted, lengths = sums[:-1, :-1], sums[:-1, -1], np.sqrt(np.diag(sums)[:-1])
    return lambda found: below(1e-11, distance(gram @ found.compute() / lengths, wanted / lengths))


def _covariance_block(some: Any, others: Any) -> Any:
    return np.exp(-cdist(some, others, "sqeuclidean") / 2)


def covariances(points: da.Array, nugget: float) -> da.Array:
    """From the differences of the points."""
    k = da.blockwise(
        _covariance_block, "ij", points, "ik", points, "jk", concatenate=True, align_arrays=False, dtype=float
    )
    return k + nugget * da.eye(len(points), chunks=points.chunksize[0])


def kriging(points: da.Array, values: da.Array, nugget: float) -> Check:
    """The backward error."""
    everywhere, y = points.compute(), values.compute()
    panels = np.array_split(everywhere, -(-len(y) // _PANEL_ROWS))

    def check(solution: da.Array) -> float:
        x = solution.compute()
        both = np.column_stack([x, np.ones_like(x)])
        sums = np.vstack([_covariance_block(some, everywhere) @ both for some in panels]) + nugget * both
        return below(1e-14, np.abs(sums[:, 0] - y).max() / (sums[:, 1].max() * np.abs(x).max()))

    return check


def teleconnections(a: da.Array, b: da.Array) -> Check:
    """(Aᵀ·B)·x against Aᵀ·(B·x), where the rows of A and B are maps. The result may be a matrix."""
    x = np.random.default_rng(0).standard_normal(b.shape[1:])
    wanted = (a * (b * x).sum((1, 2)).compute()[:, None, None]).sum(0).compute().ravel()

    def check(c: da.Array) -> float:
        found = c @ x.ravel() if c.ndim == 2 else (c * x).sum((2, 3))
        return below(_DOUBLE, distance(found.compute().ravel(), wanted))

    return check


def chain(a: da.Array, b: da.Array) -> Check:
    """((A·B + 1)·Aᵀ)·x against A·(B·y) + Σ y, for y = Aᵀ·x."""
    x = probe(a.T)
    y = (x @ a).compute()
    wanted = (a @ (b @ y).compute()).compute() + y.sum()
    return lambda c: below(_DOUBLE, distance((c @ x).compute(), wanted))
