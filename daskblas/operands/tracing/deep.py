"""What lies behind the `Blocks` of a traced operand: joins, masks, reshapes, reductions and files."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.array.chunk import astype

from daskblas.core import grid as g
from daskblas.core.grid import Grid, Shape
from daskblas.operands.expression import Leaf, Operand, Pick, Scalar
from daskblas.operands.opened import opened_operand
from daskblas.operands.results import recipe_in
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.counting import Counting
from daskblas.operands.sources.gathered import reshaped, taken
from daskblas.operands.sources.joined import Joined
from daskblas.operands.sources.reduced import Reduced
from daskblas.operands.sources.replayed import Replayed
from daskblas.operands.sources.thin import thin_product
from daskblas.operands.tracing import moves
from daskblas.operands.tracing.functions import applied, is_scalar, label_of
from daskblas.operands.tracing.moves import function_name, is_named
from daskblas.operands.tracing.pure import replayed
from daskblas.operands.tracing.reductions import recover_reduction, suits
from daskblas.operands.tracing.slices import recover_slice
from daskblas.operands.tracing.surface import Tracer, literal_blocks

_MOST_READS = 128  # an expression that uses its parts again and again would read them as often
_BROADCAST_CONSTANT = "dask.array.wrap._broadcast_trick_inner"
_CONSTANTS = np.ones_like, np.zeros_like, np.full_like


def expansion_of(blocks: Blocks) -> Operand | None:
    """The same values as an expression that tasks can evaluate, if there is one."""
    if "expansion" not in blocks.__dict__:
        found = None
        if blocks.lazy and not blocks.on_device and blocks.graph is not None:
            found = _DeepTracer(blocks.graph).operand(blocks.token, blocks.grid, blocks.dtype, 0)
        blocks.__dict__["expansion"] = None if found is None or blocks in found.sources else found
    return blocks.__dict__["expansion"]


def _is_opaque(operand: Operand) -> bool:
    """Whether part of it is computed by Dask, with functions of which nothing is known."""
    return any(x.lazy and x.graph is not None and recipe_in(x.graph, x.token) is None for x in operand.blocks)


def may_belie(operand: Operand) -> bool:
    """Whether its blocks may be other than it claims, as those that Dask makes only to reduce them are."""
    return _is_opaque(operand) or (
        isinstance(operand.root, Leaf) and isinstance(operand.root.source, Replayed)
    )


def cast(operand: Operand, dtype: np.dtype[Any]) -> Operand | None:
    keywords = {"astype_dtype": dtype}
    label = label_of(astype, 1, keywords)
    return (
        operand if operand.dtype == dtype else applied(str(label), astype, keywords, [operand], operand.shape)
    )


class _DeepTracer(Tracer):
    def _recognised(
        self, layer: Any, name: str, grid: Grid, dtype: np.dtype[Any], depth: int
    ) -> Operand | None:
        if (recipe := recipe_in(self._graph, name)) is not None:
            return recipe.as_operand() if getattr(recipe, "as_operand", None) else None
        if dtype.kind not in "biufc" or self._is_in_memory(layer):
            return None
        found = None
        with suppress(LookupError, TypeError, AttributeError):  # a release of Dask may lay its tasks out anew
            found = self._structure(layer, name, grid, dtype, depth)
        if found is None or (found.shape, found.dtype) != (g.lengths(grid), dtype):
            source = replayed(
                self._layers, self._graph.dependencies, name, grid, dtype, partial(self._known, depth)
            )
            found = None if source is None else Operand.of(source)
        return None if found is None or _reads(found) > _MOST_READS else found

    def _known(self, depth: int, name: str) -> tuple[Operand, Grid] | None:
        """An array whose blocks are certain to be what it claims, as Dask's own intermediates are not."""
        if (child := self._child(name, depth)) is None:
            return None
        if literal_blocks(layer := self._layers[name]):
            shapes = (
                (np.shape(layer[name, *i]), g.shape_of(g.part(child[1], i))) for i in g.indices(child[1])
            )
            return child if all(real == claimed for real, claimed in shapes) else None
        is_replayed = any(isinstance(leaf.source, Replayed) for leaf in child[0].leaves)
        return None if is_replayed or _is_opaque(child[0]) else child

    def _structure(
        self, layer: Any, name: str, grid: Grid, dtype: np.dtype[Any], depth: int
    ) -> Operand | None:
        if hasattr(layer, "task"):
            return self._blockwise(layer, name, grid, depth) or self._special(layer, grid, dtype, depth)
        if is_named(name, "concatenate", "stack"):
            return self._joined(layer, name, grid, dtype, depth)
        if is_named(name, "eye"):
            return _identity(moves.recover_eye(layer, name, grid), g.lengths(grid), dtype)
        if reduction := recover_reduction(self._layers, self._graph.dependencies, name, dtype):
            return self._reduced(*reduction, Blocks(name, grid, dtype, True, self._graph), depth)
        if len(below := self._graph.dependencies[name]) != 1:
            return None
        [source] = below
        if not name.startswith(("rechunk-", "getitem-", "shuffle-", "reshape-", "broadcast_to-")):
            return None
        if (child := self._child(source, depth)) is None:
            return None
        operand, source_grid = child
        if name.startswith(("rechunk-merge-", "rechunk-p2p-")):
            return operand
        if is_named(name, "broadcast_to"):
            return operand.broadcast_to(g.lengths(grid))
        if is_named(name, "reshape"):
            return (
                reshaped(operand, g.lengths(grid))
                if moves.is_reshape(layer, name, grid, source, source_grid)
                else None
            )
        if not is_named(name, "getitem", "shuffle"):
            return None
        if take := moves.recover_take(layer, name, grid, source, source_grid):
            return taken(operand.view(*take[:2]), *take[2:])
        picks = recover_slice(layer, name, grid, source, source_grid)
        return None if picks is None else operand.view(picks, g.lengths(grid))

    def _opened(self, source: Any) -> Operand | None:
        return opened_operand(source, files=True)

    def _label(self, function: Any, arity: int, keywords: dict[str, Any]) -> str | None:
        if function_name(function) == "dask.array.reductions._sqrt":
            function = np.sqrt
        return super()._label(function, arity, keywords)

    def _is_worth_keeping(self, operand: Operand) -> bool:
        return False

    def _special(self, layer: Any, grid: Grid, dtype: np.dtype[Any], depth: int) -> Operand | None:
        """A constant, an outer product or a thin one."""
        function, keywords = layer.task.func, layer.task.kwargs
        inner = getattr(function, "func", None)
        if inner is not None and function_name(getattr(inner, "func", None)) == _BROADCAST_CONSTANT:
            if inner.args[0] not in _CONSTANTS or not is_scalar(function.keywords.get("fill_value")):
                return None
            return Operand(Scalar.of(np.array(function((), **keywords), dtype)), g.lengths(grid), dtype)
        is_outer = function is np.outer
        if (
            not (is_outer or function_name(function).startswith("dask.array.routines._"))
            or len(layer.indices) != 2
        ):
            return None
        ((left, i), (right, j)), out = layer.indices, layer.output_indices
        if is_outer:
            is_product = (i, j) == (out[:1], out[1:]) and len(out) == 2
        else:
            is_plain = function.__name__ == "_matmul" or (function.__name__, keywords.get("axes")) == (
                "_tensordot",
                ((1,), (0,)),
            )
            is_product = is_plain and (i, j) == (out[:2], out[1:]) and len(out) == 3 and grid[1] == (0, 1)
        if (
            not is_product
            or (a := self._child(left, depth)) is None
            or (b := self._child(right, depth)) is None
        ):
            return None
        if is_outer:
            sides = [x.view([Pick(axis)], g.lengths(grid)) for axis, (x, _) in enumerate((a, b))]
            return applied("numpy.multiply", np.multiply, {}, sides, g.lengths(grid))
        product = thin_product(a[0], b[0].transpose((1, 0)), dtype)
        return product and product.view([Pick(0), Pick(2)], g.lengths(grid))

    def _joined(self, layer: Any, name: str, grid: Grid, dtype: np.dtype[Any], depth: int) -> Operand | None:
        stacks = is_named(name, "stack")
        if (
            found := (moves.recover_stack if stacks else moves.recover_concatenation)(layer, name, grid)
        ) is None:
            return None
        (axis, names), parts = found, []
        for below in names:
            if (child := self._child(below, depth)) is None or child[0].dtype != dtype:
                return None
            part = child[0]
            if stacks:
                picks = [Pick(i + (i >= axis)) for i in range(len(part.shape))]
                part = part.view(picks, (*part.shape[:axis], 1, *part.shape[axis:]))
            if part.size:
                parts.append(part)
        return parts[0] if len(parts) == 1 else Operand.of(Joined(tuple(parts), axis))

    def _reduced(self, name: str, reduction: Any, keepdims: bool, own: Blocks, depth: int) -> Operand | None:
        if (
            (child := self._child(name, depth)) is None
            or not child[0].size
            or not suits(reduction, child[0].dtype)
        ):
            return None
        operand, dtype = child[0], reduction.dtype
        # The terms of one of Dask's own products are no array of the user's, and are not worth a digest each.
        if (
            name.startswith(("matmul-", "tensordot-", "chunk_einsum-"))
            and name in (x.token for x in operand.blocks)
            and not recipe_in(self._graph, name)
        ):
            return None
        count = math.prod(operand.shape[axis] for axis in reduction.axes)
        kept = [axis for axis in range(len(operand.shape)) if keepdims or axis not in reduction.axes]
        if count == 1 and reduction.kind == "sum" and not (reduction.skips_nan or may_belie(operand)):
            return cast(operand.transpose(kept), dtype)
        shape = tuple(1 if axis in reduction.axes else n for axis, n in enumerate(operand.shape))
        by_dask = Operand.of(own).view([Pick(axis) for axis in kept], shape)
        # Allele counts, for one, are summed in 64 bits but need far fewer.
        if reduction.kind == "sum" and dtype.kind in "iu" and operand.dtype.kind in "biu":
            is_narrow = operand.dtype.itemsize == 1 and count <= 128 and dtype.itemsize > 2
            if is_narrow and (dtype.kind == "i" or operand.dtype.kind != "i"):
                reduction = replace(reduction, dtype=np.dtype(np.int16))
        source = Reduced(operand, reduction, cast(by_dask, reduction.dtype))
        return cast(Operand.of(source).transpose(kept), dtype)


def _identity(diagonal: int | None, shape: Shape, dtype: np.dtype[Any]) -> Operand | None:
    if diagonal is None:
        return None
    numbers = Operand.of(Counting(sum(shape) + abs(diagonal)))
    sides = [numbers.view([Pick(axis, max(0, k))], shape) for axis, k in enumerate((diagonal, -diagonal))]
    ones = applied("numpy.equal", np.equal, {}, sides, shape)
    return ones and cast(ones, dtype)


def _reads(operand: Operand) -> int:
    """How many boxes of sources reading one box reads. The parts of a join take turns."""
    if "reads" not in operand.__dict__:
        counts = [
            (max if isinstance(leaf.source, Joined) else sum)([1, *map(_reads, leaf.source.operands)])
            for leaf in operand.leaves
        ]
        joins = (len(x.source.footprints) for x in operand.leaves if isinstance(x.source, Joined))
        operand.__dict__["reads"] = max([sum(counts), *joins])
    return operand.__dict__["reads"]
