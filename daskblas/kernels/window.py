"""A tile with its halo: where it lies in the grid, and how it is laid out and walked in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from daskblas.core.grid import Box, Shape, ceil_div

Boundary = Literal["fixed", "periodic", "reflect"]

LINE = 64
"""The bytes of a cache line."""
_PAGE = 4096


@dataclass(frozen=True)
class Domain:
    """A grid, what lies beyond its ends, and how far one step reaches along each axis."""

    shape: Shape
    boundary: tuple[Boundary, ...]
    radius: Shape

    def wraps_in_place(self, axis: int, length: int, depth: int) -> bool:
        """Whether a tile is its own periodic neighbour, and a halo would be larger than the tile."""
        n = self.shape[axis]
        return self.boundary[axis] == "periodic" and length == n and 2 * depth * self.radius[axis] > n

    def window(self, tile: Box, depth: int) -> Box:
        """The cells that decide `tile` after `depth` steps. On a periodic axis they may lie beyond the ends.

        >>> Domain((8, 8), ("fixed", "periodic"), (1, 1)).window((range(4), range(4)), 2)
        (range(0, 6), range(-2, 6))
        """
        spans = []
        for axis, span in enumerate(tile):
            start, stop = span.start - depth * self.radius[axis], span.stop + depth * self.radius[axis]
            if self.boundary[axis] != "periodic" or self.wraps_in_place(axis, len(span), depth):
                start, stop = max(start, 0), min(stop, self.shape[axis])
            spans.append(range(start, stop))
        return tuple(spans)

    def parts(self, window: Box) -> Iterator[tuple[Box, tuple[slice, ...]]]:
        """The boxes of the grid that make up a window, each with its place in it."""
        for pairs in itertools.product(*map(_laps, window, self.shape)):
            yield tuple(span for span, _ in pairs), tuple(place for _, place in pairs)


def _laps(span: range, n: int) -> Iterator[tuple[range, slice]]:
    for origin in range(span.start // n * n, span.stop, n):
        start, stop = max(span.start, origin), min(span.stop, origin + n)
        yield range(start - origin, stop - origin), slice(start - span.start, stop - span.start)


class Blocking(NamedTuple):
    """A block of `shape` takes `steps` steps while it is in cache: on the host, an even number."""

    shape: Shape
    steps: int


def blocking(radius: Shape, item_bytes: int) -> Blocking:
    if len(radius) == 1:
        return Blocking((8192 // item_bytes,), 64)
    if len(radius) == 2:
        return Blocking((16, 4096 // item_bytes), 2 * ceil_div(16, max(1, radius[0])))
    return Blocking((4, 8, 4096 // item_bytes), 2 * ceil_div(4, max(1, radius[0])))


def pitch(length: int, item_bytes: int) -> int:
    """The elements from one row to the next: an odd number of cache lines, so that rows do not alias."""
    if length * item_bytes < _PAGE // 4:
        return length
    return (ceil_div(length * item_bytes, LINE) | 1) * LINE // item_bytes


def padded_size(shape: Shape, item_bytes: int) -> int:
    return math.prod(shape[:-1]) * pitch(shape[-1], item_bytes)


def ring_length(length: int, radius: Shape, item_bytes: int) -> int:
    """How many of `length` slices of the first axis the odd steps need at a time."""
    if len(radius) == 1:
        return length
    block = blocking(radius, item_bytes)
    return min(length, block.shape[0] + (block.steps + 1) * radius[0])
