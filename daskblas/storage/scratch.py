"""Scratch space for arrays that are computed once and do not fit in memory.

Whatever goes there (staged blocks, partial results, tiles) is an array's elements in C order, written by
`Scratch.store` and checked against a digest after `Scratch.load`. Callers differ only in how they name it.
The folder's marker says that it is scratch, and holds a heartbeat of each run that uses it.
"""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Callable, Iterable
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
from daskblas.storage.heartbeat import Heartbeat, HeartbeatThread
from daskblas.storage.locate import locate

PREFIX = "daskblas-"
MARKER = "daskblas-scratch.json"
FORMAT = 1
SECONDS_BETWEEN_HEARTBEATS = 60.0
SECONDS_OF_SILENCE = 3600.0
"""A user on another machine counts as dead when its last heartbeat is this old."""
_LONG_ROW = 128


class LostScratchError(CorruptChunkError, NotFoundError):
    """Something in scratch is damaged or gone. Another attempt at the run computes it again."""


def users_of(folder: Folder) -> list[Heartbeat] | None:
    """The runs that may still use a scratch folder. None if it has no marker that this release knows."""
    try:
        marker = json.loads(bytes(folder.get(MARKER) or b""))
        if marker["format"] != FORMAT:
            return None
        users = list(map(Heartbeat.parse, marker.get("users", ())))
    except (ValueError, KeyError, TypeError):
        return None
    return [user for user in users if user.is_alive(SECONDS_OF_SILENCE) is not False]


def remove_folder(folder: Folder) -> None:
    """Delete the data, then the marker, then whatever has arrived meanwhile.

    What a kill leaves is thus still known as scratch. And no late write stays: either the last step sees
    it, or its task finds the marker gone and takes it back (`Scratch.store`).
    """
    folder.clear(but=MARKER)
    folder.delete([MARKER])
    folder.remove()


class Scratch:
    """A folder of blocks that a retry or a second run never changes. It exists within a `with` block."""

    _heartbeats: HeartbeatThread | None = None
    _created = False

    def __init__(self, root: str | Folder, name: str | None = None) -> None:
        """With a `name`, `create` adopts whatever an earlier run of that name has left."""
        self.name = name or uuid.uuid4().hex
        self.root = root if isinstance(root, Folder) else locate(root)
        self.folder: Folder = self.root.child(PREFIX + self.name)

    def __repr__(self) -> str:
        return f"<scratch at {self.folder}>"

    def __getstate__(self) -> dict[str, Any]:
        """A task's copy reads and writes blocks, and has no say in the folder's life."""
        return {"name": self.name, "folder": self.folder}

    def __enter__(self) -> Scratch:
        self.create()
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def create(self) -> None:
        if self._heartbeats is None:
            self._created = False
            self._heartbeats = HeartbeatThread(self._mark, SECONDS_BETWEEN_HEARTBEATS).start()
            self._created = True

    def _mark(self, *own: Heartbeat) -> None:
        """Write the marker with the other live users, and this run's heartbeat if one is given."""
        # A folder that has been deleted must not come back and look whole.
        if (users := users_of(self.folder)) is not None or not self._created:
            newest = {user.name: user._asdict() for user in (*(users or ()), *own)}
            self.folder.put(MARKER, json.dumps({"format": FORMAT, "users": [*newest.values()]}).encode())

    def _leave(self, last_step: Callable[[], None]) -> None:
        if self._heartbeats is not None:
            self._heartbeats.stop()
            self._heartbeats = None
        if self._created:
            with suppress(StoreError):
                last_step()

    def release(self) -> None:
        """Leave the folder to a run that resumes, or to `daskblas clean`."""
        self._leave(self._mark)

    def remove(self) -> None:
        self._leave(lambda: remove_folder(self.folder))

    def remove_leftover(self) -> None:
        """Remove what an earlier run of this name has left, once the caller has taken over its outputs.

        The marker has no say in this: it may be damaged, or still show a client killed on another machine.
        """
        with suppress(StoreError):
            if self.folder.has(MARKER):
                remove_folder(self.folder)
            else:
                self.folder.remove()
            if not self.root.is_local:
                self.root.delete([PROBE])

    @property
    def is_there(self) -> bool:
        return self.folder.get(MARKER, 0, 1) is not None

    def check_visible(self) -> None:
        """Raise unless this process sees the folder that the client made."""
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
        """Write an object. If the folder has been removed meanwhile, remove what this has brought back."""
        unwanted = True
        try:
            self.folder.put(name, data)
            halt_if_unwanted()
            unwanted = False
        finally:
            if unwanted or self.folder.is_local:
                with suppress(StoreError):
                    if not self.folder.has(MARKER):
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
        """The error for an object that cannot be used. Raises another if the whole folder is gone."""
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
    """The XXH3-128 of the elements in C order. Long rows are hashed where they lie, with no copy."""
    hasher = xxhash.xxh3_128()
    by_rows = array.ndim == 2 and not array.flags.c_contiguous and array.shape[1] >= _LONG_ROW
    for part in array if by_rows and array.strides[1] == array.itemsize else [array]:
        hasher.update(_bytes_of(part))
    return hasher.hexdigest()


def _bytes_of(block: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
