"""Folders on a file system."""

from __future__ import annotations

import errno
import math
import mmap
import os
import shutil
import sys
import tempfile
import threading
import uuid
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from daskblas.core.grid import Shape
from daskblas.core.meter import current_meter
from daskblas.errors import AccessError, StoreError
from daskblas.kernels.buffers import recycled
from daskblas.storage.folder import Bytes, Folder, Guard, Stamp
from daskblas.storage.halting import halt_if_unwanted
from daskblas.storage.lanes import for_each

PARTIAL_SUFFIX = ".daskblas-partial"
_ATTEMPTS = 3  # at a write whose partial file or folder another run tidies away
_SYNCS_AT_ONCE = 16  # a file system commits those together
_SMALLEST_HOLE = 2**20
_MOST_VECTORS = 1024  # IOV_MAX on Linux and macOS
_SHORTEST_VECTOR = 2048  # bytes; shorter rows are quicker to copy than to list
_SMALLEST_UNCACHED = 2**20  # bytes; nothing reads ahead of a direct read
_BYTES_IN_CACHE = 2**20
_PAGE = 4096
_RWF_DONTCACHE = 0x80  # from Linux 6.14 on

_is_scanning = ContextVar("daskblas_scanning", default=False)


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.buffer = np.empty(_BYTES_IN_CACHE, np.uint8)


_of_thread = _OfThread()


@contextmanager
def scanning(nbytes: int) -> Iterator[None]:
    """The files that are read or written whole in the block are part of one pass over `nbytes`.

    If that is more than the page cache can be expected to keep, they stay out of it: filling and evicting
    its pages takes several times as long as copying them.
    """
    token = _is_scanning.set(2 * nbytes > _host_bytes())
    try:
        yield
    finally:
        _is_scanning.reset(token)


@cache
def _host_bytes() -> int:
    return psutil.virtual_memory().total


