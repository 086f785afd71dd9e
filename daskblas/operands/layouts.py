"""An operand in the planner's terms."""

from __future__ import annotations

import math
from collections.abc import Iterator

from daskblas.operands.expression import Apply, Leaf, Operand
from daskblas.operands.sources import Stored
from daskblas.plan.grid import Grid, Shape, axis_overlaps, regular_grid, whole
from daskblas.plan.layout import Footprint, Layout


def layout_of(operand: Operand, name: str) -> Layout:
    footprints = tuple(f for leaf in operand.leaves for f in _footprints(leaf, operand.shape))
    if operand.is_view:
        return Layout(name, operand.shape, footprints)
    copies = tuple(
        (leaf.dtype.itemsize, leaf.dtype.itemsize * math.prod(operand.shape[axis] for axis in leaf.axes))
        for leaf in operand.leaves
    )
    # Each result, and one more for what a function makes on its way.
    steps = [node.dtype.itemsize for node in operand.nodes if isinstance(node, Apply)]
    return Layout(name, operand.shape, footprints, copies, sum(steps) + max(steps, default=0))


def _footprints(leaf: Leaf, shape: Shape) -> Iterator[Footprint]:
    source, item = leaf.source, leaf.dtype.itemsize
    if not isinstance(source, Stored):
        held = source.staged_as is None
        yield _footprint(
            leaf, shape, source.token, source.grid, None, item, held, 0 if held else 2 * source.block_bytes
        )
        return
    array, encoding = source.array, source.array.encoding
    yield _footprint(
        leaf, shape, source.token, source.grid, encoding.chunk.shape, item, False, array.buffer_bytes
    )
    if encoding.index is not None:
        shards = regular_grid(array.shape, encoding.object.shape)
        yield _footprint(
            leaf, shape, f"{source.token} index", shards, (1,) * array.ndim, encoding.index.nbytes, False, 0
        )


def _footprint(
    leaf: Leaf,
    shape: Shape,
    name: str,
    units: Grid,
    padded: Shape | None,
    item: float,
    held: bool,
    buffer: int,
) -> Footprint:
    """`padded` is the shape that every unit has at the source, if the last ones are stored full size."""
    grid: list[tuple[int, ...]] = [(0, n) for n in shape]
    lengths: list[tuple[int, ...]] = [(1,)] * len(shape)
    for i, (pick, edges, span) in enumerate(
        zip(leaf.picks, units, leaf.source_box(whole(shape)), strict=True)
    ):
        met = list(axis_overlaps(edges, span))
        sizes = tuple(padded[i] if padded else edges[part + 1] - edges[part] for part, _, _ in met)
        if pick.axis is None:
            item *= sizes[0]
            continue
        cuts = (0, *(place.stop for _, _, place in met))
        grid[pick.axis] = cuts if pick.step > 0 else tuple(len(span) - cut for cut in reversed(cuts))
        lengths[pick.axis] = sizes if pick.step > 0 else sizes[::-1]
    return Footprint(name, tuple(grid), tuple(lengths), item, held, buffer)
