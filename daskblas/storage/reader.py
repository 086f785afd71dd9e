"""Reading regions of a zarr array into the caller's buffer."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from daskblas.core.grid import (
    Box,
    Grid,
    Overlap,
    Shape,
    as_view,
    axis_overlaps,
    ceil_div,
    count,
    overlaps,
    regular_grid,
    shape_of,
)
from daskblas.core.limits import check_chunks
from daskblas.core.meter import holding
from daskblas.errors import CorruptChunkError, NotFoundError, StoreError, UnfinishedError
from daskblas.storage.encoding import Codec, Document, Encoding, document_of, encoding_of, structure_of
from daskblas.storage.folder import Bytes, Folder
from daskblas.storage.labels import PACKING_ATTRIBUTES as PACKING_ATTRIBUTES
from daskblas.storage.labels import packing_in
from daskblas.storage.lanes import for_each
from daskblas.storage.locate import locate
from daskblas.storage.metadata import read_array
from daskblas.storage.record import record_in

_ABSENT = 2**64 - 1
LANES_OF_A_DASK_CHUNK = 8


class _ReplacedError(StoreError):
    """An array is not the one that was opened."""


def read_index(
    shape: Shape, dtype: np.dtype[Any], read: Callable[[Box, NDArray[Any]], None], index: Any
) -> NDArray[Any]:
    """array[index] for slices and integers, where `read` fills a buffer with an ascending box."""
    index = index if isinstance(index, tuple) else (index,)
    index += (slice(None),) * (len(shape) - len(index))
    picks = [
        range(n)[i if isinstance(i, slice) else operator.index(i)] for n, i in zip(shape, index, strict=True)
    ]
    spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
    box = tuple(span if span.step > 0 else span[::-1] for span in spans)
    read(box, out := np.empty(shape_of(box), dtype))
    return out[(*(slice(None, None, np.sign(p.step)) if isinstance(p, range) else 0 for p in picks), ...)]


class StoredArray:
    """A zarr array, small to pickle and safe to print. Dask can slice it like a NumPy array."""

    def __init__(self, folder: Folder, document: Document, require_chunks: bool = False) -> None:
        record = record_in(document, folder)
        if record is not None and not record.complete:
            raise UnfinishedError(f"{folder} is an unfinished result: run the call that writes it again")
        self.folder = folder
        self.structure = structure_of(document)
        check_chunks(folder, max(map(ceil_div, self.shape, self._sides), default=1), " along one axis")
        self.require_chunks = require_chunks or record is not None
        self.packing = packing_in(document["attributes"])
        self.run = record and record.run
        described = [folder.token, self.structure, self.require_chunks, self.run]
        self.token = hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]

    @classmethod
    def open(cls, folder: Folder, require_chunks: bool = False) -> StoredArray:
        return cls(folder, read_array(folder), require_chunks)

    @classmethod
    def adopt(cls, array: zarr.Array[Any]) -> StoredArray:
        """The same array as one that the user opened, reached without the user's caches."""
        return cls(locate(array.store_path), document_of(array))

    def __repr__(self) -> str:
        return f"<zarr array at {self.folder}>"

    def __dask_tokenize__(self) -> str:
        return self.token

    @property
    def encoding(self) -> Encoding:
        return encoding_of(self.structure)

    @property
    def shape(self) -> Shape:
        return self.encoding.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.encoding.dtype

    @property
    def _sides(self) -> list[int]:
        return [max(n, 1) for n in self.encoding.chunk.shape]

    @property
    def grid(self) -> Grid:
        return _grid(self.shape, self.encoding.chunk.shape)

    @property
    def buffer_bytes(self) -> int:
        """Memory for one chunk in flight: a body is joined from its packets, and each codec makes a copy."""
        codec = self.encoding.chunk
        return codec.nbytes * max(1 + codec.stages, 1 if self.folder.is_local else 2)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return read_index(self.shape, self.dtype, partial(self.read, threads=LANES_OF_A_DASK_CHUNK), index)

    def read(self, box: Box, out: NDArray[Any], threads: int = 1) -> None:
        """out[...] = self[box], for ascending ranges, with up to `threads` requests in flight."""
        encoding = self.encoding
        parts = list(overlaps(self.grid, box))
        if self.folder.is_local and encoding.chunk.plain is not None:
            threads = 1  # copies out of the page cache: threads would only contend
        tables: dict[Shape, NDArray[np.uint64] | None] = {}
        if encoding.index is not None:
            shards = {self._shard_of(index)[0] for index, _, _ in parts}
            for_each(lambda shard: tables.update({shard: self._read_table(shard)}), shards, threads)
        missing: list[str] = []
        for_each(partial(self._read_chunk, out, tables, missing), parts, threads)
        if missing:
            # A store that is gone, or that this worker cannot see, lacks every chunk.
            self.check_unchanged()
            if self.require_chunks:
                why = ", though daskblas stored every chunk: write the result again" if self.run else ""
                raise NotFoundError(f"{min(missing)} of {self.folder} is missing{why}")

    def objects_under(self, boxes: Iterable[Box]) -> set[Shape]:
        grid, found = _grid(self.shape, self.encoding.object.shape), set[Shape]()
        for box in boxes:
            along = [[part for part, _, _ in axis_overlaps(*pair)] for pair in zip(grid, box, strict=True)]
            check_chunks(self.folder, math.prod(map(len, along)), " that this run reads")
            found.update(itertools.product(*along))
        return found

    @property
    def object_count(self) -> int:
        return count(_grid(self.shape, self.encoding.object.shape))

    def check_unchanged(self) -> None:
        """Raise if the array has been replaced since it was opened. It may have grown."""
        now = StoredArray.open(self.folder)
        has_shrunk = any(map(operator.lt, now.shape, self.shape))
        if now.run != self.run or now.encoding.layout != self.encoding.layout or has_shrunk:
            raise _ReplacedError(
                f"the zarr array at {self.folder} was replaced after it was opened: open it again"
            )

    def is_unchanged(self) -> bool:
        try:
            self.check_unchanged()
        except (_ReplacedError, NotFoundError, UnfinishedError):
            return False
        return True

    def _shard_of(self, index: Shape) -> tuple[Shape, Shape]:
        assert self.encoding.index is not None
        pairs = [divmod(i, n) for i, n in zip(index, self.encoding.index.codec.shape, strict=False)]
        return tuple(p[0] for p in pairs), tuple(p[1] for p in pairs)

    def _read_table(self, shard: Shape) -> NDArray[np.uint64] | None:
        index, key = self.encoding.index, self.encoding.key(shard)
        assert index is not None
        data = (
            self.folder.get(key, 0, index.nbytes) if index.at_start else self.folder.get(key, -index.nbytes)
        )
        if data is None:
            return None
        table = np.empty(index.codec.shape, np.uint64)
        self._decode(index.codec, data, (slice(None),) * table.ndim, table, f"the index of shard {key}")
        return table

    def _read_chunk(
        self, out: NDArray[Any], tables: dict[Shape, Any], missing: list[str], part: Overlap
    ) -> None:
        index, inside, place = part
        encoding, out = self.encoding, out[as_view(place)]
        codec, span = encoding.chunk, ()
        if encoding.index is None:
            key = encoding.key(index)
            name, present = f"chunk {key}", True
            if codec.plain is not None and self._read_plain(key, codec.plain, inside, out):
                return
        else:
            shard, inner = self._shard_of(index)
            key, table = encoding.key(shard), tables[shard]
            name, present = f"chunk {inner} in shard {key}", table is not None and table[inner][0] != _ABSENT
            if present:
                offset, length = map(int, table[inner])
                span = (offset, offset + length)  # type: ignore[assignment]
        with holding(self.buffer_bytes):
            data = self.folder.get(key, *span) if present else None
            if data is None:
                missing.append(name)
                out[...] = encoding.fill_value
            else:
                self._decode(codec, data, inside, out, name)

    def _read_plain(
        self, key: str, dtype: np.dtype[Any], index: tuple[slice, ...], out: NDArray[Any]
    ) -> bool:
        """Read from a chunk that is nothing but its elements, with no copy of it, if the folder can."""
        codec = self.encoding.chunk
        shape, ordered = tuple(codec.shape[axis] for axis in codec.axes), out.transpose(codec.axes)
        if (ordered.shape, out.dtype) == (shape, dtype) and self.folder.get_into(key, ordered):
            return True
        return self.folder.get_part(key, shape, dtype, tuple(index[axis] for axis in codec.axes), ordered)

    def _decode(
        self, codec: Codec, data: Bytes, index: tuple[slice, ...], out: NDArray[Any], name: str
    ) -> None:
        try:
            codec.decode(data, index, out)
        except MemoryError:
            raise
        except Exception as error:  # each codec has its own kind
            self.check_unchanged()
            raise CorruptChunkError(f"{name} of {self.folder} is corrupt: {error}") from None


_grid = lru_cache(maxsize=64)(regular_grid)
