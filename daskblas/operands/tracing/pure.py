"""Finding, for each block of an array, the tasks of Dask's that make it, if all are known to be pure."""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.utils import key_split

from daskblas.core import grid as g
from daskblas.operands.expression import Operand, Scalar
from daskblas.operands.source import digest
from daskblas.operands.sources.reduced import SHRINKS
from daskblas.operands.sources.replayed import Replayed, Script
from daskblas.operands.tracing.functions import is_known
from daskblas.operands.tracing.moves import function_name

_MOST_TASKS = 256  # for one block
_MOST_GROWTH = 9  # of what the blocks read over what their inputs hold; a block has eight neighbours
_DASK_MODULES = {
    *("dask.utils", "dask._task_spec", "dask.layers", "dask.array.numpy_compat", "dask.array.backends"),
    *(f"dask.array.{name}" for name in ("chunk", "core", "creation", "overlap", "random", "reductions")),
    *(f"dask.array.{name}" for name in ("routines", "slicing", "wrap", "_shuffle", "einsumfuncs", "reshape")),
}
_IMPURE = "getter", "load_", "store", "finalize", "_choice", "_shuffle"
_PRODUCTS = {"_matmul", "_tensordot", "chunk_einsum"}
_NUMPY = """
    all any argmax argmin broadcast_to concatenate cumprod cumsum diag diagonal eye full full_like isin
    isclose max mean median min nanargmax nanargmin nanmax nanmean nanmedian nanmin nanprod nansum ones
    ones_like outer prod repeat roll searchsorted squeeze stack sum swapaxes transpose tril triu zeros
    zeros_like
"""
_PURE = {*(getattr(np, name) for name in _NUMPY.split()), operator.getitem}
_PLAIN = type(None), bool, int, float, complex, str, slice, type(...), range, np.dtype


class _UnknownError(Exception):
    """A task holds something that is not known to be pure."""


class _Describer:
    """Gives tasks a form that is the same in every process, in which a key stands for what makes it."""

    def __init__(self) -> None:
        self.names: dict[Any, Any] = {}
        self.multiplies = False
        self._functions: dict[int, tuple[Any, Any]] = {}

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if isinstance(item, _PLAIN):
            return repr(item)
        if kind in (tuple, list):
            return list(map(self, item))
        if isinstance(item, TaskRef | Alias):
            return self.names[item.target if isinstance(item, Alias) else item.key]
        if isinstance(item, Task):
            return [self(item.func), self(item.args), self(item.kwargs)]
        if isinstance(item, DataNode):
            return self(item.value)
        if kind is dict:
            return [[self(key), self(value)] for key, value in item.items()]
        if kind is np.ndarray or isinstance(item, np.generic):
            if item.dtype.hasobject:
                raise _UnknownError
            return (
                [item.shape, hashlib.sha256(item.tobytes()).hexdigest(), item.dtype.str]
                if item.ndim
                else Scalar.of(item).text
            )
        if kind is np.random.SeedSequence:
            # A release of NumPy may change what a generator draws.
            return [self(item.entropy), self(item.spawn_key), item.pool_size, np.__version__.split(".")[:2]]
        if id(item) not in self._functions:
            self._functions[id(item)] = item, self._function(item)
        return self._functions[id(item)][1]

    def may_be_pure(self, layer: Any) -> bool:
        """A quick look at a layer, whose tasks are slow to list."""
        try:
            return not hasattr(layer, "task") or bool(self(layer.task.func))
        except _UnknownError:
            return False

    def _function(self, item: Any) -> Any:
        name = function_name(item)
        if isinstance(item, partial) or function_name(type(item)) == "toolz.functoolz.curry":
            return [self(item.func), self(item.args), self(item.keywords)]
        if type(item).__name__ == "Compose":
            return [self(item.first), self(item.funcs)]
        if function_name(type(item)) == "dask.utils.methodcaller" and item.method in ("reshape", "astype"):
            return item.method
        if isinstance(item, type):
            if item in (tuple, list, dict, bool, int, float, complex) or issubclass(item, np.generic):
                return name
            if name.startswith("numpy.random."):
                return item.__name__
        elif callable(item) and item.__hash__ is not None:
            module, _, short = name.rpartition(".")
            is_dasks = (
                isinstance(item, FunctionType)
                and module in _DASK_MODULES
                and not short.startswith(_IMPURE)
                and not getattr(item, "__closure__", None)
            )
            if is_dasks or item in _PURE or is_known(item):
                self.multiplies |= short in _PRODUCTS
                return short
        raise _UnknownError


def replayed(
    layers: Any,
    dependencies: Any,
    name: str,
    grid: g.Grid,
    dtype: np.dtype[Any],
    known: Callable[[str], tuple[Operand, g.Grid] | None],
) -> Replayed | None:
    """The array `name`, from the nearest arrays below it that are `known`; None unless safe and cheap.

    The layers between need not hold arrays: those of a reduction hold its partial results.
    """
    own, inputs, describe = [name], dict[str, tuple[Operand, g.Grid]](), _Describer()
    for current in own:
        if current not in layers or not describe.may_be_pure(layers[current]):
            return None
        for below in dependencies[current] - {*own, *inputs}:
            if (found := known(below)) is not None:
                inputs[below] = found
            elif len(own) < _MOST_TASKS:
                own.append(below)
            else:
                return None
    given = {(x, *i): x for x, (_, cuts) in inputs.items() for i in g.indices(cuts)}
    tasks = {key: task for x in own for key, task in layers[x].items()}
    tasks = convert_legacy_graph(tasks, tasks.keys() | given.keys())
    numbers: dict[str, int] = {}
    scripts: dict[g.Shape, Script] = {}

    def visit(key: Any, script: Any, seen: set[Any]) -> None:
        seen.add(key)
        if len(seen) > _MOST_TASKS or not (key in given or key in tasks):
            raise _UnknownError
        if key in given:
            number, index = numbers.setdefault(given[key], len(numbers)), tuple(map(int, key[1:]))
            describe.names[key] = number, index
            script.reads.append((key, number, index))
            return
        for below in _references(tasks[key]):
            if below not in seen:
                visit(below, script, seen)
        if key not in describe.names:
            describe.names[key] = digest(describe(tasks[key]))
        script.tasks.append((key, tasks[key]))

    try:
        for index in g.indices(grid):
            visit((name, *index), scripts.setdefault(index, Script([], [])), set())
    except _UnknownError:
        return None
    operands, grids = tuple(inputs[x][0] for x in numbers), tuple(inputs[x][1] for x in numbers)
    size, held = math.prod(edges[-1] for edges in grid), sum(x.size for x in operands)
    read = sum(g.size_of(g.part(grids[n], i)) for script in scripts.values() for _, n, i in script.reads)
    if (
        read >= SHRINKS * size
        or read > max(_MOST_GROWTH * held, size)
        or (describe.multiplies and SHRINKS * held > size)
    ):
        return None
    recipe = digest([describe.names[name, *index] for index in scripts])
    return Replayed(key_split(name), recipe, grid, dtype, operands, grids, scripts)


def _references(item: Any) -> list[Any]:
    """The keys that a task depends on, in the order of its arguments."""
    if isinstance(item, TaskRef | Alias):
        return [item.target if isinstance(item, Alias) else item.key]
    args = (*item.args, *item.kwargs.values()) if isinstance(item, Task) and item.dependencies else ()
    return [key for arg in args for key in _references(arg)]
