"""NumPy arrays in a graph that only repeat a smaller one.

xarray broadcasts a mask before `where` hands it to Dask, so it has as many entries as the data.
Libraries also multiply by weights that are all 1.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.operands.expression import (
    Apply,
    Expression,
    Operand,
    Scalar,
    SourceView,
    substituted,
    with_item,
)
from daskblas.operands.fingerprint import literal_values
from daskblas.operands.reading import read_whole
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks

_SMALLEST = 2**20  # bytes; less is not worth a look
_found: dict[int, Operand | None] = {}
"""By the id of a layer, for as long as it lives: each product of an iteration would read the mask again."""


def without_repeats(operands: Sequence[Operand]) -> list[Operand]:
    """The same values, with such masks as broadcast views, and without the steps that change nothing."""
    return list(map(_simplified, substituted(operands, _as_broadcast)))


def _as_broadcast(source: Source) -> Operand | None:
    if source.dtype != bool or source.nbytes < _SMALLEST or (blocks := literal_values(source)) is None:
        return None
    if id(blocks) not in _found:
        _found[id(blocks)] = _unrepeated(source, blocks)
        weakref.finalize(blocks, _found.pop, id(blocks), None)
    return _found[id(blocks)]


def _unrepeated(source: Source, blocks: Any) -> Operand | None:
    whole = part = Operand.of(source)
    for axis, length in enumerate(source.shape):
        first = part.part(with_item(g.whole(part.shape), axis, range(1)))
        if length > 1 and _repeats(part, read_whole(first, blocks), blocks):
            part = first
    if part is whole:
        return None
    values = read_whole(part, blocks)
    if values.size == 1:
        return Operand.full(source.shape, values.item(), source.dtype)
    name = f"{source.token}-unrepeated"
    graph = HighLevelGraph({name: {(name, *[0] * values.ndim): values}}, {name: set()})
    small = Blocks(name, g.outline(g.whole(values.shape)), source.dtype, False, graph)
    return Operand.of(small).broadcast_to(source.shape)


def _repeats(operand: Operand, values: NDArray[Any], blocks: Any) -> bool:
    """Whether `values`, broadcast, equal the operand. It is read in pieces, up to the first that differs."""
    repeated = np.broadcast_to(values, operand.shape)
    pieces = g.pieces(operand.pieces, g.whole(operand.shape))
    return all(
        np.array_equal(read_whole(operand.part(box), blocks), repeated[place]) for box, place in pieces
    )


def _simplified(operand: Operand) -> Operand:
    def simplified(node: Expression) -> Expression:
        if isinstance(node, SourceView):
            below = list(map(_simplified, node.source.operands))
            is_same = all(map(operator.is_, below, node.source.operands))
            return node if is_same else replace(node, source=node.source.with_operands(below))
        if not isinstance(node, Apply):
            return node
        args = tuple(map(simplified, node.args))
        kept = _passed_through(node.label, args, operand) if node.dtype.kind != "c" else None
        if isinstance(kept, SourceView | Apply) and kept.dtype == node.dtype:
            return kept
        return node if all(map(operator.is_, args, node.args)) else replace(node, args=args)

    root = simplified(operand.root)
    return operand if root is operand.root else replace(operand, root=root)


def _passed_through(label: str, args: Sequence[Expression], operand: Operand) -> Expression | None:
    """What a `where` on a constant, or a product with weights that are all 1, gives back."""
    if label == "numpy.where" and isinstance(args[0], Scalar):
        return args[1] if args[0].value else args[2]
    if label in ("operator.mul", "numpy.multiply"):
        for weights, other in (args, args[::-1]):
            if isinstance(weights, SourceView) and operand.is_broadcast(weights):
                blocks = literal_values(weights.source)
                if blocks is not None and all(np.all(block == 1) for block in blocks.values()):
                    return other
    return None
