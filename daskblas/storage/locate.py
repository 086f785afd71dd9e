"""From what a user may call a place (a path, a URL, a zarr store) to its folder."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore

from daskblas._compat.zarr import wrapped_by
from daskblas.errors import StoreError, UsageError
from daskblas.storage.bucket import S3Folder
from daskblas.storage.folder import Folder
from daskblas.storage.local import LocalFolder
from daskblas.storage.remote import (
    UNDERSTOOD,
    RemoteFolder,
    own_options,
    protocol_of,
    redact,
    without_secrets,
)
from daskblas.storage.stores import StoreFolder

_USUALLY_ABSENT = {FileNotFoundError, IsADirectoryError, NotADirectoryError}
"""The errors that an `FsspecStore` takes for an absent object, unless the user has named others."""


def locate(
    url: Any, component: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> Folder:
    """The folder of `component` at `url`. `storage_options` are fsspec's."""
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
    if isinstance(url, Store):
        return _in_store(url)
    if isinstance(url, fsspec.FSMap):
        return _on_filesystem(url.fs, url.root)
    if not isinstance(url, str | os.PathLike):
        raise UsageError(f"a location must be a path, a URL or a zarr store, not {type(url).__name__!r}")
    if not (url := os.fspath(url)):
        raise UsageError("a location must not be empty")
    if "://" not in url:
        return LocalFolder(url)
    protocol, _, rest = url.partition("://")
    if (is_s3 := protocol in ("s3", "s3a")) and re.search(r"^[^/]*@|^[^/]*:[^@]*@|\?.*=", rest):
        raise UsageError(
            f"the URL {redact(url)} has a password or a query: give credentials in storage_options"
        )
    # fsspec would cut the path at "::", which chains file systems, but these have none below them.
    is_literal = is_s3 or protocol in ("file", "local", "memory")
    if protocol in UNDERSTOOD and not is_literal and "::" in rest:
        raise UsageError(f"fsspec would cut the URL {redact(url)} at '::': pass a zarr store instead")
    try:
        fs, path = fsspec.core.url_to_fs(f"{protocol}://" if is_literal else url, **own_options(options))
    except (ValueError, ImportError, TypeError) as error:
        raise StoreError(f"cannot open {redact(url)}: {without_secrets(str(error), options)}") from None
    return _on_filesystem(fs, rest if is_s3 else url if is_literal else path)


def _in_store(store: Store) -> Folder:
    """daskblas makes its own requests only where they are certain to find what the store's would."""
    if type(store) is LocalStore:
        return LocalFolder(store.root)
    if isinstance(store, WrapperStore) and (inner := wrapped_by(store)) is not None:
        return StoreFolder(store, "", _in_store(inner))
    if type(store) is FsspecStore:
        fs = getattr(store.fs, "sync_fs", store.fs)
        if type(fs) is LocalFileSystem or _is_understood(fs):
            below = _on_filesystem(fs, store.path)
            return (
                below if set(store.allowed_exceptions) == _USUALLY_ABSENT else StoreFolder(store, "", below)
            )
    return StoreFolder(store, "")


def _is_understood(fs: Any) -> bool:
    """A cache or a subclass may go by the protocol of what it wraps."""
    protocol = protocol_of(type(fs))
    return protocol in UNDERSTOOD and type(fs) is fsspec.get_filesystem_class(protocol)


def _on_filesystem(fs: Any, path: str) -> Folder:
    path = fs._strip_protocol(path)
    if isinstance(fs, LocalFileSystem):
        return LocalFolder(path)
    kind = S3Folder if protocol_of(type(fs)) == "s3" else RemoteFolder
    return kind(type(fs), tuple(fs.storage_args), fs.storage_options, path)
