"""Keeping BLAS from starting a thread per core in each of several tasks of one process."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the libraries are looked up)
from threadpoolctl import ThreadpoolController


@cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set(library: Any, threads: int) -> None:
    """From 3.8, threadpoolctl silently ignores all threads but the first to ask. Tasks take turns here."""
    getattr(library, "_real_set_num_threads", library.set_num_threads)(threads)


class _SharedLimit:
    """The limit is one per process: tasks can only lower it, and the last to leave puts it back.

    A task that asks to be `alone` with several threads waits for the others, and they for it.
    """

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._users = 0
        self._is_taken = False
        self._original: list[int] = []

    @contextmanager
    def __call__(self, threads: int, alone: bool = False) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._original = [library.num_threads for library in _libraries()]
            alone = alone and min(threads, max(self._original, default=1)) > 1
            self._lock.wait_for(lambda: self._users == 0 if alone else not self._is_taken)
            self._is_taken = alone
            self._users += 1
            for library in _libraries():
                if library.num_threads > threads:
                    _set(library, threads)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    for library, original in zip(_libraries(), self._original, strict=True):
                        if library.num_threads != original:
                            _set(library, original)
                    self._is_taken = False
                    self._lock.notify_all()


blas_threads_at_most = _SharedLimit()
