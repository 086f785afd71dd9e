"""A dataset in an HDF5 file in a bucket.

h5py reads one range at a time, under a lock that all threads share. So the ranges of a box are looked up and
fetched first, side by side, and h5py then decodes them from memory.
"""

from __future__ import annotations

import io
import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core import grid as g
from daskblas.core.grid import Box, Grid, Shape
from daskblas.core.layout import Footprint
from daskblas.core.meter import holding
from daskblas.core.units import Units
from daskblas.errors import NotFoundError, StoreError
from daskblas.operands.source import Inputs, Source, digest
from daskblas.operands.sources.file import slices
from daskblas.storage.folder import Bytes, Folder, Stamp
from daskblas.storage.lanes import for_each

_PAGE = 2**13  # bytes in which metadata is fetched and cached
_PAGES_KEPT = 1024
_GAP = 2**14  # ranges that are nearer than this are fetched as one
_PIECE_BYTES = 2**22


@dataclass(frozen=True)
class RemoteFile:
    """The object `key` of a folder, as it was when it was opened."""

    folder: Folder = field(compare=False)
    key: str
    stamp: Stamp
    address: str

    @classmethod
    def at(cls, folder: Folder, key: str) -> RemoteFile | None:
        stamp = folder.stamps([key], 2**62).get(key)
        return None if stamp is None else cls(folder, key, stamp, f"{folder.token}/{key}")

    def __str__(self) -> str:
        return f"{self.folder}/{self.key}"

    def get(self, start: int, stop: int) -> Bytes:
        data = (
            self.folder.get(self.key, start, stop := min(stop, self.stamp.size))
            if start < self.stamp.size
            else b""
        )
        if data is None or len(data) != max(0, stop - start) * (start < self.stamp.size):
            self.check_unchanged()
            raise StoreError(f"cannot read bytes {start} to {stop} of {self}")
        return data

    def check_unchanged(self) -> None:
        if (now := RemoteFile.at(self.folder, self.key)) is None:
            raise NotFoundError(f"the input {self} is gone")
        if now.stamp != self.stamp:
            raise StoreError(f"the input {self} has changed since it was opened: open it again")

    @contextmanager
    def opened(self, fetched: dict[int, Bytes] | None = None) -> Iterator[Any]:
        """As an `h5py.File`, which takes what it can from `fetched`: ranges by their start."""
        import h5py

        with h5py.File(_Stream(self, {} if fetched is None else fetched), "r", rdcc_nbytes=0) as file:
            yield file


@lru_cache(maxsize=_PAGES_KEPT)
def _page(file: RemoteFile, number: int) -> bytes:
    return bytes(file.get(number * _PAGE, (number + 1) * _PAGE))


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteFile, fetched: dict[int, Bytes]) -> None:
        self._file, self._fetched, self._starts, self._place = file, fetched, sorted(fetched), 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = offset + (0, self._place, self._file.stamp.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        data = self._bytes(self._place, self._place + len(out))
        out[: len(data)] = data
        self._place += len(data)
        return len(data)

    def _bytes(self, start: int, stop: int) -> Bytes:
        if place := bisect_right(self._starts, start):
            origin = self._starts[place - 1]
            if stop <= origin + len(self._fetched[origin]):
                return memoryview(self._fetched[origin])[start - origin : stop - origin]
        if stop - start > _PAGE or self._file.stamp.version is None:
            return self._file.get(start, stop)
        pages = range(start // _PAGE, g.ceil_div(stop, _PAGE))
        return b"".join(_page(self._file, number) for number in pages)[start % _PAGE :][: stop - start]


@dataclass(frozen=True, eq=False)
class RemoteHdf5(Source):
    file: RemoteFile
    name: str
    shape: Shape = field()
    stored: np.dtype[Any]
    piece: Shape
    """What is fetched at once: a few stored chunks, or whole rows of a contiguous dataset."""

    @classmethod
    def of(cls, file: RemoteFile, dataset: Any) -> RemoteHdf5:
        shape = tuple(map(int, dataset.shape))
        return cls(file, dataset.name, shape, np.dtype(dataset.dtype.str), pieces_of(dataset, _PIECE_BYTES))

    @cached_property
    def token(self) -> str:
        return self._digest(self.file.stamp)[:32]

    def _digest(self, stamp: Stamp) -> str:
        return digest([self.file.address, stamp, self.name, self.shape, self.stored.str])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.newbyteorder("=")

    @property
    def label(self) -> str:
        return str(self.file)

    @cached_property
    def grid(self) -> Grid:
        return g.regular_grid(self.shape, self.piece)

    @property
    def is_local(self) -> bool:
        return False

    @property
    def fetched_size(self) -> int:
        return math.prod(self.piece)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        item = self.stored.itemsize
        return [Footprint(self.token, tuple(map(Units.of, self.grid)), item, 0, 3 * self.fetched_size * item)]

    @property
    def has_stamp(self) -> bool:
        return self.file.folder.has_versions and self.file.stamp.version is not None

    def stamp(self, boxes: Sequence[Box]) -> str | None:
        now = RemoteFile.at(self.file.folder, self.file.key) if self.has_stamp else None
        return None if now is None else self._digest(now.stamp)

    def check_unchanged(self) -> None:
        self.file.check_unchanged()

    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        def fill(pair: tuple[Box, tuple[slice, ...]]) -> None:
            piece, place = pair
            with self.file.opened() as file:
                ranges = _ranges(file[self.name], piece)
            with holding(3 * self.fetched_size * self.stored.itemsize):
                fetched = {start: self.file.get(start, stop) for start, stop in ranges}
                with self.file.opened(fetched) as file:
                    out[place] = file[self.name][slices(piece)]

        try:
            for_each(fill, g.pieces(self.grid, box), lanes)
        except StoreError:
            raise
        except (OSError, RuntimeError, KeyError, ValueError) as error:
            self.check_unchanged()
            raise StoreError(f"cannot read {self.label}: {error}") from None
        self.check_unchanged()


def pieces_of(dataset: Any, nbytes: int) -> Shape:
    """Whole chunks, or rows, joined along the first axis up to `nbytes` or a small part of the dataset."""
    first, *rest = dataset.chunks or (1, *dataset.shape[1:])
    most = min(nbytes, dataset.nbytes // 64) // (first * math.prod(rest) * dataset.dtype.itemsize)
    return min(first * max(1, most), int(dataset.shape[0])), *map(int, rest)


def _ranges(dataset: Any, box: Box) -> list[tuple[int, int]]:
    """The bytes of the file that hold a box."""
    if dataset.chunks is None:
        origin, row = dataset.id.get_offset(), dataset.nbytes // dataset.shape[0]
        return [] if origin is None else [(origin + box[0][0] * row, origin + (box[0][-1] + 1) * row)]
    corners = (range(s[0] // n * n, s[-1] + 1, n) for s, n in zip(box, dataset.chunks, strict=True))
    chunks = map(dataset.id.get_chunk_info_by_coord, itertools.product(*corners))
    found: list[tuple[int, int]] = []
    for start, size in sorted((x.byte_offset, x.size) for x in chunks if x.byte_offset is not None):
        found.append((found.pop()[0] if found and start - found[-1][1] < _GAP else start, start + size))
    return found
