"""Recovering a reduction, such as x.mean(0), from the layers of Dask's tree for it."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from dask.blockwise import Blockwise

from daskblas.kernels.reductions import Reduction
from daskblas.operands.tracing.moves import function_name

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


def _unwrapped(function: Any) -> tuple[str, dict[str, Any]]:
    """The name and the keywords of the function that comes last."""
    function = function.funcs[-1] if type(function).__name__ == "Compose" else function
    if isinstance(function, partial) and not function.args:
        return function_name(function.func), dict(function.keywords)
    return function_name(function), {}


def recover_reduction(
    layers: Any, dependencies: Any, name: str, dtype: np.dtype[Any]
) -> tuple[str, Reduction, bool] | None:
    """The array that the layer `name` reduces, how, and whether it keeps the reduced axes."""
    task = next(iter(layers[name].values()), None)
    if "-aggregate-" not in name or type(task) is not tuple:
        return None
    last, options = _unwrapped(task[0])
    [name] = dependencies[name]
    while not isinstance(layer := layers[name], Blockwise):
        if "-partial-" not in name or _unwrapped(next(iter(layer.values()))[0])[0] != _COMBINES.get(
            last, last
        ):
            return None
        [name] = dependencies[name]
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


def suits(reduction: Reduction, dtype: np.dtype[Any]) -> bool:
    """Whether it reduces values of `dtype` with no cast that changes their kind."""
    kind, result = reduction.kind, reduction.dtype
    if not {dtype.kind, result.kind} <= set("biufc") or {dtype.char, result.char} & set("gG"):
        return False
    if kind in ("any", "all", "var"):
        return result.kind == ("f" if kind == "var" else "b")
    if kind in ("min", "max"):
        return result == dtype
    return bool(np.can_cast(dtype, result, "same_kind")) and (kind != "mean" or result.kind in "fc")
