"""From what a user may call a place (a path, a URL, a zarr store) to its folder."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore

from daskblas.errors import StoreError, UsageError
from daskblas.storage.folder import Bytes, Folder, Guard, Stamp
from daskblas.storage.local import LocalFolder
from daskblas.storage.remote import RemoteFolder, redact


def locate(
    url: Any, component: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> Folder:
    folder = _root(url, storage_options or {})
    parts = component_parts(component)
    return folder.child("/".join(parts)) if parts else folder


def component_parts(component: str | None) -> list[str]:
    if not isinstance(component, str | None):
        raise UsageError(f"component must be a name or None, not a {type(component).__name__}")
    parts = [part for part in (component or "").split("/") if part]
    if {".", ".."} & set(parts):
        raise UsageError(f"component {component!r} must not hold '.' or '..'")
    return parts


def _root(url: Any, options: Mapping[str, Any]) -> Folder:
    if isinstance(url, StorePath):
        return locate(url.store, url.path)
    if type(url) is LocalStore:
        return LocalFolder(url.root)
    if type(url) is FsspecStore:
        return _on_filesystem(getattr(url.fs, "sync_fs", url.fs), url.path)
    if isinstance(url, fsspec.FSMap):
        return _on_filesystem(url.fs, url.root)
    if isinstance(url, Store):
        return StoreFolder(url, "")
    if not isinstance(url, str | os.PathLike):
        raise UsageError(f"a location must be a path, a URL or a zarr store, not {type(url).__name__!r}")
    if not (url := os.fspath(url)):
        raise UsageError("a location must not be empty")
    if "://" not in url:
        return LocalFolder(url)
    if url.startswith(("s3://", "s3a://")) and redact(url) != url:
        raise UsageError(
            f"the URL {redact(url)} has a password or a '?': give credentials in storage_options"
        )
    try:
        fs, path = fsspec.core.url_to_fs(url, **options)
    except (ValueError, ImportError, TypeError) as error:
        raise StoreError(f"cannot open {redact(url)}: {redact(str(error))}") from None
    return _on_filesystem(fs, path)


def _on_filesystem(fs: Any, path: str) -> Folder:
    path = fs._strip_protocol(path)
    if isinstance(fs, LocalFileSystem):
        return LocalFolder(path)
    return RemoteFolder(type(fs), tuple(fs.storage_args), fs.storage_options, path)


class StoreFolder(Folder):
    """Any other zarr store. It cannot tell when an object changed."""

    has_versions = False

    def __init__(self, store: Store, path: str) -> None:
        sync(store._ensure_open())
        self._store, self._path = store, path
        self._prefix = f"{path}/" if path else ""

    @property
    def identity(self) -> str | None:
        if isinstance(self._store, WrapperStore):
            return locate(self._store._store, self._path).identity
        return str(self) if isinstance(self._store, MemoryStore) else None

    def __str__(self) -> str:
        return redact(f"{self._store}/{self._path}".rstrip("/"))

    @property
    def token(self) -> str:
        return f"{self} {id(self._store)}"

    def child(self, path: str) -> StoreFolder:
        return StoreFolder(self._store, self._prefix + path)

    def names(self) -> list[str]:
        return sorted(sync(_collect(self._store.list_dir(self._path))))

    def listing(self) -> dict[str, Stamp]:
        if not self._store.supports_listing:
            raise StoreError(f"cannot list {self}")
        keys = sync(_collect(self._store.list_prefix(self._prefix)))
        return {key.removeprefix(self._prefix): Stamp(-1, None) for key in keys}

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            sync(self._store.delete(self._prefix + key))

    def _get(self, key: str, start: int | None, stop: int | None) -> bytes | None:
        span: Any = None
        if start is not None:
            span = SuffixByteRequest(-start) if stop is None else RangeByteRequest(start, stop)
        found = sync(self._store.get(self._prefix + key, default_buffer_prototype(), span))
        return None if found is None else found.to_bytes()

    def _put(self, key: str, data: Bytes, guard: Guard | None) -> None:
        if self._store.read_only:
            raise StoreError(f"cannot write to {self}: the store is read-only")
        if guard is not None:
            guard()
        sync(self._store.set(self._prefix + key, default_buffer_prototype().buffer.from_bytes(bytes(data))))


async def _collect(keys: AsyncIterator[str]) -> list[str]:
    return [key async for key in keys]
