"""The scratch of lazy results, which lasts while an array here or a task on a cluster refers to it."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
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
_PAUSE_PER_TASK = 5e-5
"""Seconds, so that a scheduler spends about 1% of its time on our questions. How long it took to answer is no
measure of that: it may have been busy with something else."""
_LONGEST_PAUSE = 60

_shared: weakref.WeakValueDictionary[Hashable, LazyScratch] = weakref.WeakValueDictionary()
_owners: dict[str, _Owner] = {}
"""By name. The thread of `_remove_unused` runs while there are any."""
_lock = threading.Lock()


class _Owner(Scratch):
    """Makes the folder of a `LazyScratch`, and outlives that to remove it."""

    def __init__(self, user: LazyScratch) -> None:
        super().__init__(user.url, user.name)
        self.user, self.was_sent = weakref.ref(user), False


class LazyScratch(Scratch):
    """The scratch that the tasks of a lazy result hold. Its folder is made when they are run or sent."""

    _is_used = False

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.url = root

    def create(self) -> None:
        """Only check that the folder can be made."""
        _check_writable(self.url)
        self._is_used = True

    def check_visible(self) -> None:
        if self._is_used:
            self._make()
        else:
            super().check_visible()

    def _make(self, is_sent: bool = False) -> None:
        """Make the folder; again, if somebody has deleted it."""
        with _lock:
            owner = _owners.get(self.name) or _Owner(self)
            if not _owners:
                threading.Thread(target=_remove_unused, name="daskblas-scratch", daemon=True).start()
            is_new, _owners[self.name] = self.name not in _owners, owner
            owner.was_sent |= is_sent
            if is_new or not self.is_there:
                owner.release()
                owner.create()

    def __getstate__(self) -> dict[str, Any]:
        if self._is_used:
            with suppress(StoreError):  # Dask would call that a failure to serialise; the tasks will name it
                self._make(is_sent=True)
        return super().__getstate__()


def lazy_scratch(root: str, inputs: Hashable) -> Scratch:
    """Results of the same `inputs` share tasks, and so a folder."""
    return _shared.setdefault((root, inputs), LazyScratch(root))


@cache
def _check_writable(root: str) -> None:
    locate(root).check_writable()


def _remove_unused() -> None:
    """Remove each folder to which neither an array nor a task on a cluster refers, until none is left."""
    pause = 0.0
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS + pause)
        dropped = [x for x in list(_owners.values()) if x.user() is None]
        wanted, pause = _wanted({owner.name for owner in dropped if owner.was_sent})
        for owner in (unused := [owner for owner in dropped if owner.name not in wanted]):
            owner.remove()
        with _lock:
            for owner in unused:
                del _owners[owner.name]
            if not _owners:
                return


def _wanted(names: set[str]) -> tuple[set[str], float]:
    """Those of the folders `names` that a task on a cluster may still use, and when to ask again."""
    found: set[str] = set()
    most_tasks = 0
    for client in (x for x in prepared_clients() if names and x.status == "running"):
        try:
            pending = [key for key, future in list(client.futures.items()) if future.status == "pending"]
            used, tasks = client.run_on_scheduler(_wanted_there, list(names), pending)
        except Exception:  # it is closing, or is busy
            return names, 0
        found, most_tasks = found.union(used), max(most_tasks, tasks)
    return found, min(_LONGEST_PAUSE, _PAUSE_PER_TASK * most_tasks) * bool(found)


def _wanted_there(names: list[str], pending: list[Any], dask_scheduler: Any) -> tuple[list[str], int]:
    tasks = dask_scheduler.tasks
    if not all(key in tasks for key in pending):  # a graph is still on its way
        return names, len(tasks)
    used = {tag.scratch for task in tasks.values() if (tag := tag_of(task.run_spec))}
    return [name for name in names if name in used], len(tasks)


@atexit.register
def _remove_all() -> None:
    for owner in list(_owners.values()):
        owner.remove()
