"""Tiles in scratch, named by their content, and notes of the steps that made them. See docs/formats.md."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from daskblas.storage.local import LocalFolder
from daskblas.storage.scratch import Scratch

FORMAT = 1
NOTE_BYTES = 150
"""About the length of a note with one tile."""

Name = tuple[Any, ...]
Facts = dict[Name, NDArray[Any]]


class Journal(Scratch):
    """The scratch of a run that resumes: steps leave notes in it."""


class Kept(NamedTuple):
    """A tile: in memory, or in scratch under its digest."""

    digest: str
    shape: tuple[int, int]
    dtype: str
    home: NDArray[Any] | Scratch

    def read(self, index: Any, out: NDArray[Any]) -> None:
        """out[...] = tile[index]."""
        if isinstance(self.home, np.ndarray):
            out[...] = self.home[index]
        elif out.size:
            self.home.load(self.digest, self.shape, np.dtype(self.dtype), index, out)

    def lend(self) -> NDArray[Any] | None:
        """The tile, which must not be changed, if it can be had without a copy."""
        if isinstance(self.home, np.ndarray):
            return self.home
        if isinstance(folder := self.home.folder, LocalFolder) and (data := folder.mapped(self.digest)):
            with suppress(ValueError):  # it is cut short, as reading it will say
                return np.frombuffer(data, self.dtype).reshape(self.shape)
        return None

    def whole(self) -> NDArray[Any]:
        """The tile, which must not be changed."""
        if (tile := self.lend()) is not None:
            return tile
        self.read(..., out := np.empty(self.shape, self.dtype))
        return out


def digest_of(array: NDArray[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def keep(tile: NDArray[Any], scratch: Scratch | None) -> Kept:
    tile = np.ascontiguousarray(tile)
    digest, (rows, cols) = digest_of(tile), tile.shape
    if scratch is not None and tile.size:
        scratch.put(digest, tile)
    return Kept(digest, (rows, cols), tile.dtype.str, scratch or tile)


def write_note(scratch: Scratch, step: str, tiles: dict[Name, Kept], facts: Facts) -> None:
    note = {
        "format": FORMAT,
        "tiles": [[name, *tile[:3]] for name, tile in tiles.items()],
        "facts": [[name, fact.dtype.str, fact.tobytes().hex()] for name, fact in facts.items()],
    }
    scratch.folder.put(f"{step}.json", json.dumps(note).encode())


def read_note(scratch: Scratch, step: str) -> tuple[dict[Name, Kept], Facts] | None:
    """What an earlier attempt at the step left, if it finished."""
    try:
        note = json.loads(bytes(scratch.folder.get(f"{step}.json") or b""))
    except ValueError:
        return None
    if note["format"] != FORMAT:
        return None
    tiles = {
        tuple(name): Kept(digest, (m, n), dtype, scratch) for name, digest, (m, n), dtype in note["tiles"]
    }
    return tiles, {tuple(name): np.frombuffer(bytes.fromhex(x), dtype) for name, dtype, x in note["facts"]}
