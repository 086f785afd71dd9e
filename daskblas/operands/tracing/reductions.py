"""The rule for a reduction, such as x.mean(0), of which Dask has made a tree of layers."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from daskblas._compat.dask import BLOCKWISE, is_instance
from daskblas.core import grid as g
from daskblas.kernels.reductions import Reduction
from daskblas.operands.expression import Operand, Pick
from daskblas.operands.results import recipe_in
from daskblas.operands.sources.blocks import layer_of
from daskblas.operands.sources.reduced import Reduced
from daskblas.operands.tracing.functions import cast
from daskblas.operands.tracing.pure import may_misreport
from daskblas.operands.tracing.tracer import GraphArray, function_name

_DASK = "dask.array.reductions"
# What is done to each block, and to their results -> the kind, and whether it skips NaN.
_KINDS = {
    **{(f"numpy.{kind}", f"numpy.{kind}"): (kind, False) for kind in ("sum", "prod", "any", "all")},
    **{(f"numpy.nan{kind}", f"numpy.{kind}"): (kind, True) for kind in ("sum", "prod")},
    **{(f"{_DASK}.chunk_{kind}", f"numpy.{kind}"): (kind, False) for kind in ("min", "max")},
    **{(f"{_DASK}._nan{kind}_skip",) * 2: (kind, True) for kind in ("min", "max")},
    (f"{_DASK}.mean_chunk", f"{_DASK}.mean_agg"): ("mean", False),
    (f"{_DASK}.moment_chunk", f"{_DASK}.moment_agg"): ("var", False),
    ("dask.array.routines._chunk_sum",) * 2: ("sum", False),
}
_COMBINES = {f"{_DASK}.{kind}_agg": f"{_DASK}.{kind}_combine" for kind in ("mean", "moment")}
_COMBINES |= {f"numpy.{kind}": f"{_DASK}.chunk_{kind}" for kind in ("min", "max")}
_KEYWORDS = {"axis", "keepdims", "dtype", "ddof", "order", "sum", "numel", "implicit_complex_dtype"}


def reduced(x: GraphArray) -> Operand | None:
    if (found := _read_tree(x)) is None or (below := x.input(found[0])) is None:
        return None
    (name, reduction, keepdims), operand, dtype = found, below.operand, x.dtype
    if not operand.size or not _suits(reduction, operand.dtype):
        return None
    # The terms of one of Dask's own products are no array of the user's, and are not worth a digest each.
    is_product = name.startswith(("matmul-", "tensordot-", "chunk_einsum-")) and not recipe_in(x.graph, name)
    if is_product and any(source.token == name for source in operand.blocks):
        return None
    count = math.prod(operand.shape[axis] for axis in reduction.axes)
    kept = [axis for axis in range(len(operand.shape)) if keepdims or axis not in reduction.axes]
    if count == 1 and reduction.kind == "sum" and not (reduction.skips_nan or may_misreport(operand)):
        return cast(operand.transpose(kept), dtype)
    # Allele counts, for one, are summed in 64 bits but need far fewer.
    if reduction.kind == "sum" and dtype.kind in "iu" and operand.dtype.kind in "biu":
        is_narrow = operand.dtype.itemsize == 1 and count <= 128 and dtype.itemsize > 2
        if is_narrow and (dtype.kind == "i" or operand.dtype.kind != "i"):
            reduction = replace(reduction, dtype=np.dtype(np.int16))
    by_dask = x.as_blocks().view([Pick(axis) for axis in kept], g.reduced(operand.shape, reduction.axes))
    source = Reduced((operand,), reduction, cast(by_dask, reduction.dtype))
    return cast(Operand.of(source).transpose(kept), dtype)


def _unwrapped(function: Any) -> tuple[str, dict[str, Any]]:
    """The name and the keywords of the function that comes last."""
    function = function.funcs[-1] if type(function).__name__ == "Compose" else function
    if isinstance(function, partial) and not function.args:
        return function_name(function.func), dict(function.keywords)
    return function_name(function), {}


def _read_tree(x: GraphArray) -> tuple[str, Reduction, bool] | None:
    """The name of the array that `x` reduces, the reduction, and whether `x` keeps the reduced axes."""
    if type(task := next(iter(x.layer.values()), None)) is not tuple:
        return None
    last, options = _unwrapped(task[0])
    [name], combine, dtype = x.graph.dependencies[x.name], _COMBINES.get(last, last), x.dtype
    while not is_instance(layer := layer_of(x.graph, name), BLOCKWISE):
        if "-partial-" not in name or _unwrapped(next(iter(layer.values()))[0])[0] != combine:
            return None
        [name] = x.graph.dependencies[name]
    first, keywords = _unwrapped(layer.task.func)
    keywords |= layer.task.kwargs
    if (first, last) not in _KINDS or len(layer.indices) != 1 or not {*keywords, *options} <= _KEYWORDS:
        return None
    (kind, skips_nan), [(source, index)] = _KINDS[first, last], layer.indices
    helpers = [function_name(keywords[key]) for key in ("sum", "numel") if key in keywords]
    if helpers not in ([], ["numpy.nansum", f"{_DASK}.nannumel"]):
        return None
    axes, ddof = keywords.get("axis"), options.get("ddof", 0)
    if not axes or axes != options.get("axis") or index != layer.output_indices or not isinstance(ddof, Real):
        return None
    orders = {keywords.get("order", 2), options.get("order", 2)}
    if orders != {2} or np.dtype(keywords.get("dtype", dtype)) != dtype:
        return None
    reduction = Reduction(kind, tuple(sorted(map(int, axes))), dtype, skips_nan or bool(helpers), float(ddof))
    return source, reduction, bool(options.get("keepdims"))


def _suits(reduction: Reduction, dtype: np.dtype[Any]) -> bool:
    """Whether it reduces values of `dtype` with no cast that changes their kind."""
    kind, result = reduction.kind, reduction.dtype
    if not {dtype.kind, result.kind} <= set("biufc") or {dtype.char, result.char} & set("gG"):
        return False
    if kind in ("any", "all", "var"):
        return result.kind == ("f" if kind == "var" else "b")
    if kind in ("min", "max"):
        return result == dtype
    return bool(np.can_cast(dtype, result, "same_kind")) and (kind != "mean" or result.kind in "fc")
