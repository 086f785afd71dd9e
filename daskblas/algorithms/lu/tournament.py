"""Tournament pivoting: rows that partial pivoting picks in their own group go on to meet those of others."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.triangles import Matrix, getrf, trsm


def choose_pivots(rows: Matrix) -> tuple[NDArray[np.intp], Matrix]:
    """The pivot rows among at least as many rows as columns, in order, and their packed L and U.

    Every row is L′·U for an L′ that is zero in the columns where U has no pivot.
    """
    m, n = rows.shape
    packed, order = getrf(rows)
    if packed.diagonal().all():
        return order[:n], np.array(packed[:n], order="C")
    # LAPACK spends a row on a column with no pivot, though a later column may need it. Give it spare rows.
    del packed
    packed, order = getrf(rows, padding=float(np.finfo(rows.dtype).tiny))
    [empty] = np.nonzero(order[:n] >= m)
    stand_ins = n + np.nonzero(order[n:] < m)[0][: len(empty)]
    factors = np.array(packed[:n], order="C")
    factors[empty] = 0
    upper = np.triu(factors)
    for slot, place in zip(empty, stand_ins, strict=True):
        factors[slot, :slot] = packed[place, :slot]
        factors[slot, slot + 1 :] = packed[place, slot + 1 :] @ upper[slot + 1 :, slot + 1 :]
    for slot in empty:
        factors[slot + 1 :, slot] = 0
    order[empty] = order[stand_ins]
    return order[:n], factors


def multipliers(rows: Matrix, factors: Matrix) -> Any:
    """Overwrite rows that lost with their part of L, using up `factors`. Returns its largest magnitude."""
    [empty] = np.nonzero(factors.diagonal() == 0)
    factors[empty] = 0
    factors[empty, empty] = 1
    trsm(rows, factors, left=False, lower=False)
    rows[:, empty] = 0
    parts = (rows.real, rows.imag) if rows.dtype.kind == "c" else (rows,)
    return np.max([[part.max(initial=0), -part.min(initial=0)] for part in parts])
