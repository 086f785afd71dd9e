"""How `columns` cuts b: into strips of columns, bands of rows for the tasks, and panels to read at once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.layout import Layout, Target, cheapest
from daskblas.core.limits import with_graph
from daskblas.core.machine import Machine
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.kernels.projections import slab_shape

_HOUSEHOLDER_SHARE = 0.2  # of the rate of GEMM
_LARGEST_USEFUL_PANEL = 64 * 2**20
_LONGEST_USEFUL_TASK = 10  # seconds; a longer one saves no overhead, and loses more when it is killed


@dataclass(frozen=True)
class ColumnsPlan:
    strips: g.Edges
    bands: g.Edges
    panels: g.Edges
    prefetch: bool
    lanes: int
    part_bytes: int
    """What a task gives."""
    task_memory: int


def _cuttings(edges: g.Edges, shortest: int) -> list[g.Edges]:
    """The chunks along an axis: joined, as they are, and halved again and again."""
    grid = g.refine((edges,), edges[-1])
    [longest] = g.largest(grid)
    finer = [g.refine(grid, longest >> i) for i in range(1, 16) if longest >> i >= max(shortest, 1)]
    return [found for (found,) in dict.fromkeys([*g.groupings(grid, 10), *finer])]


def plan_columns(a: Layout, b: Layout, b_item: int, dtype: np.dtype[Any], machine: Machine) -> ColumnsPlan:
    """The quickest plan that fits. `dtype` is the one to work in, and `b_item` the item size of b."""
    (m, n), k, item = a.shape, b.shape[1], dtype.itemsize
    stored_rows, stored_columns = b.grids[0]
    # Chunks are cut no further than the memory or the workers can ask for.
    (down, across), small = (
        g.largest(b.grids[0]),
        min(machine.memory // item // 64, m * k // 8 // machine.slots),
    )
    all_panels = [(0, m)] if m < n else _cuttings(stored_rows, small // (across + 8 * n))
    all_strips = _cuttings(stored_columns, small // (down + 8 * n))

    def plans(prefetch: bool) -> Iterator[ColumnsPlan]:
        lanes = machine.lanes(max(a.buffer_bytes, b.buffer_bytes)) if prefetch else 1
        for panels, strips in itertools.product(all_panels, all_strips):
            rows, width = g.largest((panels, strips))
            count, part = len(panels) - 1, (n + 1) * (min(m, n) + width) * item
            slab = math.prod(slab_shape((rows, width), n)) + rows * width // 14
            factors = 8 * (rows + min(m, n)) * n + 12 * min(m, n) ** 2
            reading = max(a.reading_bytes(rows * n, lanes), b.reading_bytes(rows * width, lanes))
            # Results wait for the tasks that write them, while the next are made.
            work = (slab + factors) * item + 8 * part + reading
            wanted = g.ceil_div(4 * machine.slots, len(strips) - 1)
            for most in {count, g.ceil_div(count, wanted), g.ceil_div(count, 16 * wanted), 1}:
                bands, buffers = g.coarsen(panels, most), 2 if prefetch and most > 1 else 1
                held = a.held_bytes((bands, (0, n))) + b.held_bytes((bands, strips))
                memory = math.ceil(work + buffers * rows * width * b_item + held)
                yield ColumnsPlan(strips, bands, panels, prefetch, lanes, part, memory)

    def price(plan: ColumnsPlan) -> float:
        strips, bands, panels = (len(edges) - 1 for edges in (plan.strips, plan.bands, plan.panels))
        tasks, rows, cuts = strips * bands, m + (panels + bands - 2) * n, (plan.panels, plan.strips)
        flops = 2 * flops_per_term(dtype) * rows * n * (k + strips * min(m, n) / _HOUSEHOLDER_SHARE)
        moved = sum(f.fetched_bytes(cuts) for f in b.footprints) or m * k * b_item
        moved += strips * sum(f.fetched_bytes((plan.panels, (0, n))) for f in a.footprints)
        sent = (bands - 1) * strips * plan.part_bytes
        total = seconds(machine, flops=flops, stored=moved, sent=sent, steps=strips * panels, tasks=3 * tasks)
        is_large = math.prod(g.largest(cuts)) * b_item > _LARGEST_USEFUL_PANEL
        total *= 1.1 ** (is_large + (total > _LONGEST_USEFUL_TASK * tasks) + (not plan.prefetch))
        # Half a task more stands for the slots that idle at the end.
        return with_graph((g.ceil_div(tasks, machine.slots) + 0.5) * total / tasks, tasks)

    def reads_once(plan: ColumnsPlan) -> bool:
        return b.priced_bytes((plan.panels, plan.strips)) <= 1.1 * b.priced_bytes(((0, m), (0, k)))

    candidates = [*plans(True), *plans(False)]
    return cheapest([list(filter(reads_once, candidates)), candidates], price, machine, Target(()), a, b)
