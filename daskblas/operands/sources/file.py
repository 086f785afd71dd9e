"""What the arrays in NetCDF, HDF5 and `.npy` files share."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Footprint
from daskblas.core.meter import current_meter, holding
from daskblas.core.units import Units
from daskblas.errors import NotFoundError, StoreError
from daskblas.operands.source import Inputs, Source, digest
from daskblas.storage.halting import halt_if_unwanted

_SHORTEST_RUN = 4096  # bytes; anything shorter is read along with its neighbours
_PIECE = 2**20  # elements


@dataclass(frozen=True)
class Place:
    """Where an array lies: in the file at `path`, as it was in `state`, under `name`."""

    path: str
    state: tuple[int, int] | None
    name: str

    @classmethod
    def of(cls, path: str | os.PathLike[str], name: str) -> Place:
        return cls(real := os.path.realpath(path), _state(real), name)


def _state(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class File(Source):
    """An array that is stored in chunks of shape `chunk`, or with None in one run."""

    place: Place
    lengths: Shape
    stored: np.dtype[Any]
    chunk: Shape | None

    has_stamp = True

    @abstractmethod
    def fetch(self, box: Box, out: NDArray[Any]) -> None:
        """out[...] = self[box], for a box within one part of `grid`."""

    @property
    def shape(self) -> Shape:
        return self.lengths

    @cached_property
    def token(self) -> str:
        return self._digest(self.place.state)[:32]

    def _digest(self, state: Any) -> str:
        return digest([self.place.path, state, self.place.name, self.lengths, self.stored.str])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.newbyteorder("=")

    @property
    def label(self) -> str:
        return self.place.path

    @cached_property
    def _whole_axes(self) -> list[int]:
        """The fastest axes of an array in one run, which are too short to be read in part."""
        run, found = self.stored.itemsize, []
        for axis in reversed(self.order if self.chunk is None else ()):
            if (run := run * self.lengths[axis]) > _SHORTEST_RUN:
                break
            found.append(axis)
        return found

    @cached_property
    def grid(self) -> Grid:
        if self.chunk is not None:
            return g.regular_grid(self.lengths, self.chunk)
        unit = g.halve(
            g.reduced(self.lengths, self._whole_axes),
            _PIECE // math.prod(self.lengths[i] for i in self._whole_axes),
        )
        return g.regular_grid(
            self.lengths, tuple(self.lengths[i] if i in self._whole_axes else n for i, n in enumerate(unit))
        )

    @property
    def fetched_size(self) -> int:
        return math.prod(self.chunk or (0,))

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        axes = tuple(
            Units.of(edges, exact=self.chunk is None and axis not in self._whole_axes)
            for axis, edges in enumerate(self.grid)
        )
        buffer = 2 * math.prod(g.largest(self.grid)) * self.stored.itemsize
        return [Footprint(self.token, axes, self.stored.itemsize, 0, buffer)]

    def stamp(self, boxes: Sequence[Box]) -> str:
        return self._digest(_state(self.place.path))

    def check_unchanged(self) -> None:
        if (state := _state(self.place.path)) is None:
            raise NotFoundError(
                f"the input {self.label} is gone, or is not on storage that every worker sees"
            )
        if state != self.place.state:
            raise StoreError(f"the input {self.label} has changed since it was opened: open it again")

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        [footprint] = self.footprints
        try:
            for piece, place in g.pieces(self.grid, box):
                halt_if_unwanted()
                nbytes = footprint.cost(tuple((s[0], s[-1] + 1) for s in piece)).bytes_read
                with holding(nbytes):
                    self.fetch(piece, out[g.as_view(place)])
                current_meter().add(requests=1, bytes_read=nbytes)
        except (OSError, RuntimeError, KeyError, ValueError, IndexError) as error:  # each library has its own
            self.check_unchanged()
            raise StoreError(f"cannot read {self.label}: {error}") from None
        self.check_unchanged()


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span[-1] + 1, span.step) for span in box)
