"""Index arithmetic: axes cut at edges, and the boxes between the cuts."""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

Edges = tuple[int, ...]
"""Where an axis is cut, from its start to its end: (0, 4, 8, 10) is three parts."""
Grid = tuple[Edges, ...]
Box = tuple[range, ...]
"""A rectangular part of an array."""
Shape = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def regular_grid(shape: Shape, unit: Shape) -> Grid:
    return tuple((*range(0, n, max(step, 1)), n) for n, step in zip(shape, unit, strict=True))


def grid_of(chunks: Iterable[Iterable[int]]) -> Grid:
    """The grid of Dask-style chunks. An empty chunk repeats an edge."""
    return tuple((0, *itertools.accumulate(map(int, sizes))) for sizes in chunks)


def spans(edges: Edges) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def boxes(grid: Grid) -> Iterator[Box]:
    return itertools.product(*map(spans, grid))


def indices(grid: Grid) -> Iterator[Shape]:
    """The index of each of `boxes`, in the same order."""
    return itertools.product(*(range(len(edges) - 1) for edges in grid))


def count(grid: Grid) -> int:
    return math.prod(len(edges) - 1 for edges in grid)


def largest(grid: Grid) -> Shape:
    """The longest part of each axis."""
    return tuple(max(map(operator.sub, edges[1:], edges), default=0) for edges in grid)


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def lengths(grid: Sequence[Edges]) -> Shape:
    """The shape of the array that `grid` cuts."""
    return tuple(edges[-1] for edges in grid)


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def outline(box: Box) -> Grid:
    """The grid whose only part is `box`."""
    return tuple((span.start, span.stop) for span in box)


def clip(grid: Grid, box: Box) -> Grid:
    """The cuts of `grid` inside `box`, between the box's own ends."""
    return tuple(
        (span.start, *edges[bisect_right(edges, span.start) : bisect_left(edges, span.stop)], span.stop)
        for edges, span in zip(grid, box, strict=True)
    )


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The index of `box` in an array that holds `outer`."""
    return tuple(slice(s.start - o.start, s.stop - o.start) for s, o in zip(box, outer, strict=True))


def as_view(index: Iterable[Any]) -> Any:
    """`index` such that it gives an array even where no axis is left."""
    return (*index, ...)


def axis_overlaps(edges: Edges, span: range) -> Iterator[tuple[int, slice, slice]]:
    """The parts that an ascending `span` meets: their number, the slice of the part, the slice of the span.

    >>> list(axis_overlaps((0, 4, 8), range(3, 8, 2)))
    [(0, slice(3, 4, 2), slice(0, 1, None)), (1, slice(1, 4, 2), slice(1, 3, None))]
    """
    done = 0
    while done < len(span):
        part = bisect_right(edges, span[done]) - 1
        stop = min(len(span), ceil_div(edges[part + 1] - span.start, span.step))
        origin = edges[part]
        yield part, slice(span[done] - origin, span[stop - 1] + 1 - origin, span.step), slice(done, stop)
        done = stop


Overlap = tuple[tuple[int, ...], tuple[slice, ...], tuple[slice, ...]]


def overlaps(grid: Grid, box: Box) -> Iterator[Overlap]:
    """`axis_overlaps` for every part of `grid` that `box` meets."""
    for parts in itertools.product(*itertools.starmap(axis_overlaps, zip(grid, box, strict=True))):
        yield tuple(p[0] for p in parts), tuple(p[1] for p in parts), tuple(p[2] for p in parts)


def final_parts(cuts: Edges, span: range, progress: Iterable[tuple[T, int]]) -> Iterator[tuple[T, range]]:
    """`progress` gives a value and how much of `span` is final. This gives what is new, ending on `cuts`.

    >>> list(final_parts((10, 14, 18), range(10, 18), zip("abc", (3, 5, 8))))
    [('b', range(10, 14)), ('c', range(14, 18))]
    """
    start = span.start
    for value, final in progress:
        if (stop := cuts[bisect_right(cuts, span.start + final) - 1]) > start:
            yield value, range(start, stop)
            start = stop


def coarsen(edges: Edges, most: int) -> Edges:
    """Join neighbouring parts, at most `most` of them, into as few and as even parts as can be."""
    units = len(edges) - 1
    parts = ceil_div(units, most)
    return tuple(edges[ceil_div(i * units, parts)] for i in range(parts + 1))


def group(grid: Grid, most: int) -> Grid:
    """`coarsen` for a grid: at most `most` parts to a box, joined along the last axes first."""
    joined: list[Edges] = []
    for edges in reversed(grid):
        joined.append(coarsen(edges, most))
        most = max(1, most // (len(edges) - 1))
    return tuple(reversed(joined))


def halve(unit: Shape, most: int) -> Shape:
    """Halve the longest side of `unit` until it has at most `most` elements."""
    sides = list(unit)
    while math.prod(sides) > max(most, 1):
        longest = sides.index(max(sides))
        sides[longest] = ceil_div(sides[longest], 2)
    return tuple(sides)


def refine(grid: Grid, most: int) -> Grid:
    """Cut the parts of `grid` evenly until none has more than `most` elements. Drops empty parts."""
    return tuple(
        (edges[0], *(s.start + len(s) * (i + 1) // n for s in spans(edges) for n, i in _pieces(len(s), side)))
        for edges, side in zip(grid, halve(largest(grid), most), strict=True)
    )


def _pieces(length: int, side: int) -> Iterator[tuple[int, int]]:
    n = ceil_div(length, max(side, 1))
    return ((n, i) for i in range(n))


def common(grids: Sequence[Grid]) -> Grid:
    """The cuts that all `grids` share."""
    return tuple(tuple(sorted(set.intersection(*map(set, axis)))) for axis in zip(*grids, strict=True))


def groupings(grid: Grid, limit: int) -> list[Grid]:
    """Ways to join the parts of `grid`, from none joined to all: about `limit`, in geometric steps."""
    units = count(grid)
    steps = {round(units ** (i / limit)) for i in range(limit + 1)}
    sizes = {ceil_div(units, ceil_div(units, most)) for most in steps}
    return list(dict.fromkeys(group(grid, most) for most in sorted(sizes)))


def part(grid: Grid, index: Shape) -> Box:
    """The box of `grid` with this index."""
    return tuple(range(edges[i], edges[i + 1]) for edges, i in zip(grid, index, strict=True))


def pieces(grid: Grid, box: Box) -> Iterator[tuple[Box, tuple[slice, ...]]]:
    """`box` as `grid` cuts it: each piece, and its index in an array that holds `box`."""
    for _, _, place in overlaps(grid, box):
        yield tuple(span[cut] for span, cut in zip(box, place, strict=True)), place


def reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    """The shape after a reduction over `axes` with `keepdims`."""
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))
