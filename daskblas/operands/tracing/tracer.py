"""The walk down a dask array's graph, and the view of one layer that a rule gets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from daskblas._compat.dask import BLOCKWISE, is_instance
from daskblas.core.grid import Grid, Shape, grid_of, lengths
from daskblas.operands.expression import Operand
from daskblas.operands.results import ResultLayer
from daskblas.operands.sources.blocks import Blocks, layer_of
from daskblas.operands.sparse.blocks import sparse_blocks

LayerRule = Callable[["GraphArray"], Operand | None]
_DEEPEST = 48  # layers
_SPARSE = "scipy.sparse.", "sparse."


class Traced(NamedTuple):
    """An array that a layer reads: its name in the graph, Dask's chunks of it, and its operand."""

    name: str
    grid: Grid
    operand: Operand


@dataclass(frozen=True)
class GraphArray:
    """The array `name` in a Dask graph, whose blocks the tasks of `layer` make."""

    graph: Any
    name: str
    layer: Any
    grid: Grid
    dtype: np.dtype[Any]
    rule: LayerRule
    depth: int = 0
    traced: dict[str, Operand] = field(default_factory=dict)
    """By name, the arrays that this walk has finished."""
    sees_sparse: bool = False
    """Whether the walk goes on into arrays with sparse blocks. Their operations then mean what NumPy's do."""

    @property
    def shape(self) -> Shape:
        return lengths(self.grid)

    @property
    def first_task(self) -> Any:
        return self.layer.get((self.name, *[0] * len(self.grid)))

    def tasks_along(self, axis: int) -> Iterator[Any]:
        """The tasks of one line of blocks, from the first block on. Reading all of them would be slow."""
        for position in range(len(self.grid[axis]) - 1):
            yield self.layer.get((self.name, *(position * (i == axis) for i in range(len(self.grid)))))

    def input(self, name: Any) -> Traced | None:
        """Trace another array of the graph; None unless it has plain blocks of known sizes."""
        layer = layer_of(self.graph, name)
        notes = getattr(layer, "collection_annotations", None) or {}
        kind = notes.get("chunk_type", "")
        is_plain = kind == "numpy.ndarray" or (
            self.sees_sparse and kind.startswith((*_SPARSE, "numpy.matrix"))
        )
        if not is_plain or any(map(math.isnan, notes["shape"])):
            return None
        if "topk_aggregate" in name:  # Dask sets its chunks after the layer has noted them
            return None
        grid, dtype = grid_of(notes["chunks"]), notes["dtype"].newbyteorder("=")
        below = replace(self, name=name, layer=layer, grid=grid, dtype=dtype, depth=self.depth + 1)
        return Traced(name, grid, below.trace())

    def only_input(self) -> Traced | None:
        names = self.graph.dependencies[self.name]
        return self.input(*names) if len(names) == 1 else None

    def matching(self, found: Operand | None) -> Operand | None:
        """`found`, if it has this array's shape and dtype."""
        return found if found and (found.shape, found.dtype) == (self.shape, self.dtype) else None

    def as_dense_blocks(self) -> Blocks:
        return Blocks(self.name, self.grid, self.dtype, not is_in_memory(self.layer), self.graph)

    def as_blocks(self) -> Operand:
        kind = (getattr(self.layer, "collection_annotations", None) or {}).get("chunk_type", "")
        if self.sees_sparse and kind.startswith(_SPARSE):
            return sparse_blocks(self.as_dense_blocks(), kind)
        return Operand.of(self.as_dense_blocks())

    def trace(self) -> Operand:
        if self.name not in self.traced:
            may_look = self.layer is not None and self.depth < _DEEPEST and 0 not in self.shape
            self.traced[self.name] = self.matching(self.rule(self) if may_look else None) or self.as_blocks()
        return self.traced[self.name]


def trace_with(rule: LayerRule, top: Blocks, sees_sparse: bool = False) -> Operand:
    dtype = top.dtype.newbyteorder("=")
    return GraphArray(top.graph, top.token, top.layer, top.grid, dtype, rule, sees_sparse=sees_sparse).trace()


def function_name(function: Any) -> str:
    return f"{getattr(function, '__module__', None)}.{getattr(function, '__name__', None)}"


def holds_only(layer: Any, test: Callable[[Any], bool]) -> bool:
    """Whether every value of the layer passes `test`. Layers that build their tasks on demand never do."""
    is_on_demand = layer is None or isinstance(layer, ResultLayer) or is_instance(layer, BLOCKWISE)
    return not is_on_demand and all(map(test, layer.values()))


def is_literal(layer: Any) -> bool:
    """Whether the layer holds its blocks as NumPy arrays."""
    return holds_only(layer, lambda value: isinstance(value, np.ndarray | np.generic))


def is_persisted(layer: Any) -> bool:
    return holds_only(layer, lambda value: type(value).__name__ == "Future")


def is_in_memory(layer: Any) -> bool:
    return is_literal(layer) or is_persisted(layer)
