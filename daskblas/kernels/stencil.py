"""Many steps of a stencil on one tile with its halo, in place."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Shape
from daskblas.core.meter import current_meter, holding, phase
from daskblas.kernels.window import LINE, Domain, blocking, padded_size, pitch, ring_length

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

    def flops_per_cell(self, accelerated: bool) -> int:
        taps = len(self.weights) if self.is_mean else 2 * len(self.weights) - 1
        return taps + 2 * (self.source_factor is not None) + (9 if accelerated else 3 * (self.omega != 1))


@dataclass(frozen=True)
class Acceleration:
    """Step k goes `boosts[k]` of the way from the field before last to the plain step's result."""

    boosts: tuple[float, ...]
    scale: float
    """Changes are multiplied by this before they are squared."""


def empty_window(fields: int, shape: Shape, dtype: np.dtype[Any], like: np.dtype[Any]) -> NDArray[Any]:
    """A stack of `fields` arrays, with the rows that `advance` needs for a grid of dtype `like`."""
    padded = (fields, *shape[:-1], pitch(shape[-1], like.itemsize))
    return _aligned(math.prod(padded), dtype).reshape(padded)[..., : shape[-1]]


def _aligned(size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    memory = np.empty(size + LINE // dtype.itemsize, dtype)
    return memory[-memory.ctypes.data % LINE // dtype.itemsize :][:size]


def updates(domain: Domain, tile: Box, window: Box, steps: int) -> int:
    """The cells that `advance` visits, over all steps."""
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


class _Axis(NamedTuple):
    """An axis of a window, for the compiled loops. The defaults are those of an axis that the grid lacks."""

    radius: int = 0
    first: int = 0
    last: int = 1
    block: int = 1
    """Blocks begin at range(first, last, block)."""
    skew: int = 0
    inner_start: int = 0
    inner_stop: int = 1
    """Between these, no tap crosses an end of the grid."""
    frozen: int = 0
    """1 if the other cells keep their value."""
    own_start: int = 0
    own_stop: int = 1


def window_axis(rule: Rule, axis: int, own: range, outer: range) -> tuple[_Axis, NDArray[np.int64]]:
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
    described = _Axis(
        radius,
        0,
        len(outer) + (plan.steps - 1) * skew,
        block,
        skew,
        inner.start,
        inner.stop,
        int(boundary == "fixed"),
        own.start - outer.start,
        own.stop - outer.start,
    )
    return described, np.clip(cells - outer.start, 0, len(outer) - 1)


def advance(
    rule: Rule,
    tile: Box,
    window: Box,
    steps: int,
    fields: NDArray[Any],
    source: NDArray[Any] | None = None,
    fixed: NDArray[Any] | None = None,
    acceleration: Acceleration | None = None,
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Take `steps` steps in `fields`, which covers `window`, and return the view of it that covers `tile`.

    All arrays come from `empty_window`. With `acceleration` there are two fields, the present one and the one
    before, and the second result holds for each step the tile's sum of squared changes.
    """
    from daskblas.kernels.cpu.stencil_loops import sweep  # Numba is slow to import, and few programs need it

    domain, dtype, shape = rule.domain, rule.dtype, g.shape_of(window)
    slots, real = SLOTS[len(shape)], dtype.type
    axes, cells = [_Axis()] * 3, [np.zeros(1, np.int64)] * 3
    for axis, slot in enumerate(slots):
        axes[slot], cells[slot] = window_axis(rule, axis, tile[axis], window[axis])

    # The odd steps are needed only near the blocks in work, so they go round in a ring of planes.
    uncut = acceleration is not None or axes[0].block >= shape[0]
    ring = shape[0] if uncut else ring_length(shape[0], domain.radius, dtype.itemsize)
    spare = _aligned(0 if acceleration else padded_size((ring, *shape[1:]), dtype.itemsize), dtype)
    line = pitch(shape[-1], dtype.itemsize)
    plane = line * (shape[1] if len(shape) == 3 else 1)
    tables = np.stack([cells[0], cells[0] % ring]) * plane, cells[1] * line, cells[2]
    places = tuple(table.view(np.uint64) for table in tables)
    taps = np.zeros((len(rule.offsets), 3), np.int64)
    taps[:, slots] = np.add(rule.offsets, domain.radius)

    arrays = (
        flat(fields[0]),
        flat(fields[1]) if acceleration else spare,
        np.empty(0, dtype) if source is None else flat(source[0]),
        np.empty(0, bool) if fixed is None else flat(fixed[0]),
    )
    numbers = np.array(rule.weights, dtype), rule.is_mean, real(rule.source_factor or 0), real(rule.omega)
    boosts = np.array(acceleration.boosts if acceleration else (), dtype)
    scale, squares = acceleration.scale if acceleration else 1.0, np.zeros(len(boosts))
    work = np.empty(len(taps), np.uint64), _aligned(min(axes[2].block, shape[-1]), dtype)
    at_once, flops = blocking(domain.radius, dtype.itemsize).steps, rule.flops_per_cell(bool(acceleration))
    with holding(spare.nbytes), phase("kernel"):
        for done in range(0, steps, at_once):
            count = min(at_once, steps - done)
            # A step that only copies brings the result of an odd count out of the ring.
            to_come = steps - done - 1 - np.arange(count + (0 if acceleration else count % 2))
            active = active_boxes(domain, tile, window, np.maximum(to_come, 0))
            constants = taps, *numbers, scale, count
            sweep(*arrays, places, tuple(axes), active, constants, boosts[done:], squares[done:], work)
            current_meter().add(flops=flops * int(np.diff(active[:count]).prod(axis=1).sum()))
    order = slice(None, None, -1 if steps % 2 else 1)
    return fields[(order, *g.within(tile, window))], squares


def flat(field: NDArray[Any]) -> NDArray[Any]:
    """The memory of a field from its first cell to its last, padding included."""
    size = (
        1 + sum((n - 1) * step for n, step in zip(field.shape, field.strides, strict=True)) // field.itemsize
    )
    return np.lib.stride_tricks.as_strided(field, (size,), (field.itemsize,))
