"""Partial results that a run leaves in its scratch, so that a rerun need not compute them again.

Each is one or several objects, and a JSON note that describes them. docs/formats.md specifies both.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.core.meter import phase
from daskblas.errors import StoreError
from daskblas.storage.scratch import LostScratchError, Saved, Scratch, digest_of

FORMAT = 1
NOTE_BYTES = 160
_PIECES = 8
_LARGEST_WHOLE = 2**22
_NOTE = ".kept.json"


def partials_in(scratch: Scratch) -> set[str]:
    """The names of the complete partial results in `scratch`."""
    with suppress(StoreError):
        return {key.removesuffix(_NOTE) for key in scratch.folder.listing() if key.endswith(_NOTE)}
    return set()


def pieces_for(nbytes: int) -> int:
    """A large array is stored in pieces, so that only one at a time has to be made contiguous."""
    return 1 if nbytes <= _LARGEST_WHOLE else _PIECES


def _pieces(name: str, values: NDArray[Any], count: int) -> list[tuple[str, NDArray[Any]]]:
    if count == 1:
        return [(name, values)]
    pieces = np.array_split(values, count, int(np.argmax(values.shape)))
    return [(f"{name}-{i}", piece) for i, piece in enumerate(pieces)]


def save_partial(
    scratch: Scratch, name: str, values: NDArray[Any], rests_on: str, pieces: int = 1
) -> list[Saved]:
    """Store `values`, and last their note. `rests_on` is a digest of the factors that they were made with."""
    with phase("write"):
        scratch.check_visible()
        saved = [scratch.put(piece, key) for key, piece in _pieces(name, values, pieces)]
        note = {
            "shape": values.shape,
            "dtype": values.dtype.str,
            "digest": digest_of(np.array([piece.digest for piece in saved])),
            "pieces": pieces,
        }
        scratch.store(name + _NOTE, json.dumps({"format": FORMAT, "rests_on": rests_on} | note).encode())
    return saved


def load_partial(scratch: Scratch, name: str, rests_on: str) -> NDArray[Any]:
    """What `save_partial` stored. If that is damaged, gone or from other factors, forget it and raise."""
    with phase("read"), suppress(StoreError, ValueError, KeyError, TypeError):
        note = json.loads(bytes(scratch.folder.get(name + _NOTE) or b""))
        if (note["format"], note["rests_on"]) == (FORMAT, rests_on):
            values, digests = np.empty(note["shape"], note["dtype"]), []
            for key, piece in _pieces(name, values, note["pieces"]):
                load = partial(scratch.load, key, piece.shape, piece.dtype, ...) if piece.size else digest_of
                digests.append(load(piece))
            if digest_of(np.array(digests)) == note["digest"]:
                return values
    scratch.folder.delete([name + _NOTE])
    raise LostScratchError(f"the partial result {name} in {scratch.folder} cannot be used")


def discard_partials(scratch: Scratch, names: Iterable[str]) -> None:
    scratch.discard(x + end for x in names for end in (_NOTE, "", *(f"-{i}" for i in range(_PIECES))))
