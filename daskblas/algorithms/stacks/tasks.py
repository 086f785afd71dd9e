"""What a task does with its box of a stack."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from daskblas.cluster.notices import warn_user
from daskblas.core import grid as g
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.errors import LinAlgError
from daskblas.kernels.backend import HOST
from daskblas.operands.expression import Operand
from daskblas.operands.reading import values_of
from daskblas.operands.source import Inputs, Namer

Kernel = Callable[..., tuple[Any, ...]]
"""Gives all results for arrays whose leading axes broadcast, and changes none of those. Its name is part of
stored fingerprints. If it has the parameter `warn`, it gets a `Warn`."""
Warn = Callable[[Any, str], None]
"""Takes a mask of the matrices of which the user must be told, and what to say."""
_WORK_COPIES = 4  # of a matrix and its results, in double precision; an SVD takes most


@dataclass(frozen=True, eq=False)
class StackCall:
    """kernel(**operands, **options). The operands all have the leading axes, of length 1 if broadcast."""

    routine: str
    kernel: Kernel
    stack: g.Shape
    operands: Mapping[str, Operand]
    dtypes: Mapping[str, np.dtype[Any]]
    """In which the kernel gets the operands."""
    options: Mapping[str, Any]
    results: tuple[tuple[g.Shape, np.dtype[Any]], ...]
    """Their shapes for one matrix, and their dtypes."""
    flops: int
    """For one matrix."""
    workspace: int | None = None
    """`work_bytes`, for a kernel that goes through its matrices in slabs of its own."""

    def describe(self, name_of: Namer) -> list[Any]:
        operands = [[name, x.describe(name_of)] for name, x in self.operands.items()]
        options = [[name, getattr(x, "__name__", repr(x))] for name, x in sorted(self.options.items())]
        return ["stack", self.kernel.__name__, operands, options]

    @property
    def work_bytes(self) -> int:
        """What the kernel takes for each matrix."""
        shapes = [x.shape[len(self.stack) :] for x in self.operands.values()] + [x for x, _ in self.results]
        return self.workspace or (
            _WORK_COPIES * sum(map(math.prod, shapes)) * np.result_type(float, *self.dtypes.values()).itemsize
        )


def box_of(box: g.Box, shape: g.Shape) -> g.Box:
    """The part of an operand that a box of the stack needs."""
    return tuple(box[i] if i < len(box) and n > 1 else range(n) for i, n in enumerate(shape))


def run_on_box(
    call: StackCall, box: g.Box, slab: int, lanes: int, inputs: Inputs
) -> tuple[NDArray[Any], ...]:
    shape, doubts = g.shape_of(box), dict[str, g.Shape]()
    with phase("read"):
        arrays = {
            name: values_of(x, box_of(box, x.shape), inputs, lanes) for name, x in call.operands.items()
        }
    results = tuple(np.empty(shape + own, dtype) for own, dtype in call.results)
    warns = "warn" in inspect.signature(call.kernel).parameters

    def note(part: g.Box, mask: Any, text: str) -> None:
        if not doubts and np.any(mask):
            first = np.argwhere(np.broadcast_to(mask, g.shape_of(part)))[0]
            doubts[text] = tuple(span[own[i]] for span, own, i in zip(box, part, first, strict=True))

    def fill(part: g.Box) -> bool:
        """Whether it has succeeded. It raises only for a single matrix, which can be named."""
        given = {
            name: x[g.within(box_of(part, x.shape), g.whole(x.shape))].astype(call.dtypes[name], copy=False)
            for name, x in arrays.items()
        }
        try:
            found = call.kernel(**given, **call.options, **({"warn": partial(note, part)} if warns else {}))
        except np.linalg.LinAlgError as error:
            if g.size_of(part) == 1:
                place = tuple(span[own[0]] for span, own in zip(box, part, strict=True))
                raise LinAlgError(_about(place, str(error))) from None
            return False
        for out, values in zip(results, found, strict=True):
            out[g.within(part, g.whole(shape))] = values
        return True

    nbytes = sum(x.nbytes for x in (*arrays.values(), *results)) + held_bytes(inputs) + slab * call.work_bytes
    with holding(nbytes), HOST.working(g.size_of(box) * call.flops), np.errstate(all="ignore"):
        waiting = list(g.boxes(g.regular_grid(shape, g.halve(shape, slab))))[::-1]
        while waiting:
            if not fill(part := waiting.pop()):
                waiting += list(g.boxes(g.refine(g.outline(part), g.size_of(part) - 1)))[::-1]
    for text, place in doubts.items():
        warn_user(_about(place, text), LinAlgWarning)
    return results


def _about(place: g.Shape, text: str) -> str:
    return f"{text} (matrix {list(place)} of the stack)"
