"""Many steps of a stencil on the host: the arguments and calls of the loops in `stencil_loops`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box
from daskblas.core.meter import current_meter, holding, phase
from daskblas.kernels import stencil
from daskblas.kernels.stencil import SLOTS, Extrapolation, Rule, aligned, flat
from daskblas.kernels.window import blocking, padded_size, pitch, ring_length


def advance(
    rule: Rule,
    tile: Box,
    window: Box,
    steps: int,
    fields: NDArray[Any],
    source: NDArray[Any] | None = None,
    fixed: NDArray[Any] | None = None,
    extrapolation: Extrapolation | None = None,
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Take `steps` steps in `fields`, which covers `window`, and return the view of it that covers `tile`.

    All arrays come from `empty_window`. With `extrapolation` there are two fields, the present one and the
    one before, and the second result holds for each step the tile's sum of squared changes.
    """
    from daskblas.kernels.cpu.stencil_loops import sweep  # Numba is slow to import, and few programs need it

    domain, dtype, shape = rule.domain, rule.dtype, g.shape_of(window)
    slots, real = SLOTS[len(shape)], dtype.type
    axes, cells = [stencil.WindowAxis()] * 3, [np.zeros(1, np.int64)] * 3
    for axis, slot in enumerate(slots):
        axes[slot], cells[slot] = stencil.window_axis(rule, axis, tile[axis], window[axis])

    # The odd steps are needed only near the blocks in work, so they go round in a ring of planes.
    uncut = extrapolation is not None or axes[0].block >= shape[0]
    ring = shape[0] if uncut else ring_length(shape[0], domain.radius, dtype.itemsize)
    spare = aligned(0 if extrapolation else padded_size((ring, *shape[1:]), dtype.itemsize), dtype)
    line = pitch(shape[-1], dtype.itemsize)
    plane = line * (shape[1] if len(shape) == 3 else 1)
    tables = np.stack([cells[0], cells[0] % ring]) * plane, cells[1] * line, cells[2]
    places = tuple(table.view(np.uint64) for table in tables)
    taps = np.zeros((len(rule.offsets), 3), np.int64)
    taps[:, slots] = np.add(rule.offsets, domain.radius)

    arrays = (
        flat(fields[0]),
        flat(fields[1]) if extrapolation else spare,
        np.empty(0, dtype) if source is None else flat(source[0]),
        np.empty(0, bool) if fixed is None else flat(fixed[0]),
    )
    numbers = np.array(rule.weights, dtype), rule.is_mean, real(rule.source_factor or 0), real(rule.omega)
    boosts = np.array(extrapolation.boosts if extrapolation else (), dtype)
    scale, squares = extrapolation.scale if extrapolation else 1.0, np.zeros(len(boosts))
    work = np.empty(len(taps), np.uint64), aligned(min(axes[2].block, shape[-1]), dtype)
    at_once, flops = blocking(domain.radius, dtype.itemsize).steps, rule.flops_per_cell(bool(extrapolation))
    with holding(spare.nbytes), phase("kernel"):
        for done in range(0, steps, at_once):
            count = min(at_once, steps - done)
            # A step that only copies brings the result of an odd count out of the ring.
            to_come = steps - done - 1 - np.arange(count + (0 if extrapolation else count % 2))
            active = stencil.active_boxes(domain, tile, window, np.maximum(to_come, 0))
            constants = taps, *numbers, scale, count
            sweep(*arrays, places, tuple(axes), active, constants, boosts[done:], squares[done:], work)
            current_meter().add(flops=flops * int(np.diff(active[:count]).prod(axis=1).sum()))
    order = slice(None, None, -1 if steps % 2 else 1)
    return fields[(order, *g.within(tile, window))], squares
