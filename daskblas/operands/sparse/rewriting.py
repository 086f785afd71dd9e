"""Moving lists of indices and concatenations into sparse sources, so that what they give is sparse too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from daskblas.operands.expression import Expression, Operand, SourceView, substituted, with_item
from daskblas.operands.source import Source
from daskblas.operands.sources.gathered import Gathered, taken
from daskblas.operands.sources.joined import Joined
from daskblas.operands.sparse.csr import Numbers
from daskblas.operands.sparse.form import sparse_form
from daskblas.operands.sparse.source import has_sparse, is_matrix, without_slices
from daskblas.operands.sparse.stacked import Stacked


def kept_sparse(operands: Sequence[Operand]) -> list[Operand]:
    return substituted(operands, _change) if has_sparse(*operands) else list(operands)


def _change(source: Source) -> Operand | None:
    if isinstance(source, Joined) and len(source.shape) == 2:
        return _stacked(kept_sparse(source.operands), source.axis)
    if not isinstance(source, Gathered) or any(len(x.inner) != 1 or len(x.outer) != 1 for x in source.groups):
        return None
    [operand] = kept_sparse(source.operands)
    if not any(map(is_matrix, operand.leaves)):
        return None
    for axis, group in enumerate(source.groups):
        if group.indices is not None:
            root = operand.with_leaves(partial(_taken, operand, axis, group.indices.values)).root
            operand = Operand(root, with_item(operand.shape, axis, *group.outer), operand.dtype)
    return operand


def _taken(operand: Operand, axis: int, indices: Numbers, leaf: SourceView) -> Expression:
    if not is_matrix(leaf) or axis not in leaf.axes or len(indices) == 1:
        return taken(Operand(leaf, operand.shape, leaf.dtype), axis, indices).root
    leaf = without_slices(leaf, operand.shape)
    source: Any = leaf.source
    return SourceView(source.selected(leaf.axes.index(axis), indices), leaf.picks)


def _stacked(parts: Sequence[Operand], axis: int) -> Operand | None:
    """Only along the axis by which all parts are stored."""
    forms = [x for x in map(sparse_form, parts) if x is not None and x.transposed == axis and not x.rank]
    if len(forms) < len(parts):
        return None
    shape = sum(x.shape[0] for x in forms), forms[0].shape[1]
    operands = tuple(x.operand for x in forms)
    source = Stacked(operands, "a concatenation of sparse matrices", shape, shape, *map(range, shape))
    return Operand.of(source).transpose((axis, 1 - axis))
