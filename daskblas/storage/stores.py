"""Folders in a zarr store object of the user's, which does the reading and writing itself.

Such a store need not rest on fsspec, as obstore's and Icechunk's do not, so `RemoteFolder` cannot stand in.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

from daskblas._compat.zarr import SYNC, ensure_open
from daskblas.core.machine import MOST_LANES
from daskblas.errors import AccessError, StoreError, UsageError
from daskblas.storage.folder import Bytes, Folder, Guard, Stamp
from daskblas.storage.lanes import for_each
from daskblas.storage.remote import redact, without_secrets


class StoreFolder(Folder):
    """`below` is where the store keeps its objects, if that is known. Only that can tell when one changed."""

    def __init__(self, store: Store, path: str, below: Folder | None = None) -> None:
        self._store, self._path, self._below = store, path, below
        self._prefix = f"{path}/" if path else ""
        self.takes_any_key = not _is_icechunk(store)
        if SYNC.value is None:
            raise StoreError(f"cannot use a {type(store).__name__} with this release of zarr: give a URL")
        self._do("open", "", ensure_open(store))

    @property
    def identity(self) -> str | None:
        if self._below is not None:
            return self._below.identity
        return str(self) if isinstance(self._store, MemoryStore) else None

    @property
    def has_versions(self) -> bool:
        return self._below is not None and self._below.has_versions and self._is_transparent

    @property
    def _is_transparent(self) -> bool:
        """Whether the store's objects are exactly those of `below`. A wrapper may change what it hands on."""
        return hasattr(self._store, "fs")

    def __str__(self) -> str:
        if self._below is not None and self._is_transparent:
            return str(self._below)
        name = "icechunk://session" if _is_icechunk(self._store) else self._store
        return redact(f"{name}/{self._path}".rstrip("/"))

    @property
    def token(self) -> str:
        return f"{self} {id(self._store)}"

    def child(self, path: str) -> StoreFolder:
        return StoreFolder(self._store, self._prefix + path, self._below and self._below.child(path))

    def parent(self) -> tuple[StoreFolder, str] | None:
        if not self._path:
            return None
        path, _, name = self._path.rpartition("/")
        below = self._below and self._below.parent()
        return StoreFolder(self._store, path, below[0] if below else None), name

    def _do(self, verb: str, key: str, request: Coroutine[Any, Any, Any]) -> Any:
        try:
            return SYNC.value(request)
        except Exception as error:  # each store has its own kinds
            options = getattr(getattr(self._store, "fs", None), "storage_options", {})
            reason = without_secrets(str(error) or type(error).__name__, options)
            is_denied = isinstance(error, PermissionError) or "PermissionDenied" in type(error).__name__
        raise (AccessError if is_denied else StoreError)(
            f"cannot {verb} {self}{f'/{key}' * bool(key)}: {reason}"
        )

    def names(self) -> list[str]:
        return sorted(set(self._do("list", "", _collect(self._store.list_dir, self._path))))

    def listing(self) -> dict[str, Stamp]:
        if self._below is not None and self.has_versions:
            return self._below.listing()
        if not self._store.supports_listing:
            raise StoreError(f"cannot list {self}")
        if _is_icechunk(self._store) and self._path and not self.names():  # it lists only what it knows
            return {}
        keys = self._do("list", "", _collect(self._store.list_prefix, self._prefix))
        return {key[len(self._prefix) :]: Stamp(-1, None) for key in keys if key.startswith(self._prefix)}

    def stamps(self, keys: Collection[str], among: int) -> dict[str, Stamp]:
        return self._below.stamps(keys, among) if self._below else super().stamps(keys, among)

    def delete(self, keys: Iterable[str]) -> None:
        if self._below is not None and self._is_transparent:  # fsspec's store takes a key for a pattern
            self._below.delete(keys)
        else:
            for_each(
                lambda key: self._do("delete", key, self._store.delete(self._prefix + key)), keys, MOST_LANES
            )

    def check_deletable(self) -> None:
        if self.takes_any_key:
            super().check_deletable()

    def prepare_for_tasks(self) -> None:
        """Icechunk 2 cannot merge forks that have each replaced an array, so tasks fork from after that."""
        if (own := self.changes()) is not None:
            with suppress(ValueError):  # Icechunk 1 cannot fork a changed session, and need not
                self._store_for_tasks = own.fork().store

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        return state | {"_store": state.pop("_store_for_tasks", self._store)}

    def changes(self) -> Any:
        session = getattr(self._store, "session", None)
        return session if type(session).__name__ == "ForkSession" else None

    def merge(self, changes: Iterable[Any]) -> None:
        if (own := self.changes()) is not None:
            own.merge(*(x for x in changes if x is not None and x is not own))

    def _get(self, key: str, start: int | None, stop: int | None) -> bytes | None:
        span: Any = None
        if start is not None:
            span = SuffixByteRequest(-start) if stop is None else RangeByteRequest(start, stop)
        found = self._do("read", key, self._store.get(self._prefix + key, default_buffer_prototype(), span))
        return None if found is None else found.to_bytes()

    def _put(self, key: str, data: Bytes, guard: Guard | None) -> None:
        if guard is not None:
            guard()
        buffer = default_buffer_prototype().buffer.from_bytes(bytes(data))
        self._do("write", key, self._store.set(self._prefix + key, buffer))


async def _collect(lister: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    """obstore needs a running loop as soon as it is asked."""
    return [key async for key in lister(prefix)]


def _is_icechunk(store: Any) -> bool:
    return type(store).__name__ == "IcechunkStore"


@contextmanager
def for_writing(url: Any, is_sent: bool) -> Iterator[Any]:
    """The place to write to within the block, by tasks in other processes if it `is_sent`.

    Those write to a fork of an Icechunk session, which is merged if all goes well.
    """
    store, path = (url.store, url.path) if isinstance(url, StorePath) else (url, "")
    if isinstance(store, Store):
        abilities = {
            "is read-only": store.read_only or not store.supports_writes,
            "cannot replace or delete its objects": not store.supports_deletes,
            "cannot be listed": not store.supports_listing,
            "lies in this process, where no worker sees it": is_sent and isinstance(store, MemoryStore),
        }
        for lack in filter(abilities.get, abilities):
            raise StoreError(f"cannot write to this {type(store).__name__}, which {lack}: write elsewhere")
    session: Any = getattr(store, "session", None)
    if not (is_sent and _is_icechunk(store)) or type(session).__name__ == "ForkSession":
        yield url
        return
    try:
        fork = session.fork()
    except ValueError as error:
        raise UsageError(f"workers cannot write to this Icechunk session: {error}") from None
    yield StorePath(fork.store, path)
    session.merge(fork)
