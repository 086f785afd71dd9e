"""The stored arrays that a graph reads, also in the parts of it that Dask's own tasks compute."""

from __future__ import annotations

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import zarr

from daskblas._compat.dask import BLOCKWISE, is_instance
from daskblas.core import grid as g
from daskblas.core.summary import Cost
from daskblas.operands.expression import Operand
from daskblas.operands.fingerprint import behind
from daskblas.operands.layouts import layout_of
from daskblas.operands.opened import opened_operand
from daskblas.operands.results import Described, result_layers
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks, layer_of
from daskblas.operands.sources.stored import Stored
from daskblas.operands.tracing.blockwise import from_array_target
from daskblas.storage.folder import Folder
from daskblas.storage.locate import locate
from daskblas.storage.reader import StoredArray
from daskblas.storage.scratch import Scratch

Boxes = tuple[g.Box, ...]
_NOT_ENTERED = "Future", "lock", "RLock"  # types that the search for stored arrays passes by


def opened_layers(graph: Any, files: bool = False) -> Iterator[tuple[str, Any, Operand]]:
    """The layers that read a zarr array or, with `files`, any stored array.

    For each: its name, the object that Dask slices, and that object as an operand.
    """
    for name in graph.layers:
        target = from_array_target(graph, name)
        if target is not None and (operand := opened_operand(target, files)) is not None:
            yield name, target, operand


def opened_arrays(graphs: Sequence[Any]) -> list[StoredArray]:
    """The zarr arrays that layers of `graphs` slice, or that the results in them read."""
    operands = [operand for graph in graphs for _, _, operand in opened_layers(graph)]
    operands += [x for layer in result_layers(graphs) if layer.recipe for x in layer.recipe.operands]
    return [source.array for x in operands for source in x.sources if isinstance(source, Stored)]


def boxes_read(recipe: Described) -> dict[Source, Boxes]:
    """For each source at the bottom of a recipe, boxes that cover what is read of it, by Dask's tasks too."""
    found: dict[Source, dict[g.Box, None]] = defaultdict(dict)
    operands, seen = list(recipe.operands), dict[Blocks, bool]()

    def note(operand: Operand, box: g.Box) -> None:
        for source, part in operand.under(box) if g.size_of(box) else ():
            found[source][part] = None

    for operand in operands:
        note(operand, g.whole(operand.shape))
        for source in (x for x in operand.blocks if x not in seen):
            seen[source] = (below := behind(source)) is None
            operands += [below] if isinstance(below, Operand) else below.operands if below else ()
    for source in (x for x, is_opaque in seen.items() if is_opaque and x.lazy and x.token in x.graph.layers):
        graph = source.graph.cull_layers([source.token])
        opened = list(opened_layers(graph, files=True))
        keys = {key for box in found[source] for key in source.keys(box)} if opened else set()
        for operand, grid, layer in _stored_reads(graph, graph.cull(keys), opened) if keys else ():
            for _, *index in layer.get_output_keys():
                note(operand, g.part(grid, tuple(index)))
    return {source: tuple(boxes) for source, boxes in found.items()}


def reads_by_dask(graph: Any, culled: Any) -> Cost:
    """What Dask's own tasks in `culled`, a part of `graph`, fetch from stored arrays."""
    total = Cost()
    for operand, grid, layer in _stored_reads(graph, culled, opened_layers(graph, files=True)):
        if operand.size:
            total += Cost(*(n * len(layer) // g.count(grid) for n in layout_of(operand, "").cost(grid)))
    return total


def _stored_reads(graph: Any, culled: Any, opened: Iterable[Any]) -> Iterator[tuple[Operand, g.Grid, Any]]:
    """For the `opened_layers` of `graph` that `culled` keeps: the array, Dask's chunks, and what is kept."""
    # Culling renames a layer, but not its output.
    layers = {name: layer_of(culled, name) for name in culled.layers}
    kept = {x.output: culled.layers[name] for name, x in layers.items() if is_instance(x, BLOCKWISE)}
    for name, _, operand in opened if kept else ():
        if name in kept:
            [slices] = layer_of(graph, name).io_deps.values()
            yield operand, g.grid_of(slices.chunks), kept[name]


class _Finder(cloudpickle.Pickler):
    """Finds zarr arrays and paths by pickling, which visits all that a task could use, closures included."""

    def __init__(self, hints: set[str]) -> None:
        super().__init__(io.BytesIO())
        self._hints = hints
        self.arrays: list[StoredArray] = []
        self.folders: list[Folder] = []

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, StoredArray):
            self.arrays.append(item)
        elif isinstance(item, zarr.Array):
            self.folders.append(locate(item.store_path))
            with suppress(Exception):
                self.arrays.append(StoredArray.adopt(item))
        elif _may_be_path(item) and any(hint in str(item) for hint in self._hints):
            with suppress(Exception):
                self.folders.append(locate(item))
        elif not isinstance(item, np.ndarray | Scratch) and type(item).__name__ not in _NOT_ENTERED:
            return None
        return 0


def _may_be_path(item: Any) -> bool:
    """Bare words are left out: "c" and "out" also name attributes and arguments."""
    return isinstance(item, os.PathLike) or (isinstance(item, str) and not item.isidentifier())


def everything_read(graphs: Iterable[Any], hints: set[str]) -> tuple[list[StoredArray], list[Folder]]:
    """The zarr arrays anywhere in `graphs`, and the folders of those and of any path that holds a hint."""
    finder = _Finder(hints)
    for layer in {name: layer_of(graph, name) for graph in graphs for name in graph.layers}.values():
        for part in [layer.task, *layer.indices] if is_instance(layer, BLOCKWISE) else layer.values():
            with suppress(Exception):  # a task for threads need not be picklable
                finder.dump(part)
    return finder.arrays, finder.folders
