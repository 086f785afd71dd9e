"""The `Layout` of an operand: what planners need to know of the cost and memory of reading it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskblas.core.grid import outline, whole
from daskblas.core.layout import Layout
from daskblas.operands.expression import Apply, Operand, SourceView


def layout_of(operand: Operand, name: str, into: np.dtype[Any] | None = None) -> Layout:
    """`into` is the dtype of the buffers that it will be read into, if that is known."""
    leaves, direct = operand.leaves, in_place(operand, into)
    if direct is not None and not direct.source.is_derived:
        direct = None  # counted as a copy all the same, since stored fingerprints depend on the plans
    copies = tuple(
        (leaf.dtype.itemsize, leaf.dtype.itemsize * math.prod(operand.shape[axis] for axis in leaf.axes))
        for leaf in leaves
        if leaf is not direct and (leaf.source.is_derived or not operand.is_view)
    )
    # Each result, and one more for what a function makes on its way.
    steps = [node.dtype.itemsize for node in operand.nodes if isinstance(node, Apply)]
    return Layout(
        name,
        operand.shape,
        operand.footprints,
        copies,
        sum(steps) + max(steps, default=0),
        max((leaf.source.piece_bytes for leaf in leaves), default=0),
        operand.pieces if _is_computed(operand) else None,
    )


def in_place(operand: Operand, dtype: np.dtype[Any] | None) -> SourceView | None:
    """A leaf that can be read into a destination of `dtype`, and be worked on there."""
    fitting = (x for x in operand.leaves if dtype is not None and x.dtype == dtype)
    direct = (x for x in fitting if not operand.is_broadcast(x))
    return max(direct, key=lambda leaf: leaf.source.is_derived, default=None)


def _is_computed(operand: Operand) -> bool:
    """Whether it has far more elements than any array that it reads."""
    if any(
        not (x.source.is_derived or operand.is_broadcast(x)) and x.source.footprints for x in operand.leaves
    ):
        return False
    once, axes = outline(whole(operand.shape)), range(len(operand.shape))
    stored = (f.reach(axes, once)[1] * f.item_bytes for f in operand.footprints)
    return all(2 * nbytes < operand.size for nbytes in stored) and operand.size > 0
