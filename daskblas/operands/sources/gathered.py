"""Reshapes, integer lists and masks, as one map of indices."""

from __future__ import annotations

import hashlib
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core import units as u
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import SLAB, Footprint
from daskblas.core.meter import holding
from daskblas.core.units import Units
from daskblas.kernels.buffers import recycled
from daskblas.operands.expression import Expression, Operand, Pick, SourceView, with_item
from daskblas.operands.reading import empty_in_order, memory_order, read
from daskblas.operands.source import Inputs, Namer
from daskblas.operands.sources.derived import Derived, by_pieces, reading_bytes

Index = slice | NDArray[np.intp]
_SHORTEST_RUN = 1024  # elements; shorter runs are quicker to copy by a list of indices
_SEGMENT = 2**14  # indices
_INDEX_BYTES = 64  # that sorting one index into its piece takes
_MOST_REMEMBERED = 2**19  # indices


class PackedIndices:
    """A list of indices that is pickled as its compressed differences: for a mask, about a bit each.

    A worker has a copy for each of its tasks, so it unpacks only the segments in use, and keeps none.
    """

    def __init__(self, values: NDArray[Any] | None, packed: list[bytes] | None = None) -> None:
        self.__dict__.update({"packed": packed} if values is None else {"values": values.astype("<i8")})

    @cached_property
    def values(self) -> NDArray[np.int64]:
        return np.concatenate(list(map(_unpacked, self.packed)))

    @cached_property
    def packed(self) -> list[bytes]:
        return [_packed(self.values[i : i + _SEGMENT]) for i in range(0, len(self.values), _SEGMENT)]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.values.data).hexdigest()

    def at(self, places: NDArray[np.intp]) -> NDArray[np.int64]:
        """values[places], for ascending places."""
        if "values" in self.__dict__:
            return self.values[places]
        numbers, inside = np.divmod(places, _SEGMENT)
        starts = np.append(0, np.flatnonzero(np.diff(numbers)) + 1)
        runs = zip(numbers[starts], np.split(inside, starts[1:]), strict=True)
        return np.concatenate([_unpacked(self.packed[number])[run] for number, run in runs])

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedIndices, (None, self.packed)


def _packed(values: NDArray[np.int64]) -> bytes:
    return zlib.compress(np.diff(values, prepend=0).view(np.uint8).reshape(-1, 8).T.tobytes(), 1)


def _unpacked(data: bytes) -> NDArray[np.int64]:
    steps = np.frombuffer(zlib.decompress(data), np.uint8).reshape(8, -1)
    return np.cumsum(np.ascontiguousarray(steps.T).view("<i8")[:, 0])


class _Transfer(NamedTuple):
    """What one piece gives along a group of axes: out[place] = operand[box].ravel()[taken]."""

    box: Box
    taken: Index
    place: Index
    length: int


@dataclass(frozen=True, eq=False)
class AxisGroup:
    """Neighbouring axes, of shape `inner`, that are flattened, taken at `indices` and shaped as `outer`."""

    inner: Shape
    outer: Shape
    indices: PackedIndices | None = None

    @property
    def is_plain(self) -> bool:
        return self.indices is None and self.inner == self.outer

    def units(self, axes: Sequence[Units]) -> list[Units]:
        if self.indices is not None:
            return [u.taken(axes, self.indices.values)]
        return list(axes) if self.is_plain else u.unflattened(u.flattened(axes), self.outer)

    def parts(self, box: Box, pieces: Grid) -> list[_Transfer]:
        """Where `box` of the outer axes comes from, for each of the inner axes' `pieces` that it meets."""
        if self.is_plain:
            cuts = [place for _, _, place in g.axis_overlaps(pieces[0], box[0])]
            return [_Transfer((box[0][cut],), slice(None), cut, cut.stop - cut.start) for cut in cuts]
        recurs = box == g.whole(self.outer) and g.size_of(box) <= _MOST_REMEMBERED
        return _recent_transfers(self, box, pieces) if recurs else self._transfers(box, pieces)

    def _transfers(self, box: Box, pieces: Grid) -> list[_Transfer]:
        spans = np.ix_(*(np.arange(s.start, s.stop, s.step) for s in box))
        flat = np.ravel_multi_index(spans, self.outer).ravel()
        coordinates = np.unravel_index(flat if self.indices is None else self.indices.at(flat), self.inner)
        numbers = [np.searchsorted(e, x, "right") - 1 for e, x in zip(pieces, coordinates, strict=True)]
        ids = np.ravel_multi_index(numbers, [len(edges) - 1 for edges in pieces])
        order, found = np.argsort(ids, kind="stable"), []
        for place in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
            inside = [x[place] for x in coordinates]
            bounds = tuple(range(int(x.min()), int(x.max()) + 1) for x in inside)
            taken = np.ravel_multi_index([x - x.min() for x in inside], g.shape_of(bounds))
            found.append(_Transfer(bounds, _as_slice(taken), _as_slice(place), len(place)))
        return found


