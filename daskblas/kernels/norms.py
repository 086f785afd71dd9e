"""The p-norm of an array that comes in blocks, with no overflow or underflow in the powers.

A partial result stands for `total` · `scale` ** p. The scale is 1 wherever the plain sum is safe.
The functions have the arguments that `dask.array.reduction` gives them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAFE = 2.0**500


def power_sums(
    sizes: NDArray[Any], axis: Any, keepdims: bool, ord: float, computing_meta: bool = False
) -> Any:
    if computing_meta:
        return sizes
    with np.errstate(all="ignore"):
        total = (sizes**ord).sum(axis, keepdims=True)
        is_safe = (total > 1 / _SAFE) & (total < _SAFE)
        if is_safe.all() or not sizes.size:
            return {"total": total, "scale": np.ones_like(total)}
        scale = _usable(np.where(is_safe, 1, _weightiest(sizes, axis, ord)))
        return {"total": ((sizes / scale) ** ord).sum(axis, keepdims=True), "scale": scale}


def joined(parts: Any, axis: Any, keepdims: bool, ord: float, computing_meta: bool = False) -> Any:
    """`parts` are nested in a list for each of the axes."""
    if computing_meta:
        return parts
    total, scale = (_side_by_side(parts, name, sorted(axis)) for name in ("total", "scale"))
    with np.errstate(all="ignore"):
        common = _usable(_weightiest(np.where(total == 0, 0 if ord > 0 else np.inf, scale), axis, ord))
        terms = np.where((total == 0) | np.isinf(total), total, total * (scale / common) ** ord)
    return {"total": terms.sum(axis, keepdims=True), "scale": common}


def root(parts: Any, axis: Any, keepdims: bool, ord: float, computing_meta: bool = False) -> NDArray[Any]:
    if computing_meta:
        return parts
    sums = joined(parts, axis, keepdims, ord)
    with np.errstate(divide="ignore"):
        return sums["total"] ** (1 / ord) * sums["scale"]


def _weightiest(sizes: NDArray[Any], axis: Any, ord: float) -> NDArray[Any]:
    return (sizes.max if ord > 0 else sizes.min)(axis, keepdims=True)


def _usable(scale: NDArray[Any]) -> NDArray[Any]:
    return np.where((scale > 0) & (scale < np.inf), scale, 1)


def _side_by_side(parts: Any, name: str, axes: list[int]) -> NDArray[Any]:
    if not isinstance(parts, list):
        return parts[name]
    return np.concatenate([_side_by_side(part, name, axes[1:]) for part in parts], axes[0])
