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
from dask.blockwise import Blockwise

from daskblas.core import grid as g
from daskblas.core.summary import Cost
from daskblas.operands.expression import Operand
from daskblas.operands.fingerprint import behind
from daskblas.operands.layouts import layout_of
from daskblas.operands.opened import opened_operand
from daskblas.operands.results import Described, result_layers
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.stored import Stored
from daskblas.operands.tracing.surface import original, sliced_source
from daskblas.storage.folder import Folder
from daskblas.storage.locate import locate
from daskblas.storage.reader import StoredArray
from daskblas.storage.scratch import Scratch

Boxes = tuple[g.Box, ...]


def opened_layers(graph: Any, files: bool = False) -> Iterator[tuple[str, Any, Operand]]:
    """For each layer that slices a zarr array, or with `files` any stored one: its name, what it slices, and
    that as an operand.
    """
    for name in graph.layers:
        source = sliced_source(graph, name)
        if source is not None and (operand := opened_operand(source, files)) is not None:
            yield name, source, operand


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
        kept = _kept_layers(graph.cull(keys)) if keys else {}
        for name, _, operand in (x for x in opened if x[0] in kept):
            grid = _slices_of(graph, name)
            for _, *index in kept[name].get_output_keys():
                note(operand, g.part(grid, tuple(index)))
    return {source: tuple(boxes) for source, boxes in found.items()}


def _kept_layers(culled: Any) -> dict[str, Any]:
    """By the name of its array, since culling renames a layer."""
    return {
        x.output: layer for layer in culled.layers.values() if isinstance(x := original(layer), Blockwise)
    }


def _slices_of(graph: Any, name: str) -> g.Grid:
    [slices] = original(graph.layers[name]).io_deps.values()
    return g.grid_of(slices.chunks)


def reads_by_dask(graph: Any, culled: Any) -> Cost:
    """What Dask's own tasks in `culled`, a part of `graph`, fetch from stored arrays."""
    kept, total = _kept_layers(culled), Cost()
    for name, _, operand in opened_layers(graph, files=True) if kept else ():
        if name in kept and operand.size:
            whole = layout_of(operand, name).cost(grid := _slices_of(graph, name))
            total += Cost(*(n * len(kept[name]) // g.count(grid) for n in whole))
    return total


class _Finder(cloudpickle.Pickler):
    """Pickling visits everything that a task could use, closures included. Nothing is kept."""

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
        elif not isinstance(item, np.ndarray | Scratch) and type(item).__name__ not in (
            "Future",
            "lock",
            "RLock",
        ):
            return None
        return 0


def _may_be_path(item: Any) -> bool:
    """Bare words are left out: "c" and "out" also name attributes and arguments."""
    return isinstance(item, os.PathLike) or (isinstance(item, str) and not item.isidentifier())


def everything_read(graphs: Iterable[Any], hints: set[str]) -> tuple[list[StoredArray], list[Folder]]:
    """The zarr arrays anywhere in `graphs`, and the folders of those and of any path that holds a hint."""
    finder = _Finder(hints)
    for layer in {name: layer for graph in graphs for name, layer in graph.layers.items()}.values():
        layer = original(layer)
        for part in [layer.task, *layer.indices] if isinstance(layer, Blockwise) else layer.values():
            with suppress(Exception):  # a task for threads need not be picklable
                finder.dump(part)
    return finder.arrays, finder.folders
