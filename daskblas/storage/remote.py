"""Folders on any file system of fsspec's, with retries, and with errors that hold no secrets."""

from __future__ import annotations

import errno
import hashlib
import json
import posixpath
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

from daskblas.core.machine import MOST_LANES
from daskblas.core.meter import current_meter
from daskblas.errors import AccessError, StoreError
from daskblas.storage.folder import Bytes, Folder, Guard, Stamp
from daskblas.storage.halting import halt_if_unwanted
from daskblas.storage.lanes import for_each

T = TypeVar("T")

RETRY_SECONDS = (0.05, 0.1, 0.3, 0.8, 2.0, 5.0)
KEYS_PER_PAGE = 1000
UNDERSTOOD = ("s3", "gs", "gcs", "abfs", "memory")
"""The protocols of which a path names an object, and a listing tells when it has changed."""
_VERSION_FIELDS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "created")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|username", re.IGNORECASE)
_PASSWORDS = ("secret", "aws_secret_access_key", "password")
_WRAPPED_OPTIONS = ("target_options", "remote_options")
_LOCAL_OPTIONS = ("asynchronous", "loop", "use_listings_cache", "skip_instance_cache")

Diagnosis = tuple[type[OSError] | None, str]
"""The error to raise for a fault (None for a transient one, which is retried), and its description."""


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://[^\s/@:]*(:[^\s@]*)?@", "://", text))


def protocol_of(kind: Any) -> str:
    return kind.protocol if isinstance(kind.protocol, str) else kind.protocol[0]


def own_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` for a file system of our own: on fsspec's loop, and with no cache in any that it wraps."""
    return {
        name: own_options(value) | {"use_listings_cache": False}
        if name in _WRAPPED_OPTIONS and value
        else value
        for name, value in options.items()
        if name not in _LOCAL_OPTIONS
    }


class RemoteFolder(Folder):
    """A folder on a file system of class `kind`. It has its own instance, so no cache of the user's."""

    def __init__(self, kind: type, args: tuple[Any, ...], options: Mapping[str, Any], path: str) -> None:
        self._kind, self._args, self.path = kind, args, path.rstrip("/")
        self._options = own_options(options)
        self._protocol = protocol_of(kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._kind, self._args, self._options, self.path)

    @cached_property
    def _fs(self) -> Any:
        return self._kind(*self._args, **self._options, use_listings_cache=False)

    @property
    def identity(self) -> str | None:
        # The endpoint is left out: two names for one server must not hide that an output is an input.
        return f"{self._protocol}://{posixpath.normpath(self.path)}" if self._protocol in UNDERSTOOD else None

    @cached_property
    def token(self) -> str:
        """It covers the options, since any but a password may lead to another server or account."""
        described = self._protocol, self.path, _without_passwords([self._args, self._options])
        return f"{self} {hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]}"

    def __str__(self) -> str:
        return redact(self.path if "://" in self.path else f"{self._protocol}://{self.path}")

    def child(self, path: str) -> RemoteFolder:
        return type(self)(self._kind, self._args, self._options, self._path_of(path))

    def parent(self) -> tuple[RemoteFolder, str] | None:
        above, _, name = self.path.rpartition("/")
        is_top = not above or above.endswith(":/")
        return None if is_top else (type(self)(self._kind, self._args, self._options, above), name)

    def _path_of(self, key: str) -> str:
        return f"{self.path}/{key}" if self.path else getattr(self._kind, "root_marker", "") + key

    def names(self) -> list[str]:
        current_meter().add(requests=1)
        paths = self._request("list", "", lambda: self._fs.ls(self.path, detail=False)) or []
        return sorted(path.rstrip("/").rsplit("/", 1)[-1] for path in paths)

    def listing(self) -> dict[str, Stamp]:
        found = self._request("list", "", lambda: self._fs.find(self.path, detail=True)) or {}
        current_meter().add(requests=1 + len(found) // KEYS_PER_PAGE)
        stamps = {}
        for path, info in found.items():
            if (key := path[len(self._path_of("")) :]) and not key.endswith("/"):
                version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), None)
                stamps[key] = Stamp(info["size"], version)
        return stamps

    def delete(self, keys: Iterable[str]) -> None:
        """One by one, since `rm` takes its paths for patterns."""
        keys = list(keys)
        current_meter().add(requests=len(keys))

        def delete(key: str) -> None:
            self._request("delete", key, lambda: self._fs.rm_file(self._path_of(key)))

        for_each(delete, keys, MOST_LANES if self._fs.async_impl else 1)

    def _get(self, key: str, start: int | None, stop: int | None) -> Bytes | None:
        return self._request(
            "read", key, lambda: self._fs.cat_file(self._path_of(key), start=start, end=stop)
        )

    def _put(self, key: str, data: Bytes, guard: Guard | None) -> None:
        self._request("write", key, lambda: self._fs.pipe_file(self._path_of(key), bytes(data)), guard=guard)

    def _request(
        self,
        verb: str,
        key: str,
        action: Callable[[], T],
        progress: Callable[[], int] = int,
        guard: Guard | None = None,
    ) -> T | None:
        """Do `action`, and again after a transient fault. None if the object does not exist.

        Faults count from the last attempt that added to `progress`.
        """
        faults = furthest = 0
        while True:
            if guard is not None:
                guard()
            try:
                return action()
            except Exception as error:
                kind, reason = self._diagnose(verb, error)
                if kind is FileNotFoundError and verb != "write":
                    return None
                faults, furthest = 1 if progress() > furthest else faults + 1, max(furthest, progress())
                if kind is not None or faults >= self._attempts():
                    where = f"{self}/{key}" if key else str(self)
                    kind = kind if kind and issubclass(kind, StoreError) else StoreError
                    failure = kind(f"cannot {verb} {where}: {reason}")
                    break
            current_meter().add(retries=1, requests=1)
            time.sleep(RETRY_SECONDS[min(faults, len(RETRY_SECONDS)) - 1] * random.uniform(0.5, 1.5))
            halt_if_unwanted()
        raise failure  # out here, so that the original, which may quote a secret, is not attached

    def _attempts(self) -> int:
        return len(RETRY_SECONDS) + 1

    def _diagnose(self, verb: str, error: Exception) -> Diagnosis:
        reason = without_secrets(str(error) or type(error).__name__, self._options)
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError, reason
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return AccessError, f"access was denied, so check the credentials ({reason})"
        misuse = isinstance(error, TypeError | ValueError | NotImplementedError)
        return StoreError if misuse or getattr(error, "errno", None) == errno.EINVAL else None, reason


def without_secrets(text: str, options: Mapping[str, Any]) -> str:
    text = redact(text)
    for secret in _secrets(options):
        text = text.replace(secret, "***")
    return text


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_OPTION.search(str(name)):
            yield value


def _without_passwords(value: Any) -> Any:
    """As JSON. An object that is no plain value counts by its text and its address."""
    if isinstance(value, Mapping):
        kept = (pair for pair in value.items() if pair[0] not in _PASSWORDS)
        return sorted([str(name), json.dumps(_without_passwords(x))] for name, x in kept)
    if isinstance(value, list | tuple):
        return list(map(_without_passwords, value))
    return value if isinstance(value, str | float | int | None) else [repr(value), id(value)]
