"""Evaluating an operand on a GPU, so that what crosses the bus is what is stored.

An expression is split into *parts*, which the host reads, and the functions above them. NumPy hands those to
CuPy. Every argument is first cast to the dtype of NumPy's loop, so CuPy's own promotion decides nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from daskblas.core import grid as g
from daskblas.kernels.backend import Array
from daskblas.operands.expression import CAST, Apply, Expression, Operand, Scalar, SourceView, walk

_INTEGERS, _REALS = "?bBhHiIlLqQ", "fd"
_FUNCTIONS = {  # by the dtypes in which CuPy's give NumPy's values
    _INTEGERS + _REALS + "FD": "add subtract multiply negative conjugate square equal not_equal where",
    _INTEGERS + _REALS: "absolute maximum minimum less less_equal greater greater_equal logical_not",
    _INTEGERS: "bitwise_and bitwise_or invert",
    _REALS: "divide power sqrt exp expm1 log log1p log2 log10 sin cos tanh isnan isfinite",
}
_OPERATORS = """
    add:add sub:subtract mul:multiply truediv:divide pow:power neg:negative abs:absolute invert:invert
    and_:bitwise_and or_:bitwise_or lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal
"""
LOOPS = {name: loops for loops, names in _FUNCTIONS.items() for name in names.split()}
_BY_LABEL = {f"numpy.{name}": name for name in LOOPS}
_BY_LABEL |= dict(f"operator.{pair}".split(":") for pair in _OPERATORS.split())
_DTYPES = _INTEGERS + "efdFD"


class _Step(NamedTuple):
    """function(*args), with each argument in its dtype. One that is no node is a constant."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    dtypes: tuple[np.dtype[Any], ...]


@dataclass(frozen=True)
class DeviceExpression:
    """An operand as functions that a GPU has, of `parts`. Those have length 1 where they are broadcast."""

    parts: tuple[Operand, ...]
    root: Expression
    steps: dict[Apply, _Step]
    """Each after its arguments."""

    @classmethod
    def of(cls, operand: Operand) -> DeviceExpression | None:
        """None if the host has to evaluate all of it, or would have to read a source twice."""
        below: dict[SourceView | Apply, None] = {}
        steps: dict[Apply, _Step] = {}

        def visit(node: Expression) -> None:
            if isinstance(node, Apply) and node not in steps and (step := _step(node)):
                for arg in node.args:
                    visit(arg)
                steps[node] = step
            elif not (isinstance(node, Scalar) or node in steps):
                below[node] = None

        visit(operand.root)
        parts = tuple(_part(node, operand.shape) for node in below)
        is_read_once = sum(len(part.leaves) for part in parts) == len(operand.leaves)
        has_dtypes = all(part.dtype.char in _DTYPES for part in parts)
        is_dense = not any(leaf.source.is_sparse for leaf in operand.leaves)  # `keeping_zeros` is the host's
        return cls(parts, operand.root, steps) if parts and is_read_once and has_dtypes and is_dense else None

    def evaluate(self, parts: Sequence[Array], out: Array) -> None:
        """out[...] = the expression of the values of its `parts`, in slabs whose temporaries fill no more."""
        sizes = [node.dtype.itemsize for node in self.steps]
        casts = max((sum(x.itemsize for x in step.dtypes) for step in self.steps.values()), default=1)
        for box in g.boxes(g.refine(g.outline(g.whole(out.shape)), out.nbytes // (sum(sizes) + casts))):
            slab = g.within(box, g.whole(out.shape))
            values = {
                part.root: x[
                    tuple(cut if n > 1 else slice(None) for cut, n in zip(slab, x.shape, strict=True))
                ]
                for part, x in zip(self.parts, parts, strict=True)
            }
            for node, (function, args, dtypes) in self.steps.items():
                known = (values[x] if isinstance(x, Apply | SourceView) else x for x in args)
                values[node] = function(
                    *(x.astype(t, copy=False) for x, t in zip(known, dtypes, strict=True))
                )
            out[slab] = values[self.root]


def _part(node: SourceView | Apply, shape: g.Shape) -> Operand:
    axes = {axis for x in walk(node) if isinstance(x, SourceView) for axis in x.axes}
    return Operand(node, tuple(n if axis in axes else 1 for axis, n in enumerate(shape)), node.dtype)


def _step(node: Apply) -> _Step | None:
    """None unless a GPU gives the same values."""
    arrays = [arg.dtype for arg in node.args if not isinstance(arg, Scalar)]
    if node.axes or not arrays or any(x.char not in _DTYPES for x in [*arrays, node.dtype]):
        return None
    if node.label.startswith(CAST):  # C leaves the cast of NaN to an integer undefined
        keeps_kind = np.can_cast(arrays[0], node.dtype, "same_kind") and node.dtype.isnative
        cast = methodcaller("astype", node.dtype, copy=False)
        return _Step(cast, node.args, tuple(arrays)) if keeps_kind else None
    label, *keywords = node.label.split()
    if label not in _BY_LABEL or not all(x.startswith("enforce_dtype=") for x in keywords):
        return None
    function = getattr(np, name := _BY_LABEL[label])
    try:
        *dtypes, result = _loop(function, node)
        with np.errstate(all="raise"):
            args = [
                _constant(x, t) if isinstance(x, Scalar) else x
                for x, t in zip(node.args, dtypes, strict=True)
            ]
    except (TypeError, OverflowError, FloatingPointError):
        return None
    is_alike = result == node.dtype and dtypes[-1].char in LOOPS[name] and len(set(dtypes[-2:])) == 1
    return _Step(function, tuple(args), tuple(dtypes)) if is_alike else None


def _loop(function: Any, node: Apply) -> tuple[np.dtype[Any], ...]:
    """The dtypes in which NumPy takes the arguments, and that of the result."""
    if function is np.where:
        return np.dtype(bool), node.dtype, node.dtype, node.dtype
    given = (x.value if isinstance(x, Scalar) else x for x in node.args)
    kinds = (np.dtype(bool) if isinstance(x, bool) else getattr(x, "dtype", type(x)) for x in given)
    return function.resolve_dtypes((*kinds, None))


def _constant(scalar: Scalar, dtype: np.dtype[Any]) -> Any:
    return np.array(scalar.value, dtype)[()]
