"""Recipes: computations that can be planned anew for any machine and any destination.

A routine checks its arguments, makes a `Recipe`, and returns `lazy_result` of it. That is an ordinary dask
array, but it carries the recipe. `to_zarr` and `explain` take the recipe out again and build it for a store,
so that each task writes its own tile. `Copy` is the simplest recipe, and a model for others.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from daskblas.cluster.lazy_scratch import lazy_scratch
from daskblas.cluster.machine import scratch_root
from daskblas.cluster.tags import EAGER, Tag
from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.core.machine import Machine
from daskblas.core.meter import holding, phase
from daskblas.engine.copy_plan import CopyPlan, plan_copy
from daskblas.engine.graph import Graph, by_token, held_bytes, machine_for, token_of
from daskblas.engine.sinks import ChunkSink, FirstTileSink, Sink, Tile
from daskblas.engine.tiers.choice import Reads
from daskblas.operands.arguments import Argument, Chunks
from daskblas.operands.expression import Operand, Pick
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import read
from daskblas.operands.results import Described, any_on_device, lazy_array, recipe_in, result_layers
from daskblas.operands.source import Inputs, Namer
from daskblas.operands.tracing.surface import trace

_MOST_CHUNKS_AT_ONCE = 10_000


class Recipe(Described, Protocol):
    """What to compute: a frozen dataclass, with `operands` and `describe` beside what follows here.

    `describe` must list all that decides the values, since a rerun knows the computation by it.
    """

    @property
    def shape(self) -> g.Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def build(self, graph: Graph, sink: Sink) -> None:
        """Plan for the graph's machine and the sink's target, and add the tasks. Not for empty results."""


def lazy_result(recipe: Recipe, label: str, chunks: Chunks, machine: Machine) -> da.Array:
    """The dask array of a recipe. Its name hashes the recipe and the plan."""
    return machine_for(recipe.operands, machine).first_fit(partial(_lazy_result, recipe, label, chunks))


def _lazy_result(recipe: Recipe, label: str, chunks: Chunks, machine: Machine) -> da.Array:
    root, inputs = scratch_root(), frozenset(x.token for operand in recipe.operands for x in operand.sources)
    # to_zarr and explain plan anew, so the tasks of a large graph are made only if Dask asks for them.
    least_tiles = math.prod(recipe.shape) * recipe.dtype.itemsize // machine.memory
    is_many = max(math.prod(map(len, chunks)), least_tiles) > _MOST_CHUNKS_AT_ONCE
    scratch, salt = lazy_scratch(root, inputs), f"{root} {machine.device}"
    graph = Graph(machine, scratch, salt)
    graph.may_sketch = True

    def name_for(tiles: str) -> str:
        return f"{label}-{token_of(tiles, chunks, recipe.dtype.str)}"

    name, tasks = in_chunks(recipe, chunks, graph, name_for, one_tile=is_many)
    if is_many or graph.is_sketch:
        tasks.layers[name].defer(lambda: _all_tasks(recipe, name, chunks, Graph(machine, scratch, salt)))
    if graph.uses_scratch:
        graph.scratch.create()
    return lazy_array(tasks, name, chunks, recipe.dtype, any_on_device(recipe.operands))


def _all_tasks(recipe: Recipe, name: str, chunks: Chunks, graph: Graph) -> Any:
    in_chunks(recipe, chunks, graph, lambda _: name)
    if graph.uses_scratch:
        graph.scratch.create()
    return graph.tasks


def in_chunks(
    recipe: Recipe, chunks: Chunks, graph: Graph, name_for: Callable[[str], str], one_tile: bool = False
) -> tuple[str, Any]:
    """The name and the Dask graph of the recipe as an array. `name_for` is given the name of its tiles."""
    sink = (FirstTileSink if one_tile else ChunkSink)(g.grid_of(chunks), recipe.dtype, graph.machine)
    if 0 not in recipe.shape:
        recipe.build(graph, sink)
    sink.add_chunks(graph, name := name_for(sink.tile_name), any_on_device(recipe.operands))
    return name, graph.finished(name, recipe)


def in_place_of(part: Recipe, box: g.Box, grid: g.Grid, machine: Machine) -> Operand:
    """An operand to stand for a result of which only `box` is read. `part` computes just that box."""
    chunks = tuple(tuple(map(len, g.spans(tuple(dict.fromkeys(edges))))) for edges in g.clip(grid, box))
    picks = [Pick(axis, -span.start) for axis, span in enumerate(box)]
    return trace(lazy_result(part, "part", chunks, machine)).view(picks, g.lengths(grid))


def recipe_of(x: Argument) -> Recipe:
    """The recipe that a daskblas result carries; for any other array, that of copying it."""
    return recipe_in(x.array.dask, x.array.name) or Copy(x.operand())


@dataclass(frozen=True)
class Copy:
    """The recipe whose result is its operand."""

    operand: Operand

    @property
    def shape(self) -> g.Shape:
        return self.operand.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.operand.dtype

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.operand,)

    def describe(self, name_of: Namer) -> list[Any]:
        return ["copy", self.operand.describe(name_of)]

    def build(self, graph: Graph, sink: Sink) -> None:
        def plan_for(operand: Operand) -> CopyPlan:
            layout = layout_of(operand, "x", self.dtype)
            return plan_copy(layout, self.dtype.itemsize, sink.target, graph.machine)

        # Blocks stream through the tasks that write them, however many there are.
        [operand], plan = graph.planned(
            self.operands, "x", plan_for, lambda x: [Reads(x.tiles)], streams=True
        )
        layout = layout_of(operand, "x")
        tiles = " x ".join(map(str, g.largest(plan.tiles))) or 1
        origin = _origin(self.operand, operand) if type(self) is Copy else ""  # a subclass is some routine's
        graph.algorithms.append(f"copy: tiles of {tiles}{origin}")
        name = f"write-{token_of(operand.describe(by_token), repr(plan), sink.token, graph.salt)}"
        graph.lower_bounds[name] = bytes_once(layout)
        for i, tile in enumerate(g.boxes(plan.tiles)):
            if (box := sink.still_needed(tile)) is not None:
                tag = Tag(EAGER, plan.task_memory, layout.cost(g.outline(box)))
                args = operand, box, plan.read_lanes, graph.inputs([(operand, box)])
                sink.add(graph, Tile((name, i), box, write_lanes=plan.write_lanes), tag, _read_tile, *args)


def _origin(given: Operand, planned: Operand) -> str:
    """A remark for a copy in which no routine of daskblas has a part, so that nobody takes it for one."""
    if result_layers(source.graph for source in given.blocks if source.graph is not None):
        return ""
    if any(source.lazy and source.graph is not None for source in planned.blocks):
        return (
            " (not a daskblas result: Dask computes it, and its arithmetic and memory are not counted here)"
        )
    return " (not a daskblas result)"


def _read_tile(operand: Operand, box: g.Box, lanes: int, inputs: Inputs) -> NDArray[Any]:
    tile = np.empty(g.shape_of(box), operand.dtype)
    with holding(tile.nbytes + held_bytes(inputs)), phase("read"):
        read(operand, box, tile, inputs, lanes)
    return tile
