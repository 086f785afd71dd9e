"""`einsum`, as a sequence of products of two arrays.

Only a product that sums is a run of GEMM. Diagonals, sums within one array and element-wise products are
expressions, which the tasks of the next product evaluate as they read.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from daskblas.algorithms.gemm.contraction import Contraction, unified
from daskblas.cluster.budgets import with_budget_advice
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.engine.inlined import Inlined
from daskblas.engine.recipes import lazy_result
from daskblas.errors import DtypeError, UsageError
from daskblas.kernels.gemm import GemmKernel
from daskblas.operands.arguments import Argument, Chunks, numeric_dtype
from daskblas.operands.expression import Operand, Pick
from daskblas.operands.sources.diagonal import Diagonal
from daskblas.operands.tracing.functions import applied, cast
from daskblas.products._pairs import contracted, numeric_arguments, warn_if_narrow
from daskblas.products._subscripts import Label, labelled, lengths_of, path_for, separated

_CHUNK_BYTES = (
    2**25
)  # a chunk of a result is cut only if it is larger than this and than the operands' chunks


@with_budget_advice
def einsum(
    *operands: Any,
    dtype: DTypeLike | None = None,
    optimize: Any = True,
    casting: str = "safe",
    order: str | None = "K",
    split_every: Any = None,
) -> da.Array:
    """A sum of products of any number of arrays, by the rules of `numpy.einsum`.

    The arrays are multiplied two at a time, in the order that `opt_einsum` finds.

    Parameters
    ----------
    *operands
        Subscripts such as ``"ij,jk->ik"`` and then the arrays; or each array followed by a list of integers,
        and perhaps a last list for the result. The arrays are dask, NumPy or zarr arrays, or DataArrays.
    dtype : dtype, optional
        That of the sums and of the result; by default NumPy's.
    optimize : bool, str or list, default True
        A method of `opt_einsum`, such as ``"optimal"``, or a path from `numpy.einsum_path`. False does the
        same as True.
    casting : str, default "safe"
        Which casts to `dtype` are allowed, as for `numpy.can_cast`.
    order, split_every
        Accepted as in `dask.array.einsum`, with no effect.

    Returns
    -------
    dask.array.Array
        The lazy result. Each axis is chunked as in the operands, or finer where chunks would grow large.

    Raises
    ------
    UsageError
        If the subscripts, `optimize`, `casting` or `order` are malformed.
    ShapeError
        If the subscripts do not fit the shapes, or an array with a diagonal has unknown chunk sizes.
    DtypeError
        If an array does not hold numbers or booleans, or cannot be cast to `dtype`.
    BudgetError
        If no task fits the memory that `daskblas.memory` allows.

    Warns
    -----
    OverflowWarning
        If the sums are 8- or 16-bit integers, which wrap around as NumPy's do.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> x = np.array([[1, 2], [3, 4]])
    >>> daskblas.einsum("ti,t,tj->ij", x, np.array([1, 10]), x).compute()
    array([[ 91, 122],
           [122, 164]])
    >>> int(daskblas.einsum("ii", x))
    5
    """
    if order not in (None, *"CFAKcfak"):
        raise UsageError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    return einsum_in_chunks(operands, dtype, optimize, casting)


def einsum_in_chunks(
    operands: Sequence[Any],
    dtype: DTypeLike | None,
    optimize: Any,
    casting: str,
    chunks: Chunks | None = None,
) -> da.Array:
    """`einsum`, with `chunks` as those of the result if they are given."""
    values, subscripts, wanted = separated(operands)
    machine, arguments = numeric_arguments(**{f"operand {i}": x for i, x in enumerate(values)})
    shapes = [x.array.shape for x in arguments]
    inputs, out = labelled(subscripts, wanted, shapes)
    lengths = lengths_of(inputs, shapes)
    dtype = _dtype_for(arguments, dtype, casting)
    if len(lengths) > len(out):
        warn_if_narrow(dtype)
    terms = [_unbroadcast(x, labels, lengths) for x, labels in zip(arguments, inputs, strict=True)]
    if any(n == 0 for n in lengths.values()) and all(x.values.is_sized for x in terms):
        return da.zeros([lengths[label] for label in out], dtype=dtype, chunks=chunks or "auto")

    largest = max(math.prod(map(max, x.chunks)) if x.is_sized else 0 for x in arguments)
    steps = _Steps(machine, GemmKernel(dtype).tile_dtype, max(largest, _CHUNK_BYTES // dtype.itemsize))
    terms = [steps.diagonal(_castable(x, dtype)) for x in terms]
    terms = [steps.summed(x, _used(out, terms[:i] + terms[i + 1 :])) for i, x in enumerate(terms)]
    for places in path_for([x.labels for x in terms], out, lengths, optimize):
        first, *taken = (terms[i] for i in sorted(places))
        terms = [x for i, x in enumerate(terms) if i not in places]
        while taken:
            second = taken.pop(0)
            if not (terms or taken):
                return steps.product(first, second, out, dtype, chunks).values.array
            kept = _used(out, terms + taken)
            labels = [label for label in dict.fromkeys(first.labels + second.labels) if label in kept]
            first = steps.product(first, second, labels, steps.dtype)
        terms.append(first)
    return steps.arranged(terms[0], out, dtype, chunks)


class _Term(NamedTuple):
    """An array, with a label for each axis."""

    values: Argument
    labels: list[Label]

    def changed(self, array: da.Array, labels: list[Label]) -> _Term:
        """Another array made from it, whose axes are chunked as they were."""
        chunks = dict(zip(self.labels, self.values.chunks, strict=True))
        return _Term(Argument(self.values.name, array, tuple(chunks[label] for label in labels)), labels)

    def spread(self, labels: Sequence[Label], shape: g.Shape) -> Operand:
        """As an operand with these axes, broadcast along those that it lacks."""
        return self.values.operand().view([Pick(labels.index(label)) for label in self.labels], shape)


def _used(out: Sequence[Label], terms: Sequence[_Term]) -> set[Label]:
    return {*out, *(label for x in terms for label in x.labels)}


def _dtype_for(arguments: Sequence[Argument], requested: DTypeLike | None, casting: Any) -> np.dtype[Any]:
    if casting not in ("no", "equiv", "safe", "same_kind", "unsafe"):
        raise UsageError(f"casting must be 'no', 'equiv', 'safe', 'same_kind' or 'unsafe', not {casting!r}")
    own = [x.array.dtype for x in arguments]
    dtype = numeric_dtype(np.result_type(*own) if requested is None else requested)
    for x in arguments:
        if not np.can_cast(x.array.dtype, dtype, casting):
            raise DtypeError(
                f"{x.name} is {x.array.dtype}, and casting={casting!r} forbids a cast to {dtype}"
            )
    return dtype


def _castable(x: _Term, dtype: np.dtype[Any]) -> _Term:
    """Safe casts are left to the tasks that read it, so that a narrow array stays narrow."""
    array = x.values.array
    return x if np.can_cast(array.dtype, dtype) else x.changed(array.astype(dtype), x.labels)


def _unbroadcast(x: Argument, labels: list[Label], lengths: dict[Label, Any]) -> _Term:
    """Without the axes of length 1 that are longer in other arrays."""
    stays = [n != 1 or lengths[label] == 1 for label, n in zip(labels, x.array.shape, strict=True)]
    if all(stays):
        return _Term(x, labels)
    kept = [label for label, stay in zip(labels, stays, strict=True) if stay]
    return _Term(x, labels).changed(x.array[tuple(slice(None) if stay else 0 for stay in stays)], kept)


@dataclass(frozen=True)
class _Steps:
    """The steps of one einsum. Partial results have `dtype`, and chunks of at most `chunk_size` elements."""

    machine: Machine
    dtype: np.dtype[Any]
    chunk_size: int

    def diagonal(self, x: _Term) -> _Term:
        """With no label twice."""
        if len(set(labels := x.labels)) == len(labels):
            return x
        operand = x.values.operand()
        while repeated := [label for label in labels if labels.count(label) > 1]:
            pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
            axes = [axis for axis in range(len(labels)) if axis not in pair] + pair
            operand = Operand.of(Diagonal((operand.transpose(axes),)))
            labels = [labels[axis] for axis in axes[:-1]]
        chunks = tuple(x.values.array.chunks[x.labels.index(label)] for label in labels)
        return x.changed(self._inlined(operand, operand.dtype, chunks), labels)

    def summed(self, x: _Term, kept: Collection[Label]) -> _Term:
        """Over the labels that are not `kept`."""
        if not (axes := tuple(axis for axis, label in enumerate(x.labels) if label not in kept)):
            return x
        array = x.values.array
        total = array.any(axes) if self.dtype.kind == "b" else array.sum(axes, self.dtype)
        return x.changed(total, [label for label in x.labels if label in kept])

    def product(
        self, a: _Term, b: _Term, out: list[Label], dtype: np.dtype[Any], chunks: Chunks | None = None
    ) -> _Term:
        labels, chunks = Contraction(a.labels, b.labels, out), chunks or self._chunks([a, b], out)
        if labels.inner or not (a.values.is_sized and b.values.is_sized):
            array = contracted("einsum", a.values, b.values, labels, GemmKernel(dtype), chunks, self.machine)
        else:
            shape = tuple(map(sum, chunks))
            sides = [cast(x.spread(out, shape), self.dtype) for x in (a, b)]
            array = self._inlined(applied("numpy.multiply", np.multiply, {}, sides, shape), dtype, chunks)
        return _Term(Argument("a partial product", array, array.chunks), out)

    def arranged(self, x: _Term, out: list[Label], dtype: np.dtype[Any], chunks: Chunks | None) -> da.Array:
        """The only array, with its axes in the order of the result."""
        axes = [x.labels.index(label) for label in out]
        if not x.values.is_sized:
            return x.values.array.transpose(axes).astype(dtype)
        return self._inlined(x.values.operand().transpose(axes), dtype, chunks or self._chunks([x], out))

    def _inlined(self, operand: Operand | None, dtype: np.dtype[Any], chunks: Chunks) -> da.Array:
        operand = operand and cast(operand, dtype)
        assert operand is not None  # numbers can always be multiplied and cast
        return lazy_result(Inlined(operand), "einsum", chunks, self.machine)

    def _chunks(self, terms: Sequence[_Term], out: Sequence[Label]) -> Chunks:
        found: dict[Label, tuple[Any, ...]] = {}
        for x in terms:
            for label, sizes in zip(x.labels, x.values.chunks, strict=True):
                found[label] = unified(found.get(label, sizes), sizes)
        chunks = tuple(found[label] for label in out)
        if not all(x.values.is_sized for x in terms):
            return chunks
        # Cutting the leading axes first keeps the rows of a chunk long.
        grid = list(g.refine(g.grid_of(chunks), math.prod(map(sum, chunks))))
        for axis, edges in enumerate(grid):
            parts = g.ceil_div(math.prod(g.largest(tuple(grid))), self.chunk_size)
            [grid[axis]] = g.refine((edges,), g.ceil_div(g.largest((edges,))[0], parts))
        return tuple(tuple(map(len, g.spans(edges))) for edges in grid)
