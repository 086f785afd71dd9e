"""The scratch of lazy results, which lasts while an array here or a task on a cluster refers to it."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from typing import Any

from daskblas.cluster.install import prepared_clients
from daskblas.cluster.tags import tag_of
from daskblas.errors import StoreError
from daskblas.storage.locate import locate
from daskblas.storage.scratch import Scratch

_SECONDS_BETWEEN_LOOKS = 0.5
_PATIENCE = 50  # times as long as asking the schedulers took

_shared: weakref.WeakValueDictionary[Hashable, LazyScratch] = weakref.WeakValueDictionary()
_owners: set[Scratch] = set()
_sent: set[str] = set()
_abandoned: deque[Scratch] = deque()
_lock = threading.Lock()
_reaper: threading.Thread | None = None


class LazyScratch(Scratch):
    """What tasks hold. The folder is made when they are run or sent, by an owner that outlives this."""

    _is_used = False
    _owner: Scratch | None = None

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._root = root

    def create(self) -> None:
        _check_writable(self._root)
        self._is_used = True

    def check_visible(self) -> None:
        if self._is_used:
            self._make()
        else:
            super().check_visible()

    def _make(self) -> None:
        """Again, if somebody has deleted it."""
        global _reaper
        with _lock:
            if self._owner is None:
                self._owner = owner = Scratch(self._root, self.name)
                _owners.add(owner)
                weakref.finalize(self, _abandoned.append, owner)  # which can run anywhere, so does no more
            elif self.is_there:
                return
            self._owner.release()
            self._owner.create()
            if _reaper is None:
                _reaper = threading.Thread(target=_reap, name="daskblas-scratch", daemon=True)
                _reaper.start()

    def __getstate__(self) -> dict[str, Any]:
        if self._is_used:
            _sent.add(self.name)
            with suppress(StoreError):  # Dask would call that a failure to serialise; the tasks will name it
                self._make()
        return super().__getstate__()


def lazy_scratch(root: str, inputs: Hashable) -> Scratch:
    """Results of the same `inputs` share tasks, and so a folder."""
    return _shared.setdefault((root, inputs), LazyScratch(root))


@cache
def _check_writable(root: str) -> None:
    locate(root).check_writable()


def _reap() -> None:
    global _reaper
    pause = 0.0
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS + pause)
        owners, start = [_abandoned.popleft() for _ in range(len(_abandoned))], time.monotonic()
        wanted = _wanted({owner.name for owner in owners} & _sent)
        pause = min(60, _PATIENCE * (time.monotonic() - start)) * bool(wanted)
        for owner in owners:
            if owner.name in wanted:
                _abandoned.append(owner)
            else:
                owner.remove()
                _owners.discard(owner)
                _sent.discard(owner.name)
        with _lock:
            if not _owners:
                _reaper = None
                return


def _wanted(names: set[str]) -> set[str]:
    """Those that a task on a cluster may still use."""
    found: set[str] = set()
    for client in (x for x in prepared_clients() if names and x.status == "running"):
        try:
            pending = [key for key, future in list(client.futures.items()) if future.status == "pending"]
            found.update(client.run_on_scheduler(_wanted_there, list(names), pending))
        except Exception:  # it is closing, or is busy
            return names
    return found


def _wanted_there(names: list[str], pending: list[Any], dask_scheduler: Any) -> list[str]:
    if not all(key in dask_scheduler.tasks for key in pending):  # a graph is still on its way
        return names
    used = {tag.scratch for task in dask_scheduler.tasks.values() if (tag := tag_of(task.run_spec))}
    return [name for name in names if name in used]


@atexit.register
def _remove_all() -> None:
    for owner in list(_owners):
        owner.remove()
