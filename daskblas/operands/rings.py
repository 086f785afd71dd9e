"""Reading one box of an operand after another onto a back end, into buffers that take turns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas._compat.tasks import cpu_count
from daskblas.core import grid as g
from daskblas.core.meter import phase
from daskblas.kernels.backend import Array, Backend
from daskblas.operands.expression import Operand, SourceView
from daskblas.operands.on_device import DeviceExpression
from daskblas.operands.reading import read
from daskblas.operands.source import Inputs
from daskblas.storage.lanes import for_each


class Ring:
    """`count` buffers of `size` elements, which the host fills."""

    def __init__(
        self, operand: Operand, size: int, dtype: np.dtype[Any], count: int, backend: Backend
    ) -> None:
        self.operand, self.backend = operand, backend
        self.buffers = itertools.cycle([backend.buffer(size, dtype) for _ in range(count)])
        self.host_bytes = count * size * dtype.itemsize

    def read(self, box: g.Box, inputs: Inputs, lanes: int) -> Array:
        """operand[box] in C order. It is valid until its buffer's next turn."""
        operand, buffer, size, shape = self.operand, next(self.buffers), g.size_of(box), g.shape_of(box)
        if self.backend.is_device and operand.is_view_on_device:
            with buffer.in_place(size) as flat:
                read(operand, box, flat.reshape(shape), inputs)
            return flat.reshape(shape)
        reader = _read_on_cores if self.backend.is_device else read
        reader(operand, box, buffer.host[:size].reshape(shape), inputs, lanes)
        return buffer.send(size).reshape(shape)


class _EvaluatingRing:
    """The buffers of `ring` are filled on a GPU, from one buffer for each part of the expression."""

    def __init__(self, ring: Ring, expression: DeviceExpression, sizes: Sequence[int]) -> None:
        self._buffers, self._expression = ring.buffers, expression
        pairs = zip(expression.parts, sizes, strict=True)
        self._parts = [Ring(part, size, part.dtype, 1, ring.backend) for part, size in pairs]
        self.host_bytes = sum(part.host_bytes for part in self._parts)

    def read(self, box: g.Box, inputs: Inputs, lanes: int) -> Array:
        parts = [x.read(_box_of(x.operand, box), inputs, lanes) for x in self._parts]
        with phase("device"), next(self._buffers).in_place(g.size_of(box)) as flat:
            self._expression.evaluate(parts, values := flat.reshape(g.shape_of(box)))
        return values


def ring_for(
    operand: Operand, boxes: Sequence[g.Box], dtype: np.dtype[Any], count: int, backend: Backend
) -> Ring | _EvaluatingRing:
    """`count` buffers of `dtype` for any of `boxes`. A GPU evaluates what it can of the operand."""
    ring = Ring(operand, max(map(g.size_of, boxes)), dtype, count, backend)
    expression = DeviceExpression.of(operand) if backend.is_device else None
    if expression is None or (not expression.steps and operand.is_view and operand.dtype == dtype):
        return ring
    sizes = [max(g.size_of(_box_of(part, box)) for box in boxes) for part in expression.parts]
    # A plan has room on the host for the ring, and for a copy of each source that an expression reads.
    others = sum(
        size * part.dtype.itemsize
        for part, size in zip(expression.parts, sizes, strict=True)
        if operand.is_view or not isinstance(part.root, SourceView) or part.root.source.is_derived
    )
    return _EvaluatingRing(ring, expression, sizes) if others <= ring.host_bytes else ring


def _box_of(part: Operand, box: g.Box) -> g.Box:
    return tuple(span if n > 1 else range(1) for span, n in zip(box, part.shape, strict=True))


def _read_on_cores(operand: Operand, box: g.Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
    """A GPU leaves the host's cores idle, so they share even plain copies from a disk or from memory."""
    if operand.is_view and all(x.is_local and not x.is_derived for x in operand.sources):
        pieces, whole = g.clip(operand.pieces, box), g.outline(box)
        if g.count(pieces) > 1 and all(f.cost(pieces) == f.cost(whole) for f in operand.footprints):

            def read_piece(piece: g.Box) -> None:
                read(operand, piece, out[g.within(piece, box)], inputs)

            for_each(read_piece, g.boxes(pieces), min(lanes, cpu_count()))
            return
    read(operand, box, out, inputs, lanes)
