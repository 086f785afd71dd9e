"""Where the chunks of a source lie along one axis of an operand, after slices, reshapes, lists and joins.

A *unit* is whatever is fetched at once: a stored chunk, or a block of Dask's. Planners count the bytes and
requests of reading an operand from these, one axis at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.grid import Edges, Shape

Numbers = NDArray[Any]
_MOST_TOGETHER = 32  # units between two cuts


@dataclass(frozen=True, eq=False)
class Units:
    """The axis is cut at `bounds` into runs, each of which lies in one unit.

    Unit i is `lengths[i]` long at its source, and takes `counts[i]` requests. `ids` gives the unit of each
    run; without it, run i is unit i. A unit is fetched whole, unless the axis is `exact`. Bounds are
    fractions where a reshape has put the elements of one index into several units.
    """

    bounds: Numbers
    lengths: Numbers
    counts: Numbers
    ids: Numbers | None = None
    exact: bool = False
    _met: dict[Edges, tuple[Numbers, Numbers]] = field(default_factory=dict, init=False, repr=False)
    _reached: dict[Edges, tuple[float, float, float]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, edges: Edges, padded: int | None = None, exact: bool = False) -> Units:
        """Units between `edges`. If the last is stored at full size, all have the length `padded`."""
        bounds = np.unique(edges)
        lengths = np.diff(bounds) if padded is None else np.full(len(bounds) - 1, padded)
        return cls(bounds, lengths, np.ones_like(lengths), exact=exact)

    @classmethod
    def broadcast(cls, length: int) -> Units:
        """An axis along which the source does not vary."""
        return cls(np.array([0, length]), np.ones(1, int), np.ones(1, int))

    @cached_property
    def edges(self) -> Edges:
        """Cuts that split no unit; or even cuts, if the units are so shuffled that those are too few."""
        if self.ids is None:
            return _whole_numbers(self.bounds)
        runs, length = np.arange(len(self.ids)), int(self.bounds[-1])
        last = np.zeros(len(self.lengths), int)
        np.maximum.at(last, self.ids, runs)
        cuts = np.append(0, self.bounds[1:][np.maximum.accumulate(last[self.ids]) == runs])
        parts = len(np.unique(self.ids))
        if len(cuts) == 2 or parts * np.diff(cuts).max() > _MOST_TOGETHER * length:
            cuts = np.unique(np.arange(parts + 1) * length // parts)
        return _whole_numbers(cuts)

    @cached_property
    def _sums(self) -> tuple[Numbers, Numbers]:
        return np.append(0, np.cumsum(self.counts)), np.append(0, np.cumsum(self.lengths))

    def along(self, cuts: Edges) -> tuple[Numbers, Numbers]:
        """For each part of `cuts`: the requests for the units that it meets, and their summed length."""
        if cuts in self._met:
            return self._met[cuts]
        first = self.bounds.searchsorted(cuts[:-1], "right") - 1
        stop = self.bounds.searchsorted(cuts[1:], "left")
        if self.ids is None:
            counts, lengths = self._sums
            met = np.diff(np.interp(cuts, self.bounds, lengths)) if self.exact else None
            return counts[stop] - counts[first], lengths[stop] - lengths[first] if met is None else met
        runs = np.maximum(stop - first, 0)
        parts = np.repeat(np.arange(len(runs)), runs)
        ids = self.ids[np.arange(len(parts)) + np.repeat(first - (np.cumsum(runs) - runs), runs)]
        parts, ids = np.divmod(np.unique(parts * len(self.lengths) + ids), len(self.lengths))
        counts, lengths = (np.bincount(parts, x[ids], len(runs)) for x in (self.counts, self.lengths))
        return self._met.setdefault(cuts, (counts, lengths))

    def reach(self, cuts: Edges) -> tuple[float, float, float]:
        """Over the parts of `cuts`: all requests, all lengths, and the most length for one part."""
        if cuts not in self._reached:
            counts, lengths = self.along(cuts)
            self._reached[cuts] = float(counts.sum()), float(lengths.sum()), float(lengths.max(initial=0))
        return self._reached[cuts]

    def cut(self, edges: Edges) -> Units:
        """For a reader that takes each part of `edges` on its own."""
        counts, lengths = self.along(edges)
        return Units(np.array(edges), lengths, counts, exact=self.exact)

    def sliced(self, span: range) -> Units:
        """Under a slice of the axis."""
        rising = span[:: np.sign(span.step)]
        if self.bounds.dtype.kind != "f":
            cuts = np.clip(-((rising.start - self.bounds) // rising.step), 0, len(span))
        elif rising.step == 1:
            cuts = np.clip(self.bounds - rising.start, 0, len(span))
        else:
            return self.in_whole_rows().sliced(span)
        kept = np.flatnonzero(np.diff(cuts))
        bounds = np.append(0, cuts[kept + 1])
        share = np.minimum(1, np.diff(bounds) * rising.step / np.diff(self.bounds)[kept]) if self.exact else 1
        if span.step < 0:
            bounds, kept, share = len(span) - bounds[::-1], kept[::-1], np.flip(share)
        if self.ids is not None:
            return replace(self, bounds=bounds, ids=self.ids[kept])
        return Units(bounds, self.lengths[kept] * share, self.counts[kept], exact=self.exact)

    def in_whole_rows(self) -> Units:
        """With whole numbers as bounds."""
        return self.cut(self.edges) if self.bounds.dtype.kind == "f" else self

    def at(self, indices: Numbers) -> Numbers:
        """The unit of each index."""
        runs = self.bounds.searchsorted(indices, "right") - 1
        return runs if self.ids is None else self.ids[runs]

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for axes that cost the same to read."""
        arrays = self.bounds, self.lengths, self.counts, () if self.ids is None else self.ids
        return self.exact, *(np.asarray(x, float).tobytes() for x in arrays)


