"""Evaluating boxes of an operand, inside a task."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.kernels.buffers import recycled
from daskblas.meter import holding
from daskblas.operands.expression import Apply, Leaf, Operand, Scalar
from daskblas.operands.sources import Inputs, Stored
from daskblas.plan.grid import Box, Shape, as_view, boxes, regular_grid, whole, within
from daskblas.plan.layout import SLAB


def read(operand: Operand, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int = 1) -> None:
    """out[...] = operand[box]."""
    if isinstance(operand.root, Leaf) and operand.is_view:
        _read_leaf(operand.root, box, out, inputs, lanes)
        return
    buffers = {}
    for leaf in operand.leaves:
        shape = tuple(len(span) if axis in leaf.axes else 1 for axis, span in enumerate(box))
        buffers[leaf] = _empty(shape, leaf.dtype, _leaf_order(leaf, len(box)))
    with holding(sum(buffer.nbytes for buffer in buffers.values())):
        for leaf, buffer in buffers.items():
            _read_leaf(leaf, box, buffer, inputs, lanes)
        _evaluate(operand, buffers, out)


def borrow(operand: Operand, box: Box, inputs: Inputs) -> NDArray[Any] | None:
    """operand[box], for reading only, if its source has it at hand."""
    leaf = operand.root
    if not (isinstance(leaf, Leaf) and hasattr(leaf.source, "lend") and len(leaf.axes) == len(box)):
        return None
    if any(pick.axis is None or pick.step != 1 for pick in leaf.picks):
        return None
    values = leaf.source.lend(leaf.source_box(box), inputs)
    return None if values is None else values.transpose(np.argsort(leaf.axes))


def memory_order(operand: Operand) -> list[int]:
    """The axes from slowest to fastest in which a buffer takes the operand without transposing."""
    main = max(operand.leaves, key=lambda leaf: len(leaf.axes), default=None)
    return list(range(len(operand.shape))) if main is None else _leaf_order(main, len(operand.shape))


def empty_for(operand: Operand, shape: Shape, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """A buffer in that order."""
    return _empty(shape, dtype or operand.dtype, memory_order(operand))


def _leaf_order(leaf: Leaf, ndim: int) -> list[int]:
    picks = leaf.picks
    if isinstance(leaf.source, Stored):
        picks = tuple(picks[axis] for axis in leaf.source.array.encoding.chunk.axes)
    varying = [pick.axis for pick in picks if pick.axis is not None]
    return [axis for axis in range(ndim) if axis not in varying] + varying


def _empty(shape: Shape, dtype: np.dtype[Any], order: Sequence[int]) -> NDArray[Any]:
    return recycled(tuple(shape[axis] for axis in order), dtype).transpose(np.argsort(order))


def _read_leaf(leaf: Leaf, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
    others = [axis for axis in range(out.ndim) if axis not in leaf.axes]
    view = out.transpose([*others, *leaf.axes])[as_view([0] * len(others))]
    turns = [None if axis is None else slice(None, None, np.sign(step)) for axis, _, step in leaf.picks]
    leaf.source.read(leaf.source_box(box), view[as_view(turns)], inputs, lanes)


def _evaluate(operand: Operand, buffers: dict[Leaf, NDArray[Any]], out: NDArray[Any]) -> None:
    nodes = operand.nodes
    values = [node.value if isinstance(node, Scalar) else None for node in nodes]
    leaves = [(nodes.index(leaf), np.broadcast_to(buffer, out.shape)) for leaf, buffer in buffers.items()]
    steps = [
        (i, node.function, [nodes.index(arg) for arg in node.args])
        for i, node in enumerate(nodes)
        if isinstance(node, Apply)
    ]
    for slab in _slabs(out.shape, memory_order(operand)):
        for i, buffer in leaves:
            values[i] = buffer[slab]
        for i, function, args in steps:
            values[i] = None
            values[i] = function(*[values[j] for j in args])
        out[slab] = values[-1]


def _slabs(shape: Shape, order: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    unit = [1] * len(shape)
    for axis in reversed(order):
        unit[axis] = max(1, min(shape[axis], SLAB // math.prod(unit)))
    return ((*within(box, whole(shape)), ...) for box in boxes(regular_grid(shape, tuple(unit))))
