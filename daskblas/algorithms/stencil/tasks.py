"""What the tasks of a stencil do on a worker."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.stencil.plan import HaloPlan, pieces_of
from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import held_bytes
from daskblas.kernels.cuda.stencil import advance
from daskblas.kernels.stencil import Acceleration, Rule, empty_window
from daskblas.operands.expression import Operand
from daskblas.operands.reading import read
from daskblas.operands.source import Inputs
from daskblas.operands.sources.blocks import Blocks
from daskblas.storage.lanes import for_each
from daskblas.storage.scratch import Saved, Scratch

Constants = tuple[NDArray[Any] | None, NDArray[Any] | None]
"""The source and the mask under a window."""


@dataclass(frozen=True, repr=False)
class HaloJob:
    """What all tasks of one run of steps share."""

    rule: Rule
    fields: tuple[Operand, ...]
    source: Operand | None
    fixed: Operand | None
    plan: HaloPlan

    def window(self, tile: Box) -> Box:
        return self.rule.domain.window(tile, self.plan.depth)


class Patch(NamedTuple):
    """A box of all fields, in memory."""

    box: Box
    values: NDArray[Any]
    squares: NDArray[np.float64]
    """For each accelerated step so far, the sum of the squared changes in the box."""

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


def relative(box: Box, outer: Box) -> Box:
    return tuple(range(part.start, part.stop) for part in g.within(box, outer))


def shared_box(first: Box, second: Box) -> Box:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


def read_constants(job: HaloJob, tile: Box, inputs: Inputs) -> Constants:
    window, dtype = job.window(tile), job.rule.dtype
    source, fixed = (
        None if operand is None else empty_window(1, g.shape_of(window), kind, dtype)
        for operand, kind in ((job.source, dtype), (job.fixed, np.dtype(bool)))
    )
    with holding(_nbytes(source, fixed) + held_bytes(inputs)), phase("read"):
        for operand, out in ((job.source, source), (job.fixed, fixed)):
            if operand is not None and out is not None:
                _read_window(job, operand, window, out[0], inputs)
    return source, fixed


def _read_window(job: HaloJob, operand: Operand, window: Box, out: NDArray[Any], inputs: Inputs) -> None:
    for box, place in job.rule.domain.parts(window):
        read(operand, box, out[place], inputs, job.plan.read_lanes)


def _nbytes(*arrays: NDArray[Any] | None) -> int:
    return sum(array.nbytes for array in arrays if array is not None)


def take_pass(
    job: HaloJob,
    tile: Box,
    steps: int,
    acceleration: Acceleration | None,
    constants: Constants,
    inputs: Inputs,
    own: Patch | StoredPatch | None = None,
    *halos: Sequence[Patch] | StoredPatch,
) -> Patch:
    """The tile after `steps` more steps: from the operands, or from its `own` last state and `halos`."""
    window, dtype = job.window(tile), job.rule.dtype
    fields = empty_window(len(job.fields), g.shape_of(window), dtype, dtype)
    patches = [] if own is None else [own]
    for halo in halos:
        patches += [halo] if isinstance(halo, StoredPatch) else halo
    if isinstance(own, StoredPatch):
        # Only this task's neighbours of the last pass read those, and it has waited for them all.
        own.scratch.discard(own.replaces)
    arrived = [patch.values for patch in patches if isinstance(patch, Patch)]
    with holding(_nbytes(fields, *constants, *arrived) + held_bytes(inputs)):
        with phase("read"):
            if own is None:
                for operand, out in zip(job.fields, fields, strict=True):
                    _read_window(job, operand, window, out, inputs)
            else:
                _gather(job, window, patches, fields)
        values, squares = advance(job.rule, tile, window, steps, fields, *constants, acceleration)
    return Patch(tile, values, squares if own is None else np.concatenate([own.squares, squares]))


def _gather(job: HaloJob, window: Box, patches: Sequence[Patch | StoredPatch], out: NDArray[Any]) -> None:
    for box, place in job.rule.domain.parts(window):
        for patch in patches:
            if all(shared := shared_box(box, patch.box)):
                patch.read(shared, out[:, *place][:, *g.within(shared, box)], job.plan.read_lanes)


def cut_halos(patch: Patch, boxes: Sequence[Box]) -> list[Patch]:
    """Copies: a view would keep the whole tile alive."""
    return [Patch(box, patch.values[:, *g.within(box, patch.box)].copy(), np.empty(0)) for box in boxes]


def store_patch(job: HaloJob, scratch: Scratch, before: StoredPatch | None, patch: Patch) -> StoredPatch:
    pieces = pieces_of(patch.box, job.rule.domain, job.plan)
    fields = tuple(dict[Shape, Saved]() for _ in patch.values)
    replaces = tuple(x.name for field in before.fields for x in field.values()) if before else ()

    def put(place: tuple[int, Shape]) -> None:
        field, index = place
        values = patch.values[field][g.within(g.part(pieces, index), g.whole(g.shape_of(patch.box)))]
        fields[field][index] = scratch.put(values, uuid.uuid4().hex)

    with holding(patch.values.nbytes), phase("write"):
        scratch.check_visible()
        places = itertools.product(range(len(fields)), g.indices(pieces))
        for_each(put, places, 1 if scratch.folder.is_local else job.plan.write_lanes)
    return StoredPatch(patch.box, patch.squares, scratch, pieces, fields, replaces)


def only_field(patch: Patch) -> NDArray[Any]:
    return patch.values[0]
