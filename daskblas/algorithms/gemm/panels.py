"""Streaming an operand through a task, piece by piece. Products of matrices and of vectors both use it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.kernels.backend import Array, Backend, Buffer
from daskblas.operands.expression import Operand
from daskblas.operands.reading import borrow, memory_order, read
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
    axes = np.argsort([axis for i in nesting for axis in groups[i]]).tolist()
    may_borrow = (nb, no, nk) == (0, 1, 1) and not backend.is_device and operand.dtype == dtype
    is_on_device = backend.is_device and operand.is_view_on_device

    def fetch(panel: Panel, buffer: Buffer) -> Array:
        batch, outer, inner = panel
        box, stored = batch + outer + inner, [panel[i] for i in nesting]
        if may_borrow and (lent := borrow(operand, box, inputs)) is not None:
            return lent[None]
        shape, size = g.shape_of(sum(stored, ())), g.size_of(box)
        if is_on_device:
            with buffer.in_place(size) as flat:
                read(operand, box, flat.reshape(shape).transpose(axes), inputs)
        else:
            read(operand, box, buffer.host[:size].reshape(shape).transpose(axes), inputs, lanes)
            flat = buffer.send(size)
        return flat.reshape([g.size_of(part) for part in stored]).transpose(np.argsort(nesting).tolist())

    largest = math.prod(max(map(g.size_of, parts)) for parts in zip(*panels, strict=True))
    buffers = [backend.buffer(largest, dtype) for _ in range(min(1 + ahead, len(panels)))]
    with (
        holding(sum(buffer.host.nbytes for buffer in buffers)),
        prefetched(map(fetch, panels, itertools.cycle(buffers)), ahead) as values,
    ):
        yield values