_recent_transfers = lru_cache(maxsize=2)(AxisGroup._transfers)
"""Each panel that spans a group would sort the same indices again."""


def _as_slice(indices: NDArray[np.intp]) -> Index:
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    is_even = step > 0 and (np.diff(indices) == step).all()
    return slice(int(indices[0]), int(indices[-1]) + 1, step) if is_even else indices


@dataclass(frozen=True, eq=False)
class Gathered(Derived):
    """`operand` with each group of its axes rearranged on its own."""

    groups: tuple[AxisGroup, ...]

    label = "a map of indices"
    _SENT = (*Derived._SENT, "_pieces")

    def describe(self, name_of: Namer) -> list[Any]:
        groups = [[x.inner, x.outer, x.indices and x.indices.digest] for x in self.groups]
        return ["gathered", self.operand.describe(name_of), groups]

    @cached_property
    def _inner(self) -> list[range]:
        """The operand's axes, by group."""
        return g.spans((0, *itertools.accumulate(len(x.inner) for x in self.groups)))

    @cached_property
    def _outer(self) -> list[range]:
        """Its own axes, by group."""
        return g.spans((0, *itertools.accumulate(len(x.outer) for x in self.groups)))

    @cached_property
    def _pieces(self) -> Grid:
        return self.operand.pieces

    def _mapped(self, axes: Sequence[Units]) -> tuple[Units, ...]:
        pairs = zip(self.groups, self._inner, strict=True)
        return tuple(x for group, inner in pairs for x in group.units(axes[inner.start : inner.stop]))

    @cached_property
    def grid(self) -> Grid:
        return tuple(axis.edges for axis in self.units)

    @cached_property
    def units(self) -> tuple[Units, ...]:
        return self._mapped(list(map(Units.of, self._pieces)))

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        return [replace(f, axes=self._mapped(f.axes)) for f in by_pieces(self.operand)]

    @cached_property
    def piece_bytes(self) -> int:
        sides, groups = g.largest(self.grid), zip(self._outer, self.groups, strict=True)
        indices = sum(math.prod(sides[i] for i in axes) for axes, group in groups if not group.is_plain)
        return reading_bytes(self.operand, 2) + _INDEX_BYTES * indices

    @cached_property
    def _group_order(self) -> list[int]:
        order = memory_order(self.operand)
        return sorted(range(len(self.groups)), key=lambda i: max(map(order.index, self._inner[i])))

    @cached_property
    def order(self) -> Shape:
        return tuple(axis for i in self._group_order for axis in self._outer[i])

    def _parts(self, box: Box) -> Iterator[tuple[_Transfer, ...]]:
        groups = zip(self.groups, self._inner, self._outer, strict=True)
        return itertools.product(
            *(x.parts(box[o.start : o.stop], self._pieces[i.start : i.stop]) for x, i, o in groups)
        )

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        return ((self.operand, sum((part.box for part in parts), ())) for parts in self._parts(box))

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        order = self._group_order
        inner = [axis for i in order for axis in self._inner[i]]
        shapes = [tuple(len(box[axis]) for axis in self._outer[i]) for i in order]
        out = out.transpose(self.order)

        def copy(parts: tuple[_Transfer, ...]) -> None:
            piece = sum((part.box for part in parts), ())
            values = empty_in_order(g.shape_of(piece), self.dtype, inner)
            with holding(2 * values.nbytes):
                read(self.operand, piece, values, inputs)
                values = values.transpose(inner).reshape([g.size_of(parts[i].box) for i in order])
                _copy(values, [parts[i] for i in order], out, shapes)

        self.each(copy, self._parts(box) if out.size else (), lanes)


