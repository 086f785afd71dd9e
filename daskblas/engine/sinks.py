"""Where finished tiles go: into a store, or into the chunks of a lazy array.

A builder need not know which. It cuts its result along `sink.target.grid`, asks `still_needed` about each
tile, and hands the task that makes the tile to `add`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from daskblas.cluster.tags import EAGER, Tag
from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Target
from daskblas.core.limits import check_chunks, check_tasks
from daskblas.core.machine import Machine
from daskblas.core.meter import holding
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, digest_of_witnesses, token_of
from daskblas.kernels.cuda.backend import on_device
from daskblas.storage.writer import Writer


class Mirror(Enum):
    """Whether a tile of a matrix also gives the tile across the diagonal."""

    NONE = 0
    TRANSPOSE = 1
    CONJUGATE = 2


class Tile(NamedTuple):
    """A box of the result that one task makes. Its key is a tuple that starts with a name."""

    key: Any
    box: Box
    mirror: Mirror = Mirror.NONE
    write_lanes: int = 1
    """How many of its writes may be in flight."""
    early_lanes: int = 0
    """If there are any, the tile comes as a generator of (box, values), and is stored while it is made."""
    may_be_chunk: bool = False
    """It is contiguous and has the result's dtype, so if its box is a chunk's, no task needs to cut it."""
    total_cost: Cost | None = None
    """Of all the tasks that lead to it, if there are several."""


class Sink(ABC):
    target: Target
    token: str
    """Builders hash it into their keys, so that tasks for different sinks differ."""
    takes_parts = False
    """Whether a tile may have `early_lanes`."""
    copies_chunks = False
    """Whether a tile that spans several chunks costs a copy and a task for each."""

    def still_needed(self, box: Box, mirror: Mirror = Mirror.NONE) -> Box | None:
        """The part of a tile that has to be computed; None if an earlier run has stored all of it."""
        return box

    @abstractmethod
    def add(self, graph: Graph, tile: Tile, tag: Tag, function: Callable[..., Any], *args: Any) -> None:
        """Add the task that makes `tile` as function(*args), a new array."""


class StoreSink(Sink):
    """The task that makes a tile writes it. `missing` marks the objects that are not stored yet."""

    takes_parts = True

    def __init__(self, writer: Writer, missing: NDArray[np.bool_]) -> None:
        self._writer, self._missing = writer, missing
        self.target = Target(writer.grid, buffer_bytes=writer.buffer_bytes)
        self.token = writer.run
        self._tiles: list[tuple[Tile, Tag, Task]] = []
        self.skipped = self.bytes_written = 0

    def still_needed(self, box: Box, mirror: Mirror = Mirror.NONE) -> Box | None:
        unit = self._writer.encoding.object.shape

        def missing_under(box: Box) -> NDArray[np.bool_]:
            index = (slice(s.start // n, g.ceil_div(s.stop, n)) for s, n in zip(box, unit, strict=True))
            return self._missing[g.as_view(index)]

        missing = missing_under(box)
        if mirror is not Mirror.NONE:
            # The images of objects that are not square are no objects, so such a tile stays whole.
            image = missing_under(box[::-1])
            missing = missing | (image.T if unit[0] == unit[1] else missing.any() or image.any())
        if not missing.any():
            self.skipped += 1
            return None
        if missing.all():
            return box
        axes = zip(box, missing.nonzero(), unit, strict=True)
        return tuple(span[places.min() * n : (places.max() + 1) * n] for span, places, n in axes)

    def add(self, graph: Graph, tile: Tile, tag: Tag, function: Callable[..., Any], *args: Any) -> None:
        cost = self._writer.cost(tile.box)
        if tile.mirror is not Mirror.NONE:
            cost += self._writer.cost(tile.box[::-1])
        self.bytes_written += cost.bytes_written
        cost += tag.cost or Cost()
        self._tiles.append((tile, replace(graph.with_device(tag), cost=cost), Task(None, function, *args)))

    def add_witness(self, graph: Graph, digests: Sequence[Any]) -> list[TaskRef]:
        """Add the task that notes `Graph.witnesses` in the output's record, and fails if others are there."""
        if not digests:
            return []
        key, tag = f"write-witness-{self.token}", Tag(EAGER, 0, self._writer.witness_cost)
        self.bytes_written += self._writer.witness_cost.bytes_written
        return [graph.add(key, tag, _witness, self._writer, *map(TaskRef, digests))]

    def add_writes(self, graph: Graph, after: Sequence[TaskRef]) -> list[Any]:
        """Add the tasks, once all tiles are there, and return their keys."""
        return [
            graph.add(tile.key, tag, _write, self._writer, tile, values, *after).key
            for tile, tag, values in self._tiles
        ]


def _witness(writer: Writer, *digests: str) -> None:
    writer.witness(digest_of_witnesses(*digests))


def _write(writer: Writer, tile: Tile, values: Any, *_: None) -> Any:
    if tile.early_lanes:
        with closing(values):
            writer.write_parts(values, tile.early_lanes, tile.write_lanes)
        return writer.folder.changes()
    with holding(values.nbytes):
        writer.write(tile.box, values, tile.write_lanes)
        if tile.mirror is Mirror.CONJUGATE:
            np.conjugate(values, out=values)
        if tile.mirror is not Mirror.NONE:
            writer.write(tile.box[::-1], values.T, tile.write_lanes)
    return writer.folder.changes()


