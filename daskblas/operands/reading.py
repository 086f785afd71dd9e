"""Evaluating boxes of an operand, inside a task."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Shape, as_view
from daskblas.core.layout import SLAB
from daskblas.core.meter import holding
from daskblas.kernels.buffers import recycled
from daskblas.operands.expression import CAST, Apply, Operand, Scalar, SourceView
from daskblas.operands.layouts import in_place
from daskblas.operands.source import Inputs, Source
from daskblas.operands.sparse.terms import keeping_zeros

CHUNK_CACHE = "chunks"
"""If a task puts a dict into its `Inputs` under this key, every chunk that it fetches is cached there."""
_SHORTEST_ROW = 256  # of a slab; NumPy's loops are slow on shorter ones
_UFUNCS: dict[Any, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.true_divide,
    operator.neg: np.negative,
}


def read(operand: Operand, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int = 1) -> None:
    """out[...] = operand[box]."""
    root = operand.root
    if (
        isinstance(root, SourceView)
        and operand.is_view
        and (out.dtype == root.dtype or not root.source.is_derived)
    ):
        _read_leaf(root, box, out, inputs, lanes)
        return
    direct, buffers = in_place(operand, out.dtype), {}
    for leaf in operand.leaves:
        shape = tuple(len(span) if axis in leaf.axes else 1 for axis, span in enumerate(box))
        order = _leaf_order(leaf, len(box))
        buffers[leaf] = out if leaf is direct else empty_in_order(shape, leaf.dtype, order)
    with holding(sum(buffer.nbytes for buffer in buffers.values() if buffer is not out)):
        for leaf, buffer in buffers.items():
            _read_leaf(leaf, box, buffer, inputs, lanes)
        _evaluate(keeping_zeros(operand), buffers, out)


def values_of(operand: Operand, box: Box, inputs: Inputs, lanes: int = 1) -> NDArray[Any]:
    """operand[box] as a new array."""
    read(operand, box, out := empty_for(operand, g.shape_of(box)), inputs, lanes)
    return out


def read_whole(operand: Operand, inputs: Inputs) -> NDArray[Any]:
    """All of the operand, in C order, in a buffer that is not recycled."""
    read(operand, g.whole(operand.shape), values := np.empty(operand.shape, operand.dtype), inputs)
    return values


def borrow(operand: Operand, box: Box, inputs: Inputs) -> NDArray[Any] | None:
    """operand[box] without a copy, which must not be written to; None if that cannot be had."""
    leaf = operand.root
    if not (isinstance(leaf, SourceView) and len(leaf.axes) == len(box)):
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
    """A recycled buffer in the operand's `memory_order`."""
    return empty_in_order(shape, dtype or operand.dtype, memory_order(operand))


def empty_in_order(shape: Shape, dtype: np.dtype[Any], order: Sequence[int]) -> NDArray[Any]:
    return recycled(tuple(shape[axis] for axis in order), dtype).transpose(np.argsort(order))


def _leaf_order(leaf: SourceView, ndim: int) -> list[int]:
    varying = [axis for i in leaf.source.order if (axis := leaf.picks[i].axis) is not None]
    return [axis for axis in range(ndim) if axis not in varying] + varying


def _read_leaf(leaf: SourceView, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
    others = [axis for axis in range(out.ndim) if axis not in leaf.axes]
    view = out.transpose([*others, *leaf.axes])[as_view([0] * len(others))]
    directions = [None if axis is None else slice(None, None, np.sign(step)) for axis, _, step in leaf.picks]
    source = leaf.source
    reader = partial(_read_cached, source) if CHUNK_CACHE in inputs and is_cached(source) else source.read
    reader(leaf.source_box(box), view[as_view(directions)], inputs, lanes)


def is_cached(source: Source) -> bool:
    """Whether its chunks go into `CHUNK_CACHE`."""
    return not source.is_derived and any(not (f.held or f.computed) for f in source.footprints)


def _read_cached(source: Source, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
    for index, inside, place in g.overlaps(source.grid, box):
        if (source.token, index) not in inputs[CHUNK_CACHE]:
            whole = g.part(source.grid, index)
            chunk = empty_in_order(g.shape_of(whole), source.dtype, source.order)
            source.read(whole, chunk, inputs, lanes)
            inputs[CHUNK_CACHE][source.token, index] = chunk
        out[as_view(place)] = inputs[CHUNK_CACHE][source.token, index][as_view(inside)]


def _into(node: Apply) -> Callable[..., Any] | None:
    """The function in a form that takes `out`, if it has one."""
    if node.label.startswith(CAST):
        [arg] = node.args
        return None if isinstance(arg, Scalar) or arg.dtype == node.dtype else _cast
    return node.function if isinstance(node.function, np.ufunc) else _UFUNCS.get(node.function)


def _cast(values: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
    np.copyto(out, values, casting="unsafe")
    return out


def _evaluate(operand: Operand, buffers: dict[SourceView, NDArray[Any]], out: NDArray[Any]) -> None:
    """out[...] = the expression of its leaves' `buffers`, a slab at a time so that it works in the cache.

    Each step writes over its result for the slab before, since allocating takes longer than most steps.
    """
    nodes, last_shape = operand.nodes, None
    values = [node.value if isinstance(node, Scalar) else None for node in nodes]
    leaves = [(nodes.index(leaf), buffer, leaf.axes) for leaf, buffer in buffers.items()]
    steps = [
        (i, node.function, _into(node), [nodes.index(arg) for arg in node.args])
        for i, node in enumerate(nodes)
        if isinstance(node, Apply)
    ]
    direct = len(nodes) - 1 if operand.dtype == out.dtype else None
    for slab in _slabs(operand, buffers, out.shape):
        target = out[as_view(slab)]
        for i, buffer, axes in leaves:
            values[i] = buffer[as_view(x if axis in axes else slice(None) for axis, x in enumerate(slab))]
        for i, function, into, args in steps:
            if into and i == direct:
                values[i] = into(*[values[j] for j in args], out=target)
            elif into and target.shape == last_shape and isinstance(values[i], np.ndarray):
                into(*[values[j] for j in args], out=values[i])
            else:
                values[i] = None
                values[i] = function(*[values[j] for j in args])
        if values[-1] is not target:
            target[...] = values[-1]
        last_shape = target.shape


def _slabs(
    operand: Operand, buffers: dict[SourceView, NDArray[Any]], shape: Shape
) -> list[tuple[slice, ...]]:
    """Those that use the same part of a large broadcast array are adjacent, so that it stays in cache."""
    slabs = [slab for _, slab in g.pieces(g.regular_grid(shape, slab_shape(operand, shape)), g.whole(shape))]
    shared = [leaf for leaf, buffer in buffers.items() if SLAB < buffer.size < math.prod(shape)]
    axes = max(shared, key=lambda leaf: buffers[leaf].nbytes).axes if shared else []
    return sorted(slabs, key=lambda slab: [slab[axis].start for axis in axes]) if axes else slabs


def slab_shape(operand: Operand, shape: Shape) -> Shape:
    """Small enough for the cache, but whole along the axes that the operand reduces."""
    spanned = {axis for node in operand.nodes if isinstance(node, Apply) for axis in node.axes}
    unit, order = [n if axis in spanned else 1 for axis, n in enumerate(shape)], memory_order(operand)
    for axis in reversed(order):
        if axis not in spanned:
            least = _SHORTEST_ROW if axis == order[-1] else 1
            unit[axis] = max(1, min(shape[axis], max(least, SLAB // math.prod(unit))))
    return tuple(unit)