def _copy(values: NDArray[Any], parts: list[_Transfer], out: NDArray[Any], shapes: list[Shape]) -> None:
    """out[places] = values[taken], where `out` has axes of these `shapes` for each axis of `values`."""
    lengths, flat = [part.length for part in parts], _merged(out, shapes)
    if flat is not None and _copied_by_runs(values, parts, flat):
        return
    axis = int(np.argmax(np.divide(lengths, values.shape)))
    if math.prod(lengths) > max(values.size, SLAB):  # repeated indices would make the copy outgrow the piece
        box, taken, place, length = parts[axis]
        for half in (slice(length // 2), slice(length // 2, None)):
            taken_here, here = (_listed(x, length)[half] for x in (taken, place))
            parts[axis] = _Transfer(box, taken_here, _as_slice(here), len(here))
            _copy(values, list(parts), out, shapes)
        return
    for axis, part in enumerate(parts):
        if isinstance(part.taken, slice):
            values = values[(slice(None),) * axis + (part.taken,)]
        else:
            shape = with_item(values.shape, axis, part.length)
            space = recycled((max(values.size, math.prod(shape)),), values.dtype)[: math.prod(shape)]
            values = values.take(part.taken, axis, space.reshape(shape), mode="clip")  # "raise" copies twice
    listed = [axis for axis, part in enumerate(parts) if not isinstance(part.place, slice)]
    if flat is None or len(listed) > 1:
        grids = np.ix_(*(_listed(part.place, part.length) for part in parts))
        out[sum(map(np.unravel_index, grids, shapes), ())] = values
    elif not _copied_by_runs(values, [part._replace(taken=slice(None)) for part in parts], flat):
        flat[tuple(part.place for part in parts)] = values


def _listed(index: Index, length: int) -> NDArray[np.intp]:
    return (index.start or 0) + (index.step or 1) * np.arange(length) if isinstance(index, slice) else index


def _merged(out: NDArray[Any], shapes: list[Shape]) -> NDArray[Any] | None:
    """A view with one axis for each of `shapes`, if the strides allow one."""
    strides, rest = [], iter(out.strides)
    for shape in shapes:
        axes = [(n, stride) for n, stride in zip(shape, rest, strict=False) if n > 1] or [(1, 0)]
        if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(axes)):
            return None
        strides.append(axes[-1][1])
    return out if out.ndim == len(shapes) else as_strided(out, list(map(math.prod, shapes)), strides)


def _copied_by_runs(values: NDArray[Any], parts: list[_Transfer], out: NDArray[Any]) -> bool:
    """out[places] = values[taken] by slices, unless the indices are too broken up for that."""
    sources, places = [part.taken for part in parts], [part.place for part in parts]
    listed = [i for i, x in enumerate(parts) if not type(x.taken) is type(x.place) is slice]
    if len(listed) != 1:
        return False
    [axis], length = listed, parts[listed[0]].length
    taken, place = _listed(sources[axis], length), _listed(places[axis], length)
    starts = np.append(0, np.flatnonzero((np.diff(taken) != 1) | (np.diff(place) != 1)) + 1)
    if math.prod(part.length for part in parts) < _SHORTEST_RUN * len(starts):
        return False
    for i, j, count in zip(taken[starts], place[starts], np.diff(starts, append=length), strict=True):
        sources[axis], places[axis] = slice(i, i + count), slice(j, j + count)
        out[tuple(places)] = values[tuple(sources)]
    return True


def is_shuffled(operand: Operand) -> bool:
    """Whether any part of it is taken by a list of indices that is not sorted."""
    groups = (group for x in operand.sources if isinstance(x, Gathered) for group in x.groups)
    return any(x.indices is not None and (np.diff(x.indices.values) < 0).any() for x in groups)


def taken(operand: Operand, axis: int, indices: NDArray[Any]) -> Operand:
    """As `numpy.take`."""
    shape, same = with_item(operand.shape, axis, len(indices)), tuple(map(Pick, range(len(operand.shape))))
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if (np.diff(indices) == step).all():
        pick = Pick(axis, int(indices[0]), step) if step else Pick(None, int(indices[0]))
        return operand.view(with_item(same, axis, pick), shape)
    used = range(int(indices.min()), int(indices.max()) + 1)
    if len(used) < operand.shape[axis] and not any(isinstance(x.source, Gathered) for x in operand.leaves):
        operand, indices = operand.part(with_item(g.whole(shape), axis, used)), indices - used.start

    def of_leaf(leaf: SourceView) -> Expression:
        if axis not in leaf.axes:
            return leaf
        [place] = (i for i, pick in enumerate(leaf.picks) if pick.axis == axis)
        source, (_, start, step) = leaf.source, leaf.picks[place]
        if isinstance(source, Gathered) and range(place, place + 1) in source._outer:
            number = source._outer.index(range(place, place + 1))
            groups = _with_indices(source.groups, number, start + step * indices)
            return SourceView(replace(source, groups=groups), with_item(leaf.picks, place, Pick(axis)))
        return _indexed(Operand(leaf, operand.shape, leaf.dtype), axis, indices).root

    # Gather before element-wise work if that takes one gather: the work is then done on fewer elements.
    varying = [leaf for leaf in operand.leaves if axis in leaf.axes]
    is_one = len(varying) == 1 and not operand.is_broadcast(varying[0])
    if not varying or is_one or isinstance(operand.root, SourceView):
        return Operand(operand.with_leaves(of_leaf).root, shape, operand.dtype)
    return _indexed(operand, axis, indices)


def _indexed(operand: Operand, axis: int, indices: NDArray[Any]) -> Operand:
    """`taken`, as a new `Gathered` source. Axes along which nothing varies stay broadcast."""
    varying = {axis, *(i for leaf in operand.leaves for i in leaf.axes)}
    lengths = tuple(n if i in varying else 1 for i, n in enumerate(operand.shape))
    groups = _with_indices(tuple(AxisGroup((n,), (n,)) for n in lengths), axis, indices)
    source = Gathered((operand.part(g.whole(lengths)),), groups)
    return Operand.of(source).broadcast_to(with_item(operand.shape, axis, len(indices)))


def _with_indices(groups: tuple[AxisGroup, ...], number: int, indices: NDArray[Any]) -> tuple[AxisGroup, ...]:
    old = groups[number]
    composed = PackedIndices(indices if old.indices is None else old.indices.values[indices])
    return with_item(groups, number, AxisGroup(old.inner, (len(indices),), composed))


def groups_of(inner: Shape, outer: Shape) -> list[AxisGroup]:
    """The finest groups of a reshape between two shapes with no axis of length 1.

    >>> [(x.inner, x.outer) for x in groups_of((2, 3, 4), (2, 12))]
    [((2,), (2,)), ((3, 4), (12,))]
    """
    ends = [{math.prod(shape[:i]): i for i in range(len(shape) + 1)} for shape in (inner, outer)]
    shared = itertools.pairwise(sorted(ends[0].keys() & ends[1].keys()))
    return [AxisGroup(inner[ends[0][a] : ends[0][b]], outer[ends[1][a] : ends[1][b]]) for a, b in shared]


def reshaped(operand: Operand, shape: Shape) -> Operand:
    """As `numpy.reshape`."""
    inner = operand.transpose([axis for axis, n in enumerate(operand.shape) if n > 1])
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    outer = tuple(shape[axis] for axis in axes)
    if inner.shape != outer and inner.leaves:
        inner = Operand.of(Gathered((inner,), tuple(groups_of(inner.shape, outer))))
    return inner.view([Pick(axis) for axis in axes], shape)
