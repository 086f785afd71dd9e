"""Covariances of series with gaps: each pair uses the observations that both have, as in xarray and pandas.

The state of a pair is its count, its two means, and the sums of products of the distances from those. The
states of a panel come from products of matrices, and are merged by Chan, Golub and LeVeque's update.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.layout import SLAB
from daskblas.kernels.backend import HOST, Array, Backend
from daskblas.kernels.buffers import KERNEL_ROWS
from daskblas.kernels.gemm import GemmKernel, ItemBytes, stacked_product

_LEAST_LEFT = 1e-4  # of a sum of squares, once it is moved to the pair's own mean; else digits are lost
_BLOCK_PAIRS, _BLOCK_OBSERVATIONS = 2**19, 3 * 2**19
_PAIR_BYTES, _SERIES_BYTES = 112, 32  # temporaries for each of those
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class PairwiseKernel(GemmKernel):
    """Gives the covariances of the rows of a with those of b, or if `ddof` is None their correlations."""

    ddof: float | None = None

    @property
    def variant(self) -> tuple[str, ...]:
        return (f"pairwise {self.ddof}",)

    @property
    def planes(self) -> int:
        """The count, the two means and the sum of products; for correlations also the two sums of squares."""
        return 6 if self.ddof is None else 4

    @property
    def tile_dtype(self) -> np.dtype[Any]:
        return np.dtype(float)

    @property
    def has_symmetric_form(self) -> bool:
        return False

    @property
    def terms_per_panel(self) -> int:
        return 100 * self.planes

    def backend(self) -> Backend:
        return HOST

    def panel_dtype(self, operand: np.dtype[Any]) -> np.dtype[Any]:
        return np.result_type(operand, np.float32)

    def item_bytes(self, a: np.dtype[Any], b: np.dtype[Any], batched: bool) -> ItemBytes:
        most = _SERIES_BYTES * _BLOCK_OBSERVATIONS + _PAIR_BYTES * _BLOCK_PAIRS
        a, b = self.panel_dtype(a), self.panel_dtype(b)
        return ItemBytes(8 * self.planes, a.itemsize, b.itemsize, _SERIES_BYTES, _PAIR_BYTES, most)

    def accumulate(self, c: Array, a: Array, b: Array, backend: Backend = HOST) -> None:
        with backend.working(2 * a.size * b.shape[1]), np.errstate(all="ignore"):
            batches, all_rows, all_cols, depths = _blocks(*a.shape[:2], *b.shape[1:])
            for batch, cols, depth in itertools.product(batches, all_cols, depths):
                right = _Series.of(b[batch, cols, depth])
                for rows in all_rows:
                    total = [x[batch, rows, cols] for x in self._split(c)]
                    _merge(total, _states(_Series.of(a[batch, rows, depth]), right))

    def sum_of(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        total = np.array(parts[0], order="C")
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                _merge(self._split(total), self._split(part))
        return total

    def finished(self, total: NDArray[Any]) -> NDArray[Any]:
        count, _, _, values, *squares = self._split(total)
        with np.errstate(all="ignore"):
            if self.ddof is None:
                for x in squares:
                    values /= np.sqrt(x, out=x)
                return np.clip(values, -1, 1, out=values)
            values[count == 0] = np.nan
            count -= self.ddof
            return np.divide(values, count, out=values)

    def _split(self, total: Floats) -> list[Floats]:
        return np.split(total, self.planes, axis=2)


def _blocks(batch: int, rows: int, cols: int, depth: int) -> list[list[slice]]:
    """Each of these axes cut, such that a block stays within `_BLOCK_PAIRS` and `_BLOCK_OBSERVATIONS`."""
    down = min(rows, KERNEL_ROWS)
    across = min(cols, _BLOCK_PAIRS // KERNEL_ROWS)
    deep = min(depth, _BLOCK_OBSERVATIONS // max(down + across, KERNEL_ROWS))
    stacked = min(_BLOCK_PAIRS // (down * across), _BLOCK_OBSERVATIONS // ((down + across) * deep))
    axes = zip((batch, rows, cols, depth), (stacked, down, across, deep), strict=True)
    return [[slice(start, start + step) for start in range(0, n, step)] for n, step in axes]


@dataclass(frozen=True)
class _Series:
    """Series along the last axis. `away` is their distance from `mean`, and 0 in gaps."""

    values: Floats
    present: NDArray[np.bool_]
    count: Floats
    mean: Floats
    away: Floats

    @classmethod
    def of(cls, values: Floats, missing: NDArray[np.bool_] | None = None) -> _Series:
        missing = np.isnan(values) if missing is None else missing
        has_gaps, away = missing.any(), np.array(values, float)
        count = values.shape[-1] - np.count_nonzero(missing, -1, keepdims=True).astype(float)
        mean = np.zeros_like(count)
        for _ in range(2):  # the second turn makes the mean of a constant exact
            if has_gaps:
                np.copyto(away, 0, where=missing)
            mean += away.sum(-1, keepdims=True) / np.maximum(count, 1)
            np.subtract(values, mean, out=away)
        if has_gaps:
            np.copyto(away, 0, where=missing)
        return cls(values, ~missing, count, mean, away)

    @property
    def is_regular(self) -> bool:
        """Whether each series is wholly finite or wholly missing."""
        return bool(np.isfinite(self.mean).all()) and not (self.count % self.values.shape[-1]).any()

    @property
    def squares(self) -> Floats:
        return np.einsum("...k,...k->...", self.away, self.away)[..., None]


def _states(a: _Series, b: _Series) -> list[Floats]:
    """Those of all pairs, in one panel. They broadcast to (batch, rows, cols)."""
    products = stacked_product(a.away, b.away)
    if a.is_regular and b.is_regular:
        return [np.minimum(a.count, b.count.mT), a.mean, b.mean.mT, products, a.squares, b.squares.mT]
    in_a, in_b = a.present.astype(float), b.present.astype(float)
    count = stacked_product(in_a, in_b)
    states, doubtful = [count, count, count, products, count, count], np.zeros(count.shape, bool)
    for side in (0, 1):
        shift, squares = (
            stacked_product(x, in_b) if side == 0 else stacked_product(in_a, x)
            for x in ((a, b)[side].away ** power for power in (1, 2))
        )
        shift /= np.maximum(count, 1)
        states[1 + side], states[4 + side] = shift, squares - count * shift**2
        doubtful |= ~(states[4 + side] >= _LEAST_LEFT * squares)
    products -= count * states[1] * states[2]
    states[1] += a.mean
    states[2] += b.mean.mT
    places, step = doubtful.nonzero(), max(1, min(SLAB, a.values.size + b.values.size) // in_a.shape[-1] // 8)
    for start in range(0, len(places[0]), step):
        batch, row, col = (x[start : start + step] for x in places)
        for state, exact in zip(states, _own_states(a.values[batch, row], b.values[batch, col]), strict=True):
            state[batch, row, col] = exact[:, 0]
    return states


def _own_states(a: Floats, b: Floats) -> list[Floats]:
    """Those of the pairs a[i] and b[i], each from its own means."""
    missing = np.isnan(a) | np.isnan(b)
    x, y = _Series.of(a, missing), _Series.of(b, missing)
    return [x.count, x.mean, y.mean, (x.away * y.away).sum(1, keepdims=True), x.squares, y.squares]


def _merge(total: Sequence[Floats], more: Sequence[Floats]) -> None:
    """Add the states `more` to `total`, a few rows at a time so that it works in the cache."""
    batch, rows, cols = total[0].shape
    more, step = np.broadcast_arrays(*more), max(1, SLAB // 4 // (batch * cols))
    for start in range(0, rows, step):
        (count, mean_a, mean_b, products, *squares), (n, a, b, *sums) = (
            [x[:, start : start + step] for x in states] for states in (total, more)
        )
        share = n / np.maximum(count + n, 1)
        weight, apart = count * share, (a - mean_a, b - mean_b)
        count += n
        mean_a += apart[0] * share
        mean_b += apart[1] * share
        products += sums[0] + apart[0] * weight * apart[1]
        for own, added, distance in zip(squares, sums[1:], apart, strict=False):
            own += added * (n > 0) + distance * weight * distance
