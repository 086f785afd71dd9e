"""Sums, means, variances and extremes of a sparse operand, from its stored entries alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskblas.core import grid as g
from daskblas.errors import BudgetError
from daskblas.kernels.cpu.sparse import column_moments
from daskblas.kernels.reductions import Reduction, State
from daskblas.operands.expression import Operand
from daskblas.operands.sparse.csr import Csr, Numbers
from daskblas.operands.sparse.form import Band, SparseForm, sparse_form

_LINEAR = "sum", "mean", "var"
_UFUNCS: dict[str, Any] = {"min": np.minimum, "max": np.maximum, "any": np.logical_or, "all": np.logical_and}
_SKIPPING: dict[str, Any] = {"min": np.fmin, "max": np.fmax}
_BAND_BYTES = 2**25
_ENTRY_BYTES = 64  # of temporaries
_LINE_BYTES = 96


def form_to_reduce(operand: Operand, reductions: Sequence[Reduction]) -> SparseForm | None:
    """Its sparse form, if `state_of` can take these reductions from that."""
    if (form := sparse_form(operand)) is None:
        return None
    if form.rank:
        return form if all(x.kind in _LINEAR and not x.skips_nan for x in reductions) else None
    return form if all(x.kind != "prod" for x in reductions) else None


def bands_to_reduce(form: SparseForm, memory: int) -> g.Grid:
    """The pieces in which a pass takes the operand that has this form."""
    rows = range(form.shape[0])
    for share in (16, 64, 1024):
        edges = form.cut(rows, min(memory // share, _BAND_BYTES), _LINE_BYTES)
        pieces = (edges, (0, form.shape[1]))[:: -1 if form.transposed else 1]
        if (needed := reducing_bytes(form, pieces) + form.held_bytes(edges)) <= memory:
            return pieces
    raise BudgetError(
        f"a reduction of {form.source.label} does not fit a task: raise daskblas.memory", needed
    )


def reducing_bytes(form: SparseForm, pieces: g.Grid) -> int:
    edges = pieces[form.transposed]
    entries = int(np.diff(form.offsets[list(edges)]).max())
    return form.band_bytes(edges) + _ENTRY_BYTES * entries + _LINE_BYTES * sum(g.largest(pieces))


def state_of(reduction: Reduction, band: Band, transposed: bool) -> State:
    """What `reduction.partial` gives for the band or, if `transposed`, for its transpose."""
    axes = [1 - axis if transposed else axis for axis in reduction.axes]
    with np.errstate(all="ignore"):
        state = _along(reduction, band, max(axes))
        if len(axes) == 2:
            state = _joined(reduction, state)
    return tuple(np.expand_dims(x, reduction.axes[0]) for x in state)


def _along(reduction: Reduction, band: Band, axis: int) -> State:
    """The state of each column for `axis` 0, and of each row for 1."""
    matrix, kind, dtype = band.matrix, reduction.kind, reduction.dtype
    values, length, lines = matrix.data, matrix.shape[axis], matrix.shape[1 - axis]
    if kind in _UFUNCS:
        ufunc = (_SKIPPING if reduction.skips_nan else _UFUNCS).get(kind, _UFUNCS[kind])
        values, first = values.astype(dtype, copy=False), np.zeros(lines, dtype)
        # A line with a gap starts from zero, and a full one from any of its entries.
        first[_lines_of(matrix, axis)] = values
        first[_stored(matrix, axis) < length] = 0
        return (_folded(ufunc, first, values, matrix, axis),)
    wide = np.result_type(values.dtype, dtype, float) if dtype.kind in "fc" else dtype
    count = np.full(lines, length)
    missing: Any = np.isnan(values) if reduction.skips_nan and values.dtype.kind in "fc" else np.False_
    if missing.any():
        count = count - _folded(np.add, np.zeros(lines, int), missing, matrix, axis)
        values = np.where(missing, 0, values)
    elif kind != "sum" and axis == 0 and not band.left.size:
        mean, squares, _ = column_moments(matrix)
        return (mean * length, count, squares)[: 2 + (kind == "var")]
    total = _folded(np.add, np.zeros(lines, wide), values, matrix, axis)
    along, across = (x.astype(wide) for x in (band.left, band.right)[:: -1 if axis else 1])
    if along.size:
        total += across @ along.sum(0)
    if kind != "var":
        return (total, count)[: 1 + (kind == "mean")]
    mean, own = total / np.maximum(count, 1), _lines_of(matrix, axis)
    if not along.size:
        away = np.where(missing, 0, np.abs(values - mean[own]) ** 2)
        gaps = (length - _stored(matrix, axis)) * np.abs(mean) ** 2
        return total, count, _folded(np.add, gaps, away, matrix, axis)
    # The squares of the terms alone, and what the stored entries change of them.
    centre, background = along.mean(0), -mean[own]
    squares = ((across @ ((along - centre).T @ (along - centre).conj())) * across.conj()).sum(1).real
    squares += length * np.abs(across @ centre - mean) ** 2
    for u, v in zip(along.T, across.T, strict=True):
        background += u[_lines_of(matrix, 1 - axis)] * v[own]
    change = np.abs(values + background) ** 2 - np.abs(background) ** 2
    return total, count, np.maximum(_folded(np.add, squares, change, matrix, axis), 0)


def _joined(reduction: Reduction, state: State) -> State:
    """The state of all lines together."""
    if reduction.kind in _UFUNCS:
        return (reduction.partial(state[0][None])[0][0],)
    total, *rest = (x.sum(keepdims=True, dtype=x.dtype) for x in state)
    if reduction.kind == "var":
        means = state[0] / np.maximum(state[1], 1) - total / np.maximum(rest[0], 1)
        rest[1] += state[1] @ np.abs(means) ** 2
    return total, *rest


def _lines_of(matrix: Csr, axis: int) -> Numbers:
    """For each entry, the column that it lies in for `axis` 0, and the row for 1."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)) if axis else matrix.indices


def _stored(matrix: Csr, axis: int) -> Numbers:
    return np.diff(matrix.indptr) if axis else np.bincount(matrix.indices, minlength=matrix.shape[1])


def _folded(ufunc: Any, out: Numbers, values: Numbers, matrix: Csr, axis: int) -> Numbers:
    """Fold one of `values` for each entry into its line's element of `out`."""
    if axis == 0:
        ufunc.at(out, matrix.indices, values.astype(out.dtype, copy=False))
    elif len(rows := np.flatnonzero(np.diff(matrix.indptr))):
        out[rows] = ufunc(out[rows], ufunc.reduceat(values, matrix.indptr[rows], dtype=out.dtype))
    return out
