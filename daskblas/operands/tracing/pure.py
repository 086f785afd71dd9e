"""The rule of last resort: if the Dask tasks that make each block are all pure, any task may run them."""

from __future__ import annotations

import hashlib
import math
import operator
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from dask.task_spec import Alias, DataNode, Task, TaskRef

from daskblas._compat.dask import short_name
from daskblas._compat.tasks import CONVERT_LEGACY_GRAPH
from daskblas.core import grid as g
from daskblas.operands.expression import Operand, Scalar, SourceView
from daskblas.operands.results import recipe_in
from daskblas.operands.source import digest
from daskblas.operands.sources.blocks import layer_of
from daskblas.operands.sources.reduced import SHRINKS
from daskblas.operands.sources.replayed import BlockTasks, Replayed
from daskblas.operands.tracing.functions import allowed
from daskblas.operands.tracing.tracer import GraphArray, Traced, function_name, is_literal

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
    """Describes tasks as JSON that is the same in every process, or raises `_UnknownError`.

    A key is described by its entry in `names`. Stored fingerprints hash these descriptions.
    """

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
            if not item.ndim:
                return Scalar.of(item).text
            return [item.shape, hashlib.sha256(item.tobytes()).hexdigest(), item.dtype.str]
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
            if is_dasks or item in _PURE or allowed(item):
                self.multiplies |= short in _PRODUCTS
                return short
        raise _UnknownError


def replayed(x: GraphArray) -> Operand | None:
    """`x` from the nearest trusted arrays below it; None unless that is safe and cheap.

    The layers between need not hold arrays: those of a reduction hold its partial results.
    """
    layers, inputs, describe = [x.name], dict[str, Traced](), _Describer()
    for name in layers:
        if name not in x.graph.layers or not describe.may_be_pure(layer_of(x.graph, name)):
            return None
        for below in x.graph.dependencies[name] - {*layers, *inputs}:
            if (found := x.input(below)) and _is_trusted(found, layer_of(x.graph, below)):
                inputs[below] = found
            elif len(layers) < _MOST_TASKS:
                layers.append(below)
            else:
                return None
    if (convert := CONVERT_LEGACY_GRAPH.value) is None:
        return None
    given = {(name, *index) for name, cuts, _ in inputs.values() for index in g.indices(cuts)}
    tasks = {key: task for name in layers for key, task in layer_of(x.graph, name).items()}
    tasks = convert(tasks, tasks.keys() | given)
    numbers: dict[str, int] = {}

    def visit(key: Any, block: BlockTasks, seen: set[Any]) -> BlockTasks:
        seen.add(key)
        if len(seen) > _MOST_TASKS or not (key in given or key in tasks):
            raise _UnknownError
        if key in given:
            describe.names[key] = numbers.setdefault(key[0], len(numbers)), tuple(map(int, key[1:]))
            block.reads.append((key, *describe.names[key]))
            return block
        for below in _references(tasks[key]):
            if below not in seen:
                visit(below, block, seen)
        if key not in describe.names:
            describe.names[key] = digest(describe(tasks[key]))
        block.tasks.append((key, tasks[key]))
        return block

    try:
        blocks = {index: visit((x.name, *index), BlockTasks([], []), set()) for index in g.indices(x.grid)}
    except _UnknownError:
        return None
    operands, grids = tuple(inputs[n].operand for n in numbers), tuple(inputs[n].grid for n in numbers)
    size, held = math.prod(x.shape), sum(operand.size for operand in operands)
    read = sum(g.size_of(g.part(grids[n], i)) for block in blocks.values() for _, n, i in block.reads)
    is_costly_product = describe.multiplies and SHRINKS * held > size
    if read >= SHRINKS * size or read > max(_MOST_GROWTH * held, size) or is_costly_product:
        return None
    recipe = digest([describe.names[x.name, *index] for index in blocks])
    return Operand.of(Replayed(operands, grids, short_name(x.name), recipe, x.grid, x.dtype, blocks))


def _is_trusted(array: Traced, layer: Any) -> bool:
    """Whether its blocks are certain to have the shapes that it claims, as Dask's intermediates are not."""
    name, grid, operand = array
    if is_literal(layer):
        return all(np.shape(layer[name, *i]) == g.shape_of(g.part(grid, i)) for i in g.indices(grid))
    return not (any(isinstance(leaf.source, Replayed) for leaf in operand.leaves) or _is_opaque(operand))


def _is_opaque(operand: Operand) -> bool:
    """Whether part of it is computed by Dask, with functions of which nothing is known."""
    return any(x.lazy and x.graph is not None and recipe_in(x.graph, x.token) is None for x in operand.blocks)


def may_misreport(operand: Operand) -> bool:
    """Whether its blocks may have other shapes than it claims, as those that Dask makes only to reduce do."""
    root = operand.root
    return _is_opaque(operand) or (isinstance(root, SourceView) and isinstance(root.source, Replayed))


def _references(item: Any) -> list[Any]:
    """The keys that a task depends on, in the order of its arguments."""
    if isinstance(item, TaskRef | Alias):
        return [item.target if isinstance(item, Alias) else item.key]
    args = (*item.args, *item.kwargs.values()) if isinstance(item, Task) and item.dependencies else ()
    return [key for arg in args for key in _references(arg)]
