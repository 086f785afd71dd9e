"""NumPy arrays in a graph that only repeat a smaller one.

xarray broadcasts a mask before `where` hands it to Dask, so it has as many entries as the data.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.operands.expression import Apply, Expression, Operand, Scalar, substituted, with_item
from daskblas.operands.fingerprint import literal_values
from daskblas.operands.reading import read_whole
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks

_SMALLEST = 2**20  # bytes; less is not worth a look


def without_repeats(operands: Sequence[Operand]) -> list[Operand]:
    """The same values, with such masks as broadcast views, and without a `where` that keeps everything."""
    found = substituted(operands, _as_broadcast)
    return [old if new == old else _simplified(new) for old, new in zip(operands, found, strict=True)]


def _as_broadcast(source: Source) -> Operand | None:
    if source.dtype != bool or source.nbytes < _SMALLEST or (blocks := literal_values(source)) is None:
        return None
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
        if not isinstance(node, Apply):
            return node
        args = tuple(map(simplified, node.args))
        if node.label == "numpy.where" and isinstance(args[0], Scalar):
            kept = args[1] if args[0].value else args[2]
            if not isinstance(kept, Scalar) and kept.dtype == node.dtype:
                return kept
        return replace(node, args=args)

    return replace(operand, root=simplified(operand.root))
