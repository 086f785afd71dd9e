"""Scratch space for arrays that are computed once and do not fit in memory."""

from __future__ import annotations

import atexit
import hashlib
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
from daskblas.storage.locate import locate

_MARKER = "daskblas-scratch.json"


class Scratch:
    """A folder of blocks that a retry or a second run never changes. It exists within a `with` block."""

    def __init__(self, root: str, name: str | None = None) -> None:
        """With a `name`, `create` adopts whatever an earlier run of that name has left."""
        self.folder: Folder = locate(root).child(f"daskblas-{name or uuid.uuid4().hex}")
        self._created = False

    def __repr__(self) -> str:
        return f"<scratch at {self.folder}>"

    def __enter__(self) -> Scratch:
        self.create()
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def create(self) -> None:
        if not self._created:
            self.folder.put(_MARKER, b'{"format": 1}')
            self._created = True

    def remove(self) -> None:
        if self._created:
            with suppress(StoreError):
                self.folder.remove()

    def check_visible(self) -> None:
        if self.folder.get(_MARKER) is None:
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
            self.folder.put(name, data)
        return name

    def put(self, name: str, block: NDArray[Any]) -> None:
        """Store `block` under a name that is never used again."""
        with holding(block.nbytes):
            self.folder.put(name, _bytes_of(block))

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
