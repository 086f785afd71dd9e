"""Folders on S3. Requests name their keys literally, and are retried one by one.

The first attempt to move an object takes the fast path of `wire` if there is one. All else goes through s3fs.
"""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from daskblas.core.machine import MOST_LANES
from daskblas.core.meter import current_meter
from daskblas.errors import AccessError, NotFoundError, StoreError
from daskblas.storage import s3
from daskblas.storage.folder import Bytes, Guard, Stamp
from daskblas.storage.lanes import for_each
from daskblas.storage.remote import KEYS_PER_PAGE, Diagnosis, RemoteFolder
from daskblas.storage.wire import WireError, learning, wire_to

_PERMISSIONS = {
    "list": "ListBucket",
    "read": "GetObject",
    "write": "PutObject",
    "delete from": "DeleteObject",
}
_TRANSIENT = ("RequestTimeout", "IncompleteBody", "XAmzContentSHA256Mismatch", "BadDigest")
_without_conditions: set[str] = set()
"""Folders on servers that know no conditional writes."""


def requests_for_stamps(count: int, among: int) -> int:
    """The requests that tell the state of `count` objects `among` more: a HEAD each, or a listing of all."""
    return min(count, 1 + among // KEYS_PER_PAGE)


class S3Folder(RemoteFolder):
    copies_bodies = False

    @cached_property
    def _fs(self) -> Any:
        # Retries happen in `_request`, where they are counted.
        defaults = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
        config = defaults | (self._options.get("config_kwargs") or {})
        fs = self._kind(*self._args, **self._options | {"config_kwargs": config}, use_listings_cache=False)
        fs.retries = 1
        return fs

    def __str__(self) -> str:
        return super().__str__() if "=" in self.path.partition("?")[2] else f"s3://{self.path}"

    @cached_property
    def _bucket(self) -> str:
        return self._fs.split_path(self.path)[0]

    @cached_property
    def _prefix(self) -> str:
        """Not from `split_path`, which would look for a version in it."""
        return f"{self.path}/"[len(self._bucket) + 1 :]

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        return self._fs.call_s3(method, self._fs.req_kw, Bucket=self._bucket, **arguments)

    def _pages(self, **arguments: str) -> Iterator[dict[str, Any]]:
        while True:
            current_meter().add(requests=1)
            page = partial(self._call, "list_objects_v2", Prefix=self._prefix, **arguments)
            yield (found := self._request("list", "", page) or {})
            if not found.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = found["NextContinuationToken"]

    def names(self) -> list[str]:
        found = set()
        for page in self._pages(Delimiter="/"):
            found |= {x["Key"] for x in page.get("Contents", ())}
            found |= {x["Prefix"].removesuffix("/") for x in page.get("CommonPrefixes", ())}
        return sorted({key[len(self._prefix) :] for key in found} - {""})

    def listing(self) -> dict[str, Stamp]:
        objects = (
            x for page in self._pages() for x in page.get("Contents", ()) if not x["Key"].endswith("/")
        )
        return {x["Key"][len(self._prefix) :]: Stamp(x["Size"], x.get("ETag")) for x in objects}

    def stamps(self, keys: Collection[str], among: int) -> dict[str, Stamp]:
        if requests_for_stamps(len(keys), among) < len(keys):
            with suppress(AccessError):  # it may be readable although it cannot be listed
                return super().stamps(keys, among)
        found = {}

        def look(key: str) -> None:
            current_meter().add(requests=1)
            if x := self._request("read", key, lambda: self._call("head_object", Key=self._prefix + key)):
                found[key] = Stamp(x["ContentLength"], x.get("ETag"))

        for_each(look, keys, MOST_LANES)
        return found

    def delete(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        for start in range(0, len(keys), KEYS_PER_PAGE):
            current_meter().add(requests=1)
            self._request("delete from", "", partial(self._delete, keys[start : start + KEYS_PER_PAGE]))

    def _delete(self, keys: list[str]) -> None:
        request = {"Objects": [{"Key": self._prefix + key} for key in keys], "Quiet": True}
        for error in self._call("delete_objects", Delete=request).get("Errors", ()):
            if (code := error.get("Code")) != "NoSuchKey":
                raise (PermissionError if code == "AccessDenied" else OSError)(error.get("Message") or code)

    def _get(self, key: str, start: int | None, stop: int | None) -> Bytes | None:
        download, wires = s3.Download(start, stop), iter([wire_to(self._fs, self._bucket)])

        def attempt() -> Bytes:
            if wire := next(wires, None):
                return wire.get(self._prefix + key, download)
            with learning(self._fs, self._bucket, self._prefix + key):
                return s3.get(self._fs, self._bucket, self._prefix + key, download)

        return self._request("read", key, attempt, lambda: download.done)

    def _put(self, key: str, data: Bytes, guard: Guard | None) -> None:
        if posixpath.normpath(self.path) != self.path:  # some servers tidy such a path, and others do not
            raise StoreError(f"cannot write to {self}: a part of its path is empty, '.' or '..'")
        wires = iter([wire_to(self._fs, self._bucket)])

        def attempt(only_new: bool = False) -> None:
            if (wire := next(wires, None)) and len(data) < s3.LARGEST_IN_ONE_PART:
                wire.put(self._prefix + key, data, only_new, s3.upload_timeout(self._fs, data))
            else:
                s3.put(self._fs, self._bucket, self._prefix + key, data, only_new)

        if guard is not None and self.token not in _without_conditions:
            try:  # A conditional write replaces nothing, however late it arrives, and so needs no guard.
                return attempt(only_new=True)
            except Exception as error:
                if _code_of(error) in ("NotImplemented", "501"):
                    _without_conditions.add(self.token)
                current_meter().add(requests=1, retries=int(not isinstance(error, FileExistsError)))
        self._request("write", key, attempt, guard=guard)

    def _attempts(self) -> int:
        """botocore's setting, from `AWS_MAX_ATTEMPTS` or the profile; but s3fs gets a try after the wire."""
        with suppress(Exception):  # there may be no session, for the very reason that the request failed
            return max(2, int(self._fs.session.get_config_variable("max_attempts")))
        return super()._attempts()

    def _diagnose(self, verb: str, error: Exception) -> Diagnosis:
        (kind, reason), code = super()._diagnose(verb, error), _code_of(error) or ""
        if code == "NoSuchBucket":
            return NotFoundError, f"the bucket {self.path.split('/')[0]!r} does not exist"
        if kind is AccessError:
            return kind, f"{reason}, and that they have the permission s3:{_PERMISSIONS[verb]}"
        if code in _TRANSIENT or isinstance(error, WireError):
            return None, reason
        is_invalid = "Invalid" in code or type(error).__name__ in ("ParamValidationError", "ProfileNotFound")
        return StoreError if is_invalid else kind, reason


def _code_of(error: Exception) -> str | None:
    if isinstance(error, WireError):
        return str(error.status)
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
