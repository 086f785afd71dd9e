"""A zarr array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.grid import Box, Grid, Shape, regular_grid
from daskblas.core.layout import Footprint
from daskblas.core.units import Units
from daskblas.errors import AccessError
from daskblas.operands.source import Inputs, Source, digest
from daskblas.storage.folder import Stamp
from daskblas.storage.reader import StoredArray


@dataclass(frozen=True, eq=False)
class Stored(Source):
    """Its stamp comes from the ETags or modification times of the objects that are read."""

    array: StoredArray

    @property
    def token(self) -> str:
        return self.array.token

    @property
    def grid(self) -> Grid:
        return self.array.grid

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def label(self) -> str:
        return str(self.array.folder)

    @property
    def order(self) -> Shape:
        return self.array.encoding.chunk.axes

    @property
    def is_local(self) -> bool:
        return self.array.folder.is_local

    @property
    def fetched_size(self) -> int:
        return math.prod(self.array.encoding.chunk.shape)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        array, encoding = self.array, self.array.encoding
        axes = tuple(map(Units.of, self.grid, encoding.chunk.shape))
        found = [Footprint(self.token, axes, self.dtype.itemsize, 0, array.buffer_bytes)]
        if encoding.index is not None:
            shards = tuple(Units.of(edges, 1) for edges in regular_grid(array.shape, encoding.object.shape))
            found.append(Footprint(f"{self.token} index", shards, encoding.index.nbytes))
        return found

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        self.array.read(box, out, lanes)

    @property
    def has_stamp(self) -> bool:
        return self.array.folder.has_versions

    def check_unchanged(self) -> None:
        self.array.check_unchanged()

    def stamp(self, boxes: Sequence[Box]) -> str | None:
        array = self.array
        if not self.has_stamp:
            return None
        try:
            keys = set(map(array.encoding.key, array.objects_under(boxes)))
            found = array.folder.stamps(keys, array.object_count)
        except AccessError:  # a chunk is absent, or may not be read
            return None
        return self._digest(found, array.encoding.layout, array.run)

    def stamp_of_all(self) -> str | None:
        """A stamp over all its objects, as the fingerprints of release 0.1.0 have it."""
        with suppress(AccessError):
            return self._digest(self.array.folder.listing()) if self.has_stamp else None
        return None

    def _digest(self, stamps: dict[str, Stamp], *more: Any) -> str | None:
        if any(stamp.version is None for stamp in stamps.values()):
            return None
        return digest([self.array.folder.identity, self.array.require_chunks, sorted(stamps.items()), *more])
