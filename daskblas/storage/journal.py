"""Tiles in scratch, named by their content, and notes of the steps that made them. See docs/formats.md."""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.core.meter import holding
from daskblas.errors import StoreError
from daskblas.storage.local import LocalFolder
from daskblas.storage.scratch import Scratch, digest_of

FORMAT = 1
_NOTE = re.compile(r"[0-9a-f]{32}\.json")
NOTE_BYTES = 196
"""About the length of a note with one tile."""
NOTE_BYTES_PER_TILE = 70

Name = tuple[Any, ...]
"""Of a tile or of a part of a vector: a label, and then numbers."""
Vectors = dict[Name, NDArray[Any]]


class Journal(Scratch):
    """The scratch of a run that resumes: steps leave notes in it."""

    began_in_format_1 = False


class StoredTile(NamedTuple):
    """A tile: in memory, or in scratch under `digest`. Every read from there checks it."""

    digest: str
    """That of its values or, with a `salt`, of that and the salt."""
    shape: tuple[int, int]
    dtype: str
    where: NDArray[Any] | Scratch
    salt: tuple[Any, ...] = ()

    def read(self, index: Any, out: NDArray[Any]) -> None:
        """out[...] = tile[index]."""
        if isinstance(self.where, np.ndarray):
            out[...] = self.where[index]
        elif out.size:
            self._check(
                self.where, self.where.load(self.digest, self.shape, np.dtype(self.dtype), index, out)
            )

    def lend(self) -> NDArray[Any] | None:
        """The tile, which must not be changed, if it can be had without a copy."""
        if isinstance(self.where, np.ndarray):
            return self.where
        if isinstance(folder := self.where.folder, LocalFolder) and (data := folder.mapped(self.digest)):
            with suppress(ValueError):  # it is cut short, as reading it will say
                tile = np.frombuffer(data, self.dtype).reshape(self.shape)
                self._check(self.where, digest_of(tile))
                return tile
        return None

    def whole(self) -> NDArray[Any]:
        """The tile, which must not be changed."""
        if (tile := self.lend()) is not None:
            return tile
        self.read(..., out := np.empty(self.shape, self.dtype))
        return out

    def _check(self, scratch: Scratch, found: str) -> None:
        if _salted(found, self.salt) != self.digest:
            raise scratch.loss(self.digest)


def _salted(digest: str, salt: tuple[Any, ...]) -> str:
    return _digest_of_json([*salt, digest]) if salt else digest


def _digest_of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def store_tile(tile: NDArray[Any], scratch: Scratch | None, salt: tuple[Any, ...] = ()) -> StoredTile:
    tile = np.ascontiguousarray(tile)
    digest, (rows, cols) = _salted(digest_of(tile), salt), tile.shape
    if scratch is not None and tile.size:
        with holding(tile.nbytes):
            scratch.store(digest, tile.reshape(-1).view(np.uint8).data)
    return StoredTile(digest, (rows, cols), tile.dtype.str, scratch or tile, salt)


def write_note(scratch: Scratch, step: str, tiles: dict[Name, StoredTile], vectors: Vectors) -> None:
    """Record that a step is done, with the digests of its tiles and the values of its vectors."""
    note = {
        "format": FORMAT,
        "tiles": [[name, *tile[:3]] for name, tile in tiles.items()],
        "facts": [[name, vector.dtype.str, vector.tobytes().hex()] for name, vector in vectors.items()],
    }
    scratch.store(f"{step}.json", json.dumps(note | {"digest": _digest_of_json([step, note])}).encode())


def read_note(scratch: Scratch, step: str) -> tuple[dict[Name, StoredTile], Vectors] | None:
    """What an earlier attempt at the step left, if it finished and its note is whole and its own."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        note = json.loads(bytes(scratch.folder.get(f"{step}.json") or b""))
        if note.pop("digest", None) in (None, _digest_of_json([step, note])) and note["format"] == FORMAT:
            tiles = {
                tuple(name): StoredTile(x, (m, n), dtype, scratch) for name, x, (m, n), dtype in note["tiles"]
            }
            vectors = {
                tuple(name): np.frombuffer(bytes.fromhex(x), dtype) for name, dtype, x in note["facts"]
            }
            return tiles, vectors
    return None


def forget_notes(scratch: Scratch) -> None:
    with suppress(StoreError):
        scratch.folder.delete(filter(_NOTE.fullmatch, scratch.folder.listing()))
