"""Rules for layers that only put elements in place: joins, integer lists, reshapes, rechunks and `eye`.

Dask keeps no record of the call, so each rule works it out from the tasks of one line of blocks.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from dask.task_spec import Alias, Task
from numpy.typing import NDArray

from daskblas._compat.dask import GETITEM, is_function
from daskblas.core.grid import lengths
from daskblas.operands.expression import Operand, Pick, with_item
from daskblas.operands.sources.counting import Counting
from daskblas.operands.sources.gathered import groups_of, reshaped, taken
from daskblas.operands.sources.joined import Joined
from daskblas.operands.tracing.functions import applied, cast
from daskblas.operands.tracing.slices import slice_picks, sliced
from daskblas.operands.tracing.tracer import GraphArray, Traced, function_name

RECHUNKS = "rechunk-merge-", "rechunk-p2p-"


def rechunked(x: GraphArray) -> Operand | None:
    return below.operand if x.name.startswith(RECHUNKS) and (below := x.only_input()) else None


def broadcast(x: GraphArray) -> Operand | None:
    return below.operand.broadcast_to(x.shape) if (below := x.only_input()) else None


def stacked(x: GraphArray) -> Operand | None:
    def adds_axis(task: Any) -> bool:
        is_index = type(task) is tuple and len(task) == 3 and is_function(task[0], GETITEM)
        return is_index and task[2].count(None) == 1

    if not adds_axis(x.first_task):
        return None
    tasks = list(x.tasks_along(axis := x.first_task[2].index(None)))
    return _joined(x, [task[1][0] for task in tasks], axis, True) if all(map(adds_axis, tasks)) else None


def concatenated(x: GraphArray) -> Operand | None:
    """Each task is another name for a block of a part. A part begins where those count from 0 again."""
    for axis in range(len(x.grid)):
        keys = [task.target if isinstance(task, Alias) else task for task in x.tasks_along(axis)]
        if not all(type(k) is tuple and len(k) == 1 + len(x.grid) and isinstance(k[0], str) for k in keys):
            return None
        if len(names := [key[0] for key in keys if key[1 + axis] == 0]) > 1:
            return _joined(x, names, axis, False)
    return None


def _joined(x: GraphArray, names: list[str], axis: int, is_new_axis: bool) -> Operand | None:
    parts = []
    for below in map(x.input, names):
        if below is None or (part := below.operand).dtype != x.dtype:
            return None
        if is_new_axis:
            picks = [Pick(i + (i >= axis)) for i in range(len(part.shape))]
            part = part.view(picks, (*part.shape[:axis], 1, *part.shape[axis:]))
        if part.size:
            parts.append(part)
    return parts[0] if len(parts) == 1 else Operand.of(Joined(tuple(parts), axis))


def indexed(x: GraphArray) -> Operand | None:
    """A slice, or a list of integers along one axis, which is also what Dask makes of a NumPy mask."""
    return (_listed(x, below) or sliced(x, below)) if (below := x.only_input()) else None


def _listed(x: GraphArray, below: Traced) -> Operand | None:
    """Each block is taken from one block below, or is joined from several such parts and put in order."""

    def calls(task: Any, name: str) -> bool:
        return isinstance(task, Task) and function_name(task.func) == f"dask.array._shuffle.{name}"

    def parts_of(task: Any) -> list[Any] | None:
        parts = [x.layer.get(r.key) for r in task.args[0]] if calls(task, "concatenate_arrays") else [task]
        return parts if all(calls(part, "_getitem") for part in parts) else None

    def index_of(task: Any) -> Any:
        return x.layer[task.args[1].key].value[1]

    if (first := parts_of(x.first_task)) is None:
        return None
    axis, *new_axes = (i for i, item in enumerate(index_of(first[0])) if not isinstance(item, slice))
    if new_axes or (source := _sliced_first(x, first[0].args[0].key[0], axis, below)) is None:
        return None
    pieces = []
    for task in x.tasks_along(axis):
        if (parts := parts_of(task)) is None:
            return None
        starts = [source.grid[axis][part.args[0].key[1 + axis]] for part in parts]
        lists = [index_of(part)[axis].astype(np.int64) for part in parts]
        piece = np.concatenate(list(map(np.add, lists, starts)))
        pieces.append(piece if parts[0] is task else piece[np.argsort(index_of(task))])
    return taken(source.operand, axis, np.concatenate(pieces))


def _sliced_first(x: GraphArray, name: str, axis: int, below: Traced) -> Traced | None:
    """The array `name` that the list indexes. For a[1:, [4, 2]], Dask makes a[1:, :] in the same layer."""
    if name == below.name:
        return below
    tasks = {key: task for key, task in x.layer.items() if key[0] == name}
    for place, edges in enumerate(below.grid):
        inner = replace(x, name=name, layer=tasks, grid=with_item(x.grid, axis, edges))
        if (picks := slice_picks(inner, below)) and picks[place] == Pick(axis):
            return Traced(name, inner.grid, below.operand.view(picks, inner.shape))
    return None


def reshape(x: GraphArray) -> Operand | None:
    """Only if reshaping each block, in order, reshapes the whole array in C order."""
    if (below := x.only_input()) is None:
        return None
    for last in (0, 1):
        index, below_index = ([last * (len(edges) - 2) for edges in grid] for grid in (x.grid, below.grid))
        task = x.layer.get((x.name, *index))
        is_reshape = isinstance(task, Task) and getattr(task.func, "method", None) == "reshape"
        if not is_reshape or task.dependencies != {(below.name, *below_index)}:
            return None
    inner, outer = ([edges for edges in grid if edges[-1] > 1] for grid in (below.grid, x.grid))
    for group in groups_of(lengths(inner), lengths(outer)):
        before, after = _flat_edges(inner[: len(group.inner)]), _flat_edges(outer[: len(group.outer)])
        if before is None or after is None or not np.array_equal(before, after):
            return None
        inner, outer = inner[len(group.inner) :], outer[len(group.outer) :]
    return reshaped(below.operand, x.shape)


def _flat_edges(grid: list[tuple[int, ...]]) -> NDArray[np.int64] | None:
    """Where the blocks begin once the axes are flattened; None unless each is contiguous there."""
    shape = lengths(grid)
    cut = max((axis for axis, edges in enumerate(grid) if len(set(edges)) > 2), default=0)
    if any(len(set(edges)) != edges[-1] + 1 for edges in grid[:cut]):
        return None
    rows = np.arange(math.prod(shape[:cut]))[:, None] * shape[cut]
    return (rows + np.unique(grid[cut])[:-1]).ravel() * math.prod(shape[cut + 1 :])


def identity(x: GraphArray) -> Operand | None:
    """`eye`, as row + k == column. The first block that holds ones tells the diagonal k."""
    for axis in range(2):
        for start, task in zip(x.grid[axis], x.tasks_along(axis), strict=False):
            if isinstance(task, Task) and task.func is np.eye:
                k = int(task.args[2]) + (start if axis else -start)
                numbers = Operand.of(Counting(sum(x.shape) + abs(k)))
                sides = [numbers.view([Pick(i, max(0, shift))], x.shape) for i, shift in enumerate((k, -k))]
                ones = applied("numpy.equal", np.equal, {}, sides, x.shape)
                return ones and cast(ones, x.dtype)
    return None
