"""Many steps of a stencil on a GPU: the arguments and launches of the kernel in `stencil.cu`."""

from __future__ import annotations

import math
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Shape
from daskblas.kernels.stencil import SLOTS, Extrapolation, Rule, active_boxes, flat, updates, window_axis
from daskblas.kernels.window import Blocking

if TYPE_CHECKING:
    from daskblas.kernels.cuda.backend import Cuda

_THREADS = 256
_WARP = 32
_REGION_BYTES = 20480  # two of these, and the sums, fit the 48 kB of shared memory that every GPU gives
_UPDATES_PER_LOAD = 2  # the time of moving a cell to or from shared memory (an estimate)


@cache
def device_blocking(radius: Shape, cells: int) -> Blocking | None:
    """The quickest block that, with the halo of its steps, has at most `cells`. None if there is none.

    >>> device_blocking((1, 1), 2560)
    Blocking(shape=(28, 52), steps=6)
    """

    def price(plan: Blocking) -> float:
        """Of one step of one cell, in updates."""
        sizes = [
            math.prod(n + 2 * depth * r for n, r in zip(plan.shape, radius, strict=True))
            for depth in range(plan.steps + 1)
        ]
        return (sum(sizes[:-1]) + _UPDATES_PER_LOAD * (sizes[-1] + sizes[0])) / sizes[0] / plan.steps

    regions: list[Shape] = [(cells,)]
    if len(radius) > 1:
        regions = [(cells // row, row) for row in (32, 64, 128, 256)]
    if len(radius) > 2:
        regions = [(rest // rows, rows, row) for rest, row in regions for rows in range(1, rest + 1)]
    plans = [
        Blocking(tuple(n - 2 * steps * r for n, r in zip(region, radius, strict=True)), steps)
        for region in regions
        for steps in range(1, 17)
    ]
    return min((plan for plan in plans if min(plan.shape) > 0), key=price, default=None)


def kernel_source(dtype: np.dtype[Any]) -> tuple[str, str, tuple[str, ...]]:
    """The code, the kernel's name and the compiler's options."""
    real, cells = "float" if dtype.itemsize == 4 else "double", _REGION_BYTES // dtype.itemsize
    code = (files("daskblas.kernels.cuda") / "stencil.cu").read_text("utf-8")
    return code, "sweep", (f"-DREAL={real}", f"-DCELLS={cells}", f"-DTHREADS={_THREADS}")


@cache
def _kernel(gpu: Cuda, dtype: np.dtype[Any]) -> Any:
    return gpu.cupy.RawKernel(*kernel_source(dtype))


def sweep(
    gpu: Cuda,
    rule: Rule,
    tile: Box,
    window: Box,
    steps: int,
    fields: NDArray[Any],
    source: NDArray[Any] | None = None,
    fixed: NDArray[Any] | None = None,
    extrapolation: Extrapolation | None = None,
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """As `cpu.stencil.advance`, bit for bit. The host takes stencils too wide for shared memory."""
    dtype = rule.dtype
    plan = device_blocking(rule.domain.radius, _REGION_BYTES // dtype.itemsize)
    if plan is None or not (steps and fields.size):
        return NotImplemented

    def put(values: Any, kind: Any) -> Any:
        return gpu.put(np.ascontiguousarray(values, kind))

    taps = np.zeros((len(rule.offsets), 3), np.int32)
    taps[:, SLOTS[len(tile)]] = rule.offsets
    constants = (
        None if source is None else gpu.put(flat(source[0])),
        None if fixed is None else gpu.put(flat(fixed[0]).view(np.uint8)),
    )
    weighted = gpu.put(taps), put(rule.weights, dtype)
    boosts = put(extrapolation.boosts, dtype) if extrapolation else None
    squares = gpu.cupy.zeros((steps, _WARP), np.float64) if extrapolation else None
    omega, scale = dtype.type(rule.omega), np.float64(extrapolation.scale if extrapolation else 1)
    numbers = np.int32(omega != 1), dtype.type(rule.source_factor or 0), omega, scale

    starts = np.arange(0, steps, plan.steps)
    counts = np.minimum(plan.steps, steps - starts)
    boxes = active_boxes(rule.domain, tile, window, steps - starts - counts)
    table = _axes(rule, tile, window, tuple(step // dtype.itemsize for step in fields.strides[1:]), plan)
    blocks = (-(-np.diff(boxes)[..., 0] // table[:, -1])).prod(axis=1)
    tables = put(np.dstack([np.broadcast_to(table, (len(boxes), *table.shape)), boxes]), np.int64)
    threads = (_THREADS, 1) if len(tile) == 1 else (_WARP, _THREADS // _WARP)

    missing = [None] * (2 - len(fields))
    old = [gpu.put(flat(field)) for field in fields]
    new = [gpu.cupy.empty(field.shape, dtype) for field in old]
    flops = rule.flops_per_cell(bool(extrapolation)) * updates(rule.domain, tile, window, steps)
    with gpu.working(flops):
        for i, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=True)):
            arrays = *old, *missing, *new, *missing, *constants, tables[i], *weighted
            by_step = (None if x is None else x[start:] for x in (boosts, squares))
            sizes = map(np.int32, (len(taps), rule.is_mean, count))
            _kernel(gpu, dtype)((int(blocks[i]),), threads, (*arrays, *by_step, *sizes, *numbers))
            old, new = new, old
    for array, field in zip(old, fields, strict=True):
        gpu.get_into(array, flat(field))
    sums = np.zeros(0) if squares is None else gpu.get(squares).sum(axis=1)
    return fields[:, *g.within(tile, window)], sums


def _axes(rule: Rule, tile: Box, window: Box, strides: Shape, plan: Blocking) -> NDArray[np.int64]:
    """The kernel's table, up to CORE."""
    table = np.array([[1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 1, 1]] * 3, np.int64)
    for axis, (slot, own, outer) in enumerate(zip(SLOTS[len(tile)], tile, window, strict=True)):
        n, x = rule.domain.shape[axis], window_axis(rule, axis, own, outer)[0]
        wraps = rule.domain.boundary[axis] == "periodic" and own == outer == range(n)
        ends = x.inner_start, x.inner_stop, x.frozen, wraps, x.own_start, x.own_stop
        table[slot] = len(outer), strides[axis], x.radius, *ends, outer.start, n, plan.shape[axis]
    return table
