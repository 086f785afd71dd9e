"""The element-wise work, slices and transposes at the top of a dask array, over zarr arrays and `Blocks`.

Stored fingerprints of format 1 describe an operand in this form, so it must not see further than it does.
`deep` looks behind the blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import islice
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import getter, getter_inline, getter_nofancy
from dask.blockwise import Blockwise, blockwise_token
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode, TaskRef

from daskblas.core.grid import Grid, grid_of, lengths
from daskblas.kernels.cuda.backend import is_device_array
from daskblas.operands.expression import Leaf, Operand, walk
from daskblas.operands.opened import opened_operand
from daskblas.operands.results import ResultLayer
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.tracing.functions import applied, is_scalar, label_of
from daskblas.operands.tracing.slices import recover_slice

_DEEPEST = 48
_MOST_NODES = 256


def trace(array: da.Array) -> Operand:
    """The operand for an array whose chunk sizes are known."""
    if is_device_array(array._meta):
        layer = array.dask.layers.get(array.name)
        lazy = layer is None or not (_persisted(layer) or _held_on_device(layer))
        return Operand.of(
            Blocks(array.name, grid_of(array.chunks), array.dtype, lazy, array.dask, on_device=True)
        )
    return Tracer(array.dask).operand(array.name, grid_of(array.chunks), array.dtype, 0)


def original(layer: Any) -> Any:
    """The layer as Dask made it, if daskblas has put one in its place that keeps its annotations."""
    return getattr(layer, "original", layer)


def sliced_source(graph: Any, name: str) -> Any:
    """What the layer `name` takes its blocks from, if it is one that `dask.array.from_array` made."""
    layer = original(graph.layers[name])
    if not isinstance(layer, Blockwise) or layer.task.func not in (getter, getter_nofancy, getter_inline):
        return None
    if len(layer.indices) != 2 or not isinstance(layer.io_deps.get(layer.indices[1][0]), ArraySliceDep):
        return None
    source = layer.indices[0][0]
    if isinstance(source, TaskRef):
        source = original(graph.layers.get(source.key, {})).get(source.key)
    return source.value if isinstance(source, DataNode) else source


def literal_blocks(layer: Any) -> bool:
    """Whether the layer holds its blocks as NumPy arrays."""
    return not isinstance(layer, Blockwise | ResultLayer) and all(
        isinstance(v, np.ndarray | np.generic) for v in layer.values()
    )


def _persisted(layer: Any) -> bool:
    return not isinstance(layer, Blockwise | ResultLayer) and all(
        type(v).__name__ == "Future" for v in layer.values()
    )


def _held_on_device(layer: Any) -> bool:
    return not isinstance(layer, Blockwise | ResultLayer) and all(map(is_device_array, layer.values()))


def _computed_leaves(
    operand: Operand, counts: Callable[[Blocks], bool] = lambda blocks: blocks.lazy
) -> set[str]:
    """The arrays of the operand's own size that Dask computes for it."""
    return {
        leaf.source.token
        for leaf in walk(operand.root)
        if isinstance(leaf, Leaf)
        and isinstance(leaf.source, Blocks)
        and counts(leaf.source)
        and not operand.is_broadcast(leaf)
    }