def page_aligned(size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A flat `recycled` array. A scan can read into it without a copy."""
    nbytes = size * dtype.itemsize
    if nbytes < _SMALLEST_UNCACHED:
        return np.empty(size, dtype)
    memory = recycled((nbytes + _PAGE,), np.dtype(np.uint8))
    return memory[-memory.ctypes.data % _PAGE :][:nbytes].view(dtype)


class LocalFolder(Folder):
    is_local = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))

    @property
    def identity(self) -> str:
        return Path(self.path).as_posix()

    def __str__(self) -> str:
        return self.path

    def child(self, path: str) -> LocalFolder:
        return LocalFolder(os.path.join(self.path, path))

    def parent(self) -> tuple[LocalFolder, str] | None:
        above, name = os.path.split(self.path)
        return (LocalFolder(above), name) if name else None

    @contextmanager
    def _explained(self, verb: str, key: str = "") -> Iterator[str]:
        """The path of `key`. An `OSError` within the block becomes a `StoreError` that names it."""
        path = os.path.join(self.path, key) if key else self.path
        try:
            yield path
        except StoreError:
            raise
        except OSError as error:
            kind = AccessError if isinstance(error, PermissionError) else StoreError
            raise kind(f"cannot {verb} {path}: {error.strerror or error}") from None

    def names(self) -> list[str]:
        current_meter().add(requests=1)
        with self._explained("list") as path, suppress(FileNotFoundError):
            return sorted(os.listdir(path))
        return []

    def listing(self) -> dict[str, Stamp]:
        current_meter().add(requests=1)
        with self._explained("list") as path:
            return dict(_walk(path, ""))

    def stamps(self, keys: Collection[str], among: int) -> dict[str, Stamp]:
        current_meter().add(requests=1)
        found = {}
        for key in keys:
            with self._explained("read", key) as path, suppress(FileNotFoundError):
                found[key] = _stamp(os.stat(path))
        return found

    def check_writable(self) -> None:
        with self._explained("write") as path:
            os.makedirs(path, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()

    def check_deletable(self) -> None:
        for path, _, _ in os.walk(self.path):
            if not os.access(path, os.W_OK | os.X_OK):
                raise AccessError(f"cannot delete from {path}: that needs permission to write to the folder")

    def sync(self, keys: Iterable[str]) -> None:
        """Sync these files and every directory above them, up to this folder's parent."""
        keys = list(keys)
        folders = {str(parent) for key in keys for parent in Path(key).parents}
        with self._explained("sync"):
            for_each(self._sync, [*keys, *sorted(folders), os.pardir], _SYNCS_AT_ONCE)

    def _sync(self, key: str) -> None:
        try:
            descriptor = os.open(os.path.join(self.path, key), os.O_RDONLY)
        except (FileNotFoundError, PermissionError):  # a partial file; a folder that may only be passed
            return
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EBADF, errno.ENOTSUP):  # this file system cannot
                raise
        finally:
            os.close(descriptor)

    def delete(self, keys: Iterable[str]) -> None:
        parents: set[Path] = set()
        if keys := list(keys):
            current_meter().add(requests=1)
        for key in keys:
            with self._explained("delete", key) as path, suppress(FileNotFoundError):
                os.remove(path)
            parents.update(Path(key).parents[:-1])
        for parent in sorted(parents, reverse=True):  # a new layout may need the name for a file
            with suppress(OSError):
                os.rmdir(Path(self.path, parent))

    def has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.path, name))

    def clear(self, but: str) -> None:
        """Links are deleted, not followed."""
        for name in set(self.names()) - {but}:
            with self._explained("delete", name) as path, suppress(FileNotFoundError):
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.rmtree(path)
                else:
                    os.remove(path)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _get(self, key: str, start: int | None, stop: int | None) -> bytes | None:
        with self._explained("read", key) as path, suppress(FileNotFoundError), open(path, "rb") as file:
            first, last, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
            file.seek(first)
            return file.read(max(0, last - first))
        return None

    def mapped(self, key: str) -> mmap.mmap | None:
        """An object that nothing changes, with no copy; None if it cannot be mapped."""
        halt_if_unwanted()
        if not hasattr(mmap, "MAP_POPULATE"):  # without it, nothing would be read ahead
            return None
        with suppress(OSError, ValueError), open(os.path.join(self.path, key), "rb", 0) as file:
            data = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            current_meter().add(requests=1, bytes_read=len(data))
            return data
        return None

    def get_into(self, key: str, out: NDArray[Any]) -> bool:
        halt_if_unwanted()
        if not hasattr(os, "preadv") or not (runs := _contiguous_runs(out)):
            return False
        with self._explained("read", key) as path, suppress(FileNotFoundError), open(path, "rb", 0) as file:
            if os.fstat(file.fileno()).st_size != out.nbytes:
                return False
            if _is_scanning.get() and _read_uncached(path, out):
                current_meter().add(requests=1, bytes_read=out.nbytes)
                return True
            done = 0
            for start in range(0, len(runs), _MOST_VECTORS):
                done += os.preadv(file.fileno(), runs[start : start + _MOST_VECTORS], done)
                if done != runs[0].nbytes * min(start + _MOST_VECTORS, len(runs)):
                    return False
            current_meter().add(requests=1, bytes_read=done)
            return True
        return False

    def get_part(
        self, key: str, shape: Shape, dtype: np.dtype[Any], index: tuple[slice, ...], out: NDArray[Any]
    ) -> bool:
        """The file passes through a buffer that stays in cache. Fresh memory would take twice as long."""
        halt_if_unwanted()
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if not shape or not row_bytes <= _BYTES_IN_CACHE < (nbytes := shape[0] * row_bytes):
            return False
        wanted, height = range(shape[0])[index[0]], _BYTES_IN_CACHE // row_bytes
        buffer = _of_thread.buffer[: height * row_bytes]
        rows = buffer.view(dtype).reshape(height, *shape[1:])
        with self._explained("read", key) as path, suppress(FileNotFoundError), open(path, "rb", 0) as file:
            if os.fstat(file.fileno()).st_size != nbytes:
                return False
            for top in range(0, shape[0], height):
                if file.readinto(buffer.data) != min(height, shape[0] - top) * row_bytes:
                    return False
                place = slice(bisect_left(wanted, top), bisect_left(wanted, top + height))
                if met := wanted[place]:
                    inside = slice(met.start - top, met.stop - top, met.step), *index[1:]
                    np.copyto(out[place], rows[inside], casting="unsafe")
            current_meter().add(requests=1, bytes_read=nbytes)
            return True
        return False

    def guard(self, key: str, check: Guard) -> Guard:
        """A guard runs for every file, so this repeats `check` only if the bytes of `key` have changed."""
        seen: object = object()

        def guard() -> None:
            nonlocal seen
            if (now := self._get(key, None, None)) != seen:
                check()
                seen = now

        guard()
        return guard

    def _put(self, key: str, data: Bytes, guard: Guard | None) -> None:
        """A later run changes what `guard` looks at and then deletes partial files, so none slips through."""
        with self._explained("write", key) as path:
            for attempts_left in reversed(range(_ATTEMPTS)):
                partial = Path(f"{path}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
                try:
                    os.makedirs(partial.parent, exist_ok=True)
                    _write(partial, data)
                    if guard is not None:
                        guard()
                    partial.replace(path)
                    if guard is not None:  # an output, which is synced in the end
                        _start_writing_back(path)
                    return
                except BaseException as error:
                    partial.unlink(missing_ok=True)
                    if type(error) is not FileNotFoundError or not attempts_left:
                        raise


def _write(path: Path, data: Bytes) -> None:
    """A large object of zeros, such as half of those of a triangle, becomes a hole in a sparse file."""
    values = np.frombuffer(data, np.uint8)
    if len(values) < _SMALLEST_HOLE or values[:: len(values) // 1000 | 1].any() or values.max():
        if not (_is_scanning.get() and _write_uncached(path, values)):
            path.write_bytes(data)
        return
    with path.open("wb") as file:
        file.truncate(len(values))


def _write_uncached(path: Path, values: NDArray[np.uint8]) -> bool:
    """The pages are freed as soon as they are written back. False if the system cannot do that."""
    if sys.platform == "linux":
        with suppress(OSError, NotImplementedError), path.open("wb", 0) as file:
            return os.pwritev(file.fileno(), [values.data], 0, _RWF_DONTCACHE) == len(values)
    return False


def _start_writing_back(path: str) -> None:
    """Linux starts on the dirty pages that it is told to drop, and keeps them."""
    with suppress(OSError, AttributeError), open(path, "rb", 0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_uncached(path: str, out: NDArray[Any]) -> bool:
    """Fill `out` by direct I/O. False if the file is in the page cache, or the system cannot do that."""
    with suppress(OSError, AttributeError):
        if out.nbytes < _SMALLEST_UNCACHED or _is_cached(path, out.nbytes // 2):
            return False
        size = -(-out.nbytes // _PAGE) * _PAGE
        in_place = out.flags.c_contiguous and size == out.nbytes and not out.ctypes.data % _PAGE
        pages = out.reshape(-1) if in_place else page_aligned(size // out.itemsize, out.dtype)
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file:
            if os.preadv(file.fileno(), [pages.view(np.uint8).data], 0) != out.nbytes:
                return False
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # the page that was asked for
        if not in_place:
            out[...] = pages[: out.size].reshape(out.shape)
        return True
    return False


def _is_cached(path: str, offset: int) -> bool:
    """Of one page. Asking makes Linux fetch it."""
    with suppress(BlockingIOError), open(path, "rb", 0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        return bool(os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT))
    return False


def _contiguous_runs(out: NDArray[Any]) -> list[Any]:
    """The memory of `out` in C order, if it comes in few and long runs."""
    if out.flags.c_contiguous:
        return [out.reshape(-1)] if out.nbytes < 2**30 else []
    if out.ndim == 2 and out.strides[1] == out.itemsize and out[0].nbytes >= _SHORTEST_VECTOR:
        return list(out)
    return []


def _walk(path: str, prefix: str) -> Iterator[tuple[str, Stamp]]:
    with suppress(FileNotFoundError), os.scandir(path) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/")
                continue
            with suppress(FileNotFoundError):
                yield prefix + entry.name, _stamp(entry.stat())


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, str(status.st_mtime_ns))
