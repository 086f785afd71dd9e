"""The allow-list: functions known to be pure and element-wise, which any task may evaluate again."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from daskblas._compat.dask import ASTYPE, ENFORCE_DTYPE, is_function
from daskblas.core.grid import Shape
from daskblas.operands.expression import CAST, CONJUGATE, Apply, Operand, Scalar

_BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"
_UNARY = "neg pos abs invert inv"

# Function -> label, number of arguments (one more could be an `out`), keywords.
_KNOWN: dict[Any, tuple[str, int, set[str]]] = {
    **{getattr(operator, name): (f"operator.{name}", 2, set()) for name in _BINARY.split()},
    **{getattr(operator, name): (f"operator.{name}", 1, set()) for name in _UNARY.split()},
    np.where: ("numpy.where", 3, set()),
    np.clip: ("numpy.clip", 3, set()),
    np.real: ("numpy.real", 1, set()),
    np.imag: ("numpy.imag", 1, set()),
    np.round: ("numpy.round", 1, {"decimals"}),
    np.nan_to_num: ("numpy.nan_to_num", 1, {"nan", "posinf", "neginf"}),
}


def is_scalar(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.ndim == 0 and not value.dtype.hasobject
    return (
        value is None or type(value) in (bool, int, float, complex) or isinstance(value, np.number | np.bool_)
    )


def keyword_text(value: Any) -> str | None:
    """A form of a keyword's value that is the same in every process, if it has one."""
    if is_scalar(value):
        return Scalar.of(value).text
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic | float)):
        return np.dtype(value).str
    if isinstance(value, set):
        texts = [keyword_text(item) for item in value]
        return None if None in texts else str(sorted(map(str, texts)))
    return value if isinstance(value, str) else None


def labelled(name: str, keywords: Mapping[str, Any]) -> str | None:
    """The label of a call, as fingerprints hash it; None if a keyword has no lasting form."""
    texts = {key: keyword_text(value) for key, value in sorted(keywords.items())}
    return None if None in texts.values() else " ".join([name, *(f"{k}={v}" for k, v in texts.items())])


def allowed(function: Any) -> tuple[str, int, set[str]] | None:
    """Its entry in the allow-list, which also holds Dask's cast and the ufuncs of NumPy and SciPy."""
    if is_function(function, ASTYPE):
        return "astype", 1, {"astype_dtype", "casting", "copy", "order"}
    known = next((entry for candidate, entry in _KNOWN.items() if candidate is function), None)
    if isinstance(function, np.ufunc) and function.nout == 1 and function.signature is None:
        # Those made by `frompyfunc` run any Python code, so a ufunc must be found under its name.
        name, nin = function.__name__, function.nin
        for module in ("numpy", "scipy.special"):
            if getattr(sys.modules.get(module), name, None) is function:
                known = known or (f"{module}.{name}", nin, {"dtype"})
    return known


def label_of(function: Any, arity: int, keywords: Mapping[str, Any]) -> str | None:
    """The label of an allowed call, or None."""
    if is_function(function, ENFORCE_DTYPE):
        rest = dict(keywords)
        inner = label_of(rest.pop("enforce_dtype_function", None), arity, {})
        return inner and (labelled(inner, rest) if rest.keys() == {"enforce_dtype"} else None)
    known = allowed(function)
    if known is None or known[1] != arity or not keywords.keys() <= known[2]:
        return None
    return labelled(known[0], keywords)


def applied(
    label: str, function: Callable[..., Any], keywords: Mapping[str, Any], args: Sequence[Any], shape: Shape
) -> Operand | None:
    """`function` of operands and scalars, with the dtype that it really gives; None if it fails on them."""
    function = partial(function, **keywords) if keywords else function
    samples = [np.ones(1, arg.dtype) if isinstance(arg, Operand) else arg for arg in args]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            dtype = function(*samples).dtype
    except Exception:
        return None
    if label == CONJUGATE and isinstance(args[0], Operand) and args[0].dtype == dtype:
        return args[0].conjugate()
    nodes = tuple(
        arg.broadcast_to(shape).root if isinstance(arg, Operand) else Scalar.of(arg) for arg in args
    )
    return Operand(Apply(label, nodes, dtype, function), shape, dtype)


def astype(operand: Operand, dtype: np.dtype[Any]) -> Operand | None:
    """A cast with the same label as Dask's."""
    return applied(CAST + dtype.str, operator.methodcaller("astype", dtype), {}, [operand], operand.shape)


def cast(operand: Operand, dtype: np.dtype[Any]) -> Operand | None:
    return operand if operand.dtype == dtype else astype(operand, dtype)
