"""The first look at a dask array: element-wise work, slices and transposes, over zarr arrays and `Blocks`.

Stored fingerprints describe an operand as these rules see it, so they must never see more or less than
they do. That is why `deep`, which looks behind the blocks, is a second set of rules. New ones go there.
"""

from __future__ import annotations

from dataclasses import replace

import dask.array as da

from daskblas._compat.dask import BLOCKWISE, is_instance
from daskblas.core.grid import grid_of
from daskblas.kernels.cuda.backend import is_device_array
from daskblas.operands.expression import Operand
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.tracing.blockwise import elementwise, opened, transposed
from daskblas.operands.tracing.moves import RECHUNKS
from daskblas.operands.tracing.slices import sliced
from daskblas.operands.tracing.tracer import GraphArray, holds_only, is_persisted, trace_with


def trace(array: da.Array) -> Operand:
    """The operand for an array whose chunk sizes are known."""
    top = Blocks(array.name, grid_of(array.chunks), array.dtype, True, array.dask)
    if not is_device_array(array._meta):
        return trace_with(_recognise, top)
    is_held = is_persisted(top.layer) or holds_only(top.layer, is_device_array)
    return Operand.of(replace(top, lazy=not is_held, on_device=True))


def _recognise(x: GraphArray) -> Operand | None:
    if is_instance(x.layer, BLOCKWISE):
        return opened(x, files=False) or transposed(x) or _elementwise(x)
    # Rechunks and slices of blocks are left to Dask, which culls them.
    if not x.name.startswith((*RECHUNKS, "getitem-")) or (below := x.only_input()) is None:
        return None
    blocks = _full_size_blocks(below.operand)
    if x.name.startswith(RECHUNKS):
        return None if blocks else below.operand
    return None if any(source.lazy for source in blocks) else sliced(x, below)


def _elementwise(x: GraphArray) -> Operand | None:
    """With several inputs that Dask computes, keeping the one result is cheaper than keeping them all."""
    found = elementwise(x, x.layer.task.func)
    return found if found and sum(source.lazy for source in _full_size_blocks(found)) <= 1 else None


def _full_size_blocks(operand: Operand) -> set[Blocks]:
    return {x.source for x in operand.leaves if isinstance(x.source, Blocks) and not operand.is_broadcast(x)}
