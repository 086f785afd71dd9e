"""The second look: what lies behind the `Blocks` that `surface` leaves, such as joins, masks and reductions.

A layer that no rule knows may still be pure, so that a task can run Dask's own tasks for it: see `pure`.
"""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np

from daskblas._compat.dask import BLOCKWISE, is_instance
from daskblas.operands.expression import Operand
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.joined import Joined
from daskblas.operands.tracing import moves
from daskblas.operands.tracing.blockwise import constant, elementwise, opened, product, transposed
from daskblas.operands.tracing.pure import replayed
from daskblas.operands.tracing.reductions import reduced
from daskblas.operands.tracing.sparse import made_dense, sparse_in_memory
from daskblas.operands.tracing.tracer import GraphArray, LayerRule, function_name, is_in_memory, trace_with

_MOST_READS = 128  # an expression that uses its parts again and again would read them as often
_RULES: dict[str, LayerRule] = {
    "broadcast_to": moves.broadcast,
    "concatenate": moves.concatenated,
    "eye": moves.identity,
    "getitem": moves.indexed,
    "reshape": moves.reshape,
    "shuffle": moves.indexed,
    "stack": moves.stacked,
}
"""By the name that Dask gives a layer, less its hash."""


def expansion_of(blocks: Blocks) -> Operand | None:
    """The same values as an expression that tasks can evaluate, if there is one."""
    if "expansion" not in blocks.__dict__:
        may_look = blocks.lazy and not blocks.on_device and blocks.graph is not None
        found = trace_with(_recognise, blocks, sees_sparse=True) if may_look else None
        blocks.__dict__["expansion"] = None if found is None or blocks in found.sources else found
    return blocks.__dict__["expansion"]


def _recognise(x: GraphArray) -> Operand | None:
    if (recipe := getattr(x.layer, "recipe", None)) is not None:
        return recipe.as_operand() if getattr(recipe, "as_operand", None) else None
    if x.dtype.kind not in "biufc" or is_in_memory(x.layer):
        return None
    found = None
    with suppress(LookupError, TypeError, AttributeError):  # a release of Dask may lay its tasks out anew
        found = x.matching(_by_rule(x))
    found = found or replayed(x)
    return None if found is None or _reads(found) > _MOST_READS else found


def _by_rule(x: GraphArray) -> Operand | None:
    if is_instance(x.layer, BLOCKWISE):
        function = x.layer.task.func
        function = np.sqrt if function_name(function) == "dask.array.reductions._sqrt" else function
        if found := made_dense(x) or sparse_in_memory(x):
            return found
        return opened(x, files=True) or transposed(x) or elementwise(x, function) or constant(x) or product(x)
    if (match := re.fullmatch(r"(\w+)-[0-9a-f]{32}", x.name)) and match[1] in _RULES:
        return _RULES[match[1]](x)
    return reduced(x) if "-aggregate-" in x.name else moves.rechunked(x)


def _reads(operand: Operand) -> int:
    """How many boxes of sources reading one box reads. Of the parts of a join, it reads one at a time."""
    if "reads" not in operand.__dict__:
        counts = [
            (max if isinstance(leaf.source, Joined) else sum)([1, *map(_reads, leaf.source.operands)])
            for leaf in operand.leaves
        ]
        joins = (len(x.source.footprints) for x in operand.leaves if isinstance(x.source, Joined))
        operand.__dict__["reads"] = max([sum(counts), *joins])
    return operand.__dict__["reads"]
