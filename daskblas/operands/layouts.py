"""An operand in the planner's terms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from daskblas.core.grid import outline, whole
from daskblas.core.layout import Layout
from daskblas.operands.expression import Apply, Leaf, Operand


def layout_of(operand: Operand, name: str, into: np.dtype[Any] | None = None) -> Layout:
    """`into` is the dtype of the buffers that it will be read into, if that is known."""
    leaves, direct = operand.leaves, in_place(operand, into)
    if direct is not None and not direct.source.is_derived:
        direct = None  # the memory that is planned for these has a say in stored fingerprints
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


def in_place(operand: Operand, dtype: np.dtype[Any] | None) -> Leaf | None:
    """A leaf that can be read into a destination of `dtype`, and be worked on there."""
    fitting = (x for x in operand.leaves if dtype is not None and x.dtype == dtype)
    return max((x for x in fitting if not operand.is_broadcast(x)), key=_is_derived, default=None)


def _is_derived(leaf: Leaf) -> bool:
    return leaf.source.is_derived


def _is_computed(operand: Operand) -> bool:
    """Whether it has far more elements than any array that it reads."""
    if any(
        f
        for x in operand.leaves
        if not (x.source.is_derived or operand.is_broadcast(x))
        for f in x.source.footprints
    ):
        return False
    once, axes = outline(whole(operand.shape)), range(len(operand.shape))
    return (
        all(2 * f.reach(axes, once)[1] * f.item_bytes < operand.size for f in operand.footprints)
        and operand.size > 0
    )
