"""Folders on S3, and on whatever else fsspec reaches."""

from __future__ import annotations

import errno
import posixpath
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

from daskblas.errors import AccessError, NotFoundError, StoreError
from daskblas.meter import current_meter
from daskblas.storage import s3
from daskblas.storage.folder import Bytes, Folder, Guard, Stamp
from daskblas.storage.halting import halt_if_unwanted
from daskblas.storage.wire import WireError

T = TypeVar("T")

RETRY_SECONDS = (0.05, 0.1, 0.3, 0.8, 2.0, 5.0)
KEYS_PER_PAGE = 1000
_VERSION_FIELDS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "created")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|username", re.IGNORECASE)
_without_conditions: set[str] = set()
"""Folders on servers that know no conditional writes."""


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://[^\s/@:]*(:[^\s@]*)?@", "://", text))


class RemoteFolder(Folder):
    """Holds how to make its own file system object, so that no setting or cache of the user's is shared."""

    def __init__(self, kind: type, args: tuple[Any, ...], options: Mapping[str, Any], path: str) -> None:
        self._kind, self._args, self.path = kind, args, path.rstrip("/")
        self._options = {k: v for k, v in options.items() if k not in ("asynchronous", "loop")}
        protocol = kind.protocol  # type: ignore[attr-defined]
        self._protocol = protocol if isinstance(protocol, str) else protocol[0]
        self.copies_bodies = self._protocol != "s3"

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFolder, (self._kind, self._args, self._options, self.path)

    @cached_property
    def _fs(self) -> Any:
        # A cached listing makes s3fs report chunks written since as missing.
        options = self._options | {"use_listings_cache": False}
        if self._protocol != "s3":
            return self._kind(*self._args, **options)
        # One GET per object and no HEAD; retries happen in `_request`, where they are counted.
        defaults = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
        config = defaults | (self._options.get("config_kwargs") or {})
        fs = self._kind(*self._args, **options | {"max_concurrency": 1, "config_kwargs": config})
        fs.retries = 1
        return fs

    @property
    def identity(self) -> str | None:
        # The endpoint is left out: two names for one server must not hide that an output is an input.
        known = self._protocol in ("s3", "gs", "gcs", "abfs", "memory")
        return f"{self._protocol}://{posixpath.normpath(self.path)}" if known else None

    @property
    def token(self) -> str:
        endpoint = self._options.get("endpoint_url") or (self._options.get("client_kwargs") or {}).get(
            "endpoint_url"
        )
        return redact(f"{self} {endpoint or self._options.get('fo') or ''} {self._args or ''}")

    def __str__(self) -> str:
        return redact(self.path if "://" in self.path else f"{self._protocol}://{self.path}")

    def child(self, path: str) -> RemoteFolder:
        return RemoteFolder(self._kind, self._args, self._options, f"{self.path}/{path}")

    def names(self) -> list[str]:
        current_meter().add(requests=1)
        paths = self._request("list", "", lambda path: self._fs.ls(path, detail=False)) or []
        return sorted(path.rstrip("/").rsplit("/", 1)[-1] for path in paths)

    def listing(self) -> dict[str, Stamp]:
        found = self._request("list", "", lambda path: self._fs.find(path, detail=True)) or {}
        current_meter().add(requests=1 + len(found) // KEYS_PER_PAGE)
        stamps = {}
        for path, info in found.items():
            if (key := path[len(self.path) + 1 :]) and not key.endswith("/"):
                version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), None)
                stamps[key] = Stamp(info["size"], version)
        return stamps

    def delete(self, keys: Iterable[str]) -> None:
        if paths := [f"{self.path}/{key}" for key in keys]:
            current_meter().add(requests=1 + len(paths) // KEYS_PER_PAGE)
            self._request("delete from", "", lambda _: self._fs.rm(paths))

    def _get(self, key: str, start: int | None, stop: int | None) -> Bytes | None:
        if self._protocol == "s3":
            download = s3.Download(start, stop)
            return self._request("read", key, lambda path: download.go_on(self._fs, path), download.progress)
        return self._request("read", key, lambda path: self._fs.cat_file(path, start=start, end=stop))

    def _put(self, key: str, data: Bytes, guard: Guard | None) -> None:
        if self._protocol != "s3":
            self._request("write", key, lambda path: self._fs.pipe_file(path, bytes(data)), guard=guard)
            return
        if posixpath.normpath(self.path) != self.path:  # some servers tidy such a path, and others do not
            raise StoreError(f"cannot write to {self}: a part of its path is empty, '.' or '..'")
        upload = s3.Upload(data)
        if guard is None or not self._created(key, upload):
            self._request("write", key, lambda path: upload.attempt(self._fs, path), guard=guard)

    def _created(self, key: str, upload: s3.Upload) -> bool:
        """One attempt to write an object only if there is none. However late it arrives, it replaces none."""
        if self.token in _without_conditions:
            return False
        try:
            upload.attempt(self._fs, f"{self.path}/{key}", only_new=True)
        except Exception as error:
            if _code_of(error) in ("NotImplemented", "501"):
                _without_conditions.add(self.token)
            current_meter().add(requests=1, retries=int(not isinstance(error, FileExistsError)))
            return False
        return True

    def _request(
        self,
        verb: str,
        key: str,
        action: Callable[[str], T],
        progress: Callable[[], int] = int,
        guard: Guard | None = None,
    ) -> T | None:
        """Do `action`, again after a fault that may pass. None if the object does not exist.

        Faults count from the last attempt that added to `progress`.
        """
        delays, furthest = iter(RETRY_SECONDS), 0
        while True:
            if guard is not None:
                guard()
            try:
                return action(f"{self.path}/{key}" if key else self.path)
            except Exception as error:
                kind, reason = self._diagnose(error)
                if kind is FileNotFoundError and verb != "write":
                    return None
                if progress() > furthest:
                    delays, furthest = iter(RETRY_SECONDS), progress()
                delay = next(delays, None)
                if kind is not None or delay is None:
                    where = f"{self}/{key}" if key else str(self)
                    kind = kind if kind and issubclass(kind, StoreError) else StoreError
                    failure = kind(f"cannot {verb} {where}: {reason}")
                    break
            current_meter().add(retries=1, requests=1)
            time.sleep(delay * random.uniform(0.5, 1.5))
            halt_if_unwanted()
        raise failure  # out here, so that the original, which may quote a secret, is not attached

    def _diagnose(self, error: Exception) -> tuple[type[OSError] | None, str]:
        """The kind of a lasting fault (None for one that may pass), and its description."""
        reason = redact(str(error) or type(error).__name__)
        for secret in _secrets(self._options):
            reason = reason.replace(secret, "***")
        code = _code_of(error)
        if code == "NoSuchBucket":
            return NotFoundError, f"the bucket {self.path.split('/')[0]!r} does not exist"
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError, reason
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return AccessError, f"access was denied, so check the credentials ({reason})"
        misuse = isinstance(error, TypeError | ValueError | NotImplementedError)
        if misuse or "ParamValidation" in type(error).__name__:
            return StoreError, reason
        passing = code in ("RequestTimeout", "IncompleteBody", "XAmzContentSHA256Mismatch", "BadDigest")
        is_invalid = getattr(error, "errno", None) == errno.EINVAL or "Invalid" in (code or "")
        return (StoreError if is_invalid and not passing else None), reason


def _code_of(error: Exception) -> str | None:
    if isinstance(error, WireError):
        return str(error.status)
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_OPTION.search(name):
            yield value
