"""Sums, extremes, means and variances of an array that comes in pieces."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.buffers import recycled

State = tuple[Any, ...]
"""What some pieces add up to. Its arrays keep the reduced axes, with length 1."""

_UFUNCS: dict[str, Any] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_SKIPPING = {"min": np.fmin, "max": np.fmax}
_SHORT = 8  # NumPy reduces a short axis with one call of its inner loop for each result


@dataclass(frozen=True)
class Reduction:
    """`kind` is "mean", "var" or the name of a method of `numpy.ndarray` such as "sum".

    Floats are summed in double precision, and rounded once.
    """

    kind: str
    axes: tuple[int, ...]
    dtype: np.dtype[Any]
    skips_nan: bool = False
    ddof: float = 0

    def describe(self) -> list[Any]:
        return [self.kind, self.axes, self.dtype.str, self.skips_nan, float(self.ddof)]

    @property
    def state_bytes(self) -> int:
        """The size of a state, for each element of the result."""
        item = max(8, 2 * self.dtype.itemsize) if self.dtype.kind == "c" else 8
        return {"mean": 2, "var": 3}.get(self.kind, 1) * item

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        return self.finished(self.partial(values))

    def partial(self, values: NDArray[Any]) -> State:
        """The state of one piece. States are combined by `merged`, and `finished` gives the result."""
        with np.errstate(all="ignore"):
            if self.kind in _SKIPPING or self.dtype.kind == "b":
                return (self._folded(self._ufunc, values, self.dtype),)
            count: Any = math.prod(values.shape[axis] for axis in self.axes)
            missing: Any = np.isnan(values) if self.skips_nan and values.dtype.kind in "fc" else np.False_
            if missing.any():
                skipped = self._folded(np.add, missing.view(np.uint8), np.min_scalar_type(count))
                count = count - skipped.astype(np.int64)
                values = np.where(missing, self.kind == "prod", values)
            if self.kind in _UFUNCS:
                return (self._folded(self._ufunc, values, _wide(self.dtype)),)
            total = self._folded(np.add, values, _wide(np.result_type(values.dtype, self.dtype)))
            if self.kind == "mean":
                return total, count
            return total, count, self._squares(values, missing, total, count)

    def _squares(self, values: NDArray[Any], missing: Any, total: NDArray[Any], count: Any) -> NDArray[Any]:
        """The summed squares of the distances from the mean."""
        mean = total / np.maximum(count, 1)
        rounded = mean.astype(np.result_type(values.dtype, self.dtype, np.float32))
        order = np.argsort(np.abs(values.strides), kind="stable")[::-1]
        away = recycled(tuple(values.shape[i] for i in order), rounded.dtype).transpose(np.argsort(order))
        np.subtract(values, rounded, out=away)
        if missing.any():
            np.copyto(away, 0, where=missing)
        squares = np.square(away, out=away) if away.dtype.kind != "c" else away.real**2 + away.imag**2
        summed = self._folded(np.add, squares, np.dtype(float))
        return np.maximum(summed - count * np.abs(mean - rounded) ** 2, 0)

    @property
    def _ufunc(self) -> Any:
        return _SKIPPING[self.kind] if self.skips_nan and self.kind in _SKIPPING else _UFUNCS[self.kind]

    def _folded(self, ufunc: Any, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        if len(self.axes) != 1 or not 1 < values.shape[self.axes[0]] <= _SHORT:
            return ufunc.reduce(values, self.axes, dtype, keepdims=True)
        first, second, *rest = np.split(values, values.shape[self.axes[0]], self.axes[0])
        total = ufunc(first, second, dtype=dtype, casting="unsafe")
        for part in rest:
            ufunc(total, part.astype(dtype, copy=False), out=total)
        return total

    def merged(self, first: State, second: State) -> State:
        with np.errstate(all="ignore"):
            if self.kind in _UFUNCS:
                return (self._ufunc(first[0], second[0]),)
            (a, m, *squares), (b, n, *more) = first, second
            if self.kind == "mean":
                return a + b, m + n
            # Chan, Golub and LeVeque's update.
            apart = np.abs(a / np.maximum(m, 1) - b / np.maximum(n, 1)) ** 2
            return a + b, m + n, squares[0] + more[0] + apart * (m / np.maximum(m + n, 1) * n)

    def finished(self, state: State) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            values = state[0]
            if self.kind == "mean":
                values = state[0] / state[1]
            elif self.kind == "var":
                values = state[2] / np.where(state[1] < self.ddof, np.nan, state[1] - self.ddof)
            return values.astype(self.dtype, copy=False)


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
