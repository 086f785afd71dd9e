"""Reading the subscripts of `einsum`, and ordering its products."""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import opt_einsum

from daskblas.errors import ShapeError, UsageError
from daskblas.products._pairs import differ

Label = str | int
"""A letter, a number from a sublist, or for an axis under "..." its negative place from the end."""
_GUESSED_LENGTH = 2**16  # of an axis whose length is unknown


def separated(arguments: Sequence[Any]) -> tuple[list[Any], list[list[Any]], list[Any] | None]:
    """The arrays, the subscripts of each, and those of the result if given. A subscript may be `...`."""
    if len(arguments) < 2:
        raise UsageError("einsum needs subscripts and at least one array")
    if not isinstance(arguments[0], str):
        out = _sublist(arguments[-1]) if len(arguments) % 2 else None
        return list(arguments[:-1:2]), list(map(_sublist, arguments[1::2])), out
    text, *arrays = arguments
    left, arrow, right = text.partition("->")
    terms = [_letters(term, text) for term in left.split(",")]
    if len(terms) != len(arrays):
        raise UsageError(f"the subscripts {text!r} are for {len(terms)} arrays, but there are {len(arrays)}")
    return arrays, terms, _letters(right, text) if arrow else None


def _letters(term: str, text: str) -> list[Any]:
    found = re.findall(r"\.\.\.|[^ ]", term)
    for x in found:
        if x != "..." and not (x.isascii() and x.isalpha()):
            raise UsageError(f"the subscripts {text!r} have {x!r} where a letter or '...' must be")
    return [... if x == "..." else x for x in found]


def _sublist(items: Any) -> list[Any]:
    try:
        found = [x if x is ... else operator.index(x) for x in items]
    except TypeError:
        found = [-1]
    if any(x is not ... and x < 0 for x in found):
        raise UsageError(
            "einsum takes a string and then arrays, or each array followed by a list of its subscripts, "
            "which are integers from 0 up or Ellipsis"
        )
    return found


def labelled(
    terms: Sequence[list[Any]], out: list[Any] | None, shapes: Sequence[tuple[Any, ...]]
) -> tuple[list[list[Label]], list[Label]]:
    """A label for every axis of the arrays and of the result."""
    inputs = []
    for number, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        rest = len(shape) - len(term) + (... in term)
        if rest < 0 or (rest and ... not in term):
            named = len(shape) - rest
            raise ShapeError(f"operand {number} has {len(shape)} axes, but its subscripts name {named}")
        inputs.append(_spelled_out(term, rest))
    counts = Counter(label for term in inputs for label in term)
    stacked = sum(map(_is_stacked, counts))
    if out is None:
        out = [..., *sorted(x for x, count in counts.items() if count == 1 and not _is_stacked(x))]
    if stacked and ... not in out:
        raise UsageError("the operands have axes under '...', so the result's subscripts need '...' too")
    for label in (labels := _spelled_out(out, stacked)):
        if label not in counts or labels.count(label) > 1:
            fault = "more than once" if label in counts else "but no operand has it"
            raise UsageError(f"the result has the subscript {label!r} {fault}")
    return inputs, labels


def _spelled_out(term: list[Any], stacked: int) -> list[Label]:
    if term.count(...) > 1:
        raise UsageError("the subscripts of one array can have '...' only once")
    return [label for x in term for label in (range(-stacked, 0) if x is ... else [x])]


def _is_stacked(label: Label) -> bool:
    return isinstance(label, int) and label < 0


def lengths_of(inputs: Sequence[list[Label]], shapes: Sequence[tuple[Any, ...]]) -> dict[Label, Any]:
    """The length of each label. A length of 1 broadcasts between arrays, but not within one."""
    found: dict[Label, Any] = {}
    for number, (term, shape) in enumerate(zip(inputs, shapes, strict=True)):
        own: dict[Label, Any] = {}
        for axis, (label, n) in enumerate(zip(term, shape, strict=True)):
            before = own.get(label, found.get(label, n))
            if differ(before, n) and (label in own or 1 not in (before, n)):
                name = "'...'" if _is_stacked(label) else f"the subscript {label!r}"
                raise ShapeError(f"axis {axis} of operand {number} has length {n}, but {name} has {before}")
            own[label] = n
            if found.get(label, 1) == 1 or (n != 1 and math.isnan(found[label])):
                found[label] = n
    return found


def path_for(
    inputs: Sequence[Sequence[Label]], out: Sequence[Label], lengths: dict[Label, Any], optimize: Any
) -> list[Sequence[int]]:
    """As in NumPy, each step takes the arrays at some places from the list, and appends their product."""
    if isinstance(optimize, tuple | list) and optimize and isinstance(optimize[0], str):
        optimize = optimize[1:] if optimize[0] == "einsum_path" else optimize[0]
    if isinstance(optimize, tuple | list):
        return _checked(optimize, len(inputs))
    symbols = {label: opt_einsum.get_symbol(i) for i, label in enumerate(lengths)}
    *terms, result = ("".join(symbols[label] for label in term) for term in (*inputs, out))
    sizes = {label: _GUESSED_LENGTH if math.isnan(n) else max(1, n) for label, n in lengths.items()}
    shapes = [tuple(sizes[label] for label in term) for term in inputs]
    method = "auto" if optimize in (None, False, True) else optimize
    try:
        if not isinstance(method, opt_einsum.paths.PathOptimizer):
            opt_einsum.paths.get_path_fn(method)
    except (KeyError, AttributeError):
        raise UsageError(f"optimize must be a path or a method of opt_einsum, not {optimize!r}") from None
    return opt_einsum.contract_path(f"{','.join(terms)}->{result}", *shapes, shapes=True, optimize=method)[0]


def _checked(path: Sequence[Any], arrays: int) -> list[Sequence[int]]:
    left = arrays
    for step in path:
        is_valid = isinstance(step, tuple | list) and 0 < len(step) == sum(i in step for i in range(left))
        if not is_valid:
            raise UsageError(f"optimize has the step {step!r}, where it must name some of {left} arrays")
        left -= len(step) - 1
    if left != 1:
        raise UsageError(f"optimize is a path that leaves {left} of the {arrays} arrays, not one")
    return list(path)
