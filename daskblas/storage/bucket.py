"""Folders on S3. s3fs makes the client; requests name their keys literally, and are retried one by one."""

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
from daskblas.storage.wire import WireError

_PERMISSIONS = {
    "list": "ListBucket",
    "read": "GetObject",
    "write": "PutObject",
    "delete from": "DeleteObject",
}
_PASSING = ("RequestTimeout", "IncompleteBody", "XAmzContentSHA256Mismatch", "BadDigest")
_without_conditions: set[str] = set()
"""Folders on servers that know no conditional writes."""


def requests_for_stamps(count: int, among: int) -> int:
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

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        bucket, _ = s3.split(self._fs, self.path)
        return self._fs.call_s3(method, self._fs.req_kw, Bucket=bucket, **arguments)

    @cached_property
    def _prefix(self) -> str:
        return s3.split(self._fs, f"{self.path}/")[1]

    def _pages(self, **arguments: str) -> Iterator[dict[str, Any]]:
        def page(_: str) -> dict[str, Any]:
            return self._call("list_objects_v2", Prefix=self._prefix, **arguments)

        while True:
            current_meter().add(requests=1)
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
            if x := self._request("read", key, lambda _: self._call("head_object", Key=self._prefix + key)):
                found[key] = Stamp(x["ContentLength"], x.get("ETag"))

        for_each(look, keys, MOST_LANES)
        return found

    def delete(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        for start in range(0, len(keys), KEYS_PER_PAGE):
            current_meter().add(requests=1)
            self._request("delete from", "", partial(self._delete, keys[start : start + KEYS_PER_PAGE]))

    def _delete(self, keys: list[str], _: str) -> None:
        objects = [{"Key": self._prefix + key} for key in keys]
        for error in self._call("delete_objects", Delete={"Objects": objects, "Quiet": True}).get(
            "Errors", ()
        ):
            if (code := error.get("Code")) != "NoSuchKey":
                raise (PermissionError if code == "AccessDenied" else OSError)(error.get("Message") or code)

    def _get(self, key: str, start: int | None, stop: int | None) -> Bytes | None:
        download = s3.Download(start, stop)
        return self._request("read", key, lambda path: download.go_on(self._fs, path), download.progress)

    def _put(self, key: str, data: Bytes, guard: Guard | None) -> None:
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

    def _attempts(self) -> int:
        """botocore's setting, from `AWS_MAX_ATTEMPTS` or the profile. The wire's attempt is not its own."""
        with suppress(Exception):  # there may be no session, for the very reason that the request failed
            return max(2, int(self._fs.session.get_config_variable("max_attempts")))
        return super()._attempts()

    def _diagnose(self, verb: str, error: Exception) -> Diagnosis:
        (kind, reason), code = super()._diagnose(verb, error), _code_of(error) or ""
        if code == "NoSuchBucket":
            return NotFoundError, f"the bucket {self.path.split('/')[0]!r} does not exist"
        if kind is AccessError:
            return kind, f"{reason}, and that they have the permission s3:{_PERMISSIONS[verb]}"
        if code in _PASSING or isinstance(error, WireError):
            return None, reason
        is_invalid = "Invalid" in code or type(error).__name__ in ("ParamValidationError", "ProfileNotFound")
        return StoreError if is_invalid else kind, reason


def _code_of(error: Exception) -> str | None:
    if isinstance(error, WireError):
        return str(error.status)
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
