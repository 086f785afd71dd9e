"""What a step of a stencil is, and the tables that its kernels for the host and for a GPU share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Shape
from daskblas.kernels.window import LINE, Domain, blocking, pitch

SLOTS = {1: (2,), 2: (0, 2), 3: (0, 1, 2)}
"""Where a grid's axes lie among the three of the compiled loops."""


@dataclass(frozen=True)
class Rule:
    """One step: u + omega · (Σ weight · u[offset] + source_factor · source − u)."""

    domain: Domain
    dtype: np.dtype[Any]
    offsets: tuple[Shape, ...]
    weights: tuple[float, ...]
    is_mean: bool = False
    """There are two taps to an axis, all of one weight, which is applied to their sum."""
    source_factor: float | None = None
    omega: float = 1.0

    def flops_per_cell(self, extrapolated: bool) -> int:
        taps = len(self.weights) if self.is_mean else 2 * len(self.weights) - 1
        return taps + 2 * (self.source_factor is not None) + (9 if extrapolated else 3 * (self.omega != 1))


@dataclass(frozen=True)
class Extrapolation:
    """A three-term recurrence, such as Chebyshev's.

    Step k goes `boosts[k]` of the way from the field before last to the plain step's result.
    """

    boosts: tuple[float, ...]
    scale: float
    """Changes are multiplied by this before they are squared."""


def empty_window(fields: int, shape: Shape, dtype: np.dtype[Any], like: np.dtype[Any]) -> NDArray[Any]:
    """A stack of `fields` arrays, with the rows that a sweep needs for a grid of dtype `like`."""
    padded = (fields, *shape[:-1], pitch(shape[-1], like.itemsize))
    return aligned(math.prod(padded), dtype).reshape(padded)[..., : shape[-1]]


def aligned(size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    memory = np.empty(size + LINE // dtype.itemsize, dtype)
    return memory[-memory.ctypes.data % LINE // dtype.itemsize :][:size]


def updates(domain: Domain, tile: Box, window: Box, steps: int) -> int:
    """The cells that a sweep visits, over all steps."""
    # Beyond this many steps from the end, the box is the whole window.
    growing = min(steps, max(map(len, window)))
    boxes = active_boxes(domain, tile, window, np.arange(growing))
    return int(np.diff(boxes).prod(axis=1, dtype=float).sum()) + (steps - growing) * int(
        np.diff(active_boxes(domain, tile, window, np.array([growing]))).prod(dtype=float)
    )


def active_boxes(domain: Domain, tile: Box, window: Box, to_come: NDArray[Any]) -> NDArray[np.int64]:
    """For each number of steps still to come, the (start, stop) by axis of what matters in the window."""
    boxes = np.tile(np.array([0, 1], np.int64), (len(to_come), 3, 1))
    for slot, own, outer, radius in zip(SLOTS[len(tile)], tile, window, domain.radius, strict=True):
        boxes[:, slot, 0] = np.maximum(own.start - outer.start - radius * to_come, 0)
        boxes[:, slot, 1] = np.minimum(own.stop - outer.start + radius * to_come, len(outer))
    return boxes


class WindowAxis(NamedTuple):
    """An axis of a window, for the compiled loops. The defaults are those of an axis that the grid lacks."""

    radius: int = 0
    last: int = 1
    block: int = 1
    """Blocks begin at range(0, last, block)."""
    skew: int = 0
    inner_start: int = 0
    inner_stop: int = 1
    """Between these, no tap crosses an end of the grid."""
    frozen: int = 0
    """1 if the other cells keep their value."""
    own_start: int = 0
    own_stop: int = 1


def window_axis(rule: Rule, axis: int, own: range, outer: range) -> tuple[WindowAxis, NDArray[np.int64]]:
    """Also, for each position from a radius before the window to one after, the cell that stands for it."""
    domain, item = rule.domain, rule.dtype.itemsize
    n, boundary, radius = domain.shape[axis], domain.boundary[axis], domain.radius[axis]
    plan = blocking(domain.radius, item)
    block, skew, inner = plan.shape[axis], radius, range(radius - outer.start, n - radius - outer.start)
    if axis == len(domain.shape) - 1:  # rows of blocks keep beginning on a cache line
        skew = g.ceil_div(radius * item, LINE) * LINE // item
    cells = np.arange(outer.start - radius, outer.stop + radius)
    if boundary == "reflect":
        cells = np.minimum(cells % (2 * n), (-1 - cells) % (2 * n))
    elif boundary == "periodic" and own == outer == range(n) and radius:
        # Each end needs the other, so the axis cannot be cut into blocks.
        cells, block, skew = cells % n, n, 0
    elif boundary == "periodic":
        inner = range(len(outer))
    blocks = len(outer) + (plan.steps - 1) * skew, block, skew
    ends = inner.start, inner.stop, int(boundary == "fixed")
    described = WindowAxis(radius, *blocks, *ends, own.start - outer.start, own.stop - outer.start)
    return described, np.clip(cells - outer.start, 0, len(outer) - 1)


def flat(field: NDArray[Any]) -> NDArray[Any]:
    """The memory of a field from its first cell to its last, padding included."""
    last = sum((n - 1) * step for n, step in zip(field.shape, field.strides, strict=True))
    return np.lib.stride_tricks.as_strided(field, (last // field.itemsize + 1,), (field.itemsize,))
