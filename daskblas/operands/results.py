"""Lazy results: dask arrays that carry the recipe by which they can be planned again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Protocol

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from daskblas.core.summary import OperandPlan
from daskblas.kernels.cuda.backend import is_device_array, on_device
from daskblas.operands.expression import Operand
from daskblas.operands.source import Namer


class Described(Protocol):
    """A computation whose values follow from its description."""

    @property
    def operands(self) -> tuple[Operand, ...]: ...

    def describe(self, name_of: Namer) -> list[Any]: ...


class ResultLayer(MaterializedLayer):
    """daskblas's tasks. The recipe and the summary of the plan stay on the client."""

    recipe: Any = None
    algorithm: str | None = None
    lower_bounds: Mapping[Any, int] = MappingProxyType({})
    uses_scratch = False
    scratch: Any = None
    """The scratch of its tasks, if they use it or leave anything in it for a rerun."""
    resumes = False
    """Whether a rerun can go on from what its tasks leave in `scratch`."""
    witnesses: tuple[Any, ...] = ()
    operands: Mapping[Any, OperandPlan] = MappingProxyType({})
    advice: tuple[str, ...] = ()
    uploads: Mapping[Any, Any] = MappingProxyType({})
    """What the client must write to `scratch` first, by the key of the task that lists it."""

    def defer(self, build: Callable[[], Any]) -> None:
        """Take the tasks from `build`, when they are first asked for."""
        del self.__dict__["mapping"]
        self._build = build

    @cached_property
    def mapping(self) -> Any:
        return self._build()

    def __reduce__(self) -> tuple[Any, ...]:
        return MaterializedLayer, (self.mapping, self.annotations, self.collection_annotations)


def layered(name: str, layer: ResultLayer, below: Mapping[str, Any]) -> HighLevelGraph:
    """A graph of `layer` on top of the arrays that it depends on, given as their graphs by name."""
    parts = [graph.cull_layers([top]) if top in graph.layers else graph for top, graph in below.items()]
    merged = HighLevelGraph.merge(*parts)
    tops = {n for top, graph in below.items() for n in ([top] if top in graph.layers else graph.layers)}
    return HighLevelGraph({**merged.layers, name: layer}, {**merged.dependencies, name: tops})


def any_on_device(operands: Iterable[Operand | da.Array]) -> bool:
    """Whether some of them have CuPy blocks."""
    return any(
        any(source.on_device for source in x.blocks) if isinstance(x, Operand) else is_device_array(x._meta)
        for x in operands
    )


def lazy_array(
    graph: HighLevelGraph, name: str, chunks: Any, dtype: np.dtype[Any], cupy: bool = False
) -> da.Array:
    meta = np.empty((0,) * len(chunks), dtype)
    return da.Array(graph, name, chunks, meta=on_device(meta) if cupy else meta)


def lazy_like(
    graph: HighLevelGraph, name: str, chunks: Any, dtype: np.dtype[Any], arrays: Sequence[da.Array]
) -> da.Array:
    """For tasks that give NumPy blocks. They move to the device if some of `arrays` are there."""
    array = lazy_array(graph, name, chunks, dtype)
    return array.map_blocks(on_device, meta=on_device(array._meta)) if any_on_device(arrays) else array


def recipe_in(graph: Any, name: str) -> Any:
    """The recipe of the array `name`, if it is a daskblas result."""
    return getattr(graph.layers.get(name), "recipe", None)


def result_layers(graphs: Iterable[Any]) -> list[ResultLayer]:
    layers = {name: layer for graph in graphs for name, layer in graph.layers.items()}
    return [layer for layer in layers.values() if isinstance(layer, ResultLayer)]
