"""Results of tasks that are planned without regard to the output, so that several results share them.

Each such task gives a tuple with one *part* of every result. A tile of a result is gathered from its parts.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from daskblas.cluster.tags import EAGER, Tag
from daskblas.core import grid as g
from daskblas.core.layout import too_small
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, token_of
from daskblas.engine.sinks import Sink, Tile


def add_gathered(
    graph: Graph,
    sink: Sink,
    name: str,
    parts: g.Grid,
    add_part: Callable[[g.Shape], tuple[TaskRef, Cost]],
    output: int,
    dtype: np.dtype[Any],
    part_bytes: int,
) -> None:
    """Add the tiles of a result that is cut into `parts`.

    `add_part` is given the index of each part that is needed. It adds the tasks for it, and returns the last
    with the cost of all. That task's tuple takes `part_bytes`, and has this result at `output`.
    """
    target, machine = sink.target, graph.machine
    tiles = tuple(map(_snapped, parts, target.grid))
    nbytes = math.prod(g.largest(tiles)) * dtype.itemsize
    # The tile, with the part that it is cut from or the pieces that it is joined from
    held = nbytes + max(nbytes, part_bytes)
    lanes = machine.lanes(target.buffer_bytes)
    lanes = lanes if held + lanes * target.buffer_bytes <= machine.memory else 1
    if (memory := held + lanes * target.buffer_bytes) > machine.memory:
        raise too_small(memory, machine, target)
    # A small task leaves room for the spare buffers, which the next part is read into.
    tile_tag = Tag(EAGER, memory, Cost(), recycles=4 * memory <= machine.memory)
    name, added = f"{name}-{token_of(output, dtype.str, tiles, sink.token)[:8]}", {}
    for number, whole in enumerate(g.boxes(tiles)):
        if (box := sink.still_needed(whole)) is None:
            continue
        overlaps, pieces, cost = list(g.overlaps(parts, box)), list[Any](), Cost()
        for i, (index, inside, _) in enumerate(overlaps):
            if index not in added:
                added[index] = add_part(index)
            args, cost = (added[index][0], output, inside, dtype), cost + added[index][1]
            if len(overlaps) == 1:
                pieces.append(Task(None, _cut, *args))
            else:  # a task of its own, so that the other results' parts need not wait for this tile
                key, tag = (
                    (f"cut-{name}", number, i),
                    Tag(EAGER, min(2 * part_bytes, memory), recycles=tile_tag.recycles),
                )
                pieces.append(graph.add(key, tag, _cut, *args))
        tile = Tile((name, number), box, write_lanes=lanes, may_be_chunk=True, total_cost=cost)
        places = tuple(place for _, _, place in overlaps)
        sink.add(graph, tile, tile_tag, _join, g.shape_of(box), places, *pieces)


def _snapped(edges: g.Edges, allowed: g.Edges) -> g.Edges:
    """Each edge moved on to the next that is allowed."""
    return tuple(dict.fromkeys(allowed[bisect_left(allowed, edge)] for edge in edges))


def _cut(outputs: tuple[Any, ...], output: int, inside: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A copy, unless it is all of the part: a view would keep the rest alive."""
    piece = outputs[output][g.as_view(inside)]
    return piece.astype(dtype, order="C", copy=piece.size < outputs[output].size)


def _join(shape: g.Shape, places: tuple[Any, ...], *pieces: NDArray[Any]) -> NDArray[Any]:
    if len(pieces) == 1:
        return pieces[0]
    tile = np.empty(shape, pieces[0].dtype)
    for place, piece in zip(places, pieces, strict=True):
        tile[place] = piece
    return tile
