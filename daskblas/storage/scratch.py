"""Scratch space for arrays that are computed once and do not fit in memory."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.errors import CorruptChunkError, NotFoundError, StoreError
from daskblas.meter import holding, phase
from daskblas.plan.grid import Shape
from daskblas.storage.folder import Folder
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
    """The marker goes after the data, so that what a kill leaves is still known as scratch."""
    if isinstance(folder, LocalFolder):
        folder.clear(but=MARKER)
    else:
        folder.delete(key for key in folder.listing() if key != MARKER)
    folder.remove()


class Scratch:
    """A folder of blocks that a retry or a second run never changes. It exists within a `with` block."""

    def __init__(self, root: str, name: str | None = None) -> None:
        """With a `name`, `create` adopts whatever an earlier run of that name has left."""
        self.folder: Folder = locate(root).child(f"{PREFIX}{name or uuid.uuid4().hex}")
        self._presence: Presence | None = None
        self._created = False

    def __repr__(self) -> str:
        return f"<scratch at {self.folder}>"

    def __getstate__(self) -> dict[str, Any]:
        """A task's copy reads and writes blocks, and has no say in the folder's life."""
        return {"folder": self.folder, "_presence": None, "_created": False}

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

    def check_visible(self) -> None:
        if self.folder.get(MARKER, 0, 1) is None:
            raise StoreError(
                f"the scratch folder {self.folder} is gone, or this worker cannot see it: "
                "set daskblas.scratch to storage that the client and all workers share"
            )

    def save(self, block: NDArray[Any]) -> str:
        """Store `block`, and return its name, which is a hash of its content."""
        with phase("write"):
            self.check_visible()
            data = _bytes_of(block)
            name = hashlib.sha256(data).hexdigest()[:40]
            self._store(name, data)
        return name

    def put(self, name: str, block: NDArray[Any]) -> None:
        """Store `block` under a name that is never used again."""
        with holding(block.nbytes):
            self._store(name, _bytes_of(block))

    def _store(self, name: str, data: memoryview) -> None:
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

    def load(self, name: str, shape: Shape, dtype: np.dtype[Any], index: Any, out: NDArray[Any]) -> None:
        """out[...] = block[index]."""
        if out.shape == shape and out.dtype == dtype and self.folder.get_into(name, out):
            return
        data = self.folder.get(name)
        if data is None:
            self.check_visible()
            raise NotFoundError(f"the scratch object {name} of {self.folder} is missing")
        with holding(len(data)):
            try:
                block = np.frombuffer(data, dtype).reshape(shape)
            except ValueError:
                raise CorruptChunkError(f"the scratch object {name} of {self.folder} is cut short") from None
            np.copyto(out, block[index], casting="unsafe")


def _bytes_of(block: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


@cache
def scratch_until_exit(root: str) -> Scratch:
    """The scratch of lazy results, which may be computed at any time."""
    scratch = Scratch(root)
    atexit.register(scratch.remove)
    return scratch
