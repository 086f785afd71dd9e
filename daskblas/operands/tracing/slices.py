"""Recovering a basic index, such as x[3:, ::2, None], from the per-block tasks that Dask made of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from dask.array.chunk import getitem
from dask.task_spec import Alias, Task, TaskRef

from daskblas.core.grid import Grid
from daskblas.operands.expression import Pick


def recover_slice(
    layer: Mapping[Any, Any], name: str, grid: Grid, source: str, source_grid: Grid
) -> list[Pick] | None:
    """A pick for each axis of `source`, or None if `layer` is not a basic slice of it."""
    counts = [len(edges) - 1 for edges in grid]
    if len(layer) != math.prod(counts):
        return None

    def taken(axis: int, position: int) -> list[Any] | None:
        block = [position if other == axis else 0 for other in range(len(grid))]
        return _taken(layer.get((name, *block)), source, source_grid)

    first = taken(0, 0)
    if first is None or sum(not isinstance(item, int) for item in first) != len(grid):
        return None
    picks, axis = [], 0
    for place, item in enumerate(first):
        if isinstance(item, range):
            pieces = [taken(axis, position) for position in range(counts[axis])]
            span = _joined([piece and piece[place] for piece in pieces])
            if span is None or len(span) != grid[axis][-1]:
                return None
            picks.append(Pick(axis, span.start, span.step))
        elif item is not None:
            picks.append(Pick(None, item))
        axis += not isinstance(item, int)
    return picks


def _taken(task: Any, source: str, grid: Grid) -> list[Any] | None:
    """The task's index in the whole source's terms: a range, an integer or None (a new axis) each."""
    if isinstance(task, Alias):
        key, index = task.target, (slice(None),) * len(grid)
    elif isinstance(task, Task) and task.func is getitem and isinstance(task.args[0], TaskRef):
        key, index = task.args[0].key, task.args[1]
    else:
        return None
    if not isinstance(key, tuple) or key[0] != source or not isinstance(index, tuple):
        return None
    if not all(item is None or isinstance(item, slice | Integral) for item in index):
        return None
    if not sum(item is not None for item in index) == len(key) - 1 == len(grid):
        return None
    spans = iter(range(edges[i], edges[i + 1]) for edges, i in zip(grid, key[1:], strict=True))
    return [None if item is None else next(spans)[item] for item in index]


def _joined(pieces: list[Any]) -> range | None:
    """The one range that the pieces make up, if they do."""
    if not all(isinstance(piece, range) for piece in pieces):
        return None
    heads = [index for piece in pieces for index in piece[:2]]
    step = heads[1] - heads[0] if len(heads) > 1 else 1
    if not heads or step == 0:
        return None
    span, done = range(heads[0], heads[0] + step * sum(map(len, pieces)), step), 0
    for piece in pieces:
        if piece != span[done : (done := done + len(piece))]:
            return None
    return span
