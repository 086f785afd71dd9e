"""The base class of arrays in NetCDF, HDF5 and `.npy` files. Each has its own library, and a subclass."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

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


def _state(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class File(Source):
    """The array `name` in the file at `path`. A subclass gives `fetch`."""

    path: str
    state: tuple[int, int]
    """The file's size and modification time when it was opened."""
    name: str
    shape: Shape = field()
    stored: np.dtype[Any]
    """The dtype in the file, in either byte order."""
    chunk: Shape | None
    """The shape of its stored chunks; None if it is contiguous."""

    has_stamp = True

    @classmethod
    def at(cls, path: Any, name: str, like: Any, chunk: Shape | None, *more: Any) -> Self | None:
        """With the shape and dtype of `like`; None unless the file exists and the array holds numbers."""
        state = _state(path := os.path.realpath(path))
        if state is None or 0 in like.shape or like.dtype.kind not in "biufc":
            return None
        return cls(path, state, name, tuple(map(int, like.shape)), np.dtype(like.dtype.str), chunk, *more)

    @abstractmethod
    def fetch(self, box: Box, out: NDArray[Any]) -> None:
        """out[...] = self[box], for a box within one part of `grid`."""

    @cached_property
    def token(self) -> str:
        return self._digest(self.state)[:32]

    def _digest(self, state: Any) -> str:
        return digest([self.path, state, self.name, self.shape, self.stored.str])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.newbyteorder("=")

    @property
    def label(self) -> str:
        return self.path

    @cached_property
    def _whole_axes(self) -> list[int]:
        """The fastest axes of a contiguous array, which are too short to be read in part."""
        run, found = self.stored.itemsize, []
        for axis in reversed(self.order if self.chunk is None else ()):
            if (run := run * self.shape[axis]) > _SHORTEST_RUN:
                break
            found.append(axis)
        return found

    @cached_property
    def grid(self) -> Grid:
        if self.chunk is not None:
            return g.regular_grid(self.shape, self.chunk)
        whole = self._whole_axes
        unit = g.halve(g.reduced(self.shape, whole), _PIECE // math.prod(self.shape[i] for i in whole))
        return g.regular_grid(
            self.shape, tuple(self.shape[i] if i in whole else n for i, n in enumerate(unit))
        )

    @property
    def fetched_size(self) -> int:
        return math.prod(self.chunk or (0,))

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        exact = [self.chunk is None and axis not in self._whole_axes for axis in range(len(self.shape))]
        axes = tuple(Units.of(edges, exact=x) for edges, x in zip(self.grid, exact, strict=True))
        buffer = 2 * math.prod(g.largest(self.grid)) * self.stored.itemsize
        return [Footprint(self.token, axes, self.stored.itemsize, 0, buffer)]

    def stamp(self, boxes: Sequence[Box]) -> str:
        return self._digest(_state(self.path))

    def check_unchanged(self) -> None:
        if (state := _state(self.path)) is None:
            raise NotFoundError(
                f"the input {self.label} is gone, or is not on storage that every worker sees"
            )
        if state != self.state:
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
