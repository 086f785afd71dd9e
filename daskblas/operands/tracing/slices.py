"""The rule for a basic index, such as x[3:, ::2, None], of which Dask has made a task for each block."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from dask.task_spec import Alias, Task, TaskRef

from daskblas._compat.dask import GETITEM, is_function
from daskblas.core.grid import count, part
from daskblas.operands.expression import Operand, Pick
from daskblas.operands.tracing.tracer import GraphArray, Traced


def sliced(x: GraphArray, below: Traced) -> Operand | None:
    picks = slice_picks(x, below)
    return None if picks is None else below.operand.view(picks, x.shape)


def slice_picks(x: GraphArray, below: Traced) -> list[Pick] | None:
    """A pick for each axis of `below`, or None if `x` is not a basic slice of it."""
    first = _global_index(x.first_task, below) if len(x.layer) == count(x.grid) else None
    if first is None or sum(not isinstance(item, int) for item in first) != len(x.grid):
        return None
    picks, axis = [], 0
    for place, item in enumerate(first):
        if isinstance(item, range):
            indices = (_global_index(task, below) for task in x.tasks_along(axis))
            span = _joined([index and index[place] for index in indices])
            if span is None or len(span) != x.shape[axis]:
                return None
            picks.append(Pick(axis, span.start, span.step))
        elif item is not None:
            picks.append(Pick(None, item))
        axis += not isinstance(item, int)
    return picks


def _global_index(task: Any, below: Traced) -> list[Any] | None:
    """What the task takes from one block, as an index into all of `below`: ranges, integers and Nones."""
    if isinstance(task, Alias):
        key, index = task.target, (slice(None),) * len(below.grid)
    elif isinstance(task, Task) and is_function(task.func, GETITEM) and isinstance(task.args[0], TaskRef):
        key, index = task.args[0].key, task.args[1]
    else:
        return None
    if not isinstance(key, tuple) or key[0] != below.name or not isinstance(index, tuple):
        return None
    if not all(item is None or isinstance(item, slice | Integral) for item in index):
        return None
    if not sum(item is not None for item in index) == len(key) - 1 == len(below.grid):
        return None
    spans = iter(part(below.grid, key[1:]))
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
