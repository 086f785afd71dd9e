"""A folder of objects, wherever it is. Every request goes through here, to be counted and explained."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.core.grid import Shape
from daskblas.core.meter import current_meter
from daskblas.errors import StoreError
from daskblas.storage.halting import halt_if_unwanted

Bytes = bytes | bytearray | memoryview
Guard = Callable[[], object]
"""A check before a write, which raises if another run has taken over the folder."""

PROBE = ".daskblas-probe"
"""The key of a trial write. It is always the same, so that the next trial deletes one that was left."""


class Stamp(NamedTuple):
    """What tells one state of an object from another. `version` is None if the store cannot say."""

    size: int
    version: str | None


class Folder(ABC):
    """Objects by key, in a directory, below a prefix of a bucket, or in a zarr store.

    Its text form is its address and never holds a secret: Dask prints the arguments of a failed task.
    """

    is_local = False
    copies_bodies = True
    """Whether a write holds a second copy of its data."""
    takes_any_key = True
    """False if it holds nothing but zarr's metadata and chunks."""

    @property
    @abstractmethod
    def identity(self) -> str | None:
        """A path that is the same however the folder was named, or None if there is no telling."""

    @property
    def has_versions(self) -> bool:
        """Whether a listing can be expected to tell when an object has changed."""
        return self.identity is not None

    @property
    def token(self) -> str:
        """Equal only for folders that are certainly the same."""
        return self.identity or str(self)

    @property
    def kind(self) -> str:
        """The protocol, such as "s3", or "local"."""
        return "local" if self.is_local else str(self).partition("://")[0]

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return f"<{self}>"

    @abstractmethod
    def child(self, path: str) -> Folder: ...

    @abstractmethod
    def parent(self) -> tuple[Folder, str] | None:
        """The folder that holds this one, and its name there. None at the top of a store or a bucket."""

    @abstractmethod
    def names(self) -> list[str]:
        """What lies directly in the folder."""

    @abstractmethod
    def listing(self) -> dict[str, Stamp]:
        """Every object below the folder, by key."""

    def stamps(self, keys: Collection[str], among: int) -> dict[str, Stamp]:
        """The `listing` of just these keys, of about `among` in the folder, by the cheaper way."""
        return {key: stamp for key, stamp in self.listing().items() if key in keys}

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Each key is literal text, never a pattern."""

    def check_writable(self) -> None:
        """Raise `StoreError` if no object can be written here."""
        self.put(PROBE, b"")
        with suppress(StoreError):
            self.delete([PROBE])

    def check_deletable(self) -> None:
        """Raise `AccessError` if objects here may not be deleted."""
        self.delete([".daskblas-absent"])

    def sync(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Make these objects outlast a power cut, where a write does not see to that."""

    def prepare_for_tasks(self) -> None:  # noqa: B027
        """The client has made its own changes, and copies of this folder will now go to tasks."""

    def changes(self) -> Any:
        """In a transactional store, the writes so far. A task hands them to the client, for `merge`."""
        return None

    def merge(self, changes: Iterable[Any]) -> None:  # noqa: B027
        """Add the `changes` of tasks to the client's transaction."""

    @abstractmethod
    def _get(self, key: str, start: int | None, stop: int | None) -> Bytes | None: ...

    @abstractmethod
    def _put(self, key: str, data: Bytes, guard: Guard | None) -> None: ...

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> Bytes | None:
        """The object, or its slice [start:stop]; None if it does not exist."""
        halt_if_unwanted()
        data = self._get(key, start, stop)
        current_meter().add(requests=1, bytes_read=len(data or b""))
        return data

    def get_into(self, key: str, out: NDArray[Any]) -> bool:
        """Fill `out` straight from an object of exactly its size, if this kind of folder can."""
        return False

    def get_part(
        self, key: str, shape: Shape, dtype: np.dtype[Any], index: tuple[slice, ...], out: NDArray[Any]
    ) -> bool:
        """out[...] = object[index], for an object that is just such an array, if `get` would be slower."""
        return False

    def guard(self, key: str, check: Guard) -> Guard:
        """Run `check`, which looks only at the object `key`, and return a guard for `put` that repeats it."""
        check()
        return check

    def put(self, key: str, data: Bytes, guard: Guard | None = None) -> None:
        """Write an object whole or not at all.

        With a `guard`, a write that is held up does not replace the object of a later run.
        """
        halt_if_unwanted()
        self._put(key, data, guard)
        current_meter().add(requests=1, bytes_written=len(data))

    def has(self, name: str) -> bool:
        """Whether `name` lies directly in the folder. Unlike `get`, this works in a cancelled task."""
        return name in self.names()

    def clear(self, but: str) -> None:
        """Delete all that lies in the folder but one name."""
        self.delete(key for key in self.listing() if key != but)

    def remove(self) -> None:
        self.delete(self.listing())

    def holds(self, other: Folder) -> bool:
        """Whether `other` is known to be this folder or to lie below it."""
        mine, theirs = self.identity, other.identity
        return mine is not None and theirs is not None and f"{theirs}/".startswith(f"{mine.rstrip('/')}/")