class _TilePart(NamedTuple):
    """The part of a tile that lies in one chunk."""

    tile: Tile
    mirror: Mirror
    in_tile: tuple[slice, ...]
    in_chunk: tuple[slice, ...]


class ChunkSink(Sink):
    """Tiles are cut into the chunks of a dask array. One too large for a task is joined from several."""

    copies_chunks = True

    def __init__(self, chunks: Grid, dtype: np.dtype[Any], machine: Machine) -> None:
        self._chunks, self._dtype = chunks, dtype
        check_chunks("the result", g.count(chunks))
        nbytes = math.prod(g.lengths(chunks)) * dtype.itemsize
        check_tasks(nbytes * 8 // machine.memory)
        # A worker holds a tile and its chunks while it makes the next tile.
        self.target = Target(g.refine(chunks, machine.memory // 8 // dtype.itemsize), tile_copies=3)
        self.token = "chunks"
        self._pieces: dict[Shape, list[_TilePart]] = defaultdict(list)
        self.tile_name = ""
        # Only a result that is held keeps its tiles for a rerun: a larger one is staged or streamed.
        self._keeps = nbytes <= machine.holdable_bytes

    def add(self, graph: Graph, tile: Tile, tag: Tag, function: Callable[..., Any], *args: Any) -> None:
        nbytes, task = g.size_of(tile.box) * self._dtype.itemsize, Task(None, function, *args)
        if self._keeps and graph.is_worth_keeping(tile.total_cost or tag.cost or Cost(), nbytes):
            tag, task = graph.kept(token_of(tile.key), tag, nbytes, task)
        graph.add(tile.key, tag, task.func, *task.args)
        self.tile_name = tile.key[0]
        for mirror in dict.fromkeys([Mirror.NONE, tile.mirror]):
            box = tile.box if mirror is Mirror.NONE else tile.box[::-1]
            for index, in_chunk, in_tile in g.overlaps(self._chunks, box):
                self._pieces[index].append(_TilePart(tile, mirror, in_tile, in_chunk))

    def add_chunks(self, graph: Graph, name: str, cupy: bool = False) -> None:
        """Add the tasks (name, *index), once all tiles are there. With `cupy` they give CuPy arrays."""
        dtype = self._dtype
        cut, join = (partial(_moved, _cut), partial(_moved, _join)) if cupy else (_cut, _join)

        def add_piece(key: Any, function: Any, piece: _TilePart, size: int) -> TaskRef:
            tile_size = g.size_of(piece.tile.box)
            tag = Tag(EAGER, (tile_size + min(size, tile_size)) * dtype.itemsize)
            return graph.add(key, tag, function, TaskRef(piece.tile.key), piece.mirror, piece.in_tile, dtype)

        for index, box in zip(g.indices(self._chunks), g.boxes(self._chunks), strict=True):
            key, size, pieces = (name, *index), g.size_of(box), self._pieces.get(index, [])
            if len(pieces) != 1:
                parts = [add_piece((f"cut-{name}", *index, i), _cut, x, size) for i, x in enumerate(pieces)]
                tag, places = Tag(EAGER, 2 * size * dtype.itemsize), tuple(x.in_chunk for x in pieces)
                graph.add(key, tag, join, g.shape_of(box), dtype, places, *parts)
            elif (tile := pieces[0].tile).may_be_chunk and tile.box == box and not cupy:
                graph.rename(tile.key, key)
            else:
                add_piece(key, cut, pieces[0], size)


class FirstTileSink(ChunkSink):
    """Takes one tile and adds no task. That shows that a plan exists, and gives the name of its tiles."""

    def still_needed(self, box: Box, mirror: Mirror = Mirror.NONE) -> Box | None:
        return None if self.tile_name else box

    def add(self, graph: Graph, tile: Tile, tag: Tag, function: Callable[..., Any], *args: Any) -> None:
        self.tile_name = tile.key[0]

    def add_chunks(self, graph: Graph, name: str, cupy: bool = False) -> None:
        pass


def _moved(function: Callable[..., NDArray[Any]], *args: Any) -> Any:
    return on_device(np.asarray(function(*args)))


def _cut(tile: NDArray[Any], mirror: Mirror, index: tuple[slice, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A copy, unless it is the whole tile: a view would keep all of the tile alive."""
    part = (tile if mirror is Mirror.NONE else tile.T)[g.as_view(index)]
    if mirror is Mirror.CONJUGATE:
        return np.conjugate(part)
    return part.astype(dtype, copy=part.size < tile.size or mirror is not Mirror.NONE or not part.flags.forc)


def _join(shape: Shape, dtype: np.dtype[Any], places: tuple[Any, ...], *parts: NDArray[Any]) -> NDArray[Any]:
    chunk = np.empty(shape, dtype)
    for place, part in zip(places, parts, strict=True):
        chunk[place] = part
    return chunk
