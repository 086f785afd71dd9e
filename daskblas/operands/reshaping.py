"""Folding the axes of an array into the two of a matrix, and unfolding those of results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from daskblas.core.grid import Shape

_LONGEST_REORDERED = 2**24  # the client holds a few lists of that many indices


@dataclass(frozen=True)
class Fold:
    """Axes of this `shape` as one. Their elements come in C order; with `chunks`, one chunk after another."""

    shape: Shape
    chunks: tuple[Shape, ...] | None = None

    @cached_property
    def order(self) -> NDArray[np.intp]:
        """For each place along the one axis, the element's place in C order."""
        assert self.chunks is not None
        numbers = [np.repeat(np.arange(len(sizes)), sizes) for sizes in self.chunks]
        chunk = np.ravel_multi_index(np.ix_(*numbers), list(map(len, self.chunks)))
        return np.argsort(chunk, axis=None, kind="stable")


def folded(
    values: da.Array, row_axes: int, any_order: tuple[bool, bool] = (False, False)
) -> tuple[da.Array, Fold, Fold]:
    """The matrix whose rows run over the first `row_axes` axes, and how its rows and columns were folded.

    In C order, a band of the matrix cuts across many chunks, which are then read several times. So if the
    longer side may have `any_order`, it goes chunk by chunk.
    """
    parts = slice(row_axes), slice(row_axes, None)
    folds = [Fold(values.shape[part]) for part in parts]
    lengths = [math.prod(fold.shape) for fold in folds]
    matrix, long = _reshaped(values, lengths), int(lengths[1] > lengths[0])
    chunks = values.chunks[parts[long]]
    is_cut = any(len(sizes) > 1 for sizes in chunks[1:])
    if any_order[long] and is_cut and values.size and lengths[long] <= _LONGEST_REORDERED:
        folds[long] = Fold(folds[long].shape, chunks)
        sizes = tuple(map(math.prod, itertools.product(*chunks)))  # which the results take over
        matrix = da.take(matrix, folds[long].order, long).rechunk({long: sizes})
    return matrix, folds[0], folds[1]


def unfolded(values: da.Array, folds: Sequence[Fold]) -> da.Array:
    """`values`, with each of its axes unfolded."""
    chunks: dict[int, Shape] = {}
    for axis, fold in enumerate(folds):
        if fold.chunks is not None:
            values = da.take(values, np.argsort(fold.order), axis)
            chunks.update(enumerate(fold.chunks, sum(len(x.shape) for x in folds[:axis])))
    values = _reshaped(values, [n for fold in folds for n in fold.shape])
    return values.rechunk(chunks) if chunks else values


def _reshaped(values: da.Array, shape: Sequence[int]) -> da.Array:
    """As `reshape`, which Dask cannot do for every empty array."""
    return values.reshape(shape) if values.size else da.zeros(shape, dtype=values.dtype, chunks=-1)
