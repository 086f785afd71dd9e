"""Scratch space for arrays that are computed once and do not fit in memory."""

from __future__ import annotations

import json
import math
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from daskblas.core.grid import Shape
from daskblas.core.meter import holding
from daskblas.errors import CorruptChunkError, NotFoundError, StoreError
from daskblas.storage.folder import PROBE, Bytes, Folder
from daskblas.storage.halting import halt_if_unwanted
from daskblas.storage.local import LocalFolder
from daskblas.storage.locate import locate
from daskblas.storage.presence import Presence, Sign

PREFIX = "daskblas-"
MARKER = "daskblas-scratch.json"
FORMAT = 1
SECONDS_BETWEEN_SIGNS = 60.0
SECONDS_OF_SILENCE = 3600.0
"""A user on another machine counts as dead when its last sign is this old."""
_LONG_ROW = 128


class LostScratchError(CorruptChunkError, NotFoundError):
    """Something in scratch is damaged or gone. Another attempt at the run computes it again."""


def users_of(folder: Folder) -> list[Sign] | None:
    """The runs that may still use a scratch folder. None if it has no marker that this release knows."""
    try:
        marker = json.loads(bytes(folder.get(MARKER) or b""))
        if marker["format"] != FORMAT:
            return None
        signs = list(map(Sign.parse, marker.get("users", ())))
    except (ValueError, KeyError, TypeError):
        return None
    return [sign for sign in signs if sign.is_alive(SECONDS_OF_SILENCE) is not False]


def remove_folder(folder: Folder) -> None:
    """Delete the data, then the marker, then whatever has arrived meanwhile.

    What a kill leaves is thus still known as scratch. And no late write stays: either the last step sees
    it, or its task finds the marker gone and takes it back (`Scratch.store`).
    """
    if isinstance(folder, LocalFolder):
        folder.clear(but=MARKER)
    else:
        folder.delete(key for key in folder.listing() if key != MARKER)
    folder.delete([MARKER])
    folder.remove()


class Scratch:
    """A folder of blocks that a retry or a second run never changes. It exists within a `with` block."""

    def __init__(self, root: str, name: str | None = None) -> None:
        """With a `name`, `create` adopts whatever an earlier run of that name has left."""
        self.name = name or uuid.uuid4().hex
        self.root = locate(root)
        self.folder: Folder = self.root.child(PREFIX + self.name)
        self._presence: Presence | None = None
        self._created = False

    def __repr__(self) -> str:
        return f"<scratch at {self.folder}>"

    def __getstate__(self) -> dict[str, Any]:
        """A task's copy reads and writes blocks, and has no say in the folder's life."""
        return {"name": self.name, "folder": self.folder, "_presence": None, "_created": False}

    def __enter__(self) -> Scratch:
        self.create()
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def create(self) -> None:
        if self._presence is None:
            self._created, self._presence = False, Presence(self._sign, SECONDS_BETWEEN_SIGNS)
            try:
                self._presence.start()
            except BaseException:
                self._presence = None
                raise
            self._created = True

    def _sign(self) -> None:
        assert self._presence is not None
        # A folder that has been deleted must not come back and look whole.
        if (users := users_of(self.folder)) is not None or not self._created:
            others = [user for user in users or () if user.name != self._presence.name]
            self._mark([*others, self._presence.sign()])

    def _mark(self, users: list[Sign]) -> None:
        marker = {"format": FORMAT, "users": [user._asdict() for user in users]}
        self.folder.put(MARKER, json.dumps(marker).encode())

    def _leave(self) -> None:
        if self._presence is not None:
            self._presence.stop()
            self._presence = None

    def release(self) -> None:
        """Leave the folder to a run that resumes, or to `daskblas clean`."""
        self._leave()
        with suppress(StoreError):
            if self._created and (users := users_of(self.folder)) is not None:
                self._mark(users)

    def remove(self) -> None:
        self._leave()
        if self._created:
            with suppress(StoreError):
                remove_folder(self.folder)

    def remove_if_unused(self) -> None:
        """What a run has left that will never be resumed."""
        with suppress(StoreError):
            if users_of(self.folder) == []:
                remove_folder(self.folder)
            else:
                self._remove_if_unmarked()
            if not self.root.is_local:
                self.root.delete([PROBE])

    @property
    def is_there(self) -> bool:
        return self.folder.get(MARKER, 0, 1) is not None

    def check_visible(self) -> None:
        if not self.is_there:
            raise LostScratchError(
                f"the scratch folder {self.folder} is gone, or this worker cannot see it: "
                "set daskblas.scratch to storage that the client and all workers share"
            )

    def put(self, block: NDArray[Any], name: str | None = None) -> Saved:
        """Store `block` under its digest, or under a `name` that is never used for other values."""
        with holding(block.nbytes):
            digest = digest_of(block := np.ascontiguousarray(block))
            self.store(name or digest, _bytes_of(block))
        return Saved(self, name or digest, digest)

    def store(self, name: str, data: Bytes) -> None:
        """A task that outlives its run takes back what it has written after the folder was removed."""
        unwanted = True
        try:
            self.folder.put(name, data)
            halt_if_unwanted()
            unwanted = False
        finally:
            if unwanted or self.folder.is_local:
                with suppress(StoreError):
                    self._remove_if_unmarked()

    def _remove_if_unmarked(self) -> None:
        if isinstance(self.folder, LocalFolder):
            marked = os.path.exists(os.path.join(self.folder.path, MARKER))
        else:
            marked = MARKER in self.folder.names()
        if not marked:
            self.folder.remove()

    def discard(self, names: Iterable[str]) -> None:
        """Delete blocks that nothing will read. What cannot be deleted now goes with the folder."""
        with suppress(StoreError):
            self.folder.delete(names)

    def load(self, name: str, shape: Shape, dtype: np.dtype[Any], index: Any, out: NDArray[Any]) -> str:
        """out[...] = block[index]. Returns the digest of the whole block, which the caller must check."""
        if out.shape == shape and out.dtype == dtype and self.folder.get_into(name, out):
            return digest_of(out)
        if (data := self.folder.get(name)) is None:
            raise self.loss(name, "missing")
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise self.loss(name, "cut short")
        with holding(len(data)):
            block = np.frombuffer(data, dtype).reshape(shape)
            np.copyto(out, block[index], casting="unsafe")
            return digest_of(block)

    def loss(self, name: str, how: str = "damaged") -> LostScratchError:
        Scratch.check_visible(self)
        return LostScratchError(
            f"the scratch object {name} of {self.folder} is {how}: compute the result again"
        )


class Saved(NamedTuple):
    """A block in scratch."""

    scratch: Scratch
    name: str
    digest: str

    def read(self, shape: Shape, dtype: np.dtype[Any], index: Any, out: NDArray[Any]) -> None:
        """out[...] = block[index]."""
        if self.scratch.load(self.name, shape, dtype, index, out) != self.digest:
            raise self.scratch.loss(self.name)


def digest_of(array: NDArray[Any]) -> str:
    """Of its elements in C order. Long rows are hashed where they lie."""
    hasher = xxhash.xxh3_128()
    by_rows = array.ndim == 2 and not array.flags.c_contiguous and array.shape[1] >= _LONG_ROW
    for part in array if by_rows and array.strides[1] == array.itemsize else [array]:
        hasher.update(_bytes_of(part))
    return hasher.hexdigest()


def _bytes_of(block: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
