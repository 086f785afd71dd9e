"""The chunks that Dask gives the results of its factorisations. Code that follows may rely on them.

Each function takes daskblas's results and the call's arguments. Where Dask would refuse the call, the results
stay as they are. Products and the other routines have Dask's chunks already.
"""

from __future__ import annotations

import math
from typing import Any

import dask.array as da

Results = tuple[da.Array, ...]


def of_svd(results: Results, a: Any, *_: Any, **__: Any) -> Results:
    return of_svd_compressed(results, a) if _is_matrix(a) and 1 in a.numblocks else results


def of_svd_compressed(results: Results, a: Any, *_: Any, **__: Any) -> Results:
    if not (_is_matrix(a) and isinstance(results, tuple)):
        return results
    u, s, vh = results
    # A full factor is not Dask's. Joining its chunks would have all of it computed for any slice.
    u = u if u.shape[-1] > s.shape[0] else _cut(u, a.chunks[0], -1)
    vh = vh if vh.shape[0] > s.shape[0] else _cut(vh, -1, a.chunks[1])
    return _like(results, u, _cut(s, -1), vh)


def of_compression_matrix(result: da.Array, data: Any, *_: Any, **__: Any) -> da.Array:
    return _cut(result, -1, data.chunks[0]) if _is_matrix(data) else result


def of_qr(results: Results, a: Any, *_: Any, **__: Any) -> Results:
    if not (_is_matrix(a) and 1 in a.numblocks and isinstance(results, tuple)):
        return results
    q, r = results
    if q.shape[1] > min(a.shape):  # a complete Q, likewise
        return results
    if a.numblocks[0] > 1 and a.shape[0] < a.shape[1]:
        return _like(results, _cut(q, a.chunks[0], a.chunks[0]), _cut(r, -1, -1))
    return _like(results, _cut(q, a.chunks[0], -1), _cut(r, -1, a.chunks[1]))


def of_sfqr(results: Results, data: Any, *_: Any, **__: Any) -> Results:
    return of_qr(results, data)


def of_tsqr(results: Results, data: Any, *_: Any, **__: Any) -> Results:
    if len(results) == 2 or not (_is_matrix(data) and data.numblocks[1] == 1):
        return of_qr(results, data) if len(results) == 2 else results
    u, s, vh = of_svd(results, data)
    return u, s, _cut(vh, -1, -1)


def of_lstsq(results: Results, a: Any, b: Any, *_: Any, **__: Any) -> Results:
    if not (_is_matrix(a) and 1 in a.numblocks and isinstance(b, da.Array)):
        return results
    x, residuals, rank, s = results
    return _cut(x, -1, *b.chunks[1:]), _cut(residuals, *b.chunks[1:] or [-1]), rank, _cut(s, -1)


def of_solve(result: da.Array, a: Any, b: Any, *_: Any, **__: Any) -> da.Array:
    if not (_is_matrix(a) and len({*a.chunks[0], *a.chunks[1]}) == 1):
        return result
    return _cut(result, a.chunks[0], *result.chunks[1:])


def _is_matrix(a: Any) -> bool:
    return isinstance(a, da.Array) and a.ndim == 2


def _cut(x: da.Array, *chunks: Any) -> da.Array:
    """Axes of unknown length, and those of a square factor that Dask does not have, keep their chunks."""
    if x.ndim != len(chunks) or not x.size or any(map(math.isnan, x.shape)):
        return x
    pairs = list(zip(chunks, x.shape, strict=True))
    return x if any(sizes != -1 and sum(sizes) != n for sizes, n in pairs) else x.rechunk(chunks)


def _like(results: Results, *arrays: da.Array) -> Results:
    """NumPy's results are named tuples."""
    return getattr(results, "_make", tuple)(arrays)
