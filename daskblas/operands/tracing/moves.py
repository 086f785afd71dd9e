"""Recovering joins, integer lists, reshapes and identities from the per-block tasks that Dask made of them.

A layer is known by its name and its functions, and then only one line of its blocks is read.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from dask.array.chunk import getitem
from dask.task_spec import Alias, Task
from numpy.typing import NDArray

from daskblas.core.grid import Grid, Shape, lengths
from daskblas.operands.expression import Pick
from daskblas.operands.sources.gathered import groups_of
from daskblas.operands.tracing.slices import recover_slice

Layer = Mapping[Any, Any]


def is_named(name: str, *prefixes: str) -> bool:
    """Whether Dask's function of one of these names made the layer."""
    return re.fullmatch(f"({'|'.join(prefixes)})-[0-9a-f]{{32}}", name) is not None


def function_name(function: Any) -> str:
    return f"{getattr(function, '__module__', None)}.{getattr(function, '__name__', None)}"


def _line(layer: Layer, name: str, grid: Grid, axis: int) -> Iterator[Any]:
    for position in range(len(grid[axis]) - 1):
        yield layer.get((name, *(position if other == axis else 0 for other in range(len(grid)))))


def recover_stack(layer: Layer, name: str, grid: Grid) -> tuple[int, list[str]] | None:
    """The new axis, and the arrays along it."""

    def is_lifted(task: Any) -> bool:
        return type(task) is tuple and len(task) == 3 and task[0] is getitem and task[2].count(None) == 1

    first: Any = layer.get((name, *[0] * len(grid)))
    if not is_lifted(first):
        return None
    tasks = list(_line(layer, name, grid, axis := first[2].index(None)))
    return (axis, [task[1][0] for task in tasks]) if all(map(is_lifted, tasks)) else None


def recover_concatenation(layer: Layer, name: str, grid: Grid) -> tuple[int, list[str]] | None:
    """The axis, and the arrays along it: each begins where the blocks are counted from 0 again."""
    for axis in range(len(grid)):
        keys = [task.target if isinstance(task, Alias) else task for task in _line(layer, name, grid, axis)]
        if not all(
            type(key) is tuple and len(key) == 1 + len(grid) and isinstance(key[0], str) for key in keys
        ):
            return None
        if len(parts := [key[0] for key in keys if key[1 + axis] == 0]) > 1:
            return axis, parts
    return None


def recover_take(
    layer: Layer, name: str, grid: Grid, source: str, source_grid: Grid
) -> tuple[list[Pick], Shape, int, NDArray[np.int64]] | None:
    """A slice of `source` as its picks and its shape, and then an axis of that with the indices along it."""

    def splits(task: Any) -> list[Any] | None:
        merges = (
            isinstance(task, Task) and function_name(task.func) == "dask.array._shuffle.concatenate_arrays"
        )
        found = [layer.get(ref.key) for ref in task.args[0]] if merges else [task]
        known = all(
            isinstance(x, Task) and function_name(x.func) == "dask.array._shuffle._getitem" for x in found
        )
        return found if known else None

    def value(ref: Any) -> Any:
        return layer[ref.key].value[1]

    if (first := splits(layer.get((name, *[0] * len(grid))))) is None:
        return None
    axis, *new_axes = (i for i, item in enumerate(value(first[0].args[1])) if not isinstance(item, slice))
    below = first[0].args[0].key[0]
    if new_axes or (found := _sliced_first(layer, below, grid, axis, source, source_grid)) is None:
        return None
    (picks, below_grid), pieces = found, []
    for task in _line(layer, name, grid, axis):
        if (parts := splits(task)) is None:
            return None
        starts = [below_grid[axis][part.args[0].key[1 + axis]] for part in parts]
        piece = np.concatenate(
            [value(x.args[1])[axis].astype(np.int64) + n for x, n in zip(parts, starts, strict=True)]
        )
        pieces.append(piece if parts[0] is task else piece[np.argsort(value(task.args[1]))])
    return picks, lengths(below_grid), axis, np.concatenate(pieces)


def _sliced_first(
    layer: Layer, name: str, grid: Grid, axis: int, source: str, source_grid: Grid
) -> tuple[list[Pick], Grid] | None:
    """For x[1:, [4, 2]], Dask makes the blocks `name` of x[1:, :] within the same layer."""
    if name == source:
        return [Pick(i) for i in range(len(source_grid))], source_grid
    tasks = {key: task for key, task in layer.items() if key[0] == name}
    for place, edges in enumerate(source_grid):
        below = (*grid[:axis], edges, *grid[axis + 1 :])
        if (picks := recover_slice(tasks, name, below, source, source_grid)) and picks[place] == Pick(axis):
            return picks, below
    return None


def is_reshape(layer: Layer, name: str, grid: Grid, source: str, source_grid: Grid) -> bool:
    """Whether reshaping each block, in order, reshapes the whole array in C order."""
    ends = [(0,) * len(grid), tuple(len(edges) - 2 for edges in grid)]
    source_ends = [(0,) * len(source_grid), tuple(len(edges) - 2 for edges in source_grid)]
    for index, source_index in zip(ends, source_ends, strict=True):
        task = layer.get((name, *index))
        if not isinstance(task, Task) or getattr(task.func, "method", None) != "reshape":
            return False
        if task.dependencies != {(source, *source_index)}:
            return False
    inner, outer = ([edges for edges in x if edges[-1] > 1] for x in (source_grid, grid))
    for group in groups_of(lengths(inner), lengths(outer)):
        before, after = _flat_edges(inner[: len(group.inner)]), _flat_edges(outer[: len(group.outer)])
        if before is None or after is None or not np.array_equal(before, after):
            return False
        inner, outer = inner[len(group.inner) :], outer[len(group.outer) :]
    return True


def _flat_edges(grid: list[tuple[int, ...]]) -> NDArray[np.int64] | None:
    """Where the blocks begin once the axes are flattened; None unless each is one run there."""
    shape: Shape = lengths(grid)
    cut = max((axis for axis, edges in enumerate(grid) if len(set(edges)) > 2), default=0)
    if any(len(set(edges)) != edges[-1] + 1 for edges in grid[:cut]):
        return None
    rows = np.arange(math.prod(shape[:cut]))[:, None] * shape[cut]
    return (rows + np.unique(grid[cut])[:-1]).ravel() * math.prod(shape[cut + 1 :])


def recover_eye(layer: Layer, name: str, grid: Grid) -> int | None:
    """The diagonal that holds the ones."""
    for axis in range(2):
        for start, task in zip(grid[axis], _line(layer, name, grid, axis), strict=False):
            if isinstance(task, Task) and task.func is np.eye:
                return int(task.args[2]) + (start if axis else -start)
    return None
