"""Rules for Dask's Blockwise layers, in which one function makes every block."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np
from dask.task_spec import DataNode, TaskRef

from daskblas._compat import dask as private
from daskblas.operands.expression import Operand, Pick, Scalar, walk
from daskblas.operands.opened import opened_operand
from daskblas.operands.sources.blocks import layer_of
from daskblas.operands.sources.thin import thin_product
from daskblas.operands.tracing.functions import applied, is_scalar, label_of
from daskblas.operands.tracing.tracer import GraphArray, function_name

_MOST_NODES = 256  # of one expression


def from_array_target(graph: Any, name: str) -> Any:
    """The object that was given to `dask.array.from_array`, if that made the layer `name`."""
    layer, getters = layer_of(graph, name), (private.GETTER, private.GETTER_NOFANCY, private.GETTER_INLINE)
    if not private.is_instance(layer, private.BLOCKWISE) or len(layer.indices) != 2:
        return None
    (target, _), (slices, _) = layer.indices
    is_getter = private.is_function(layer.task.func, *getters)
    if not (is_getter and private.is_instance(layer.io_deps.get(slices), private.ARRAY_SLICE_DEP)):
        return None
    if isinstance(target, TaskRef):
        target = (layer_of(graph, target.key) or {}).get(target.key)
    return target.value if isinstance(target, DataNode) else target


def opened(x: GraphArray, files: bool) -> Operand | None:
    """A zarr array or, with `files`, also an array in a NetCDF or HDF5 file."""
    target = from_array_target(x.graph, x.name)
    return None if target is None else opened_operand(target, files)


def _arguments(layer: Any) -> list[tuple[Any, Any]] | None:
    """For each argument of the layer's function: an array's name and its axes, or a constant and None."""
    if layer.new_axes or (token := private.BLOCKWISE_TOKEN.value) is None:
        return None
    by_token = {token(i): pair for i, pair in enumerate(layer.indices)}
    is_plain = all(isinstance(arg, TaskRef) and arg.key in by_token for arg in layer.task.args)
    return [by_token[arg.key] for arg in layer.task.args] if is_plain else None


def transposed(x: GraphArray) -> Operand | None:
    function, keywords, out = x.layer.task.func, x.layer.task.kwargs, x.layer.output_indices
    if function not in (np.transpose, np.swapaxes) or len(pairs := _arguments(x.layer) or []) != 1:
        return None
    [(name, index)], axes = pairs, _permutation(function, keywords, len(out))
    # Under map_blocks the same function transposes each block, but leaves it where it is.
    if axes is None or len(index or ()) != len(out) or tuple(index[i] for i in axes) != out:
        return None
    below = x.input(name)
    return below.operand.transpose(axes) if below else None


def _permutation(function: Any, keywords: dict[str, Any], ndim: int) -> list[int] | None:
    axes = list(range(ndim))
    if function is np.swapaxes and keywords.keys() == {"axis1", "axis2"}:
        i, j = keywords.values()
        axes[i], axes[j] = axes[j], axes[i]
        return axes
    if function is np.swapaxes or keywords.keys() != {"axes"}:
        return None
    given = [int(i) % ndim for i in keywords["axes"]] if isinstance(keywords["axes"], tuple | list) else None
    return given if given is not None and sorted(given) == axes else None


def elementwise(x: GraphArray, known_as: Any) -> Operand | None:
    """An allowed function of scalars and of arrays that line up. The allow-list is asked for `known_as`."""
    task, out, pairs, args = x.layer.task, x.layer.output_indices, _arguments(x.layer), []
    if pairs is None or (label := label_of(known_as, len(pairs), task.kwargs)) is None:
        return None
    for value, index in pairs:
        if index is None and is_scalar(value):
            args.append(value)
            continue
        if index is None or index != out[len(out) - len(index) :] or (below := x.input(value)) is None:
            return None
        if any(a not in (b, (0, 1)) for a, b in zip(below.grid[::-1], x.grid[::-1], strict=False)):
            return None
        args.append(below.operand)
    found = applied(label, task.func, task.kwargs, args, x.shape)
    return None if found is None or any(islice(walk(found.root), _MOST_NODES, None)) else found


def constant(x: GraphArray) -> Operand | None:
    """`ones`, `zeros` or `full`."""
    function = x.layer.task.func
    inner: Any = getattr(function, "func", None)
    if function_name(getattr(inner, "func", None)) != "dask.array.wrap._broadcast_trick_inner":
        return None
    is_constant = inner.args[0] in (np.ones_like, np.zeros_like, np.full_like)
    if not is_constant or not is_scalar(function.keywords.get("fill_value")):
        return None
    return Operand(Scalar.of(np.array(function((), **x.layer.task.kwargs), x.dtype)), x.shape, x.dtype)


def product(x: GraphArray) -> Operand | None:
    """An outer product, or a product of matrices whose inner axis is short and in one block."""
    task, out, name = x.layer.task, x.layer.output_indices, function_name(x.layer.task.func)
    indices = [index for _, index in x.layer.indices]
    is_outer = task.func is np.outer and len(out) == 2 and indices == [out[:1], out[1:]]
    is_dot = name == "dask.array.routines._tensordot" and task.kwargs.get("axes") == ((1,), (0,))
    is_matmul = (is_dot or name == "dask.array.routines._matmul") and indices == [out[:2], out[1:]]
    if not (is_outer or (is_matmul and len(out) == 3 and x.grid[1] == (0, 1))):
        return None
    (left, _), (right, _) = x.layer.indices
    if (a := x.input(left)) is None or (b := x.input(right)) is None:
        return None
    if is_outer:
        sides = [a.operand.view([Pick(0)], x.shape), b.operand.view([Pick(1)], x.shape)]
        return applied("numpy.multiply", np.multiply, {}, sides, x.shape)
    found = thin_product(a.operand, b.operand.transpose((1, 0)), x.dtype)
    return found and found.view([Pick(0), Pick(2)], x.shape)
