"""Any product of two arrays, given as labels on their axes, in the manner of einsum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from daskblas.core import grid as g

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Contraction:
    """A label in `a` and `b` but not in `out` is summed. One that occurs only once has length 1."""

    a: Labels
    b: Labels
    out: Labels

    @property
    def batch(self) -> list[Hashable]:
        return [label for label in self.out if label in self.a and label in self.b]

    @property
    def rows(self) -> list[Hashable]:
        return [label for label in self.out if label not in self.b]

    @property
    def cols(self) -> list[Hashable]:
        return [label for label in self.out if label not in self.a]

    @property
    def inner(self) -> list[Hashable]:
        return [label for label in self.a if label in self.b and label not in self.out]

    @property
    def a_axes(self) -> list[int]:
        """The axes of a in the order (batch, rows, inner)."""
        return [self.a.index(label) for label in self.batch + self.rows + self.inner]

    @property
    def b_axes(self) -> list[int]:
        """The axes of b in the order (batch, cols, inner)."""
        return [self.b.index(label) for label in self.batch + self.cols + self.inner]

    @property
    def c_axes(self) -> list[int]:
        """The axes of the result in the order (batch, rows, cols)."""
        return [self.out.index(label) for label in self.batch + self.rows + self.cols]

    @property
    def result_axes(self) -> g.Shape:
        """The inverse of `c_axes`."""
        return tuple(map(self.c_axes.index, range(len(self.out))))

    def chunks(
        self, a: Sequence[tuple[Any, ...]], b: Sequence[tuple[Any, ...]]
    ) -> dict[Hashable, tuple[Any, ...]]:
        """By label, the chunks that `dask.array` would bring both operands to."""
        found = dict(zip(self.b, b, strict=True))
        for label, sizes in zip(self.a, a, strict=True):
            found[label] = unified(sizes, found.get(label, sizes))
        return found


def unified(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    if first == second or len(second) == 1 or math.isnan(sum(first)):
        return first
    if len(first) == 1 or math.isnan(sum(second)):
        return second
    edges = sorted({0, *itertools.accumulate(first), *itertools.accumulate(second)})
    return tuple(map(len, g.spans(tuple(edges)))) or (0,)