class Tracer:
    def __init__(self, graph: Any) -> None:
        self._graph, self._layers = graph, {name: original(layer) for name, layer in graph.layers.items()}
        self._done: dict[str, Operand] = {}

    def operand(self, name: str, grid: Grid, dtype: np.dtype[Any], depth: int) -> Operand:
        if name not in self._done:
            dtype, layer = dtype.newbyteorder("="), self._layers.get(name)
            shape = lengths(grid)
            found = None
            if layer is not None and depth < _DEEPEST and 0 not in shape:
                found = self._recognised(layer, name, grid, dtype, depth)
            if found is None or (found.shape, found.dtype) != (shape, dtype):
                lazy = layer is None or not self._is_in_memory(layer)
                found = Operand.of(Blocks(name, grid, dtype, lazy, self._graph))
            self._done[name] = found
        return self._done[name]

    def _recognised(
        self, layer: Any, name: str, grid: Grid, dtype: np.dtype[Any], depth: int
    ) -> Operand | None:
        return (self._blockwise if isinstance(layer, Blockwise) else self._rearranged)(
            layer, name, grid, depth
        )

    def _is_in_memory(self, layer: Any) -> bool:
        return literal_blocks(layer) or _persisted(layer)

    def _opened(self, source: Any) -> Operand | None:
        return opened_operand(source)

    def _label(self, function: Any, arity: int, keywords: dict[str, Any]) -> str | None:
        return label_of(function, arity, keywords)

    def _is_worth_keeping(self, operand: Operand) -> bool:
        """With several computed inputs, keeping the one result is cheaper than keeping them all."""
        return len(_computed_leaves(operand)) > 1

    def _child(self, name: Any, depth: int) -> tuple[Operand, Grid] | None:
        facts = getattr(self._layers.get(name), "collection_annotations", None) or {}
        if facts.get("chunk_type") != "numpy.ndarray" or any(map(math.isnan, facts["shape"])):
            return None
        if "topk_aggregate" in name:  # Dask sets its chunks after the layer has noted them
            return None
        grid = grid_of(facts["chunks"])
        return self.operand(name, grid, facts["dtype"], depth + 1), grid

    def _rearranged(self, layer: Any, name: str, grid: Grid, depth: int) -> Operand | None:
        """A rechunk or a slice. Those of computed blocks are left to Dask, which culls them."""
        below = self._graph.dependencies[name]
        if len(below) != 1 or not name.startswith(("rechunk-merge-", "rechunk-p2p-", "getitem-")):
            return None
        [source] = below
        if (child := self._child(source, depth)) is None:
            return None
        operand, source_grid = child
        if name.startswith("rechunk-"):
            return None if _computed_leaves(operand, lambda blocks: True) else operand
        picks = None if _computed_leaves(operand) else recover_slice(layer, name, grid, source, source_grid)
        return None if picks is None else operand.view(picks, lengths(grid))

    def _blockwise(self, layer: Any, name: str, grid: Grid, depth: int) -> Operand | None:
        if (source := sliced_source(self._graph, name)) is not None:
            return self._opened(source)
        task, out = layer.task, layer.output_indices
        by_token = {blockwise_token(i): pair for i, pair in enumerate(layer.indices)}
        if layer.new_axes or not all(isinstance(arg, TaskRef) and arg.key in by_token for arg in task.args):
            return None
        pairs = [by_token[arg.key] for arg in task.args]
        if (axes := _permutation(task.func, task.kwargs, len(out))) is not None:
            # Under map_blocks the same function turns each block where it lies.
            if (
                len(pairs) != 1
                or len(pairs[0][1] or ()) != len(out)
                or tuple(pairs[0][1][i] for i in axes) != out
            ):
                return None
            child = self._child(pairs[0][0], depth)
            return child and child[0].transpose(axes)

        if (label := self._label(task.func, len(pairs), task.kwargs)) is None:
            return None
        args = []
        for value, index in pairs:
            if index is None:
                if not is_scalar(value):
                    return None
                args.append(value)
                continue
            child = self._child(value, depth) if index == out[len(out) - len(index) :] else None
            if child is None or any(
                e not in (mine, (0, 1)) for e, mine in zip(child[1][::-1], grid[::-1], strict=False)
            ):
                return None
            args.append(child[0])
        found = applied(label, task.func, task.kwargs, args, lengths(grid))
        if found is None or any(islice(walk(found.root), _MOST_NODES, None)) or self._is_worth_keeping(found):
            return None
        return found


def _permutation(function: Any, keywords: dict[str, Any], ndim: int) -> list[int] | None:
    if (
        function is np.transpose
        and keywords.keys() == {"axes"}
        and isinstance(keywords["axes"], tuple | list)
    ):
        axes = [int(axis) % ndim for axis in keywords["axes"]]
        return axes if sorted(axes) == list(range(ndim)) else None
    if function is np.swapaxes and keywords.keys() == {"axis1", "axis2"}:
        axes, (i, j) = list(range(ndim)), (keywords["axis1"], keywords["axis2"])
        axes[i], axes[j] = axes[j], axes[i]
        return axes
    return None
