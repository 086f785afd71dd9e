"""Splitting an expression over a sparse matrix into a sparse part and rank-one terms.

Its *background* is what it gives where the matrix has no entry. If that is zero, as for log1p(x / sums), the
expression is sparse as it stands. Otherwise the background must be a short sum of products of a column and a
row, as it is for (x − mean) / std.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskblas.operands.expression import CAST, CONJUGATE, Apply, Expression, Operand, Scalar, SourceView, walk

_MOST_TERMS = 8
_ONE = Scalar.of(np.ones(1))
_LINEAR: dict[str, Any] = {
    **dict.fromkeys(["operator.add", "numpy.add"], np.add),
    **dict.fromkeys(["operator.sub", "numpy.subtract"], np.subtract),
    **dict.fromkeys(["operator.mul", "numpy.multiply"], np.multiply),
    **dict.fromkeys(["operator.truediv", "numpy.divide"], np.divide),
    **dict.fromkeys(["operator.neg", "numpy.negative"], np.negative),
    CONJUGATE: np.conjugate,
}

Term = tuple[Expression, Expression]
"""A factor that varies only from row to row, and one that varies only from column to column."""


class Split(NamedTuple):
    sparse: Expression | None
    """What to add to the terms at the stored entries."""
    terms: tuple[Term, ...] = ()


def evaluated(node: Expression, values: Mapping[SourceView, Any]) -> Any:
    if isinstance(node, Apply):
        return node.function(*[evaluated(arg, values) for arg in node.args])
    return node.value if isinstance(node, Scalar) else values[node]


def split(node: Expression, matrix: SourceView) -> Split | None:
    """None if the background has no such form. `matrix` is the only leaf that varies along both axes."""
    if matrix not in walk(node):
        return _as_term(node) or _linear(node, matrix)
    assert not isinstance(node, Scalar)
    background = _background(node, matrix)
    if _is_zero(background):
        return Split(node)
    if node.dtype.kind not in "fc" or (
        isinstance(background, Scalar) and not np.isfinite(background.value).all()
    ):
        return None
    if (found := _linear(node, matrix)) is None and (term := _as_term(background)) is not None:
        return Split(_applied(np.subtract, node, background), term.terms)
    return found


def _background(node: Expression, matrix: SourceView) -> Expression:
    """As in SciPy, an entry that is not stored stays zero whatever vector multiplies or divides it."""
    if node == matrix:
        return Scalar.of(np.zeros(1, matrix.dtype))
    if not isinstance(node, Apply) or matrix not in walk(node):
        return node
    found = replace(node, args=tuple(_background(arg, matrix) for arg in node.args))
    if not _axes(found):
        with np.errstate(all="ignore"):
            if not any(isinstance(x, SourceView) for x in walk(found)):
                return Scalar.of(np.reshape(evaluated(found, {}), 1))
    factors = {np.multiply: found.args, np.divide: found.args[:1]}.get(_ufunc(node), ())
    return Scalar.of(np.zeros(1, node.dtype)) if any(map(_is_zero, factors)) else found


def keeping_zeros(operand: Operand) -> Operand:
    """With products and quotients in which a zero stays zero, among entries and in dense tiles alike."""
    matrices = {x for x in operand.leaves if x.source.is_sparse and not operand.is_broadcast(x)}

    def changed(node: Expression) -> Expression:
        if not isinstance(node, Apply):
            return node
        new, below = replace(node, args=tuple(map(changed, node.args))), replace(operand, root=node)
        whole = [x for x in below.leaves if x in matrices or len(x.axes) > 1]
        if len(whole) != 1 or whole[0] not in matrices or len(below.leaves) == 1 or not is_plain(below):
            return new
        for side in range({np.multiply: 2, np.divide: 1}.get(_ufunc(node), 0) * (node.dtype.kind in "fc")):
            if whole[0] in walk(arg := node.args[side]) and _is_zero(_background(arg, whole[0])):
                return replace(new, function=partial(_zero_where_zero, node.function, side))
        return new

    return replace(operand, root=changed(operand.root)) if matrices else operand


def is_plain(operand: Operand) -> bool:
    """Whether all its functions are element-wise, and give numbers."""
    return not any(x.axes or x.dtype.kind not in "biufc" for x in operand.nodes if isinstance(x, Apply))


def _zero_where_zero(function: Any, side: int, *args: Any) -> Any:
    with np.errstate(all="ignore"):
        out = function(*args)
    return np.where(args[side] == 0, 0, out) if np.isnan(out).any() else out


def _linear(node: Expression, matrix: SourceView) -> Split | None:
    """From the splits of its arguments, if the function is linear in the one that is sparse."""
    if not isinstance(node, Apply) or node.dtype.kind not in "fc":
        return None
    ufunc = _ufunc(node)
    if not (ufunc or node.label.startswith(CAST)):
        return None
    parts = [part for arg in node.args if (part := split(arg, matrix)) is not None]
    if len(parts) < len(node.args):
        return None
    if ufunc in (np.add, np.subtract):
        first, second = (_mapped(x, partial(_cast, node.dtype), None) for x in parts)
        second = second if ufunc is np.add else _mapped(second, partial(_applied, np.negative), np.negative)
        present = [x.sparse for x in (first, second) if x.sparse is not None]
        sparse = _applied(np.add, *present) if len(present) == 2 else next(iter(present), None)
        terms = first.terms + second.terms
        return Split(sparse, terms) if len(terms) <= _MOST_TERMS else None
    if ufunc in (np.multiply, np.divide):
        return _scaled(node, ufunc, parts)
    [arg] = node.args
    if ufunc is None and not isinstance(arg, Scalar) and arg.dtype.kind == "c" != node.dtype.kind:
        return None
    return _mapped(parts[0], lambda sparse: replace(node, args=(sparse,)), ufunc)


def _scaled(node: Apply, ufunc: Any, parts: list[Split]) -> Split | None:
    for side in (1, 0) if ufunc is np.multiply else (1,):
        factor, other = parts[side], parts[1 - side]
        if factor.sparse is None and len(factor.terms) == 1:
            [(u, v)] = factor.terms
            terms = tuple(
                (_applied(ufunc, left, u), _applied(ufunc, right, v)) for left, right in other.terms
            )
            args = tuple(arg if i == side else other.sparse for i, arg in enumerate(node.args))
            return Split(other.sparse and replace(node, args=args), terms)  # type: ignore[arg-type]
    return None


def _mapped(part: Split, on_sparse: Callable[[Expression], Expression], ufunc: Any) -> Split:
    """A sign or a conjugate. With no `ufunc` it is a cast, which leaves the terms in double precision."""
    terms = part.terms
    if ufunc is not None:
        terms = tuple(
            (_applied(ufunc, u), _applied(ufunc, v) if ufunc is np.conjugate else v) for u, v in terms
        )
    return Split(part.sparse and on_sparse(part.sparse), terms)


def _as_term(node: Expression) -> Split | None:
    if len(axes := _axes(node)) > 1:
        return None
    factor = _applied(_in_double, node)
    return Split(None, ((factor, _ONE) if axes == {0} else (_ONE, factor),))


def _in_double(values: Any) -> Any:
    return np.asarray(values, complex if np.iscomplexobj(values) else float)


def _axes(node: Expression) -> set[int]:
    return {axis for x in walk(node) if isinstance(x, SourceView) for axis in x.axes}


def _is_zero(node: Expression) -> bool:
    return isinstance(node, Scalar) and node.value is not None and not np.any(node.value)


def _ufunc(node: Apply) -> Any:
    return _LINEAR.get(node.label.partition(" ")[0])


def _applied(function: Any, *args: Expression) -> Apply:
    """Only `evaluated` sees such a node, and that has no use for its dtype."""
    return Apply(function.__name__, args, np.dtype(float), function)


def _cast(dtype: np.dtype[Any], node: Expression) -> Apply:
    return Apply(CAST + dtype.str, (node,), dtype, partial(np.asarray, dtype=dtype))
