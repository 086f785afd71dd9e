"""Writing tiles into a zarr array, one whole object at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from daskblas.core.grid import Box, Grid, Shape, as_view, ceil_div, overlaps, regular_grid
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.errors import StoreError
from daskblas.storage.encoding import Document, Encoding, encoding_of
from daskblas.storage.folder import Folder, Guard
from daskblas.storage.lanes import as_they_come, for_each
from daskblas.storage.local import scanning
from daskblas.storage.metadata import read_node
from daskblas.storage.record import Record, fields_in, metadata_bytes, record_in


class MismatchedTilesError(StoreError):
    """The stored tiles were made with other factors than this run has, so it cannot complete them."""


@dataclass(frozen=True)
class Writer:
    """What a task needs to write into an output: its folder, its metadata, and the run that owns it."""

    folder: Folder
    structure: str
    run: str

    def __repr__(self) -> str:
        return f"<writer to {self.folder}>"

    @property
    def encoding(self) -> Encoding:
        return encoding_of(self.structure)

    @property
    def grid(self) -> Grid:
        return regular_grid(self.encoding.shape, self.encoding.object.shape)

    @property
    def buffer_bytes(self) -> int:
        """Memory for one object in flight: its elements, a copy for each codec, and a request's body."""
        encoding = self.encoding
        stages = encoding.chunk.stages + 2 * (encoding.index is not None)
        return encoding.object.nbytes * (2 + stages)

    def cost(self, box: Box) -> Cost:
        encoding = self.encoding
        objects = math.prod(ceil_div(len(s), n) for s, n in zip(box, encoding.object.shape, strict=True))
        each = encoding.object.nbytes + (encoding.index.nbytes if encoding.index else 0)
        return Cost(
            bytes_read=metadata_bytes(self.structure), bytes_written=objects * each, requests=objects + 1
        )

    def check_ownership(self) -> tuple[Record, Document]:
        """The output's record and metadata. Raises if another run has replaced it since this task began."""
        document = read_node(self.folder)
        if document is None:
            raise StoreError(f"the output {self.folder} is gone, or is not on storage that every worker sees")
        record = record_in(document, self.folder) if fields_in(document).get("run") == self.run else None
        if record is None:
            raise StoreError(f"another run has replaced the output {self.folder}")
        return record, document

    def _guard(self) -> Guard:
        is_v2 = json.loads(self.structure)["zarr_format"] == 2
        return self.folder.guard(".zattrs" if is_v2 else "zarr.json", self.check_ownership)

    @property
    def witness_cost(self) -> Cost:
        size = metadata_bytes(self.structure)
        return Cost(bytes_read=size, bytes_written=size, requests=2)

    def witness(self, digest: str) -> None:
        """Record the digest of the factors that tiles are made with. Raises if another is on record."""
        record, document = self.check_ownership()
        if record.witness is None:
            replace(record, witness=digest).save(self.folder, document)
        elif record.witness != digest:
            raise MismatchedTilesError(
                f"the tiles in {self.folder} came from another plan, or from workers that round differently"
            )

    def write(self, box: Box, tile: NDArray[Any], threads: int = 1) -> None:
        """Store `tile`, which covers whole objects: a part of one would race with its other writer."""
        objects = self._objects(box, tile)
        with phase("write"):
            for_each(partial(self._put, self._guard()), objects, self._useful(threads))

    def write_parts(self, parts: Iterable[tuple[Box, NDArray[Any]]], early: int, threads: int) -> None:
        """`write` each part, with `early` threads while the next one is being computed."""
        with phase("write"):
            put = partial(self._put, self._guard())
        batches = (self._objects(box, values) for box, values in parts)
        as_they_come(put, batches, self._useful(early), self._useful(threads))

    @property
    def _bytes_in_flight(self) -> int:
        return self.buffer_bytes - (0 if self.folder.copies_bodies else self.encoding.object.nbytes)

    def _useful(self, threads: int) -> int:
        """The writes to keep in flight with the memory of `threads`, which was planned for any store."""
        if self.folder.is_local and self.encoding.object.plain is not None:
            return 1
        return threads * self.buffer_bytes // self._bytes_in_flight

    def _objects(self, box: Box, tile: NDArray[Any]) -> list[tuple[Shape, NDArray[Any]]]:
        encoding = self.encoding
        for span, unit, length in zip(box, encoding.object.shape, encoding.shape, strict=True):
            if span.start % unit or (span.stop % unit and span.stop != length):
                raise ValueError(f"{box} does not cover whole objects of shape {encoding.object.shape}")
        return [(index, tile[as_view(place)]) for index, _, place in overlaps(self.grid, box)]

    def _put(self, guard: Guard, part: tuple[Shape, NDArray[Any]]) -> None:
        (index, values), encoding = part, self.encoding
        with holding(self._bytes_in_flight), scanning(math.prod(encoding.shape) * encoding.dtype.itemsize):
            self.folder.put(encoding.key(index), encoding.object.encode(values, encoding.fill_value), guard)
