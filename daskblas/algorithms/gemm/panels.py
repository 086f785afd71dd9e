"""Streaming an operand through a task, piece by piece. Products of matrices and of vectors both use it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.kernels.backend import Array, Backend
from daskblas.operands.expression import Operand
from daskblas.operands.reading import borrow, memory_order
from daskblas.operands.rings import ring_for
from daskblas.operands.source import Inputs
from daskblas.storage.lanes import prefetched

Panel = tuple[g.Box, g.Box, g.Box]
"""A box of an operand, as its parts along the batch, outer and inner axes."""


@contextmanager
def read_panels(
    operand: Operand,
    panels: Sequence[Panel],
    dtype: np.dtype[Any],
    inputs: Inputs,
    backend: Backend,
    lanes: int,
    ahead: int,
    by_rows: bool = False,
    interleaved: bool = False,
) -> Iterator[Iterator[Array]]:
    """The values of `panels` on `backend`, each as a stack of matrices of shape (batch, outer, inner).

    A thread reads `ahead` panels in advance, into a ring of buffers, so a panel is valid only until the
    next is asked for. Unless `by_rows`, a buffer has the source's own memory order, and chunks land in it
    without being transposed. A panel that lies within a block in memory is not copied at all.
    The matrices of a stack follow each other, unless they may be `interleaved` as in the source.
    """
    order, (nb, no, nk) = memory_order(operand), map(len, panels[0])
    by_rows = by_rows or not order or order[-1] >= nb + no
    groups = range(nb), range(nb, nb + no), range(nb + no, nb + no + nk)
    nesting = [0, 1, 2] if by_rows else [0, 2, 1]
    if interleaved:
        nesting.sort(key=lambda i: max(map(order.index, groups[i]), default=-1))
    axes = [axis for i in nesting for axis in groups[i]]
    boxes = [sum((panel[i] for i in nesting), ()) for panel in panels]
    may_borrow = (nb, no, nk) == (0, 1, 1) and not backend.is_device and operand.dtype == dtype
    ring = ring_for(operand.transpose(axes), boxes, dtype, min(1 + ahead, len(panels)), backend)

    def fetch(panel: Panel, box: g.Box) -> Array:
        if may_borrow and (lent := borrow(operand, sum(panel, ()), inputs)) is not None:
            return lent[None]
        values = ring.read(box, inputs, lanes).reshape([g.size_of(panel[i]) for i in nesting])
        return values.transpose(np.argsort(nesting).tolist())

    with holding(ring.host_bytes), prefetched(map(fetch, panels, boxes), ahead) as values:
        yield values
