"""What the tasks of a stencil do on a worker."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.stencil.plan import HaloPlan, relative, shared_box
from daskblas.algorithms.stencil.steps import StencilSteps
from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.stencil import empty_window
from daskblas.operands.reading import read
from daskblas.operands.source import Inputs
from daskblas.operands.sources.blocks import Blocks
from daskblas.storage.lanes import for_each
from daskblas.storage.scratch import Saved, Scratch

Constants = tuple[NDArray[Any] | None, NDArray[Any] | None]
"""The source and the mask under a window."""


class Patch(NamedTuple):
    """A box of all fields, in memory."""

    box: Box
    values: NDArray[Any]
    squares: NDArray[np.float64]
    """For each extrapolated step so far, the sum of the squared changes in the box."""

    def read(self, box: Box, out: NDArray[Any], lanes: int) -> None:
        out[...] = self.values[:, *g.within(box, self.box)]


@dataclass(frozen=True, repr=False)
class StoredPatch:
    """A tile in scratch. Each attempt at a task draws its own `name`, so no object is written twice."""

    box: Box
    squares: NDArray[np.float64]
    scratch: Scratch
    pieces: Grid
    fields: tuple[dict[Shape, Saved], ...]
    replaces: tuple[str, ...]
    """The objects of this tile from the pass before."""

    def read(self, box: Box, out: NDArray[Any], lanes: int) -> None:
        blocks = Blocks("patch", self.pieces, out.dtype, lazy=False, staged_as="patch")
        for field, saved in enumerate(self.fields):
            blocks.read(relative(box, self.box), out[field], {"patch": saved}, lanes)


def read_constants(steps: StencilSteps, plan: HaloPlan, tile: Box, inputs: Inputs) -> Constants:
    window = steps.rule.domain.window(tile, plan.depth)
    source, fixed = (
        None if operand is None else empty_window(1, g.shape_of(window), kind, steps.dtype)
        for operand, kind in ((steps.source, steps.dtype), (steps.fixed, np.dtype(bool)))
    )
    with holding(_nbytes(source, fixed) + held_bytes(inputs)), phase("read"):
        for operand, out in ((steps.source, source), (steps.fixed, fixed)):
            if operand is not None and out is not None:
                for box, place in steps.rule.domain.parts(window):
                    read(operand, box, out[0][place], inputs, plan.read_lanes)
    return source, fixed


def _nbytes(*arrays: NDArray[Any] | None) -> int:
    return sum(array.nbytes for array in arrays if array is not None)


def take_pass(
    steps: StencilSteps, plan: HaloPlan, tile: Box, constants: Constants, inputs: Inputs, *before: Any
) -> Patch:
    """The tile after `steps`. The first pass starts from the operands, and the others from `before`.

    That is the tile itself and its neighbours, each as a `Patch`, a list of them, or a `StoredPatch`.
    """
    rule, window = steps.rule, steps.rule.domain.window(tile, plan.depth)
    fields = empty_window(len(steps.fields), g.shape_of(window), rule.dtype, rule.dtype)
    patches = [patch for x in before for patch in (x if isinstance(x, list) else [x])]
    if patches and isinstance(own := patches[0], StoredPatch):
        # Only this task's neighbours of the last pass read those, and it has waited for them all.
        own.scratch.discard(own.replaces)
    arrived = [patch.values for patch in patches if isinstance(patch, Patch)]
    with holding(_nbytes(fields, *constants, *arrived) + held_bytes(inputs)):
        with phase("read"):
            for box, place in rule.domain.parts(window):
                out = fields[:, *place]
                for field, operand in enumerate(() if patches else steps.fields):
                    read(operand, box, out[field], inputs, plan.read_lanes)
                for patch in patches:
                    if all(shared := shared_box(box, patch.box)):
                        patch.read(shared, out[:, *g.within(shared, box)], plan.read_lanes)
        sweep = current_backend().sweep
        values, squares = sweep(rule, tile, window, steps.count, fields, *constants, steps.extrapolation)
    return Patch(tile, values, np.concatenate([patches[0].squares, squares]) if patches else squares)


def cut_halos(patch: Patch, boxes: Sequence[Box]) -> list[Patch]:
    """Copies: a view would keep the whole tile alive."""
    return [Patch(box, patch.values[:, *g.within(box, patch.box)].copy(), np.empty(0)) for box in boxes]


def store_patch(
    scratch: Scratch, pieces: Grid, lanes: int, before: StoredPatch | None, patch: Patch
) -> StoredPatch:
    fields = tuple(dict[Shape, Saved]() for _ in patch.values)
    replaces = tuple(x.name for field in before.fields for x in field.values()) if before else ()

    def put(place: tuple[int, Shape]) -> None:
        field, index = place
        values = patch.values[field][g.within(g.part(pieces, index), g.whole(g.shape_of(patch.box)))]
        fields[field][index] = scratch.put(values, uuid.uuid4().hex)

    with holding(patch.values.nbytes), phase("write"):
        scratch.check_visible()
        places = itertools.product(range(len(fields)), g.indices(pieces))
        for_each(put, places, 1 if scratch.folder.is_local else lanes)
    return StoredPatch(patch.box, patch.squares, scratch, pieces, fields, replaces)


def only_field(patch: Patch) -> NDArray[Any]:
    return patch.values[0]