def _whole_numbers(bounds: Numbers) -> Edges:
    return tuple((np.unique(np.ceil(bounds)).astype(int) if bounds.dtype.kind == "f" else bounds).tolist())


def taken(axes: Sequence[Units], indices: Numbers) -> Units:
    """Under these indices into `axes`, flattened in C order."""
    axes = [axis.in_whole_rows() for axis in axes]
    places = np.unravel_index(indices, [int(axis.bounds[-1]) for axis in axes])
    sizes = [len(axis.lengths) for axis in axes]
    ids = np.ravel_multi_index([axis.at(x) for axis, x in zip(axes, places, strict=True)], sizes)
    starts = np.append(0, np.flatnonzero(np.diff(ids)) + 1)
    distinct, numbers = np.unique(ids[starts], return_inverse=True)
    lengths, counts = np.ones(len(distinct)), np.ones(len(distinct))
    for axis, units in zip(axes, np.unravel_index(distinct, sizes), strict=True):
        lengths, counts = lengths * axis.lengths[units], counts * axis.counts[units]
    bounds = np.append(starts, len(indices))
    if len(distinct) == len(starts):
        return Units(bounds, lengths[numbers], counts[numbers])
    return Units(bounds, lengths, counts, numbers)


def flattened(axes: Sequence[Units]) -> Units:
    """`axes` as one, in C order. A part of it is taken to meet all units of all axes but the first."""
    first, *others = axes
    first = first.in_whole_rows() if others else first
    rest = [axis.along((0, int(axis.bounds[-1]))) for axis in others]
    return replace(
        first,
        bounds=first.bounds * math.prod(int(axis.bounds[-1]) for axis in others),
        counts=first.counts * math.prod(counts[0] for counts, _ in rest),
        lengths=first.lengths * math.prod(lengths[0] for _, lengths in rest),
    )


def unflattened(axis: Units, shape: Shape) -> list[Units]:
    """One axis as several, in C order. A box is taken to span all of them but the first."""
    if len(shape) == 1:
        return [axis]
    stride = math.prod(shape[1:])
    bounds = axis.bounds / stride if (axis.bounds % stride).any() else (axis.bounds // stride).astype(int)
    return [replace(axis, bounds=bounds), *map(Units.broadcast, shape[1:])]


def joined(axes: Sequence[Units]) -> Units:
    """One axis after the other."""
    starts = np.cumsum([0, *(axis.bounds[-1] for axis in axes)])
    bounds = np.concatenate([[0], *(axis.bounds[1:] + n for axis, n in zip(axes, starts, strict=False))])
    lengths, counts = np.concatenate([x.lengths for x in axes]), np.concatenate([x.counts for x in axes])
    if all(axis.ids is None for axis in axes):
        return Units(bounds, lengths, counts, exact=all(x.exact or not x.lengths.any() for x in axes))
    firsts = np.cumsum([0, *(len(axis.lengths) for axis in axes)])
    ids = [axis.at(axis.bounds[:-1]) + n for axis, n in zip(axes, firsts, strict=False)]
    return Units(bounds, lengths, counts, np.concatenate(ids))


def unread(edges: Edges) -> Units:
    """A stretch where nothing is fetched."""
    return Units(np.array(edges), np.zeros(len(edges) - 1), np.zeros(len(edges) - 1))
